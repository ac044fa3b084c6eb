"""A rough model of each built-in solver's time on an H100 or H200, which decides how much of it is worth tuning."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from ..algorithms import registry
from ..algorithms.adapters.transposed import MIRROR
from ..algorithms.cuda.hopper import MEMORY_BYTES_PER_US, overlapped
from ..core.device import Device
from ..core.plan import ceil_div
from ..core.problem import Direction, Problem

LATENCY_US = 7.0
"""Under it, times are mostly latency, which the model does not know. Stock's is often the shorter."""
_LAUNCH_US = 2.5
# A solver's expected time over the least. No measured winner was beyond the second, and few were beyond the first.
_CLOSE, _HOPELESS = 1.35, 2.2
_CONFIGS = 3  # of a close solver
_GENERAL = ("aten_pointwise", "direct", "im2col_gemm")


class Rates(NamedTuple):
    """What is known of a solver's speed whatever the layer."""

    flops: float  # in 16 bits, a microsecond and processor
    outputs: int = 1  # the channels that it pads its tiles to
    sources: int = 1
    gain: float = 1.0  # over stock, which it reached on nearly every layer that it was preferred for
    reads_planes: bool = False
    has_statistics: bool = True


_DEPTHWISE = Rates(math.inf, gain=1.3, reads_planes=True)  # they stay in the order of the registry
RATES = {
    "depthwise_volume": _DEPTHWISE._replace(has_statistics=False),
    "depthwise_toeplitz": _DEPTHWISE,
    "depthwise_planes": _DEPTHWISE,
    "depthwise_rows": _DEPTHWISE._replace(reads_planes=False),
    "thin": Rates(2.7e6, 8, gain=1.5, reads_planes=True),
    "grouped": Rates(2.7e6, 8, gain=1.2, reads_planes=True),
    "planar_sm90": Rates(4.6e6, 64, 32, reads_planes=True, has_statistics=False),
    "igemm_planar": Rates(2.0e6, 16, 8, reads_planes=True, has_statistics=False),
    "sweep_sm90": Rates(5.6e6, 16, 16, gain=1.3),
    "halo_sm90": Rates(5.8e6, 64, 16, gain=1.1),
    "igemm_sm90": Rates(6.4e6, 32, 16),
    "igemm_sm80": Rates(1.6e6, 16, 8, gain=1.2, has_statistics=False),
}
JUDGED = {*RATES, *_GENERAL}


class Layer(NamedTuple):
    """A problem as its kernels see it, which is never transposed. Channels are those of one group."""

    problem: Problem
    direction: Direction
    c: int
    k: int
    taps: int
    strides: int
    pixels: int  # N * P * Q
    is_planar: bool

    @classmethod
    def of(cls, problem: Problem) -> Layer:
        g, (k, c, *taps) = problem.geometry, problem.w.shape
        direction, y = (MIRROR[problem.direction], problem.x) if g.transposed else (problem.direction, problem.y)
        sizes = c, k // g.groups, math.prod(taps), math.prod(g.stride), y.numel // k
        return cls(problem, direction, *sizes, problem.x.pitch is None or problem.y.pitch is None)

    @property
    def kind(self) -> tuple[object, ...]:
        """Layers of different kinds say nothing about each other."""
        problem = self.problem
        return self.direction, problem.dtype.itemsize, self.is_planar, self.taps == 1, problem.is_relay

    @property
    def place(self) -> tuple[float, ...]:
        """Like layers lie near each other."""
        sizes = self.c, self.k, self.taps, self.strides**2, math.sqrt(self.pixels * self.problem.geometry.groups)
        is_ragged = self.is_planar and math.prod(self.problem.y.shape[2:]) % 8 > 0
        return *map(math.log2, sizes), 2.0 * is_ragged, 1.0 * bool(self.problem.epilogue)

    @property
    def is_a_product(self) -> bool:
        """Whether stock multiplies the tensors as the matrices that they are, which leaves nothing to gain."""
        if self.taps > 1 or self.strides > 1 or self.c % 8 or self.k % 8 or self.problem.geometry.groups > 1:
            return False
        if self.is_planar:
            is_aligned = math.prod(self.problem.y.shape[2:]) % 8 == 0
            return is_aligned and self.direction != "bwd_weights" and self.problem.dtype.itemsize == 2
        return self.direction == "bwd_weights" and not (self.problem.x.is_slice or self.problem.y.is_slice)

    @property
    def is_dear_for_stock(self) -> bool:
        """Whether stock is slow on it even where it is small, as it was on every such layer that was measured."""
        if self.c == 1 and self.is_planar and self.problem.geometry.groups > 1:
            return self.problem.flops >= 1.5e7  # 10 us at the median rate of its kernel for these
        is_narrow = min(self.c, self.k) <= 32
        return self.taps > 1 and self.problem.flops >= 1e8 and (is_narrow or self.direction == "fwd")

    def pass_us(self, *names: str) -> float:
        """Of a kernel that moves these operands."""
        problem = self.problem
        elements = sum(problem.views[name].numel for name in names)
        return _LAUNCH_US + elements * problem.dtype.itemsize / MEMORY_BYTES_PER_US


def _padded(count: int, unit: int) -> float:
    return ceil_div(count, unit) * unit / count


def convolution_us(name: str, layer: Layer, device: Device) -> float:
    """With the copies that the solver needs, and without any epilogue."""
    problem, rates = layer.problem, RATES[name]
    outputs, sources = (layer.c, layer.k) if layer.direction == "bwd_data" else (layer.k, layer.c)
    waste = _padded(outputs, rates.outputs) * _padded(sources, rates.sources) * problem.dtype.itemsize / 2
    height, width = (1, *problem.y.shape[2:])[-2:]
    if name == "halo_sm90":
        waste *= _padded(height, 4 if height > 8 else 8) * _padded(width, 8)
    elif name == "igemm_sm90":
        waste *= 1 + 40 / min(outputs, 256)  # a narrow tile waits for its loads
    elif name == "sweep_sm90":
        # Its filter stays in shared memory, so many sources leave room for only a narrow tile.
        waste *= (1.3 + (outputs <= 32) / 2) if height == 1 else 1 + max(0, sources - 128) / 768
    products_us = problem.flops * waste / (rates.flops * device.processors)
    time_us = _LAUNCH_US + overlapped(products_us, layer.pass_us("x", "w", "y") - _LAUNCH_US)
    if layer.is_planar and not rates.reads_planes:
        time_us += layer.pass_us("x", "x") + layer.pass_us("y", "y")
    if name == "thin" and problem.rank == 3 and problem.w.shape[2] > 1:  # it folds the depth into channels
        time_us += layer.pass_us(*("y" if layer.direction == "bwd_data" else "x") * 3 * (problem.w.shape[2] - 1))
    return time_us


def passes_us(name: str, layer: Layer) -> float:
    """Of the work that the solver's kernel leaves to passes, beyond what it would cost there."""
    problem, solver, output = layer.problem, registry.get_solver(name), layer.problem.output
    solver = getattr(solver, "solver", solver)
    lacks = (
        problem.is_relay and not solver.relays,
        problem.is_per_sample and not solver.per_sample,
        problem.has("statistics") and not RATES[name].has_statistics,
    )
    moved = [] if solver.slices else [key for key in "xy" if problem.views[key].is_slice]
    moved += [output] * (problem.is_pixelwise and not solver.pixelwise) + ["x"] * bool(
        problem.frames and not solver.joins
    )
    return sum(lacks) * layer.pass_us(output) + sum(layer.pass_us(key, key) for key in moved)


def _suits(name: str, problem: Problem) -> bool:
    """A Toeplitz product needs eight rows or images at a time."""
    return name != "depthwise_toeplitz" or problem.x.shape[0] * math.prod(problem.x.shape[2:-1]) >= 8


def rated(problem: Problem, device: Device, names: Iterable[str]) -> list[str]:
    """Those of the solvers that the model knows, and that suit and take the problem."""
    known = (name for name in names if name in RATES and _suits(name, problem))
    return [name for name in known if registry.declines(name, problem, device) is None]


def knows(device: Device) -> bool:
    return device.type == "cuda" and device.is_measured


def allowances(problem: Problem, device: Device, names: Collection[str], has_tips: bool) -> dict[str, int]:
    """How many configs of each are worth timing against the others. A solver that is left out is not judged.

    If it `has_tips`, the winners at a like size are timed too.
    """
    if not knows(device):
        return {}
    layer = Layer.of(problem)
    times = {one: convolution_us(one, layer, device) + passes_us(one, layer) for one in rated(problem, device, names)}
    least_us = min(times.values(), default=0)
    close, far = (1, 0) if has_tips else (_CONFIGS, 1)
    counts = {
        name: close if us <= _CLOSE * least_us else far * (us <= _HOPELESS * least_us) for name, us in times.items()
    }
    if {"igemm_sm80", "igemm_sm90"} <= counts.keys():  # the same algorithm with older instructions
        counts["igemm_sm80"] = min(counts["igemm_sm80"], int(not counts["igemm_sm90"]))
    if has_tips or (counts.get("igemm_sm90") == close and problem.dtype.itemsize == 2 and not layer.is_planar):
        counts |= {name: 0 for name in _GENERAL if name in names}
    return counts
