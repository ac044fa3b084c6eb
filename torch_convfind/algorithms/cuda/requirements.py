"""Reasons to decline that the tuned GPU solvers share."""

from __future__ import annotations

import torch

from ...core.device import Device
from ...core.problem import Problem


def unless_half_channels_last(
    problem: Problem, device: Device, or_tf32: bool = False, or_planes: bool = False
) -> str | None:
    """Declines all but 2-D, 16-bit, aligned channels-last problems on a GPU with tensor cores.

    With `or_planes`, `x` and `y` may be contiguous instead.
    """
    if device.type != "cuda" or device.arch < 80:
        return "it needs a GPU of compute capability 8.0 or later"
    if problem.dtype not in (torch.bfloat16, torch.float16) and not (or_tf32 and problem.tf32):
        return "it takes only bf16 and fp16" + or_tf32 * ", and fp32 where torch's flags allow TF32"
    if problem.rank != 2:
        return "it takes no 3-D convolutions"
    images = all(view.is_channels_last or (or_planes and view.is_contiguous) for view in (problem.x, problem.y))
    if not (problem.aligned and problem.w.is_channels_last and images):
        return "it takes only aligned channels-last operands"
    if max(view.numel for view in problem.views.values()) >= 1 << 31:
        return "it takes no tensor of 2^31 elements or more"
    return None
