"""Replaces the operators in Dynamo's graph by regions. Every other call stays as it is."""

from __future__ import annotations

import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch.utils._pytree import tree_leaves

from ..graph.operators import BatchNorm, Concat, Conv, Graph, Node, Slice
from ..graph.partition import partition
from ..ops import functional
from ..ops.region import Region
from . import channel_idioms, idioms, layouts, marks, pixel_idioms, projections, upsampling
from .calls import CONVOLUTIONS, Call, Named, changed_in_place, cuts_channels, example, name_of, recognise, storages

# These change an argument without saying so in their names.
_SILENT_WRITERS = ("batch_norm", "instance_norm", "embedding", "fake_quant", "rrelu")
_FOLDS = (*channel_idioms.FOLDS, *pixel_idioms.FOLDS, upsampling.fold, upsampling.as_operator)


class Placed(NamedTuple):
    region: Region
    modules: Mapping[int, str]
    """By the output of each of its operators, the name of the module that called it."""
    readers: Mapping[int, str]
    """By the output of each of its convolutions, where that goes."""


@dataclass
class _Run:
    """Operators between which nothing happens that they could notice, so that each may wait for its region's last."""

    calls: dict[fx.Node, Call] = field(default_factory=dict)
    read: set[int] = field(default_factory=set)  # storages, as is the next
    written: set[int] = field(default_factory=set)

    def takes(self, node: fx.Node) -> bool:
        """A change in place can be left out only if nothing else has seen the tensor."""
        if (target := changed_in_place(node)) is None:
            return True
        if target not in self.calls or not all(one is node or one in self.calls for one in target.users):
            return False
        return not any(isinstance(self.calls[one].op, Slice) for one in (target, *target.users) if one is not node)

    def must_end_before(self, call: Call) -> bool:
        return bool(storages(call.operands) & self.written or _written(call) & self.read)

    def add(self, node: fx.Node, call: Call) -> None:
        self.calls[node] = call
        self.read |= storages((node, call.operands))
        self.written |= _written(call)

    def lets_pass(self, node: fx.Node, given: set[int]) -> bool:
        """Whether another call may overtake them. Two of the tensors that are `given` to the graph may be one."""
        if node.op in ("placeholder", "get_attr"):
            return True
        if getattr(node.target, "is_pure", False) or cuts_channels(node):
            return not storages(node.all_input_nodes) & self.written
        name, results = name_of(node), tree_leaves(example(node))
        if name is None or not all(isinstance(one, Tensor | torch.SymInt | torch.SymFloat | int) for one in results):
            return False
        operands = storages(node.all_input_nodes)
        if any(part in name for part in _SILENT_WRITERS) or "out" in node.kwargs:
            changed = operands
        elif name.endswith("_") or changed_in_place(node) or isinstance(node.target, types.FunctionType):
            changed = operands & storages(node)
        else:
            changed = set()
        return bool(results) and not (changed & self.read or changed & given or operands & self.written)


def _planned(node: fx.Node) -> Call | None:
    """Slices and concatenations are the planner's only if the image is, or may be turned, channels-last."""
    call, image = recognise(node), example(node)
    if call and isinstance(call.op, Concat | Slice) and not (image.stride(1) == 1 or layouts.pays(image)):
        return None
    return call


def _written(call: Call) -> set[int]:
    is_training = isinstance(call.op, BatchNorm) and call.op.training
    return storages([call.operands[place] for place in (1, 2, 5)]) if is_training else set()


def rewrite(
    module: fx.GraphModule, module_of: Callable[[fx.Node], str | None], make: Callable[[Graph], Region]
) -> list[Placed]:
    """`module_of` names the module that made a call, or is None for a call that is to be left alone."""
    with enable_python_dispatcher():  # without it, C++ fixes each symbolic size of a fake tensor that it is given
        return _rewrite(module, module_of, make)


def _rewrite(
    module: fx.GraphModule, module_of: Callable[[fx.Node], str | None], make: Callable[[Graph], Region]
) -> list[Placed]:
    graph, placed, run = module.graph, list[Placed](), _Run()
    idioms.simplify(graph, lambda node: module_of(node) is not None)
    for fold in _FOLDS:
        for node in graph.nodes:
            if module_of(node) is not None:
                fold(node)
    projections.join(graph, lambda node: module_of(node) is not None)
    given = storages(graph.find_nodes(op="placeholder"))
    for node in list(graph.nodes):
        is_ours = module_of(node) is not None
        call = _planned(node) if is_ours else None
        if call and run.must_end_before(call):
            placed += _place(run, module_of, make)
            run, call = _Run(), recognise(node)
        if call and run.takes(node):
            run.add(node, call)
        elif not run.lets_pass(node, given):
            placed += _place(run, module_of, make)
            run = _Run()
        if is_ours and not call and (name := name_of(node)) in CONVOLUTIONS:
            node.target = Named(str(name), getattr(functional, str(name)))
    layouts.keep_channels_last(graph)
    module.recompile()
    return placed


def _readers(node: fx.Node) -> str:
    names = ("the caller" if one.op == "output" else getattr(one.target, "__name__", one.target) for one in node.users)
    return f"its output goes to {', '.join(dict.fromkeys(map(str, names))) or 'nothing'}"


def _place(run: _Run, module_of: Callable[[fx.Node], str | None], make: Callable[[Graph], Region]) -> list[Placed]:
    """Each region takes the place of its last operator."""
    numbers: dict[fx.Node, int] = {}

    def number(value: fx.Node) -> int:
        return numbers.setdefault(value, len(numbers))

    nodes = [
        Node(marks.applied(op, node), tuple(None if one is None else number(one) for one in operands), number(node))
        for node, (op, operands) in run.calls.items()
    ]
    values, placed = list(numbers), []
    cuts = {
        user for node in values for user in node.users if cuts_channels(user) and user.users.keys() <= run.calls.keys()
    }
    visible = {numbers[node] for node in run.calls if not node.users.keys() - cuts <= run.calls.keys()}
    spent = cuts | {node for node, call in run.calls.items() if isinstance(call.op, Slice)}
    readers = {numbers[node]: _readers(node) for node, call in run.calls.items() if isinstance(call.op, Conv)}
    fakes = {place: example(value) for place, value in enumerate(values)}
    sizes = {place: size for place, fake in fakes.items() if type(size := fake.numel() * fake.element_size()) is int}
    if not any(example(node).requires_grad for node in run.calls):
        sizes.clear()  # only backward gains from a cut
    seen_twice = {node for node in run.calls if (first := changed_in_place(node)) and len(first.users) > 1}
    for part in partition(nodes, visible, sizes=sizes):
        last = values[part.output]
        if isinstance(part, Graph):
            region, members = make(part), [values[node.output] for node in part.nodes]
            placed.append(Placed(region, {numbers[one]: module_of(one) or "" for one in members}, readers))
            target = Named("region", region)
            values[part.output] = idioms.replace(last, target, *(values[number] for number in part.inputs))
            convolutions = [fakes[node.output] for node in part.nodes if isinstance(node.op, Conv)]
            values[part.output].meta["convolutions"] = convolutions
            spent.update(members[:-1])
        elif last in seen_twice:  # a region that has waited may still need the tensor as it was
            target = Named(str(part.op), part.op.reference, part.op)  # type: ignore[union-attr]
            values[part.output] = idioms.replace(last, target, *(values[number] for number in part.images))
    for node in sorted(spent, reverse=True):
        if not node.users:
            node.graph.erase_node(node)
    return placed
