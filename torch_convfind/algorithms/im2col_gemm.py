"""Convolution as a matrix product, tile by tile through one reused scratch buffer, on the GPU and the CPU.

With `columns[pixel, channel and tap]` the patches of `x`, each group computes

    forward            y = columns @ w.T
    backward-data      columns = y @ w, then col2im
    backward-weights   w += y.T @ columns

An operand that already is such a matrix is used where it lies. Any other goes through im2col or col2im, for which `y`
is an image under a 1x1 filter, and `w` a batch of images that the filter covers whole.

All steps of a plan run in order on one stream, so a tile's im2col cannot overtake the product that still reads the
tile before it. Backward-data is tiled over `x` and recomputes the halo, so that no element is written twice.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..core.device import Device
from ..core.plan import Address, Int64, Kernel, Launch, NativeCall, Params, Plan, Step, ceil_div
from ..core.problem import DTYPE_NAMES, Problem
from ..core.solver import Config, Solver
from . import epilogue
from .gemm import Matrices, multiply

_THREADS = 256
_TILE_KIB = {"cuda": (1 << 18, 1 << 16, 1 << 13, 1 << 10, 1 << 6), "cpu": (1 << 13, 1 << 11, 1 << 15, 1 << 9, 1 << 6)}
# Every tile is steps in the plan, so smaller sizes are offered only while they make no more than this many.
_ALWAYS_OFFERED_KIB, _MOST_SMALL_TILES = 1 << 13, 4096
_MOST_DEPTHWISE_COLUMNS = 1 << 32  # beyond this, planning takes longer than `direct` does to run
_ONES, _ZEROS = (1, 1, 1), (0, 0, 0)

Box = tuple[range, ...]  # images, depth, height, width


class _Window(NamedTuple):
    """How an operand, seen as an image, unfolds into columns."""

    taps: tuple[int, ...] = _ONES
    stride: tuple[int, ...] = _ONES
    padding: tuple[int, ...] = _ZEROS
    dilation: tuple[int, ...] = _ONES


def _single_stride(sizes: list[int], strides: list[int]) -> int | None:
    """The stride of several axes taken as one, if there is one. It is 0 for a single element."""
    axes = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size > 1]
    if any(outer != size * inner for (_, outer), (size, inner) in itertools.pairwise(axes)):
        return None
    return axes[-1][1] if axes else 0


def _dense_strides(sizes: list[int], unit: int) -> list[int]:
    return [unit * math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]


class _Planner:
    """Collects the steps and scratch of one 3-D problem."""

    def __init__(self, problem: Problem, device: Device) -> None:
        g = problem.geometry
        self.problem, self.on_gpu, self.groups = problem, device.type == "cuda", g.groups
        self.sum_dtype = torch.promote_types(problem.dtype, torch.float32)
        self.factor_dtype = problem.dtype if self.on_gpu else self.sum_dtype
        self.windows = {
            "x": _Window(problem.w.shape[2:], g.stride, g.padding, g.dilation),
            "y": _Window(),
            "w": _Window(problem.w.shape[2:]),
        }
        self.planar = not problem.x.is_channels_last
        self.taps_inner = problem.w.is_contiguous
        # The images of a planar tensor make no single matrix. Under a 1x1 filter they are worth a product each.
        by_image = self.planar and self.windows["x"] == _Window()
        self.batches_images = by_image and g.groups == 1 and problem.direction != "bwd_weights"
        self.most_images = 1 if by_image and not self.batches_images else problem.x.shape[0]
        self.steps: list[Step] = []
        self.scratch: dict[str, int] = {}

    def dtype_of(self, name: str) -> torch.dtype:
        return self.sum_dtype if name == self.problem.output else self.factor_dtype

    def width_of(self, name: str) -> int:
        """The length of a matrix row."""
        filters, *patch = self.problem.w.shape
        return filters // self.groups if name == "y" else math.prod(patch)

    def in_place(self, name: str, pixels: Box) -> Matrices | None:
        """The operand itself as `[batch, pixel, column]`, if it can serve."""
        problem, view, width = self.problem, self.problem.views[name], self.width_of(name)
        written = name == problem.output
        dtype = problem.outputs[name].dtype if written else problem.dtype
        if dtype != self.dtype_of(name) or (written and problem.epilogue):
            return None
        if name == "w":
            filters = self.width_of("y")
            matrices = Matrices(name, dtype, (self.groups, filters, width), (filters * width, width, 1))
            return matrices if view.is_contiguous or view.is_channels_last else None
        if self.windows[name] != _Window():
            return None
        sizes, strides = [len(axis) for axis in pixels], [view.strides[0], *view.strides[2:]]
        offset = sum(axis.start * stride for axis, stride in zip(pixels, strides, strict=True))
        batch, outer = self.groups, width * view.strides[1]
        if self.batches_images:
            batch, outer = sizes.pop(0), strides.pop(0)
        if (down := _single_stride(sizes, strides)) is None:
            return None
        rows, across = math.prod(sizes), view.strides[1] if width > 1 else 1
        matrices = Matrices(
            name,
            dtype,
            (batch, rows, width),
            (outer, down if rows > 1 else width if across == 1 else 1, across),
            offset,
        )
        return matrices if matrices.suits_blas and rows < 1 << 31 else None

    def staged(self, name: str, pixels: Box) -> Matrices:
        """Room in scratch for the operand as `[batch, pixel, column]`."""
        dtype, width, buffer = self.dtype_of(name), self.width_of(name), f"{name}_columns"
        rows = self.width_of("y") if name == "w" else math.prod(map(len, pixels))
        self.scratch[buffer] = max(self.scratch.get(buffer, 1), self.groups * rows * width * dtype.itemsize)
        if name == "w" or not self.planar:
            return Matrices(buffer, dtype, (self.groups, rows, width), (rows * width, width, 1))
        if self.batches_images:
            each = rows // len(pixels[0])
            return Matrices(buffer, dtype, (len(pixels[0]), each, width), (each, 1, rows))
        return Matrices(buffer, dtype, (self.groups, rows, width), (rows * width, 1, rows))

    def move(self, name: str, pixels: Box, part: Box, matrices: Matrices) -> None:
        """Im2col from `part` of an input, or col2im into that part of the output."""
        problem, view, window = self.problem, self.problem.views[name], self.windows[name]
        written, planar, groups = name == problem.output, self.planar and name != "w", 1 if name == "w" else self.groups
        channels, taps = view.shape[1] // groups, math.prod(window.taps)
        _, down, across = matrices.strides
        image_stride, *pixel_strides = _dense_strides([len(axis) for axis in pixels], down)
        tap_strides = _dense_strides(list(window.taps), across * (1 if self.taps_inner else channels))
        walked = [len(axis) for axis in (part if written else pixels)]
        length = walked[3] if planar else channels
        rows = math.prod(walked) * view.shape[1] * (1 if written else taps) // length
        lanes = min(32, 1 << (ceil_div(length, 4) - 1).bit_length())
        axes = zip(pixels[1:], part[1:], window.stride, window.padding, strict=True)
        geometry: Params = {
            "image_stride": Int64(view.strides[0]),
            "channel_stride": Int64(view.strides[1]),
            "space_strides": tuple(map(Int64, view.strides[2:])),
            "column_image_stride": Int64(image_stride),
            "group_stride": Int64(matrices.strides[0]),
            "column_stride": Int64(across * (taps if self.taps_inner else 1)),
            "pixel_strides": tuple(map(Int64, pixel_strides)),
            "tap_strides": tuple(map(Int64, tap_strides)),
            "size": tuple(map(len, part[1:])),
            "pixels": tuple(map(len, pixels[1:])),
            "taps": window.taps,
            "stride": window.stride,
            "dilation": window.dilation,
            "origin": tuple(along.start * stride - pad - within.start for along, within, stride, pad in axes),
            "groups": groups,
            "channels_per_group": channels,
            "rows": rows,
            "planar": int(planar),
            "lanes": lanes,
        }
        dtype = problem.outputs[name].dtype if written else problem.dtype
        strides = (view.strides[0], *view.strides[2:])
        offset = dtype.itemsize * sum(axis.start * stride for axis, stride in zip(part, strides, strict=True))
        params: Params = {"image": Address(name, offset), "columns": Address(matrices.buffer), "geometry": geometry}
        if written:
            residual = Address("residual", offset) if problem.has("residual") else None
            params["epilogue"] = epilogue.params(problem) | {"residual": residual}
            params["activation"] = epilogue.activation_number(problem)
            params["norm_is_fp32"] = epilogue.constants(problem)["NormT"] == torch.float32
        template = "Col2im" if written else "Im2col"
        label = f"{template.lower()}_{DTYPE_NAMES[dtype]}"
        if self.on_gpu:
            kernel = Kernel(label, "conv/im2col_gemm.cuh", template, {"T": dtype}, _THREADS)
            self.steps.append(Launch(kernel, (ceil_div(rows, _THREADS // lanes),), params))
        else:
            self.steps.append(NativeCall(label, params))

    def whole(self, name: str) -> Box:
        images, _, *space = self.problem.views[name].shape
        return tuple(map(range, (images, *space)))

    def read(self, name: str, pixels: Box) -> Matrices:
        matrices = self.in_place(name, pixels)
        if matrices is None:
            matrices = self.staged(name, pixels)
            self.move(name, pixels, (pixels[0], *self.whole(name)[1:]), matrices)
        return matrices

    def pixels_of(self, tile: Box) -> Box:
        """The part of `y` that a tile involves."""
        if self.problem.direction != "bwd_data":
            return tile
        axes = zip(tile[1:], self.problem.y.shape[2:], *self.windows["x"], strict=True)
        return tile[0], *(
            range(
                max(0, ceil_div(along.start + pad - (taps - 1) * dilation, stride)),
                min(size, (along.stop - 1 + pad) // stride + 1),
            )
            for along, size, taps, stride, pad, dilation in axes
        )

    def tiles(self, budget: int) -> Iterator[Box]:
        """Boxes of whole images if they fit the budget, else of whole planes, of whole rows, or of parts of a row."""
        backward, window = self.problem.direction == "bwd_data", self.windows["x"]
        extent = [len(axis) for axis in self.whole("x" if backward else "y")]
        reach = [(taps - 1) * dilation + 1 for taps, dilation in zip(window.taps, window.dilation, strict=True)]

        sizes = [self.most_images, *extent[1:]]

        def cost(axis: int, trial: int) -> int:
            images, *space = [trial if place == axis else size for place, size in enumerate(sizes)]
            if backward:
                axes = zip(space, reach, window.stride, self.problem.y.shape[2:], strict=True)
                space = [min(most, ceil_div(size + span - 1, stride)) for size, span, stride, most in axes]
            pixels = tuple(map(range, (images, *space)))
            row = sum(self.width_of(n) * self.dtype_of(n).itemsize for n in "xy" if not self.in_place(n, pixels))
            return images * math.prod(space) * self.groups * row

        # A thin tile of x would be mostly halo, so every axis is cut to a few filters' reach before any goes below.
        floors = [[4 * span for span in reach], reach] if backward else [[1, 1, 1]]
        for axis, least in (step for floor in floors for step in enumerate([1, *floor])):
            if cost(axis, sizes[axis]) > budget:
                fitting = bisect.bisect_right(range(1, sizes[axis]), budget, key=functools.partial(cost, axis))
                sizes[axis] = max(fitting, min(least, sizes[axis]))
        cuts = [
            [range(start, min(start + size, total)) for start in range(0, total, size)]
            for size, total in zip(sizes, extent, strict=True)
        ]
        return itertools.product(*cuts)

    def plan(self, budget: int) -> Plan:
        direction, tf32 = self.problem.direction, self.problem.tf32
        filters = (self.whole("w")[0], range(1), range(1), range(1))
        if direction == "bwd_weights":
            w = self.in_place("w", filters) or self.staged("w", filters)
            for index, tile in enumerate(self.tiles(budget)):
                self.steps.append(multiply(self.read("y", tile).transposed, self.read("x", tile), w, tf32, index > 0))
            if w.buffer != "w":
                self.move("w", filters, self.whole("w"), w)
            return Plan(tuple(self.steps), self.scratch)

        w = self.read("w", filters)
        source, target, w = ("x", "y", w.transposed) if direction == "fwd" else ("y", "x", w)
        for tile in self.tiles(budget):
            pixels = self.pixels_of(tile)
            out = self.in_place(target, pixels) or self.staged(target, pixels)
            if self.batches_images:
                w = w._replace(shape=(len(tile[0]), *w.shape[1:]), strides=(0, *w.strides[1:]))
            if all(pixels):  # a stride can leave a tile of x that no output touches
                self.steps.append(multiply(self.read(source, pixels), w, out, tf32))
            if out.buffer != target:
                self.move(target, pixels, tile, out)
        return Plan(tuple(self.steps), self.scratch)


def _column_count(problem: Problem) -> int:
    return problem.y.numel // problem.y.shape[1] * problem.x.shape[1] * math.prod(problem.w.shape[2:])


class Im2colGemm(Solver):
    name = "im2col_gemm"
    adaptable = True
    shortlist = 2

    def declines(self, problem: Problem, device: Device) -> str | None:
        g = problem.geometry
        extents = [size + 2 * pad for size, pad in zip(problem.x.shape[2:], g.padding, strict=True)]
        if max(problem.w.numel, *extents, *g.stride, *g.dilation) >= 1 << 30:
            return "it takes no filter or padded axis of 2^30 elements or more"
        if problem.w.shape[1] == 1 < g.groups and _column_count(problem) > _MOST_DEPTHWISE_COLUMNS:
            return "it takes no depthwise layer that unfolds to more than 2^32 elements"
        return "it computes no statistics" if problem.has("statistics") else None

    def configs(self, problem: Problem, device: Device) -> list[Config]:
        least_kib = min(_ALWAYS_OFFERED_KIB, _column_count(problem) * problem.dtype.itemsize // _MOST_SMALL_TILES >> 10)
        return [{"tile_kib": size} for size in _TILE_KIB[device.type] if size >= least_kib]

    def least_time_us(self, problem: Problem, device: Device) -> float:
        # Every operand moves once. Columns are written and read again, and so are the fp32 sums of a 16-bit output.
        item, columns = problem.dtype.itemsize, _column_count(problem) * (math.prod(problem.w.shape[2:]) > 1)
        sums = problem.output_view.numel if item == 2 else 0
        moved = (problem.x.numel + problem.y.numel + 2 * columns) * item + 8 * sums
        if device.type == "cuda":
            return moved / (device.processors * 40e3)
        # A core copies about 4 values of the columns a nanosecond, and needs several for the start of each row.
        row = problem.w.shape[1] if problem.x.is_channels_last else max(problem.x.shape[-1], problem.y.shape[-1])
        return (problem.flops / 192e3 + columns / 4e3 + columns / row / 200) / device.processors

    def plan(self, problem: Problem, device: Device, config: Config) -> Plan:
        return _Planner(problem.with_rank(3), device).plan(config["tile_kib"] << 10)
