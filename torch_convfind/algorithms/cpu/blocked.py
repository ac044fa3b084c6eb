"""The host side of csrc/cpu/blocked: what its kernels take, and how a problem is cut up for them.

Boxes, blocks of source channels and parts fix the order of every sum, so they never depend on the number of threads.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ...core.device import Device
from ...core.plan import Address, Int64, NativeCall, Params, Plan, ceil_div
from ...core.problem import DIRECTIONS, DTYPE_NAMES, Problem
from ...core.view import View
from .. import epilogue

LANES, WIDE_LANES = 8, 16  # of AVX2, whose plans serve the narrower builds too, and of AVX-512
TASKS = 16  # that backward-weights is cut into where that costs little, so that many cores have work
MOST_STAGED_BYTES = 16 << 20


def declines(problem: Problem, device: Device) -> str | None:
    if device.type != "cpu":
        return "it runs only on the CPU"
    if problem.rank != 2:
        return "it takes no 3-D convolutions"
    g = problem.geometry
    extents = [size + 2 * pad for size, pad in zip(problem.x.shape[2:], g.padding, strict=True)]
    if max(problem.x.shape[0], problem.w.numel, *extents, *g.stride, *g.dilation) >= 1 << 24:
        return "it takes no batch, filter or padded axis of 2^24 elements or more"
    if problem.has("statistics") and problem.dtype.itemsize == 2:
        return "it computes no statistics of 16-bit outputs"
    return None


def least_time_us(problem: Problem, device: Device, saving: float = 1) -> float:
    """Two multiply-adds of the widest vector a cycle on every thread, at 6 GHz."""
    return problem.flops / saving / (device.processors * (WIDE_LANES if device.avx512 else LANES) * 24e3)


def round_up(value: int, unit: int) -> int:
    return ceil_div(value, unit) * unit


def evenly(total: int, most: int, unit: int = 1) -> int:
    """The size, in whole units, of the fewest equal pieces of at most about `most`."""
    return round_up(ceil_div(total, ceil_div(total, max(unit, most // unit * unit))), unit)


class Box(NamedTuple):
    images: int
    rows: int
    columns: int


@dataclass(frozen=True)
class Shape:
    """A problem as the kernels see it. The target is the image that is tiled, and the source the one that is read."""

    problem: Problem
    lanes: int = LANES

    @property
    def source(self) -> View:
        return self.problem.y if self.problem.direction == "bwd_data" else self.problem.x

    @property
    def target(self) -> View:
        return self.problem.x if self.problem.direction == "bwd_data" else self.problem.y

    @property
    def planar(self) -> bool:
        return not self.target.is_channels_last

    @property
    def taps(self) -> int:
        return math.prod(self.problem.w.shape[2:])

    @property
    def lanewise(self) -> bool:
        return self.problem.geometry.groups == self.source.shape[1] == self.target.shape[1]

    @property
    def item(self) -> int:
        return max(4, self.problem.dtype.itemsize)

    def sources_of(self, width: int) -> int:
        """The most source channels that an aligned run of `width` target channels depends on."""
        groups, channels = self.problem.geometry.groups, self.target.shape[1]
        each = channels // groups
        starts = range(0, min(channels, math.lcm(width, each)), width)
        spanned = max((min(start + width, channels) - 1) // each - start // each + 1 for start in starts)
        return spanned * (self.source.shape[1] // groups)

    @property
    def reach(self) -> int:
        return 1 if self.lanewise else self.sources_of(self.lanes)

    @property
    def products(self) -> int:
        """For one pixel and tap, idle lanes included."""
        return round_up(self.target.shape[1], self.lanes) * self.reach

    def box(self, pixels: int, unit: tuple[int, ...] = (1, 1), least_rows: int = 1) -> Box:
        """Whole images, whole rows or parts of rows, of about `pixels`. Sides are cut at multiples of `unit`."""
        images, _, height, width = self.target.shape
        padded_height, padded_width = round_up(height, unit[0]), round_up(width, unit[1])
        if padded_height * padded_width <= pixels:
            return Box(evenly(images, pixels // (padded_height * padded_width)), height, width)
        rows = min(height, evenly(height, max(least_rows, pixels // padded_width), unit[0]))
        return Box(1, rows, min(width, evenly(width, 2 * pixels // rows, unit[1])))

    def boxes(self, box: Box) -> int:
        return math.prod(map(ceil_div, (self.target.shape[0], *self.target.shape[2:]), box))

    def staged_pixels(self, box: Box) -> int:
        """About how many source pixels lie under a box."""
        g, backward = self.problem.geometry, self.problem.direction == "bwd_data"
        axes = zip(box[1:], self.problem.w.shape[2:], g.stride, g.dilation, strict=True)
        return box.images * math.prod(
            (size + (taps - 1) * dilation) // stride + 1
            if backward
            else (size - 1) * stride + (taps - 1) * dilation + 1
            for size, taps, stride, dilation in axes
        )

    def targets(self, box: Box, most: int, threads: int) -> int:
        """The target channels in a task: `most`, or fewer if threads would be idle and no sum's order depends on it."""
        channels = self.target.shape[1]
        if self.problem.direction != "bwd_weights" and self.problem.geometry.groups == 1:
            most = min(most, ceil_div(channels, ceil_div(2 * threads, self.boxes(box))) + 2 * self.lanes - 1)
        return evenly(channels, most, 2 * self.lanes)

    def parts(self, box: Box, sources: int, targets: int, least_pixels: int) -> int:
        """How many partial sums backward-weights makes. Each costs a copy of the filters."""
        if self.problem.direction != "bwd_weights":
            return 1
        tasks = ceil_div(self.target.shape[1], targets) * ceil_div(self.sources_of(targets), sources)
        pixels = self.target.numel // self.target.shape[1]
        return max(1, min(ceil_div(TASKS, tasks), self.boxes(box), pixels // least_pixels))


def widest(problem: Problem, device: Device) -> Shape:
    """The problem on AVX-512's vectors, unless they would idle more lanes or keep an image from being used in place."""
    narrow, wide = Shape(problem), Shape(problem, WIDE_LANES)
    if not device.avx512 or problem.dtype == torch.float64:
        return narrow
    if narrow.lanewise and not narrow.planar and narrow.target.shape[1] % WIDE_LANES == LANES:
        return narrow
    return wide if wide.products <= 1.15 * narrow.products else narrow


def simplified(problem: Problem) -> Problem:
    """A 1x1 filter reads its pixels one by one: skipped ones need no staging, and rows may be joined."""
    g, x = problem.geometry, problem.x
    if problem.w.shape[2:] != (1, 1) or any(g.padding) or (problem.direction == "bwd_data" and g.stride != (1, 1)):
        return problem
    strides = (*x.strides[:2], x.strides[2] * g.stride[0], x.strides[3] * g.stride[1])
    views = [View((*x.shape[:2], *problem.y.shape[2:]), strides), problem.y]
    if all(v.strides[2] == v.shape[3] * v.strides[3] and v.shape[2] * v.shape[3] < 1 << 24 for v in views):
        views = [View((*v.shape[:2], 1, v.shape[2] * v.shape[3]), v.strides) for v in views]
    return replace(problem, x=views[0], y=views[1], geometry=g._replace(stride=(1, 1)))


def _tensor(problem: Problem, name: str) -> Params:
    view, dtype = (problem.inputs | problem.outputs)[name]
    return {
        "data": Address(name),
        "span": Int64(view.span),
        "strides": tuple(map(Int64, view.strides)),
        "sizes": view.shape,
        "dtype": list(DTYPE_NAMES).index(dtype),
    }


def kernel_name(kernel: str, shape: Shape) -> str:
    """16-bit types are widened as they are staged, and so share the fp32 kernels."""
    if shape.problem.dtype == torch.float64:
        return f"{kernel}_fp64"
    return f"{kernel}_fp32_avx512" if shape.lanes == WIDE_LANES else f"{kernel}_fp32"


def plan(
    kernel: str,
    shape: Shape,
    box: Box,
    sources: int,
    targets: int,
    parts: int,
    filter_values: int,
    in_place: bool = False,
) -> Plan:
    """`filter_values` is what one target channel needs of scratch in forward and backward-data."""
    problem, g, channels = shape.problem, shape.problem.geometry, round_up(shape.target.shape[1], shape.lanes)
    if problem.direction == "bwd_weights":
        filter_values = parts * shape.reach * shape.taps if parts > 1 else 0
    scratch = {"filters": channels * filter_values * shape.item} if filter_values else {}
    if problem.has("statistics"):
        scratch[epilogue.PARTIAL_STATISTICS] = shape.boxes(box) * 2 * channels * shape.item
    params: Params = {
        **{name: _tensor(problem, name) for name in "xwy"},
        "stride": g.stride,
        "padding": g.padding,
        "dilation": g.dilation,
        "groups": g.groups,
        "direction": DIRECTIONS.index(problem.direction),
        "box": tuple(box),
        "sources": sources,
        "targets": targets,
        "reach": shape.reach,
        "parts": parts,
        "lanewise": int(shape.lanewise),
        "in_place": int(in_place),
        "filters": Address("filters") if filter_values else None,
        "epilogue": epilogue.params(problem),
        "statistics": Address("statistics") if problem.has("statistics") else None,
        "activation": epilogue.activation_number(problem),
        "norm_is_fp32": epilogue.constants(problem)["NormT"] == torch.float32,
    }
    return Plan((NativeCall(kernel_name(kernel, shape), params),), scratch)
