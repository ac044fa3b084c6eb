"""Fused layers for models that are built by hand."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as torch_module

from ..ops.activations import Activation, parse_activation
from ..ops.functional import padded
from ..ops.fused import Convolution, Norm, add_and_activate, conv_bias_act, run
from .conv import Conv2d

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = [getattr(torch_module, f"_global{name}") for name in HOOKS]


def _is_plain(module: torch.nn.Module, cls: type) -> bool:
    """Whether calling it does only what this class does."""
    is_hooked = any(getattr(module, name) for name in HOOKS) or any(GLOBAL_HOOKS)
    is_changed = module._compiled_call_impl or "forward" in module.__dict__ or "_conv_forward" in module.__dict__
    return type(module) is cls and not (is_hooked or is_changed)


class ConvBiasAct2d(Conv2d):
    """`activation(conv(input) + residual)` as one kernel. The other arguments and the `state_dict` are `Conv2d`'s."""

    def __init__(self, *args: Any, activation: Activation = "relu", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.activation = parse_activation(activation)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        input, padding = padded(self, input)
        geometry = (self.stride, padding, self.dilation, self.groups)
        return conv_bias_act(input, self.weight, self.bias, *geometry, activation=self.activation, residual=residual)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation}"


class ConvBNAct2d(torch.nn.Module):
    """`activation(bn(conv(input)) + residual)`, with the arguments of `Conv2d` and of `BatchNorm2d`.

    The children `conv` and `bn` hold the state. If either is hooked or replaced, they are called one after the other.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = False,
        padding_mode: Any = "zeros",
        *,
        activation: Activation = "relu",
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        geometry = (kernel_size, stride, padding, dilation, groups)
        self.conv = Conv2d(in_channels, out_channels, *geometry, bias, padding_mode, device, dtype)
        self.bn = torch.nn.BatchNorm2d(out_channels, eps, momentum, affine, track_running_stats, device, dtype)
        self.activation = parse_activation(activation)

    @property
    def is_fused(self) -> bool:
        return _is_plain(self.conv, Conv2d) and _is_plain(self.bn, torch.nn.BatchNorm2d)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.is_fused and isinstance(input, Tensor) and input.dim() == 4:
            conv, (input, padding) = self.conv, padded(self.conv, input)
            operands = Convolution(conv.weight, conv.bias, conv.stride, padding, conv.dilation, conv.groups)
            return run(input, operands, Norm.of(self.bn), residual, self.activation)
        return add_and_activate(self.bn(self.conv(input)), residual, self.activation)

    def extra_repr(self) -> str:
        return f"activation={self.activation}"
