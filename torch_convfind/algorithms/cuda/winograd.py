"""Winograd on the GPU: transform, multiply, transform back, over as many tiles at a time as the scratch holds."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ...core.device import Device
from ...core.plan import Address, Constants, Int64, Kernel, Launch, Params, Plan, Step, ceil_div
from ...core.problem import Problem
from ...core.solver import Config
from .. import epilogue

_THREADS = 128
_STAGES, _DEPTH, _SKEW = 3, 16, 4  # as in sgemm.cuh
_RESIDENT_THREADS = 512


class _Matrices(NamedTuple):
    """One fp32 matrix for each position in a tile, in a scratch buffer."""

    buffer: str
    outer: int
    inner: int

    @property
    def pitch(self) -> int:
        return ceil_div(self.inner, 4) * 4

    @property
    def stride(self) -> int:
        return self.outer * self.pitch

    def operand(self, depth_inner: bool) -> Params:
        size = self.outer if depth_inner else self.inner
        return {"data": Address(self.buffer), "batch_stride": Int64(self.stride), "pitch": self.pitch, "size": size}


def declines(problem: Problem, device: Device) -> str | None:
    if device.arch < 80:
        return "it needs a GPU of compute capability 8.0 or later"
    if problem.geometry.groups > 1:
        return "on the GPU it takes no groups"
    if problem.dtype != torch.float32:
        return "on the GPU it takes only fp32: 16-bit transforms are not accurate enough"
    if max(max(view.span, view.numel, *view.strides) for view in problem.views.values()) >= 1 << 31:
        return "it takes no tensor of 2^31 elements or more"
    if max(problem.w.shape[:2]) > 1 << 16:
        return "it takes at most 65,536 channels"
    return "it computes no statistics" if problem.has("statistics") else None


def configs(problem: Problem) -> Iterator[Config]:
    for scratch_mib in (1024, 64, 8, 1):
        for tile, columns in ((4, 128), (4, 64), (2, 128)):
            yield {"tile": tile, "columns": columns, "scratch_mib": scratch_mib}


def least_time_us(problem: Problem, device: Device) -> float:
    # A quarter of the products, at 128 a cycle on each processor; then both images go through 2.25 times their size.
    moved = 4 * 3.25 * (problem.x.numel + problem.y.numel)
    return (problem.flops / 4 / 520e3 + moved / 40e3) / device.processors


class _Planner:
    def __init__(self, problem: Problem, device: Device, config: Config) -> None:
        self.problem, self.device, self.config = problem, device, config
        self.tile, self.positions = config["tile"], (config["tile"] + 2) ** 2
        tiled = problem.x if problem.direction == "bwd_data" else problem.y
        self.planar = not tiled.is_channels_last
        self.down, self.across = (ceil_div(size, self.tile) for size in tiled.shape[2:])
        self.tiles = tiled.shape[0] * self.down * self.across
        tile_bytes = 4 * self.positions * sum(ceil_div(channels, 4) * 4 for channels in problem.w.shape[:2])
        rounds = ceil_div(self.tiles, max(4, min(1 << 22, (config["scratch_mib"] << 20) // tile_bytes)))
        self.chunk = ceil_div(self.tiles, rounds)
        self.filters = _Matrices("w_transformed", *problem.w.shape[:2])

    def chunks(self) -> list[range]:
        return [range(first, min(first + self.chunk, self.tiles)) for first in range(0, self.tiles, self.chunk)]

    def matrices(self, name: str, tiles: int) -> _Matrices:
        channels = self.problem.views[name].shape[1]
        return _Matrices(f"{name}_transformed", *((channels, tiles) if self.planar else (tiles, channels)))

    def launch(self, template: str, constants: Constants, threads: int, params: Params) -> Launch:
        name = f"winograd{self.tile}_{template.lower()}"
        kernel = Kernel(name, "conv/winograd.cuh", f"Winograd{template}", {"TILE": self.tile, **constants}, _THREADS)
        return Launch(kernel, (ceil_div(threads, _THREADS),), params)

    def transform_image(self, name: str, chunk: range, corner: tuple[int, ...] = (0, 0)) -> Launch:
        problem, view, matrices = self.problem, self.problem.views[name], self.matrices(name, len(chunk))
        geometry: Params = {
            "position_stride": Int64(matrices.stride),
            "pitch": matrices.pitch,
            "strides": view.strides,
            **dict(zip(("channels", "height", "width", "top", "left"), (*view.shape[1:], *corner), strict=True)),
            "tiles_down": self.down,
            "tiles_across": self.across,
            "first": chunk.start,
            "count": len(chunk),
        }
        params: Params = {"image": Address(name), "matrices": Address(matrices.buffer), "geometry": geometry}
        threads = len(chunk) * view.shape[1]
        if name != problem.output:
            gradient = name == "y" and problem.direction == "bwd_weights"
            return self.launch("Input", {"PLANAR": self.planar, "GRADIENT": gradient}, threads, params)
        whole_rows = self.planar and self.tile == 4 and view.shape[3] % 4 == 0
        constants = epilogue.constants(problem) | {"PLANAR": self.planar, "WHOLE_ROWS": whole_rows}
        return self.launch("Output", constants, threads, params | {"epilogue": epilogue.params(problem)})

    def transform_filter(self, parts: int = 1) -> Launch:
        (filters, channels, _, _), strides, offset = *self.problem.w, 0
        if self.problem.direction == "bwd_data":  # the filter is turned half round
            strides, offset = (*strides[:2], -strides[2], -strides[3]), 4 * 2 * sum(strides[2:])
        params: Params = {
            "filter": Address("w", offset),
            "matrices": Address(self.filters.buffer),
            "position_stride": Int64(self.filters.stride),
            "pitch": self.filters.pitch,
            "strides": strides,
            "filters": filters,
            "channels": channels,
            "parts": parts,
        }
        return self.launch("Filter", {"GRADIENT": self.problem.output == "w"}, filters * channels, params)

    def block(self, out: _Matrices) -> tuple[int, int, int]:
        """The rows and columns of a block, and the number of blocks in a matrix."""
        rows, columns = 128 if out.outer > 64 else 64, self.config["columns"] if out.inner > 64 else 64
        return rows, columns, ceil_div(out.outer, rows) * ceil_div(out.inner, columns)

    def multiply(
        self, a: tuple[_Matrices, bool], b: tuple[_Matrices, bool], out: _Matrices, parts: int = 1, add: bool = False
    ) -> Launch:
        """Each factor comes with whether the sum runs along its inner axis."""
        rows, columns, blocks = self.block(out)
        depth, threads = a[0].inner if a[1] else a[0].outer, rows * columns // 64
        constants: Constants = {"ROWS": rows, "COLUMNS": columns, "A_DEPTH_INNER": a[1], "B_DEPTH_INNER": b[1]}
        kernel = Kernel("winograd_sgemm", "conv/sgemm.cuh", "Sgemm", constants, threads, self.resident(threads))
        params: Params = {
            "a": a[0].operand(a[1]),
            "b": b[0].operand(b[1]),
            "out": Address(out.buffer),
            "out_stride": Int64(out.stride),
            "out_pitch": out.pitch,
            "depth": depth,
            "depth_per_part": ceil_div(depth, parts * _DEPTH) * _DEPTH,
            "accumulate": int(add),
        }
        shared_bytes = 4 * _STAGES * _DEPTH * (rows + columns + 2 * _SKEW)
        return Launch(kernel, (blocks, self.positions, parts), params, shared_bytes)

    @staticmethod
    def resident(threads: int) -> int:
        return _RESIDENT_THREADS // threads

    def convolve(self) -> list[Step]:
        forward, padding = self.problem.direction == "fwd", self.problem.geometry.padding
        source, target = "xy" if forward else "yx"
        corner = tuple(-pad if forward else pad - 2 for pad in padding)
        steps: list[Step] = [self.transform_filter()]
        for chunk in self.chunks():
            image, filters = (self.matrices(source, len(chunk)), not self.planar), (self.filters, forward)
            a, b = (filters, image) if self.planar else (image, filters)
            steps.append(self.transform_image(source, chunk, corner))
            steps.append(self.multiply(a, b, self.matrices(target, len(chunk))))
            steps.append(self.transform_image(target, chunk))
        return steps

    def parts(self) -> int:
        """Into how many parts backward-weights cuts its sum, to fill the GPU once."""
        rows, columns, blocks = self.block(self.filters)
        slots = self.device.processors * self.resident(rows * columns // 64)
        return max(1, min(slots // (blocks * self.positions), self.chunk // (4 * _DEPTH)))

    def correlate(self, parts: int) -> list[Step]:
        steps: list[Step] = []
        for chunk in self.chunks():
            y, x = ((self.matrices(name, len(chunk)), self.planar) for name in "yx")
            steps.append(self.transform_image("x", chunk, tuple(-pad for pad in self.problem.geometry.padding)))
            steps.append(self.transform_image("y", chunk))
            steps.append(self.multiply(y, x, self.filters, parts, add=chunk.start > 0))
        return [*steps, self.transform_filter(parts)]


def plan(problem: Problem, device: Device, config: Config) -> Plan:
    planner = _Planner(problem, device, config)
    parts = planner.parts() if problem.direction == "bwd_weights" else 1
    steps = planner.correlate(parts) if problem.direction == "bwd_weights" else planner.convolve()
    sets = [(planner.filters, parts), *((planner.matrices(name, planner.chunk), 1) for name in "xy")]
    return Plan(tuple(steps), {one.buffer: 4 * count * planner.positions * one.stride for one, count in sets})
