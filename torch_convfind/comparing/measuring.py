"""The time, memory and results of a step."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

Step = Callable[[], Any]
_LOG_LEVEL = "KINETO_LOG_LEVEL"


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seconds_each(step: Step, device: torch.device, repeats: int = 1) -> float:
    """The host runs ahead of the device from step to step, as it does in a loop."""
    wait(device)
    began = time.perf_counter()
    for _ in range(repeats):
        step()
    wait(device)
    return (time.perf_counter() - began) / repeats


@contextlib.contextmanager
def quiet_profiler() -> Iterator[None]:
    """It would print two lines for each use. It reads its level once, when the process first uses it."""
    with contextlib.ExitStack() as stack:
        if _LOG_LEVEL not in os.environ:
            os.environ[_LOG_LEVEL] = "6"
            stack.callback(os.environ.pop, _LOG_LEVEL, None)
        yield


def peak_bytes(step: Step, device: torch.device) -> int:
    """The most that torch's allocator holds during the step, beyond what it held before."""
    if device.type == "cuda":
        held = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        step()
        return torch.cuda.max_memory_allocated(device) - held
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate((e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())), initial=0))


def numbers_in(value: object) -> Iterator[Tensor]:
    """Copies, on the CPU, of the floating-point tensors, arrays and numbers in what a step returns."""
    numpy = sys.modules.get("numpy")
    if isinstance(value, float) or (numpy and isinstance(value, numpy.ndarray) and value.dtype.kind in "fc"):
        value = torch.tensor(value, dtype=torch.float64) if isinstance(value, float) else torch.tensor(value.copy())
    if isinstance(value, Tensor):
        if value.is_floating_point() or value.is_complex():
            yield value.detach().to_dense().to("cpu", copy=True)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from numbers_in(item)
    elif is_dataclass(value):
        yield from numbers_in([getattr(value, field.name, None) for field in fields(value)])


def relative_error(ours: Sequence[Tensor], stocks: Sequence[Tensor], centre: complex = 0) -> float | None:
    """The norm of the difference, over that of stock's less `centre`. Infinite if shapes, or Infs and NaNs, differ."""
    if [one.shape for one in ours] != [one.shape for one in stocks]:
        return math.inf
    if not stocks:
        return None
    difference = size = 0.0
    for pair in zip(ours, stocks, strict=True):
        for one, other in zip(*map(wide_pieces, pair), strict=True):
            if not math.isfinite(apart := float((one - other).norm())):
                if not torch.equal(finite := other.isfinite(), one.isfinite()):
                    return math.inf
                one, other = one[finite], other[finite]
                apart = float((one - other).norm())
            difference, size = math.hypot(difference, apart), math.hypot(size, (other - centre).norm())
    return difference / size if size else math.inf if difference else 0.0


def wide_pieces(tensor: Tensor) -> Iterator[Tensor]:
    """In double precision, and small enough to stay in the cache."""
    return (piece.to(torch.promote_types(piece.dtype, torch.float64)) for piece in tensor.flatten().split(1 << 16))
