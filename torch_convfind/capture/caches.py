"""The tensors that a call keeps in a list that it was given, as a video decoder keeps its last frames.

Each that it replaces is freed as soon as the graph has read it, as plain Python would.
Dynamo changes the list only after the graph has run, so a video decoder would hold all its cached frames twice. The
list is therefore given a second handle on the tensor, which the graph empties. Whoever else has the tensor keeps it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.tensor import TensorVariable

from ..ops import tracers
from . import aliases
from .calls import Named, changed_in_place, example, name_of, storages

_HANDLE = "convfind_handle"


class Slot(NamedTuple):
    argument: int | str  # the list's place among the call's arguments, or its keyword
    place: int


def _empty(tensor: Tensor) -> None:
    if vars(tensor).pop(_HANDLE, False):
        tensor.data = tensor.new_empty((0,) * tensor.dim())


def _sources(source: Any) -> Iterator[Any]:
    while source is not None:
        yield source
        source = getattr(source, "base", None)


def _outliving(output: Any) -> list[Any]:
    """Where Dynamo will read from once the graph has run: for the result, and for what the call has changed."""
    effects, found = output.side_effects, list[Any]()
    changed = [one for one in effects.id_to_variable.values() if effects.is_modified(one)]
    roots = [list(output.root_tx.stack), changed, [list(one.values()) for one in effects.store_attr_mutations.values()]]
    VariableTracker.visit(lambda variable: found.extend(_sources(variable.source)), roots)
    return found


def _may_save(graph: fx.Graph) -> bool:
    """For backward. A view of a parameter requires gradients even where nothing is recorded."""
    given = storages(graph.find_nodes(op="placeholder"))
    return any(getattr(example(node), "requires_grad", 0) and not storages(node) & given for node in graph.nodes)


def _changed_lists(output: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int | str, Any]:
    effects, given = output.side_effects, dict[int | str, Any]([*enumerate(args), *kwargs.items()])
    return {
        key: one
        for key, one in given.items()
        if type(one) is list and one in effects and effects.is_modified(effects[one])
    }


def _nodes(variables: Any) -> list[fx.Node]:
    found = list[Any]()
    VariableTracker.visit(found.append, variables)
    return [one.proxy.node for one in found if type(one) is TensorVariable]


def mark_cached(args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """While Dynamo hands over the graph, notes the values that the call only stores in a list that it was given."""
    output = tracers.current_graph()
    effects = output.side_effects
    lists = [effects[one] for one in _changed_lists(output, args, kwargs).values()]
    if not lists or len(output.root_tx.stack) != 1:
        return
    changed = (one for one in effects.id_to_variable.values() if effects.is_modified(one))
    others = [one for one in changed if type(one) is not TensorVariable and all(one is not own for own in lists)]
    attributes = [list(one.values()) for one in effects.store_attr_mutations.values()]
    shown = storages(_nodes([list(output.root_tx.stack), others, attributes]))
    for node in _nodes(lists):
        if not storages(node) & shown:
            node.meta[aliases.CACHED] = True


def free_early(
    module: fx.GraphModule, inputs: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Slot]:
    """While Dynamo hands over the graph, with its real `inputs`. Returns the slots that are to hold handles."""
    graph, output = module.graph, tracers.current_graph()
    lists = _changed_lists(output, args, kwargs)
    if not lists or len(output.root_tx.stack) != 1 or _may_save(graph):
        return []
    slots = {id(item): Slot(key, place) for key, one in lists.items() for place, item in enumerate(one)}
    outliving, freed = set(_outliving(output)), []
    for node, tensor in zip(graph.find_nodes(op="placeholder"), inputs, strict=True):
        if not (isinstance(tensor, Tensor) and id(tensor) in slots) or node.meta["grapharg"].source in outliving:
            continue
        users = {user for alias in aliases.of(node) for user in (alias, *alias.users)}
        is_changed = any(changed_in_place(user) or name_of(user) == "setitem" or "out" in user.kwargs for user in users)
        if (last := max(users)).op not in ("placeholder", "output") and not is_changed:
            with graph.inserting_after(last):
                graph.call_function(Named("empty", _empty, pure=True), (node,))
            freed.append(slots[id(tensor)])
    module.recompile()
    return freed


def with_handles(run: Callable[..., Any], slots: Sequence[Slot]) -> Callable[..., Any]:
    """Of a capture's `run`."""

    def handing_over(forward: Any, block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for argument, place in slots:
            cache = args[argument] if isinstance(argument, int) else kwargs[argument]
            if not vars(cache[place]):
                cache[place] = cache[place].data
                vars(cache[place])[_HANDLE] = True
        return run(forward, block, args, kwargs)

    return handing_over if slots else run
