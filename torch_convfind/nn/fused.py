"""Fused layers for models that are built by hand."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..ops.activations import Activation, parse_activation
from ..ops.call import NO_EXTRAS, Unfit
from ..ops.functional import add_and_activate, conv_bias_act
from ..ops.modules import has_global_hooks, is_hooked, padded, run_modules
from .conv import Conv2d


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
        conv, bn = self._modules["conv"], self._modules["bn"]
        stock = type(conv) is Conv2d and type(bn) is torch.nn.BatchNorm2d
        return stock and not (is_hooked(conv) or is_hooked(bn) or has_global_hooks())

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.is_fused:
            try:
                return run_modules(input, self.conv, self.bn, False, residual, self.activation, NO_EXTRAS)[0]
            except Unfit:
                pass
        return add_and_activate(self.bn(self.conv(input)), residual, self.activation)

    def extra_repr(self) -> str:
        return f"activation={self.activation}"
