"""Runs the small linear layers that read one tensor as one product.

A diffusion model projects its time embedding once in every block. Each such layer takes the GPU microseconds, and the
host a hundred times as long.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from . import aliases, idioms
from .calls import Named, example, name_of
from .sizes import always_holds

_LEAST_LAYERS = 3
_MOST_ELEMENTS = 1 << 24  # of the weights and results that are copied


def _together(x: Tensor, weights: list[Tensor], biases: list[Tensor]) -> list[Tensor]:
    y = torch._C._nn.linear(x, torch.cat(weights), torch.cat(biases) if biases else None)
    # Torch's annotations have only the form with `out`, which returns nothing.
    return list(cast(Any, torch).split_with_sizes_copy(y, [len(weight) for weight in weights], -1))


TOGETHER = Named("linear_layers", _together, pure=True)


def pays(x: Tensor) -> bool:
    return x.is_cuda


def _learns(node: fx.Node) -> bool:
    return any(isinstance(one, Tensor) and one.requires_grad for one in tree_leaves(example(node)))


def _heads(graph: fx.Graph) -> dict[fx.Node, frozenset[fx.Node]]:
    """For each value, the graph's results from which it gets a gradient."""
    heads: dict[fx.Node, frozenset[fx.Node]] = {}
    for node in filter(_learns, reversed(graph.nodes)):
        readers = (user for user in node.users if user.args[:1] == (node,) or not _only_imitates(user))
        found = (frozenset([node]) if user.op == "output" else heads.get(user, frozenset()) for user in readers)
        heads[node] = frozenset().union(*found)
    return heads


def _only_imitates(node: fx.Node) -> bool:
    """Whether it takes only the shape or type of its later operands."""
    return name_of(node) == "to" or str(name_of(node)).endswith("_as")


def _kind(node: fx.Node, heads: dict[fx.Node, frozenset[fx.Node]]) -> Hashable | None:
    """Layers of one kind can share an autograd node: no backward reaches one without the others."""
    x, *parameters = operands = [one for one in list[Any](node.args) if one is not None]
    if node.kwargs or not all(isinstance(one, fx.Node) for one in operands):
        return None
    if not (pays(example(x)) and example(node).is_contiguous()) or (_learns(node) and not heads[node]):
        return None
    fakes = list(map(example, parameters))
    if any(one.op != "placeholder" for one in parameters) or fakes[0].dim() != 2:
        return None
    if fakes[1:] and fakes[1].shape != fakes[0].shape[:1]:
        return None
    return x, heads.get(node), example(node).dtype, *((fake.dtype, fake.requires_grad) for fake in fakes)


def _join(layers: Sequence[fx.Node]) -> None:
    weights, biases = ([one.args[at] for one in layers if one.args[at : at + 1] not in ((), (None,))] for at in (1, 2))
    with layers[0].graph.inserting_before(layers[0]):
        joined = layers[0].graph.call_function(TOGETHER, (layers[0].args[0], weights, biases))
    joined.meta = layers[0].meta | {"example_value": list(map(example, layers))}
    for place, layer in enumerate(layers):
        idioms.replace(layer, operator.getitem, joined, place)


def join(graph: fx.Graph, is_ours: Callable[[fx.Node], bool]) -> None:
    layers = [node for node in graph.nodes if name_of(node) == "linear" and len(node.args) > 1 and is_ours(node)]
    if len(layers) < _LEAST_LAYERS:
        return
    heads, kinds = _heads(graph), dict[Hashable, list[fx.Node]]()
    for layer in layers:
        if (kind := _kind(layer, heads)) is not None:
            kinds.setdefault(kind, []).append(layer)
    groups = []
    for first, *others in kinds.values():
        group, elements = list[fx.Node](), 0
        for layer in (first, *others):
            more = example(layer).numel() + example(layer.args[1]).numel()
            is_ready = all(one < first for one in layer.all_input_nodes)
            fits = always_holds(elements + more <= _MOST_ELEMENTS)
            if is_ready and fits and aliases.is_undisturbed(first, layer, layer.args):
                group, elements = [*group, layer], elements + more
        groups += [group] * (len(group) >= _LEAST_LAYERS)
    for group in groups:
        _join(group)
