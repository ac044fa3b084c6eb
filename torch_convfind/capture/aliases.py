"""Who else can see or change a tensor of Dynamo's graph, which decides whether a rewrite may skip or move a copy."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_map_only

from .calls import Named, changed_in_place, example, name_of, storages

CACHED = "convfind_cached"
_CASTS = ("float", "half", "bfloat16", "double", "to", "type", "type_as")
_WITHOUT_EFFECT = {
    *("add", "sub", "mul", "div", "truediv", "pow", "square", "sqrt", "rsqrt", "mean", *_CASTS),
    *("getitem", "permute", "transpose", "movedim", "repeat", "cat", "concat", "concatenate", "pad", "constant_pad_nd"),
    *("interpolate", "view", "reshape", "flatten", "squeeze", "unsqueeze", "split", "contiguous"),
}


def _written(node: fx.Node) -> set[int] | None:
    """The storages that a call changes, other than a norm's statistics. None if it may do anything."""
    target = node.target
    if node.op in ("placeholder", "get_attr") or (isinstance(target, Named) and (target.op or target.is_pure)):
        return set()
    if (name := name_of(node)) == "setitem":
        return storages(node.args[0])
    if name is None or example(node) is None:
        return None
    return storages([changed_in_place(node), node.kwargs.get("out")])


def is_undisturbed(first: fx.Node, last: fx.Node, operands: Any) -> bool:
    """Whether `last` may read the operands in place of `first`: nothing between changes them, or a mode of torch's."""
    between = first.next
    while between < last:
        if (written := _written(between)) is None or (written and written & storages(operands)):
            return False
        between = between.next
    return True


def of(node: fx.Node) -> set[fx.Node]:
    """The values that share its memory, itself among them."""
    own, found, waiting = storages(node), {node}, [node]
    while waiting:
        one = waiting.pop()
        new = {near for near in (*one.all_input_nodes, *one.users) if near not in found and storages(near) & own}
        found |= new
        waiting += new
    return found


def rebase(node: fx.Node, source: Tensor) -> None:
    """For a call that returns `source`, though its fake is a copy: makes it and its views views of that."""
    copy, views = example(node), dict[int, Tensor]()
    if storages(copy) & storages(source):
        return

    def view(fake: Tensor) -> Tensor:
        if fake is copy or not storages(fake) & storages(copy):
            return source if fake is copy else fake
        base, start = source if fake.requires_grad else source.detach(), source.storage_offset() + fake.storage_offset()
        return views.setdefault(id(fake), base.as_strided(fake.shape, fake.stride(), start))

    with source.fake_mode:  # type: ignore[attr-defined]
        for alias, fake in [(alias, example(alias)) for alias in of(node)]:
            alias.meta["example_value"] = tree_map_only(Tensor, view, fake)


def is_changed_later(node: fx.Node) -> bool:
    later = (user for alias in of(node) for user in alias.users if user > node and user.op != "output")
    return any((written := _written(user)) is None or written & storages(node) for user in later)


def is_private(node: fx.Node) -> bool:
    """Whether its memory never changes, in the graph or outside."""
    is_shown = any(one.op in ("placeholder", "get_attr", "output") for a in of(node) for one in (a, *a.users))
    return not is_shown and not is_changed_later(node)


def is_cached(node: fx.Node) -> bool:
    """Whether nothing gets it but a list that the call was given, as `caches` has noted."""
    return CACHED in node.meta and [user.op for user in node.users] == ["output"]


def cast_source(node: Any) -> fx.Node | None:
    """Its input, if the call changes nothing but that from one floating-point type to another."""
    if name_of(node) not in _CASTS or node.op != "call_method":
        return None
    source, result = example(node.args[0]), example(node)
    is_cast = isinstance(result, torch.Tensor) and result.is_floating_point() and source.is_floating_point()
    return node.args[0] if is_cast and result.device == source.device and "memory_format" not in node.kwargs else None


def prune(nodes: Iterable[fx.Node]) -> None:
    """Erases those that a rewrite has left without readers, and then likewise what they read."""
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        is_pure = name_of(node) in _WITHOUT_EFFECT or getattr(node.target, "is_pure", False)
        if is_pure and not (node.users or node._erased or "out" in node.kwargs):
            waiting += node.all_input_nodes
            node.graph.erase_node(node)


def supplant(old: fx.Node, new: fx.Node) -> fx.Node:
    old.replace_all_uses_with(new)
    prune([old])
    return new
