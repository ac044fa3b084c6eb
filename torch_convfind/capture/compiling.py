"""Under the user's torch.compile: marks the calls that fused blocks make, and gives them to the planner.

Dynamo calls `begin` and `end` as it traces. The compiler then gets the graph with regions in it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx, nn
from torch._dynamo.comptime import ComptimeContext, comptime

from ..ops import tracers
from ..ops.compiled import CompiledRegion
from . import from_fx, runs
from .modules import namer
from .wrapping import FUSED, Method

_SPAN = "convfind_span"


class _Span(NamedTuple):
    """One call of an outermost block."""

    module_of: Callable[[fx.Node], str | None]
    run: runs.Run
    before: fx.Node  # the last node of the graph when it began


def trace(forward: Method, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    comptime(_begin)
    output = forward(block, *args, **kwargs)
    key = _end()
    if key and type(record := getattr(block, FUSED)) is runs.Record:
        record.latest = key  # Dynamo repeats this after each run of the graph
    return output


def _begin(context: ComptimeContext) -> None:
    block = context.get_local("block")._i_will_not_complain_if_bc_breaks_VariableTracker().realize().value  # type: ignore[attr-defined]
    output, run = tracers.current_graph(), runs.Run([])
    if type(record := vars(block)[FUSED]) is runs.Record:
        record.note(block, run)
    if not hasattr(output, _SPAN):
        output.add_graph_finalizer(functools.partial(_finish, output))
    setattr(output, _SPAN, _Span(namer(block), run, output.graph._root.prev))


@tracers.constant
def _end() -> int:
    """The key of the span's run, or 0 in the graph of a checkpoint or the like, which may have no side effects."""
    output = tracers.current_graph()
    span = _close(output)
    return runs.key_of(span.run) if span and output.current_tracer is output.root_tracer else 0


def _close(output: Any) -> _Span | None:
    if span := getattr(output, _SPAN):
        for node in reversed(span.before.graph.nodes):
            if node is span.before or (span.before.op != "root" and node < span.before):
                break
            node.meta[_SPAN] = span
        setattr(output, _SPAN, None)
    return span


def _finish(output: Any, root: fx.GraphModule) -> None:
    _close(output)  # a graph break may have come first
    _rewrite(root, None)


def _rewrite(module: fx.GraphModule, outer: _Span | None) -> None:
    spans = {node: outer or node.meta.pop(_SPAN, None) for node in module.graph.nodes}
    for node in module.graph.find_nodes(op="get_attr"):
        if isinstance(inner := getattr(module, str(node.target), None), fx.GraphModule):
            _rewrite(inner, spans[node])
    for span in {id(span): span for span in spans.values() if span}.values():
        for node, its_span in spans.items():
            if its_span is span:
                node.meta[_SPAN] = True
        span.run.placed.extend(from_fx.rewrite(module, functools.partial(_module_of, span), CompiledRegion))
        for node in module.graph.nodes:
            node.meta.pop(_SPAN, None)


def _module_of(span: _Span, node: fx.Node) -> str | None:
    return span.module_of(node) if _SPAN in node.meta else None
