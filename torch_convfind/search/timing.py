"""Times calls: on a GPU as launches queued behind a spin, over operands that are not in L2; on the CPU by the clock.

Nothing is captured in a CUDA graph, since a capture restricts what every other thread of the process may do.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import math
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from ..runtime.driver import describe_device

_T = TypeVar("_T")
Operands = Sequence[torch.Tensor]
Function = Callable[..., Any]

_MOST_SETS, _USUAL_CALLS = 32, 4
_GPU_SAMPLE_US, _BRIEF_GPU_SAMPLE_US, _CPU_SAMPLE_US = 4000, 400, 500
_SPIN_CYCLES_PER_US = 2000
_LONG_LEAD_US, _LONGEST_LEAD_US, _MOST_TRIES = 10e3, 100e3, 4
# Disturbances only add time, so a sample that is this far behind the fastest has met one.
_SPREAD_FACTOR, _SPREAD_EXTRA_US = 1.3, 1
# Processes take turns on a GPU in slices of about 2 ms. Anything much shorter that was interrupted stands out.
_SLICE_US, _WITHIN_A_SLICE_US, _TICKS, _TICK_US = 2000, 1000, 24, 200
_MOST_CPU_WAIT = 0.1


class _Span(NamedTuple):
    device_us: float
    host_us: float
    was_ahead: bool  # all of it was queued before any of it ran


def _spin(us: float) -> None:
    torch.cuda._sleep(int(us * _SPIN_CYCLES_PER_US))


def _event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _queued(work: Callable[[], Any], lead_us: float, before: Callable[[], Any] = lambda: None) -> _Span:
    """The GPU spins for `lead_us` while the work is queued, which keeps the launches out of its time."""
    began = time.perf_counter()
    if lead_us:
        _spin(lead_us)
    before()
    start = _event()
    work()
    end = _event()
    was_ahead, host_us = not start.query(), (time.perf_counter() - began) * 1e6
    end.synchronize()
    return _Span(start.elapsed_time(end) * 1e3, host_us, was_ahead)


def rough_us(function: Function, operands: Operands, lead_us: float = 0) -> float:
    """The time of one call. On a GPU that includes its host time beyond `lead_us`."""
    if operands[0].is_cuda:
        return _queued(functools.partial(function, *operands), lead_us).device_us
    return _on_cpu(function, operands)[0]


def in_turn(runners: list[_T], lap: int) -> list[_T]:
    """Rivals take turns, so that drift treats all alike. Every other lap is reversed, because a GPU at its power limit
    makes each pay for what ran just before it.
    """
    return runners[::-1] if lap % 2 else runners


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def on_own_stream(device: torch.device) -> Iterator[None]:
    """So that what other threads launch does not come between the events."""
    stream = _stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        try:
            yield
        finally:
            stream.synchronize()


def is_shared(device: torch.device) -> bool:
    """Whether another process is taking turns on this GPU: it would hold up one of a row of equal spins."""
    with on_own_stream(device):
        events, queued_in_time = [_event()], []
        for _ in range(_TICKS):
            _spin(_TICK_US)
            events.append(_event())
            queued_in_time.append(not events[-2].query())
    ticks = [start.elapsed_time(end) * 1e3 for start, end in itertools.pairwise(events)]
    return max(itertools.compress(ticks, queued_in_time), default=0) > min(ticks) + 2 * _TICK_US


def _can_queue(device: torch.device) -> bool:
    """False while launches wait for the GPU, as they do under CUDA_LAUNCH_BLOCKING."""
    with on_own_stream(device):
        return _queued(functools.partial(_spin, 1), _WITHIN_A_SLICE_US).was_ahead


def _waited_us() -> float:
    """How long this thread has been ready to run while others had the processor, where the kernel tells."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e3
    except (OSError, IndexError, ValueError):
        return 0


def _on_cpu(function: Function, operands: Operands, repeats: int = 1) -> tuple[float, bool]:
    """The time of the fastest call, and whether it is free of other programs' turns on the processor."""
    began, before, fastest = time.perf_counter(), _waited_us(), math.inf
    for _ in range(repeats):
        start = time.perf_counter()
        function(*operands)
        fastest = min(fastest, (time.perf_counter() - start) * 1e6)
    waited, whole = _waited_us() - before, (time.perf_counter() - began) * 1e6
    if torch.get_num_threads() == 1:  # then the wait is all that was lost
        return min(fastest, max(1.0, whole - waited) / repeats) if waited else fastest, True
    return fastest, waited <= _MOST_CPU_WAIT * whole


class Sampler(ABC):
    """The microseconds a call of one function, sample by sample. Making one warms the function up."""

    times: list[float]

    @abstractmethod
    def take(self) -> None: ...

    @property
    @abstractmethod
    def time_us(self) -> float:
        """What the samples say, leaving out those that were disturbed."""

    @abstractmethod
    def is_sound(self, is_shared: Callable[[], bool]) -> bool:
        """Whether enough of them were undisturbed."""


class _CpuSampler(Sampler):
    def __init__(self, function: Function, operands: Operands) -> None:
        self._sample = functools.partial(
            _on_cpu, function, operands, 1 + int(_CPU_SAMPLE_US / rough_us(function, operands))
        )
        self._had_the_processor = False
        self.times = []

    def take(self) -> None:
        time_us, had_the_processor = self._sample()
        self._had_the_processor |= had_the_processor
        self.times.append(time_us)

    @property
    def time_us(self) -> float:
        return min(self.times)

    def is_sound(self, is_shared: Callable[[], bool]) -> bool:
        return self._had_the_processor


class _GpuSampler(Sampler):
    def __init__(self, function: Function, sets: Sequence[Operands], flush: torch.Tensor | None, brief: bool) -> None:
        self._function, self._sets, self._flush, self._device = function, sets, flush, sets[0][0].device
        self._turns = itertools.cycle(sets)
        self._calls, self._lead_us, self._blocks = 1, 0.0, False
        self._suspect: set[int] = set()  # the samples during which another process may have had the GPU
        self._span()  # pays for what happens once on a stream
        one = self._span()
        most = _USUAL_CALLS if brief else max(_USUAL_CALLS, len(sets))
        self._calls = max(1, min(most, int((_BRIEF_GPU_SAMPLE_US if brief else _GPU_SAMPLE_US) / (one.device_us + 1))))
        self._lead_us = self._lead_for(self._span() if self._calls > 1 else one)
        self.times = []

    @staticmethod
    def _lead_for(span: _Span) -> float:
        return min(_LONGEST_LEAD_US, 1.25 * span.host_us + 50)

    def _span(self) -> _Span:
        # Outputs are held for a while, so that they rotate as the operands do.
        outputs: collections.deque[Any] = collections.deque(maxlen=len(self._sets) - 1)

        def call(count: int) -> None:
            for operands in itertools.islice(self._turns, count):
                outputs.append(self._function(*operands))

        with on_own_stream(self._device):
            if self._flush is not None:
                self._flush.sum()
            # An untimed call comes first, so that the timed ones all follow one of their own kind.
            untimed = int(self._flush is None and self._calls > 1)
            return _queued(functools.partial(call, self._calls), self._lead_us, functools.partial(call, untimed))

    def take(self) -> None:
        for _ in range(_MOST_TRIES):
            span, calls = self._span(), self._calls
            if span.was_ahead or self._blocks:
                break
            self._lead_us = min(_LONGEST_LEAD_US, 2 * max(self._lead_us, span.host_us))
            if self._lead_us > _LONG_LEAD_US:
                self._calls = max(1, calls // 4)
        else:  # it waits for the GPU or fills the launch queue, so its host time is part of it
            self._blocks, self._lead_us = True, 0
        if span.was_ahead:
            self._lead_us = min(self._lead_us, 2 * self._lead_for(span))
        self.times.append(span.device_us / calls)
        # A call that outlasts a turn is stretched alike in every sample, and the other process may be gone by the end.
        if min(self.times) > _SLICE_US and is_shared(self._device):
            self._suspect.add(len(self.times) - 1)

    @property
    def _near_fastest(self) -> dict[int, float]:
        limit = _SPREAD_FACTOR * min(self.times) + _SPREAD_EXTRA_US
        return {number: us for number, us in enumerate(self.times) if us <= limit}

    @property
    def time_us(self) -> float:
        return statistics.median(self._near_fastest.values())

    def is_sound(self, is_shared: Callable[[], bool]) -> bool:
        if len(self._near_fastest.keys() - self._suspect) < 2 or (self._blocks and not _can_queue(self._device)):
            return False
        return self.time_us * self._calls < _WITHIN_A_SLICE_US or not is_shared()


class Stopwatch:
    """Compares functions of the same operands. On a GPU, their device must be the current one.

    `make_operands` is called until the sets, with `output_bytes` each, cover four times the L2. If 32 sets do not,
    `flush` empties the L2 before each sample.
    """

    def __init__(self, make_operands: Callable[[], Operands], output_bytes: int, flush: bool = True) -> None:
        self._sets = [make_operands()]
        self._device = self._sets[0][0].device
        self._flush: torch.Tensor | None = None
        if self._device.type == "cuda":
            size = output_bytes + sum(tensor.nbytes for tensor in self._sets[0])
            l2 = describe_device(self._device).l2_bytes
            self._sets += [make_operands() for _ in range(min(_MOST_SETS - 1, 4 * l2 // size))]
            if flush and size * len(self._sets) < 2 * l2:
                self._flush = torch.zeros(l2 // 2, dtype=torch.float32, device=self._device)

    def sampler(self, function: Function, brief: bool = False) -> Sampler:
        """`brief` samples are less exact, but fit between the turns of another process on the GPU."""
        if self._device.type == "cuda":
            return _GpuSampler(function, self._sets, self._flush, brief)
        return _CpuSampler(function, self._sets[0])

    def compare(self, functions: Sequence[Function], samples: int = 5) -> list[float]:
        """The microseconds a call of each function."""
        samplers = [self.sampler(function) for function in functions]
        for lap in range(samples):
            for sampler in in_turn(samplers, lap):
                sampler.take()
        return [sampler.time_us for sampler in samplers]
