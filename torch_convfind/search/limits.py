"""What Find will not attempt, and how it knows that memory is short."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path

import torch

from ..core.problem import Problem
from .reference import CHUNK_ELEMENTS

OUT_OF_MEMORY = "it ran out of memory"
"""The reason for a rejection that says nothing about the candidate, and is never stored."""

_MOST_FLOPS = {"cpu": 2e12, "cuda": 2e14}
_MOST_TAPS = 1 << 16
_ALLOCATION_FAILURE = re.compile("can't allocate memory|not enough memory|out of memory|ALLOC(ATION)?_FAILED|bad_alloc")


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator and NVIDIA's libraries report it as a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and bool(_ALLOCATION_FAILURE.search(str(error)))
    )


def failed_allocations(where: torch.device) -> int:
    """How often torch has refused memory. Stock hides that, by going on to an algorithm that needs less."""
    try:
        return torch.cuda.memory_stats_as_nested_dict(where).get("num_ooms", 0) if where.type == "cuda" else 0
    except RuntimeError:  # a pluggable allocator keeps no statistics
        return 0


def bytes_to_check(problem: Problem) -> int:
    """About what the check holds at once: each operand twice, the reference, and a few chunks in float64."""
    operands = (problem.inputs | problem.outputs).values()
    chunk = min(problem.x.numel + problem.y.numel, 2 * CHUNK_ELEMENTS)
    copies = sum(2 * max(view.span, view.numel) * dtype.itemsize for view, dtype in operands)
    return copies + 8 * (problem.output_view.numel + 2 * chunk)


def total_memory(where: torch.device) -> int:
    if where.type == "cuda":
        return torch.cuda.get_device_properties(where).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def require_memory(size: int, where: torch.device) -> None:
    """A GPU refuses an allocation that is too large. Linux grants it, and kills the process that fills it."""
    if where.type == "cpu" and size > 64 << 20:
        free = re.search(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text())
        if free and size > int(free[1]) << 10:
            raise torch.OutOfMemoryError(f"{size / 2**30:.1f} GiB are needed, and {int(free[1]) / 2**20:.1f} are free")


def too_large(problem: Problem, where: torch.device) -> str | None:
    """Why Find could never finish this problem on this device, if it could not."""
    if (needed := bytes_to_check(problem)) > (total := total_memory(where)):
        return f"checking it takes {needed / 2**30:,.0f} GiB, and the device has {total / 2**30:,.0f}"
    if problem.flops > (most := _MOST_FLOPS[where.type]):
        return f"one run takes {problem.flops:.1e} operations, and the limit on this device is {most:.0e}"
    if (taps := math.prod(problem.w.shape[2:])) > _MOST_TAPS:
        return f"its filter has {taps:,} taps, and the limit is {_MOST_TAPS:,}"
    return None
