"""Times calls on a GPU as CUDA graph replays. Unlike Find, a benchmark has the process to itself, and may capture."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_convfind.search import timing

_CALLS_PER_GRAPH = 4


class Stopwatch(timing.Stopwatch):
    def __init__(self, make_operands: Callable[[], timing.Operands], output_bytes: int) -> None:
        super().__init__(make_operands, output_bytes, flush=False)

    def compare(self, functions: Sequence[timing.Function], samples: int = 5) -> list[float]:
        """The median microseconds a call of each function."""
        if self._device.type != "cuda":
            return super().compare(functions, samples)
        calls, pool = self._sets * max(1, _CALLS_PER_GRAPH // len(self._sets)), torch.cuda.graph_pool_handle()
        graphs = list(enumerate(_captured(function, calls, pool) for function in functions))
        times: list[list[float]] = [[] for _ in graphs]
        for lap in range(samples + 1):
            for number, graph in timing.in_turn(graphs, lap):
                times[number].append(_replay_us(graph) / len(calls))
        return [statistics.median(own[1:]) for own in times]


def _captured(function: timing.Function, calls: Sequence[timing.Operands], pool: Any) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with timing.on_own_stream(calls[0][0].device):
        function(*calls[0])
        torch.cuda.current_stream().synchronize()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            outputs = [function(*operands) for operands in calls]  # all alive at once, so that none is reused
        finally:
            graph.capture_end()
    del outputs
    return graph


def _replay_us(graph: torch.cuda.CUDAGraph) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # keeps the GPU busy while the timed replay is being launched
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3
