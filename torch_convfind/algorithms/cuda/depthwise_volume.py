"""Depthwise convolution of volumes, and of images too large for the other depthwise solvers' 32-bit indices."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch

from ...core.device import Device
from ...core.plan import Address, Constants, Kernel, Launch, Params, Plan, ceil_div
from ...core.problem import DIRECTIONS, DTYPE_NAMES, VECTOR_BYTES, Problem
from ...core.solver import Config, Solver
from ...core.view import View
from .. import epilogue
from ..passes import reduce
from .depthwise import MOST_ELEMENTS, balanced, round_up

_THREADS = 128
_MOST_PLANE_TAPS, _MOST_STRIDE, _MOST_REACH = 121, 4, 32
_MOST_PRODUCTS = 1600  # in the unrolled code of one plane
_FILTER_BYTES = 48 << 10
_SPARE_REGISTERS = 64  # with half as many again as the tile holds: for addresses, and the loads in flight
_WAVES = 3  # of backward-weights


@dataclass(frozen=True)
class _Tiling:
    """A config laid over a 3-D problem. See the kernel for the names."""

    problem: Problem
    device: Device
    most_rows: int
    most_columns: int

    @property
    def is_backward(self) -> bool:
        return self.problem.direction == "bwd_data"

    @property
    def is_weights(self) -> bool:
        return self.problem.direction == "bwd_weights"

    @property
    def source(self) -> View:
        return self.problem.y if self.is_backward else self.problem.x

    @property
    def target(self) -> View:
        return self.problem.x if self.is_backward else self.problem.y

    @property
    def multiplier(self) -> int:
        return self.problem.y.shape[1] // self.problem.x.shape[1]

    @property
    def plane_taps(self) -> int:
        return math.prod(self.problem.w.shape[3:])

    @cached_property
    def channels_last(self) -> bool:
        return not (self.source.is_contiguous and self.target.is_contiguous)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """Rows and columns. In backward-data they hold whole strides."""
        sizes = balanced(self.target.shape[3], self.most_rows), self.most_columns
        return tuple(map(round_up, sizes, self.problem.geometry.stride[1:])) if self.is_backward else sizes

    @cached_property
    def steps(self) -> tuple[int, ...]:
        """How far the source moves from one tile to the next, down and across."""
        pairs = zip(self.shape, self.problem.geometry.stride[1:], strict=True)
        return tuple(size // stride if self.is_backward else size * stride for size, stride in pairs)

    @cached_property
    def vector(self) -> int:
        pairs = self.channels_last and self.problem.aligned and self.multiplier == 1 and self.plane_taps <= 25
        return math.gcd(2, self.target.shape[1]) if pairs else 1

    def run(self, image: View, step: int) -> int:
        """How many columns of an image move together."""
        widest = VECTOR_BYTES // self.problem.dtype.itemsize
        return math.gcd(widest, image.shape[4], step) if self.problem.aligned and not self.channels_last else 1

    @property
    def channel_bytes(self) -> int:
        """Of the filters that one channel of the target sums over."""
        return self.problem.w.numel // self.target.shape[1] * self.problem.dtype.itemsize

    @cached_property
    def owners(self) -> int:
        most = max(1, min(32, _FILTER_BYTES // (self.channel_bytes * self.vector)))
        return balanced(self.target.shape[1] // self.vector, most) if self.channels_last else 1

    @property
    def members(self) -> int:
        return _THREADS // self.owners

    @property
    def shared_bytes(self) -> int:
        if self.is_weights:
            return 4 * (self.owners * self.members | 1) * self.plane_taps * self.vector
        return self.channel_bytes * (self.owners * self.vector + 2)

    @property
    def resident(self) -> int:
        registers = (3 * math.prod(self.shape) // 2 + self.plane_taps) * self.vector + _SPARE_REGISTERS
        return min(4, 65536 // (_THREADS * round_up(registers, 8)))

    @property
    def products(self) -> int:
        return math.prod(self.steps if self.is_backward else self.shape) * self.plane_taps * self.vector

    @property
    def fits(self) -> bool:
        if self.resident < 2 or self.products > _MOST_PRODUCTS or self.shared_bytes > self.device.shared_bytes:
            return False
        return max(self.tiles, self.parts * self.blocks_per_part) < 1 << 30

    @property
    def tiles(self) -> int:
        n, _, depth, *plane = self.target.shape
        return n * depth * math.prod(map(ceil_div, plane, self.shape))

    @property
    def blocks_per_part(self) -> int:
        slices = self.problem.w.shape[2] if self.is_weights else 1
        return slices * ceil_div(self.target.shape[1], self.owners * self.vector)

    @property
    def tiles_per_part(self) -> int:
        if not self.is_weights:
            return self.members
        parts = ceil_div(_WAVES * self.resident * self.device.processors, self.blocks_per_part)
        return round_up(ceil_div(self.tiles, parts), self.members)

    @property
    def parts(self) -> int:
        return ceil_div(self.tiles, self.tiles_per_part)

    @property
    def estimate(self) -> float:
        """A processor's cycles, by the instructions issued and the cache lines touched; only for ordering configs."""
        problem, g = self.problem, self.problem.geometry
        axes = zip(self.steps, problem.w.shape[3:], g.dilation[1:], strict=True)
        read = math.prod(step + (taps - 1) * dilation for step, taps, dilation in axes)
        moved = math.prod(self.shape) / (1 if self.is_weights else problem.w.shape[2])
        instructions, lines = self.products + self.plane_taps * (1 + self.vector) + 60.0, 0.0
        for count, image, step in ((read, self.source, self.steps[1]), (moved, self.target, self.shape[1])):
            accesses = count / self.run(image, step)
            instructions += 3 * accesses + count * self.vector
            lines += accesses * (
                0.5 + max(1, (self.vector if self.channels_last else step) * problem.dtype.itemsize / 4)
            )
        blocks = ceil_div(self.parts * self.blocks_per_part, self.device.processors)
        turns = self.tiles_per_part // self.members
        return (blocks + 1) * turns * math.hypot(instructions, 4 * lines) * (1 + 1 / self.resident)


def _tilings(problem: Problem, device: Device) -> list[_Tiling]:
    """Those that fit, with one config for each shape of tile."""
    problem = problem.with_rank(3)
    every = (_Tiling(problem, device, *most) for most in itertools.product((16, 8, 4, 2, 1), (8, 4, 2, 1)))
    return list({tiling.shape: tiling for tiling in every if tiling.fits}.values())


def _constants(tiling: _Tiling) -> Constants:
    problem, g = tiling.problem, tiling.problem.geometry
    constants = epilogue.constants(problem) | {"DIRECTION": DIRECTIONS.index(problem.direction)}
    constants |= dict(zip(("DEPTH_TAPS", "R", "S", "ROWS", "COLUMNS"), problem.w.shape[2:] + tiling.shape, strict=True))
    constants |= {"CHANNELS_LAST": tiling.channels_last, "MULTIPLIER": tiling.multiplier, "VECTOR": tiling.vector}
    constants |= {"OWNERS": tiling.owners, "MEMBERS": tiling.members}
    for side, image, step in (("SOURCE", tiling.source, tiling.steps[1]), ("TARGET", tiling.target, tiling.shape[1])):
        constants |= {f"{side}_CHANNELS": image.shape[1], f"{side}_WIDTH": image.shape[4]}
        constants[f"{side}_RUN"] = tiling.run(image, step)
    for name in ("stride", "padding", "dilation"):
        constants[f"{name.upper()}_H"], constants[f"{name.upper()}_W"] = getattr(g, name)[1:]
    return constants


class DepthwiseVolume(Solver):
    name = "depthwise_volume"
    adaptable = True

    def declines(self, problem: Problem, device: Device) -> str | None:
        x, w, y, g = *problem.views.values(), problem.geometry
        if device.type != "cuda" or device.arch < 80:
            return "it needs a GPU of compute capability 8.0 or later"
        if w.shape[1] != 1 or g.groups == 1 < w.shape[0]:
            return "it takes only depthwise convolutions"
        if problem.dtype == torch.float64:
            return "it takes no fp64"
        if problem.rank == 2 and max(x.numel, y.numel) < MOST_ELEMENTS:
            return "it takes only 3-D convolutions, and 2-D ones of about 2^31 elements or more"
        if not (
            w.is_contiguous and ((x.is_contiguous and y.is_contiguous) or (x.is_channels_last and y.is_channels_last))
        ):
            return "it takes only dense operands, all in the same layout"
        reach = max(max(taps - 1, 1) * dilation for taps, dilation in zip(w.shape[2:], g.dilation, strict=True))
        if (
            math.prod(w.shape[-2:]) > _MOST_PLANE_TAPS
            or max(g.stride) > _MOST_STRIDE
            or max(reach, *g.padding) > _MOST_REACH
        ):
            return (
                f"it takes up to {_MOST_PLANE_TAPS} taps a plane, strides up to {_MOST_STRIDE}, "
                f"and a reach and padding up to {_MOST_REACH}"
            )
        if max(*x.shape, *y.shape) >= 1 << 28:
            return "it takes no axis of 2^28 elements or more"
        if not _tilings(problem, device):
            return "no tile of this layer fits in registers, shared memory and the grid"
        return "it computes no statistics" if problem.has("statistics") else None

    def configs(self, problem: Problem, device: Device) -> Iterable[Config]:
        ordered = sorted(_tilings(problem, device), key=lambda tiling: tiling.estimate)
        return [{"rows": tiling.most_rows, "columns": tiling.most_columns} for tiling in ordered]

    def plan(self, problem: Problem, device: Device, config: Config) -> Plan:
        t = _Tiling(problem.with_rank(3), device, config["rows"], config["columns"])
        g, name = t.problem.geometry, f"{self.name}_{problem.direction}_{DTYPE_NAMES[problem.dtype]}"
        params: Params = {
            "source": Address("y" if t.is_backward else "x"),
            "other": Address("y" if t.is_weights else "w"),
            "out": Address(reduce.PARTIALS if t.is_weights else problem.output),
            **{"source_depth": t.source.shape[2], "source_height": t.source.shape[3]},
            **{"target_depth": t.target.shape[2], "target_height": t.target.shape[3]},
            **{"depth_stride": g.stride[0], "depth_padding": g.padding[0], "depth_dilation": g.dilation[0]},
            **{"tiles": t.tiles, "tiles_per_part": t.tiles_per_part, "parts": t.parts},
            "epilogue": epilogue.params(problem),
        }
        threads = t.owners * t.members
        kernel = Kernel(name, "conv/depthwise_volume.cuh", "DepthwiseVolume", _constants(t), threads, t.resident)
        plan = Plan((Launch(kernel, (t.parts * t.blocks_per_part,), params, t.shared_bytes, dependent=True),))
        return plan + reduce.sum_partials(problem.dtype, t.parts, [problem.w.numel], [1]) if t.is_weights else plan
