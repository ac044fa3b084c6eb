"""Convolution modules for models that are built by hand."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.functional import conv2d


class Conv2d(torch.nn.Conv2d):
    """`torch.nn.Conv2d`, with the same arguments and `state_dict`, through the Find cache."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.padding_mode == "zeros":
            return conv2d(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        input = F.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
        return conv2d(input, weight, bias, self.stride, 0, self.dilation, self.groups)
