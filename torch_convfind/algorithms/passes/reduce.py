"""Plans that finish a split reduction in a fixed order."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ...core.plan import Address, Constants, Int64, Kernel, Launch, Params, Plan, ceil_div
from ...core.problem import DTYPE_NAMES, Problem
from .. import epilogue, fp8
from ..epilogue import PARTIAL_STATISTICS

PARTIALS = "partials"
THREADS = 256


def slices_for(parts: int, most: int = 16) -> int:
    """How many threads share one sum, so that each has only a few loads to wait for."""
    return min(most, 1 << ((parts - 1) // 8).bit_length())


def sum_partials(
    dtype: torch.dtype,
    parts: int,
    sizes: Sequence[int],
    strides: Sequence[int],
    limits: Sequence[int] | None = None,
    out: str = "w",
    slices: int = 0,
) -> Plan:
    """Declares the scratch `PARTIALS`, `parts` dense fp32 (for fp64, fp64) arrays of shape `sizes`, and sums it.

    Each total goes to `out` at the given element `strides`. Entries at or past `limits` are padding, never read.
    """
    count, slices = math.prod(sizes), slices or slices_for(parts)
    lanes, item = THREADS // slices, max(4, dtype.itemsize)
    wide = max(count, sum(size * stride for size, stride in zip(sizes, strides, strict=True))) >= 1 << 31
    constants: Constants = {"T": dtype, "RANK": len(sizes), "LANES": lanes, "SLICES": slices, "WIDE_INDICES": wide}
    kernel = Kernel(f"sum_partials_{DTYPE_NAMES[dtype]}", "passes/reduce.cuh", "SumPartials", constants, THREADS)
    params: Params = {
        "partials": Address(PARTIALS),
        "out": Address(out),
        "count": Int64(count),
        "parts": parts,
        "sizes": tuple(map(Int64, sizes)),
        "limits": tuple(map(Int64, limits or sizes)),
        "strides": tuple(map(Int64, strides)),
    }
    launch = Launch(kernel, (ceil_div(count, lanes),), params, THREADS * item, dependent=True)
    return Plan((launch,), {PARTIALS: parts * count * item})


def finish_image(problem: Problem, parts: int) -> Plan:
    """Declares `PARTIALS`, `parts` fp32 copies of a channels-last output, and sums them through the epilogue."""
    pairs, name = problem.output_view.numel // 2, f"finish_image_{DTYPE_NAMES[problem.dtype]}"
    kernel = Kernel(
        name, "passes/reduce.cuh", "FinishImage", epilogue.constants(problem) | {"FP8": problem.fp8}, THREADS
    )
    params: Params = {
        "partials": Address(PARTIALS),
        "out": Address(problem.output),
        "pairs": pairs,
        "channels": problem.output_view.shape[1],
        "pitch": problem.output_view.pitch,
        "parts": parts,
        "epilogue": epilogue.params(problem),
        "scales": fp8.scales_params(problem.fp8),
    }
    return Plan((Launch(kernel, (ceil_div(pairs, THREADS),), params, dependent=True),), {PARTIALS: 8 * pairs * parts})


def welford_bytes(dtype: torch.dtype, channels: int = 1) -> int:
    """The size of a `Welford` of csrc/cuda/common/welford.cuh."""
    return (1 + 2 * channels) * dtype.itemsize


def finish_statistics(problem: Problem, parts: int) -> Plan:
    """`merge_statistics` for an epilogue. The plan is empty if the problem asks for no statistics."""
    if not problem.has("statistics"):
        return Plan(())
    return merge_statistics(problem.output_view.shape[1], torch.float32, parts)


def merge_statistics(channels: int, dtype: torch.dtype, parts: int, samples: int = 1) -> Plan:
    """Declares a scratch of `Welford<dtype>[samples][parts][channels]` for a kernel, and makes `statistics` of it."""
    lanes = 8
    constants: Constants = {"T": dtype, "LANES": lanes, "SLICES": THREADS // lanes}
    kernel = Kernel("finish_statistics", "passes/reduce.cuh", "FinishStatistics", constants, THREADS)
    params: Params = {
        "partials": Address(PARTIAL_STATISTICS),
        "statistics": Address("statistics"),
        "parts": parts,
        "channels": channels,
    }
    launch = Launch(
        kernel, (ceil_div(channels, lanes), samples), params, THREADS * welford_bytes(dtype), dependent=True
    )
    return Plan((launch,), {PARTIAL_STATISTICS: samples * parts * channels * welford_bytes(dtype)})
