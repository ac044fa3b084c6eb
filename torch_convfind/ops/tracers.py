"""Tells Dynamo, the tracer of torch.compile, how to treat our functions. Importing it would take seconds."""

from __future__ import annotations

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


def only_inlined(function: Function, callees_too: bool = True) -> Function:
    """Dynamo may trace through it, but never starts a graph there, nor by default in what it calls.

    After a graph break Dynamo tries every Python frame. Ours serve all layers, so they would be compiled again for each
    until Dynamo gave up with a warning, and its next try would be the dispatcher's own code.
    """
    skip, default = _frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT
    _frames.set_code_exec_strategy(
        function.__code__, _frames._FrameExecStrategy(skip, skip if callees_too else default)
    )
    return function
