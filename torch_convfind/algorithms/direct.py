"""The general fallback, on the GPU and the CPU: every output element summed from its definition."""

from __future__ import annotations

from collections.abc import Callable

import torch

from ..core.device import Device
from ..core.plan import Address, Int64, Kernel, Launch, NativeCall, Params, Plan, ceil_div
from ..core.problem import DIRECTIONS, DTYPE_NAMES, Problem
from ..core.solver import Config, Solver
from . import epilogue
from .adapters.transposed import MIRROR
from .passes import reduce

_THREADS = 256


def _plain_names(problem: Problem) -> str:
    """The buffers that play a plain convolution's x, w and y. Unlike an adapter, this suits any `output_padding`."""
    return "ywx" if problem.geometry.transposed else "xwy"


def _geometry(problem: Problem, index: Callable[[int], int]) -> Params:
    """`DirectGeometry`, for a 3-D problem."""
    g = problem.geometry
    views = {role: problem.views[name] for role, name in zip("xwy", _plain_names(problem), strict=True)}
    return {
        **{f"{name}_sizes": tuple(map(index, view.shape)) for name, view in views.items()},
        **{f"{name}_strides": tuple(map(index, view.significant_strides)) for name, view in views.items()},
        **{name: tuple(map(index, getattr(g, name))) for name in ("stride", "padding", "dilation")},
        "filters_per_group": index(problem.w.shape[0] // g.groups),
        "count": index(problem.output_view.numel),
        "spacing": tuple(index(max(1, stride)) for stride in problem.output_view.significant_strides),
    }


def _needs_wide_indices(problem: Problem) -> bool:
    g = problem.geometry
    extents = [
        size + 2 * pad for view in (problem.x, problem.y) for size, pad in zip(view.shape[2:], g.padding, strict=True)
    ]
    counts = [max(view.span, view.numel) for view in problem.views.values()]
    return max(*counts, *extents, *g.stride, *g.dilation) >= 1 << 30


class Direct(Solver):
    name = "direct"

    def declines(self, problem: Problem, device: Device) -> str | None:
        return "it computes no statistics" if problem.has("statistics") else None

    def least_time_us(self, problem: Problem, device: Device) -> float:
        # On the GPU each product costs two loads, of which a processor issues 32 a cycle; on the CPU each add waits
        # for the last. Backward-data skips the taps that fall on padding, for which half is allowed.
        flops_per_us = device.processors * (64e3 if device.type == "cuda" else 6e3)
        return problem.flops / flops_per_us / (2 if problem.output == _plain_names(problem)[0] else 1)

    def plan(self, problem: Problem, device: Device, config: Config) -> Plan:
        problem = problem.with_rank(3)
        direction = MIRROR[problem.direction] if problem.geometry.transposed else problem.direction
        name = f"direct_{direction}_{DTYPE_NAMES[problem.dtype]}"
        first, second = (buffer for buffer in _plain_names(problem) if buffer != problem.output)
        constants, count = epilogue.constants(problem), problem.output_view.numel
        batch, _, depth, height, _ = problem.views[_plain_names(problem)[2]].shape
        rows = batch * depth * height
        wide = device.type == "cpu" or _needs_wide_indices(problem)
        index: Callable[[int], int] = Int64 if wide else lambda number: number  # `int` would fix a symbol
        params: Params = {
            "first": Address(first),
            "second": Address(second),
            "out": Address(problem.output),
            "geometry": _geometry(problem, index),
            "rows": index(rows),
        }
        if device.type == "cpu":
            params["epilogue"] = epilogue.params(problem)
            params["activation"] = epilogue.activation_number(problem)
            params["norm_is_fp32"] = constants["NormT"] == torch.float32
            return Plan((NativeCall(name, params),))

        constants |= {"DIRECTION": DIRECTIONS.index(direction), "WIDE_INDICES": wide}
        kernel = Kernel(name, "conv/direct.cuh", "Direct", constants, _THREADS)
        blocks, parts, finish = ceil_div(count, _THREADS), 1, Plan(())
        if problem.direction == "bwd_weights":
            parts = ceil_div(rows, ceil_div(rows, ceil_div(16 * device.processors, blocks)))
            params["out"] = Address(reduce.PARTIALS)
            finish = reduce.sum_partials(problem.dtype, parts, [count], [1])
        params |= {"rows_per_part": index(ceil_div(rows, parts)), "epilogue": epilogue.params(problem)}
        return Plan((Launch(kernel, (blocks, parts), params),)) + finish
