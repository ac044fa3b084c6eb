"""Carries `quantize`'s choice from a convolution module to its operator, through Dynamo's graph and guards."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn
from torch.fx.traceback import annotate

from ..graph.operators import Conv, Operator
from ..ops.tracers import constant
from .wrapping import QUANTIZED, Method

_RESIDUAL = " +residual"


def mark(module: nn.Module, expected_scale: float | None, fp8_residual: bool = False) -> None:
    """The scale is kept as text, which Dynamo never makes a symbol."""
    if expected_scale is None:
        vars(module).pop(QUANTIZED, None)
    else:
        vars(module)[QUANTIZED] = repr(expected_scale) + _RESIDUAL * fp8_residual


def scale_of(module: nn.Module) -> float | None:
    return float(vars(module)[QUANTIZED].removesuffix(_RESIDUAL)) if QUANTIZED in vars(module) else None


def has_fp8_residual(module: nn.Module) -> bool:
    return vars(module).get(QUANTIZED, "").endswith(_RESIDUAL)


class _Autograd:
    @property
    def may_follow(self) -> bool:
        """Inside a Function, such as a reentrant checkpoint, gradients are off although a backward may come."""
        return not (torch.is_inference_mode_enabled() or torch._C._is_fwd_grad_enabled())


AUTOGRAD = _Autograd()
"""Dynamo has no guard on it, so a capture of a marked module watches it."""


@constant
def _backward_may_follow() -> bool:
    return AUTOGRAD.may_follow


def traced(method: Method, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a convolution module's method while Dynamo traces for the planner."""
    scale = None if torch.is_grad_enabled() else getattr(module, QUANTIZED, None)
    if scale is None or module.training or _backward_may_follow():
        return method(module, *args, **kwargs)
    with annotate({QUANTIZED: scale}):
        return method(module, *args, **kwargs)


def applied(op: Operator, node: fx.Node) -> Operator:
    if not ((text := node.meta.get("custom", {}).get(QUANTIZED)) and isinstance(op, Conv)):
        return op
    return replace(op, expected_scale=float(text.removesuffix(_RESIDUAL)), fp8_residual=text.endswith(_RESIDUAL))
