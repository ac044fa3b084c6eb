"""Times calls: on a GPU as graph replays over operands that are not in L2, on the CPU by the clock."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

_T = TypeVar("_T")
Operands = Sequence[torch.Tensor]
Function = Callable[..., Any]
Sampler = Callable[[], float]

_MOST_SETS = 32
_CALLS_PER_GRAPH = 4
_CPU_SAMPLE_US = 500
_LONGEST_SPIN_US, _SPIN_CYCLES_PER_US = 5000, 2500


def rough_us(function: Function, operands: Operands) -> float:
    """The time of one call, host time included."""
    if not operands[0].is_cuda:
        began = time.perf_counter()
        function(*operands)
        return (time.perf_counter() - began) * 1e6
    return _between_events(functools.partial(function, *operands))


def in_turn(runners: list[_T], lap: int) -> list[_T]:
    """Rivals take turns, so that drift treats all alike. Every other lap is reversed, because a GPU at its power limit
    makes each pay for what ran just before it.
    """
    return runners[::-1] if lap % 2 else runners


def _between_events(work: Callable[[], Any]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Stopwatch:
    """Compares functions of the same operands. On a GPU, their device must be the current one.

    `make_operands` is called until the sets, with `output_bytes` each, cover four times the L2. If 32 sets do not,
    `flush` empties the L2 before each replay.
    """

    def __init__(self, make_operands: Callable[[], Operands], output_bytes: int, flush: bool = True) -> None:
        self._sets = [make_operands()]
        self._device = self._sets[0][0].device
        self._flush: torch.Tensor | None = None
        if self._device.type == "cuda":
            size = output_bytes + sum(tensor.nbytes for tensor in self._sets[0])
            l2 = torch.cuda.get_device_properties(self._device).L2_cache_size
            self._sets += [make_operands() for _ in range(min(_MOST_SETS - 1, 4 * l2 // size))]
            if flush and size * len(self._sets) < 2 * l2:
                self._flush = torch.zeros(l2 // 2, dtype=torch.float32, device=self._device)

    def compare(self, functions: Sequence[Function], samples: int = 5, graphs: bool = True) -> list[float]:
        """The median microseconds a call of each function."""
        samplers = list(enumerate(map(self.sampler_maker(graphs), functions)))
        times: list[list[float]] = [[] for _ in samplers]
        for lap in range(samples + 1):
            for number, sample in in_turn(samplers, lap):
                times[number].append(sample())
        return [statistics.median(own[1:]) for own in times]

    def sampler_maker(self, graphs: bool = True) -> Callable[[Function], Sampler]:
        """Turns functions into ones that each take a sample, of which the first is a warm-up.

        A failed capture leaves torch's allocator and generator unusable, so code that might not be capturable must be
        timed without `graphs`, and so must its rivals.
        """
        if self._device.type != "cuda":
            return self._repeater
        return functools.partial(self._replayer, pool=torch.cuda.graph_pool_handle()) if graphs else self._queuer

    @property
    def _calls(self) -> list[Operands]:
        return self._sets * max(1, _CALLS_PER_GRAPH // len(self._sets))

    def _queuer(self, function: Function) -> Sampler:
        calls, host_us = self._calls, 0.0

        def work() -> None:
            nonlocal host_us
            began = time.perf_counter()
            outputs = [function(*operands) for operands in calls]
            host_us = (time.perf_counter() - began) * 1e6
            del outputs

        def sample() -> float:
            if self._flush is not None:
                self._flush.sum()
            # The GPU spins while the calls are queued, which keeps launch time out of the figure as a graph does.
            torch.cuda._sleep(int(min(host_us, _LONGEST_SPIN_US) * _SPIN_CYCLES_PER_US))
            return _between_events(work) / len(calls)

        return sample

    def _repeater(self, function: Function) -> Sampler:
        repeats = 1 + int(_CPU_SAMPLE_US / rough_us(function, self._sets[0]))
        return lambda: min(rough_us(function, self._sets[0]) for _ in range(repeats))

    def _replayer(self, function: Function, pool: Any) -> Sampler:
        calls = self._calls
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream(self._device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function(*calls[0])
            stream.synchronize()
            # Other threads, such as a data loader's, may go on using CUDA meanwhile.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                outputs = [function(*operands) for operands in calls]  # all alive at once, so that none is reused
            finally:
                graph.capture_end()
        del outputs

        def sample() -> float:
            if self._flush is not None:
                self._flush.sum()
            else:
                graph.replay()  # keeps the GPU busy while the timed replay is being launched
            return _between_events(graph.replay) / len(calls)

        return sample
