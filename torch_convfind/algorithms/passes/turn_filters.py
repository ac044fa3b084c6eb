"""A plan that copies a weight between contiguous and channels-last memory, and into another type, on the GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ...core.plan import Address, Constants, Kernel, Launch, Params, Plan, ceil_div

THREADS, TILE_ELEMENTS = 256, 1152
_TYPES = {torch.float32, torch.bfloat16, torch.float16}


def applies(shape: Sequence[int], *dtypes: torch.dtype) -> bool:
    return _TYPES.issuperset(dtypes) and 0 < math.prod(shape) < 1 << 31 and math.prod(shape[2:]) <= TILE_ELEMENTS


def turn_filters(shape: Sequence[int], source: torch.dtype, result: torch.dtype, to_channels_last: bool) -> Plan:
    """From the buffer `source` to the buffer `result`."""
    filters, channels, taps = shape[0], shape[1], math.prod(shape[2:])
    chunk = min(channels, TILE_ELEMENTS // taps)
    chunks = ceil_div(channels, chunk)
    constants: Constants = {"InT": source, "OutT": result, "TO_CHANNELS_LAST": to_channels_last}
    params: Params = {
        "source": Address("source"),
        "result": Address("result"),
        "channels": channels,
        "taps": taps,
        "chunk": chunk,
        "chunks": chunks,
    }
    kernel = Kernel("turn_filters", "passes/turn_filters.cuh", "TurnFilters", constants, THREADS)
    return Plan((Launch(kernel, (filters * chunks,), params, 4 * chunk * taps, dependent=True),))
