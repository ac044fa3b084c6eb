"""Convolution modules for models that are built by hand."""

from __future__ import annotations

import torch
from torch import Tensor

from ..ops.functional import conv2d, padded


class Conv2d(torch.nn.Conv2d):
    """`torch.nn.Conv2d`, with the same arguments and `state_dict`, through the Find cache."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        input, padding = padded(self, input)
        return conv2d(input, weight, bias, self.stride, padding, self.dilation, self.groups)
