"""Symbolic sizes in Dynamo's graph. A call that takes an image's size makes it visible, and so ends its region."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx

from .calls import example, name_of


def is_size(node: fx.Node) -> bool:
    return name_of(node) is not None and isinstance(example(node), torch.SymInt | torch.SymFloat | torch.Size | int)


def always_holds(condition: bool | torch.SymBool) -> bool:
    """At every size, so that it needs no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # importing sympy takes a while

    return statically_known_true(condition)


def erase(node: fx.Node, parts: Collection[fx.Node] = ()) -> None:
    """With the `parts` and the sizes that only it needed."""
    sources = node.all_input_nodes
    node.graph.erase_node(node)
    for source in sources:
        if not (source.users or source._erased) and (source in parts or is_size(source)):
            erase(source, parts)


def from_inputs(graph: fx.Graph, sizes: Sequence[Any]) -> tuple[Callable[..., list[Any]], list[fx.Node]] | None:
    """A function that works the sizes out, and the inputs of the graph that it takes. None if there are not enough."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    formulas = [size.node.expr if isinstance(size, torch.SymInt) else size for size in sizes]
    symbols = sorted({symbol for one in formulas for symbol in getattr(one, "free_symbols", ())}, key=str)
    given = (node for node in graph.find_nodes(op="placeholder") if isinstance(example(node), torch.SymInt))
    inputs = {example(node).node.expr: node for node in given}
    if not inputs.keys() >= set(symbols):
        return None

    def work_out(*values: Any) -> list[Any]:
        known = dict(zip(symbols, values, strict=True))
        return [one if type(one) is int else sympy_interp(PythonReferenceAnalysis, known, one) for one in formulas]

    remembered = functools.lru_cache(maxsize=64)(work_out)

    def sizes_of(*values: Any) -> list[Any]:
        return (remembered if all(type(one) is int for one in values) else work_out)(*values)

    return sizes_of, [inputs[symbol] for symbol in symbols]
