"""What a trace of one block's `forward` yields: a list of calls, and the facts it holds under."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..ops.modules import is_hooked
from .wrapping import FUSED, ROUTED

MISSING: Any = object()


class Untraceable(Exception):
    """The trace cannot be proved to do what the Python does. The message completes "its forward ..."."""


class Kind(enum.Enum):
    INPUT = enum.auto()  # a tensor among the block's arguments
    FUNCTION = enum.auto()  # `target` is a torch function, tensor method or operator
    MODULE = enum.auto()  # `target` numbers a module that is called as it is
    CONV = enum.auto()  # the same, for a stock convolution
    NORM = enum.auto()  # the same, for the normalisation alone of a BatchNorm module
    DROP = enum.auto()  # `target` is a function that scales each sample by a random factor


@dataclass(eq=False)
class Node:
    kind: Kind
    target: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    place: int = 0  # in `Graph.nodes`

    def inputs(self) -> Iterator[Node]:
        return leaves((self.args, self.kwargs), Node)


@dataclass(frozen=True)
class ModuleAt:
    """A module as an argument: its number in `Graph.modules`."""

    index: int


@dataclass(frozen=True)
class Visit:
    """A module that the trace met. It is known by its place, so a replica or a like replacement can stand there."""

    parent: int
    name: str
    path: str
    state: tuple[Any, ...]


@dataclass
class Graph:
    modules: list[Visit] = field(default_factory=list)  # the block itself first, parents before children
    attributes: dict[tuple[int, str], Any] = field(default_factory=dict)  # instance attributes read, or MISSING
    facts: list[tuple[int, Callable[[Any], Any], Any]] = field(default_factory=list)  # module, question, answer
    nodes: list[Node] = field(default_factory=list)
    result: Any = None

    def bind(self, block: nn.Module) -> list[Any] | None:
        """The modules now at the traced places under `block`, or None if anything that the trace relied on differs."""
        modules: list[Any] = [block]
        for visit in self.modules[1:]:
            module = modules[visit.parent]._modules.get(visit.name)
            if module is None or state_of(module) != visit.state:
                return None
            modules.append(module)
        if type(block) is not self.modules[0].state[0]:
            return None
        for (index, name), traced in self.attributes.items():
            value = modules[index].__dict__.get(name, MISSING)
            if value is not traced and (type(value) is not type(traced) or value != traced):
                return None
        for index, question, answer in self.facts:
            if (value := question(modules[index])) is not answer and value != answer:
                return None
        return modules

    def guard(self, modules: list[Any]) -> None:
        """Under Dynamo, which guards no look into `__dict__`, looks up what `bind` found there in the usual way."""
        for index, name in self.attributes:
            getattr(modules[index], name, None)
        for module in modules:
            _ = module.forward


def state_of(module: Any) -> tuple[Any, ...]:
    cls, attributes = type(module), module.__dict__
    return cls, cls.forward, is_hooked(module), ROUTED in attributes, FUSED in attributes


def leaves(value: Any, kind: type) -> Iterator[Any]:
    """The instances of `kind` within nested tuples, lists, dicts and slices."""
    if type(value) is kind:
        yield value
    elif type(value) in (tuple, list):
        for item in value:
            yield from leaves(item, kind)
    elif type(value) is dict:
        yield from leaves(list(value.values()), kind)
    elif type(value) is slice:
        yield from leaves((value.start, value.stop, value.step), kind)


def mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of nested tuples, lists, dicts and slices, with `function` applied to everything else."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([mapped(item, function) for item in value])
    if kind is dict:
        return {key: mapped(item, function) for key, item in value.items()}
    if kind is slice:
        return slice(*mapped((value.start, value.stop, value.step), function))
    return function(value)
