"""A plan that copies a tensor from one layout to another on the GPU."""

from __future__ import annotations

import torch

from ...core.plan import Address, Constants, Int64, Kernel, Launch, Params, Plan, ceil_div
from ...core.problem import DTYPE_NAMES
from ...core.view import View

_TILE = 64


def _channels_inner(view: View) -> bool:
    return view.shape[1] > 1 and view.strides[1] == 1


def transpose(dtype: torch.dtype, source: str, source_view: View, target: str, target_view: View) -> Plan:
    _, channels, depth, height, width = source_view.with_rank(3).shape
    pixels = source_view.numel // channels
    constants: Constants = {
        "T": dtype,
        "FROM_CHANNELS_INNER": _channels_inner(source_view),
        "TO_CHANNELS_INNER": _channels_inner(target_view),
    }
    params: Params = {
        "from": Address(source),
        "to": Address(target),
        "from_strides": tuple(map(Int64, source_view.with_rank(3).strides)),
        "to_strides": tuple(map(Int64, target_view.with_rank(3).strides)),
        "pixels": Int64(pixels),
        "channels": channels,
        "depth": depth,
        "height": height,
        "width": width,
    }
    kernel = Kernel(f"transpose_{DTYPE_NAMES[dtype]}", "passes/transpose.cuh", "Transpose", constants, 256)
    grid = ceil_div(pixels, _TILE) * ceil_div(channels, _TILE)
    return Plan((Launch(kernel, (grid,), params, _TILE * (16 + (_TILE + 2) * dtype.itemsize)),))
