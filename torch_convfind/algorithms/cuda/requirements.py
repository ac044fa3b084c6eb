"""Reasons to decline that the tuned GPU solvers share."""

from __future__ import annotations

import torch

from ...core.device import Device
from ...core.problem import Problem


def unless_half_channels_last(problem: Problem, device: Device, or_tf32: bool = False) -> str | None:
    """Declines all but 2-D, 16-bit, aligned channels-last problems on a GPU with tensor cores."""
    if device.type != "cuda" or device.arch < 80:
        return "it needs a GPU of compute capability 8.0 or later"
    if problem.dtype not in (torch.bfloat16, torch.float16) and not (or_tf32 and problem.tf32):
        return "it takes only bf16 and fp16" + or_tf32 * ", and fp32 where torch's flags allow TF32"
    if problem.rank != 2:
        return "it takes no 3-D convolutions"
    if not problem.aligned or not all(view.is_channels_last for view in problem.views.values()):
        return "it takes only aligned channels-last operands"
    if max(view.numel for view in problem.views.values()) >= 1 << 31:
        return "it takes no tensor of 2^31 elements or more"
    return None
