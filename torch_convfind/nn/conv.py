"""Convolution modules for models that are built by hand."""

from __future__ import annotations

import torch
from torch import Tensor

from ..ops.hits import conv_forward


class Conv2d(torch.nn.Conv2d):
    """`torch.nn.Conv2d`, with the same arguments and `state_dict`, through the Find cache."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return conv_forward(None, self, input, weight, bias)
