"""A plan that copies weights into another type, and between contiguous and channels-last memory, on the GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...core.plan import Address, Constants, Kernel, Launch, Params, Plan, ceil_div
from ...core.problem import Operand

THREADS, TILE_ELEMENTS, VECTOR = 128, 4096, 8
MOST = 31
"""Weights in a launch: the launcher takes 64 buffers."""
_TYPES = {torch.float32, torch.bfloat16, torch.float16}


class Pair(NamedTuple):
    source: Operand
    result: Operand


def applies(source: Operand, result: Operand) -> bool:
    shape, is_dense = source.view.shape, "strided" not in (source.view.layout, result.view.layout)
    is_small = 0 < math.prod(shape) < 1 << 31 and math.prod(shape[2:]) <= TILE_ELEMENTS
    return is_dense and is_small and _TYPES.issuperset((source.dtype, result.dtype))


def copy_weights(pairs: Sequence[Pair], sources: Sequence[str], results: Sequence[str]) -> Plan:
    """Between the buffers of those names. Every pair has the same two types."""
    weights, blocks = list[Params](), 0
    for ((old, _), (new, _)), source, result in zip(pairs, sources, results, strict=True):
        turns = old.significant_strides != new.significant_strides
        filters, channels, taps = (*old.shape[:2], math.prod(old.shape[2:])) if turns else (1, old.numel, 1)
        unit = VECTOR if channels % VECTOR == 0 and taps * VECTOR <= TILE_ELEMENTS else 1
        chunks = ceil_div(channels // unit, TILE_ELEMENTS // (taps * unit))
        sizes = {"channels": channels, "taps": taps, "chunk": (chunk := unit * ceil_div(channels // unit, chunks))}
        sizes |= {"chunks": ceil_div(channels, chunk), "to_channels_last": int(new.is_channels_last)}
        weights.append({"source": Address(source), "result": Address(result), "first_block": blocks, **sizes})
        blocks += filters * sizes["chunks"]
    room, (source_type, result_type) = MOST if len(pairs) > 1 else 1, (operand.dtype for operand in pairs[0])
    unused: Params = dict.fromkeys(weights[0], 0) | {"source": None, "result": None}
    params: Params = {"weights": (*weights, *[unused] * (room - len(pairs))), "count": len(pairs)}
    constants: Constants = {"InT": source_type, "OutT": result_type, "WEIGHTS": room, "TILE_ELEMENTS": TILE_ELEMENTS}
    constants |= {"THREADS": THREADS, "VECTOR": VECTOR}
    kernel = Kernel("copy_weights", "passes/copy_weights.cuh", "CopyWeights", constants, THREADS)
    return Plan((Launch(kernel, (blocks,), params, TILE_ELEMENTS * source_type.itemsize, dependent=True),))
