"""What the sm_90a solvers share: their requirements, and tensor maps of channels-last operands."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...core.device import Device
from ...core.plan import Address, Im2col, Params, TensorMap, ceil_div
from ...core.problem import VECTOR_BYTES, Problem
from ...core.symbols import remembered
from .phases import Phase, phases
from .requirements import unless_half_channels_last

ROW_BYTES = 128
BOX_BYTES = 64 * ROW_BYTES
STAGE_BARRIER_BYTES = 16
MOST_STAGES = 8
SHARED_BESIDE_L1 = 163 << 10  # copies narrower than 16 bytes pass through L1, which gets what shared memory leaves
# Rates fitted to an H100's times for every config on the benchmark's layers.
_TILE_ELEMENTS_PER_US, _LOADED_BYTES_PER_US, MEMORY_BYTES_PER_US = 49e3, 100e3, 3e6


def unless_dense_on_hopper(problem: Problem, device: Device, **also: bool) -> str | None:
    """`also` are the options of `unless_half_channels_last`. The maps here take slices and volumes."""
    if device.arch != 90:
        return "it needs a Hopper GPU (compute capability 9.0)"
    if problem.geometry.groups > 1:
        return "it takes no groups"
    vector = VECTOR_BYTES // problem.dtype.itemsize
    if problem.x.shape[1] % vector or problem.y.shape[1] % vector:
        return f"TMA needs channel counts divisible by {vector}"
    return unless_half_channels_last(problem, device, **also)


def run_of(problem: Problem) -> int:
    """The elements in a row of shared memory."""
    return ROW_BYTES // problem.dtype.itemsize


def dense_map(
    problem: Problem,
    buffer: str,
    sizes: tuple[int, ...],
    box: tuple[int, ...],
    walk: Im2col | None = None,
    pitch: int | None = None,
    row_bytes: int = ROW_BYTES,
) -> TensorMap:
    """`sizes` are innermost first. `box` leaves that axis out, of which it takes one run of `row_bytes`.

    `pitch` is the elements from one line along that axis to the next, if there is a gap between them.
    """
    item = problem.dtype.itemsize
    strides = tuple(itertools.accumulate(sizes[1:-1], operator.mul, initial=(pitch or sizes[0]) * item))
    rounds = problem.tf32 and buffer != problem.output
    return TensorMap(Address(buffer), problem.dtype, sizes, strides, (row_bytes // item, *box), row_bytes, walk, rounds)


def _image_map(problem: Problem, name: str, box: tuple[int, ...], walk: Im2col | None, row_bytes: int) -> TensorMap:
    view = problem.views.get(name, problem.output_view)
    n, c, *space = view.shape
    return dense_map(problem, name, (c, *space[::-1], n), box, walk, view.pitch, row_bytes)


def pixels_map(problem: Problem, name: str, pixels: int, row_bytes: int = ROW_BYTES) -> TensorMap:
    """An image as a matrix [pixel][channel], in boxes of a run of channels."""
    view = problem.views[name]
    c = view.shape[1]
    return dense_map(problem, name, (c, view.numel // c), (pixels,), None, view.pitch, row_bytes)


def patch_map(problem: Problem, name: str, *extent: int, row_bytes: int = ROW_BYTES) -> TensorMap:
    """An image, or the residual, in boxes of a run of channels and an `extent` of ([depth,] height, width)."""
    return _image_map(problem, name, (*extent[::-1], 1), None, row_bytes)


def filter_map(problem: Problem, filters: int, row_bytes: int = ROW_BYTES) -> TensorMap:
    """The weight as [filter][tap][channel], in boxes of a run of channels of one tap."""
    k, c, *taps = problem.w.shape
    return dense_map(problem, "w", (c, math.prod(taps), k), (1, filters), row_bytes=row_bytes)


def overlapped(*times: float) -> float:
    """The time of work that runs side by side: the longest, and a little more when another comes close."""
    return sum(time**4 for time in times) ** 0.25


def fits(tile: int, channels: int) -> bool:
    """Whether a tile is worth trying. One that is no multiple of 64 wide must leave under 32 columns empty."""
    if tile % 64 == 0:
        return tile < channels + 64
    return -channels % tile < 32 and (tile > 32 or channels <= 32)


def products_us(tile_m: int, tile_n: int) -> float:
    """Of one run of a tile's terms. Under 64 columns, the tensor cores wait for shared memory."""
    return tile_m * (max(tile_n, 32 + tile_n // 2) + 2) / 54e3


def step_us(tile_m: int, tile_n: int, stage_bytes: float) -> float:
    """An estimate, only for ordering configs, of one processor loading and multiplying one run of a tile's terms."""
    return overlapped(tile_m * tile_n / _TILE_ELEMENTS_PER_US, stage_bytes / _LOADED_BYTES_PER_US)


def memory_us(problem: Problem) -> float:
    return problem.dtype.itemsize * sum(view.numel for view in problem.views.values()) / MEMORY_BYTES_PER_US


def stages_that_fit(free_bytes: int, stage_bytes: int, most: int = MOST_STAGES) -> int:
    return min(most, free_bytes // (stage_bytes + STAGE_BARRIER_BYTES))


def as_volume(axes: Sequence[int], depth: int) -> tuple[int, ...]:
    return (depth, *axes)[-3:]


@dataclass(frozen=True)
class Walk:
    """How the pixels of one phase, which form a `grid` in each image, step over a source of the given `sizes`."""

    source: str
    sizes: tuple[int, ...]
    phases: tuple[Phase, ...]
    grid: tuple[int, ...]
    step: tuple[int, ...]
    lower: tuple[int, ...]
    reach: tuple[int, ...]
    is_strided: bool = False  # along W, where the source's `step` is one in backward-data all the same

    @property
    def upper(self) -> tuple[int, ...]:
        axes = zip(self.lower, self.grid, self.step, self.sizes, strict=True)
        return tuple(low + (count - 1) * step + 1 - size for low, count, step, size in axes)

    @property
    def is_pointwise(self) -> bool:
        """Whether it is just the source's pixels in order, which TMA loads faster as a plain matrix."""
        return not any(self.reach + self.lower + self.upper) and max(self.step) == 1

    @property
    def is_in_range(self) -> bool:
        """Whether TMA's im2col mode can hold its corners and offsets, whose axes share 16 bits."""
        values = 1 << 16 // len(self.grid)
        return max(self.reach) < values and all(-values <= 2 * corner < values for corner in self.lower + self.upper)

    @functools.cached_property
    def joined(self) -> Walk | None:
        """With lines so long that a tap along W is a shift along the numbered pixels, if it can be.

        The padding after one line is also that before the next, as far as both go.
        """
        (count, size, lower, reach) = (axes[-1] for axes in (self.grid, self.sizes, self.lower, self.reach))
        width = min(count + reach, max(count, size - lower, count + reach + lower))
        walk = replace(self, grid=(*self.grid[:-1], width))
        return walk if reach and len(self.phases) == 1 and not self.is_strided and walk.is_in_range else None

    def over(self, image: str, sizes: tuple[int, ...]) -> Walk:
        """The same grid, laid pixel for pixel over another image."""
        zeros = (0,) * len(sizes)
        return Walk(image, sizes, (), self.grid, (1,) * len(sizes), zeros, zeros)

    @property
    def params(self) -> Params:
        """`PixelWalk`."""
        return {"grid": as_volume(self.grid, 1), "lower": as_volume(self.lower, 0), "step": as_volume(self.step, 1)}

    def map(self, problem: Problem, pixels: int, row_bytes: int = ROW_BYTES) -> TensorMap:
        if self.is_pointwise:
            return pixels_map(problem, self.source, pixels, row_bytes)
        walk = Im2col(self.lower[::-1], self.upper[::-1], self.step[::-1], pixels)
        return _image_map(problem, self.source, (), walk, row_bytes)


@remembered(64)
def walk_of(problem: Problem) -> Walk:
    stride, listed = problem.geometry.stride, tuple(phases(problem))
    offsets = [tap.offsets for phase in listed for tap in phase.taps] or [(0,) * problem.rank]
    lower, highest = (tuple(map(extreme, zip(*offsets, strict=True))) for extreme in (min, max))
    if problem.direction == "bwd_data":
        source, step, grid = "y", (1,) * problem.rank, tuple(map(ceil_div, problem.x.shape[2:], stride))
    else:
        source, step, grid = "x", stride, problem.y.shape[2:]
    reach = tuple(map(operator.sub, highest, lower))
    return Walk(source, problem.views[source].shape[2:], listed, grid, step, lower, reach, stride[-1] > 1)
