"""Reads the operands of a fused call from stock modules."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ..core.epilogue import Op
from . import deferral, fused
from .call import Extras, Unfit
from .norm import BatchNorm, tensors_of

NORM_RANKS = {nn.BatchNorm1d: (2, 3), nn.BatchNorm2d: (4,), nn.BatchNorm3d: (5,)}


def is_hooked(module: Any) -> bool:
    """Whether calling `module` does anything besides its class's `forward`, global hooks apart."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl
        or "forward" in module.__dict__
    )


def has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def padded(conv: Any, input: Tensor) -> tuple[Tensor, Any]:
    """The input with `conv`'s padding applied unless that is zeros, and the padding left to the convolution."""
    if conv.padding_mode == "zeros":
        return input, conv.padding
    return F.pad(input, conv._reversed_padding_repeated_twice, mode=conv.padding_mode), 0


def _ranks(norm: Any) -> tuple[int, ...]:
    return (
        (4,)
        if isinstance(norm, nn.BatchNorm2d)
        else next((r for c, r in NORM_RANKS.items() if isinstance(norm, c)), (4,))
    )


def run_modules(
    input: Any, conv: Any, norm: Any, frozen: bool, residual: Any, activation: Op, extras: Extras
) -> tuple[Tensor, Tensor, bool]:
    """`fused.run` on a convolution module and a BatchNorm module, either of which may be None."""
    if not isinstance(input, Tensor):
        raise Unfit("the input is not a tensor")
    if norm is not None:
        if input.dim() not in _ranks(norm):
            raise Unfit("the input has the wrong number of dimensions")
        norm = BatchNorm.of(norm, frozen)
    if conv is None:
        return fused.run(input, None, norm, residual, activation, extras)
    if input.dim() != len(conv.output_padding) + 2:  # the class sets that length, whatever the filter's is
        raise Unfit("the input is not a batch")
    if conv.padding_mode != "zeros":
        deferral.settle(input)
    x, padding = padded(conv, input)
    operands = (*tensors_of(conv, conv._parameters, "weight", "bias"), conv.stride, padding, conv.dilation, conv.groups)
    if x is input:
        return fused.run(x, operands, norm, residual, activation, extras)
    output, _, pooled_apart = fused.run(x, operands, norm, residual, activation, extras._replace(forks=False))
    return output, input, pooled_apart
