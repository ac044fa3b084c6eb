"""Tells Dynamo, the tracer of torch.compile, how to treat our functions. Importing it would take seconds."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_frames: Any = torch._C._dynamo.eval_frame
frame_compiler = _frames.get_eval_frame_callback
"""Returns something true while Python runs inside a compiled function, as it does after a graph break."""


def constant(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`: Dynamo calls it once, while tracing."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


class _Trace(threading.local):
    is_ours = False  # `fuse` has started it, and not torch.compile


trace = _Trace()
IN_GRAPH: dict[str, Callable[..., Any]] = {}
"""Functions of ours that Dynamo is to put in its graph as they are."""


def current_graph() -> Any:
    """While Dynamo traces, what it is building."""
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output


@constant
def is_fusing() -> bool:
    """Whether Dynamo is tracing code that the planner will be given, which should therefore call stock operators."""
    return trace.is_ours or getattr(current_graph(), "convfind_span", None) is not None


@constant
def keep_in_graph(name: str) -> bool:
    if "torch._dynamo" in sys.modules:
        torch._dynamo.allow_in_graph(IN_GRAPH[name])
    return True


def only_inlined(function: Function, callees_too: bool = True) -> Function:
    """Dynamo may trace through it, but never starts a graph there, nor by default in what it calls.

    After a graph break Dynamo tries every Python frame. Ours serve all layers, so they would be compiled again for each
    until Dynamo gave up with a warning, and its next try would be the dispatcher's own code.
    """
    skip, default = _frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT
    strategy = _frames._FrameExecStrategy(skip, skip if callees_too else default)
    _frames.set_code_exec_strategy(function.__code__, strategy)
    return function
