"""Stock PyTorch as a solver: cuDNN, oneDNN or whichever backend torch picks.

It has no FP8 convolution, and so simulates one: on widened operands, which gives the same products at no gain in speed.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from ..core import fp8
from ..core.device import Device
from ..core.epilogue import ACTIVATIONS, Blend, Op, spread_residual
from ..core.plan import Call, Plan
from ..core.problem import Geometry, Problem
from ..core.solver import STOCK, Config, Solver
from ..core.view import View
from ..runtime import compiler
from ..runtime.executable import this_thread
from .adapters import unfused

convolution_backward = torch.ops.aten.convolution_backward.default


def convolve(problem: Problem, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    """The convolution and the bias, without the rest of the epilogue."""
    if problem.fp8:
        widened = _widened(problem, tensors)
        views: dict[str, Any] = {name: View(tuple(one.shape), one.stride()) for name, one in widened.items()}
        return convolve(replace(problem, fp8=False, **views), tensors | widened)
    bias = tensors.get("bias")
    if problem.rank == 1 and not problem.y.is_contiguous:
        # In 1-D, stock would copy every operand to make it contiguous.
        wide = problem.with_rank(2)
        rows = {name: tensors[name].as_strided(*view) for name, view in wide.views.items() if name != problem.output}
        return convolve(wide, tensors | rows).squeeze(2)
    if problem.direction == "fwd":
        with torch._C._DisableAutocast():
            return torch.convolution(tensors["x"], tensors["w"], bias, *problem.geometry)
    # Stock takes the operand whose gradient it computes, but reads only its sizes and strides.
    y = tensors["y"]
    like = y.new_empty_strided(*problem.output_view)
    if problem.direction == "bwd_weights":
        return convolution_backward(y, tensors["x"], like, None, *problem.geometry, (False, True, False))[1]
    result = convolution_backward(y, like, tensors["w"], None, *problem.geometry, (True, False, False))[0]
    return result if bias is None else result.add_(bias.view(-1, *[1] * problem.rank))


def _widened(problem: Problem, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    image = fp8.widened(tensors[problem.source], tensors["image_scale"], problem.dtype)
    w = fp8.widened(tensors["w"], tensors["weight_scales"], problem.dtype, problem.outputs_axis)
    return {problem.source: image, "w": w}


def gradients(
    y: torch.Tensor, x: torch.Tensor, w: torch.Tensor, geometry: Geometry, wanted: tuple[bool, bool, bool]
) -> Sequence[Any]:
    """Of x, w and the bias, by stock even under `enable()`."""
    outer, this_thread.in_solver = this_thread.in_solver, True
    try:
        return convolution_backward(y, x, w, y.shape[1:2] if wanted[2] else None, *geometry, wanted)
    finally:
        this_thread.in_solver = outer


def plain(problem: Problem, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    return convolve(problem, {name: tensor for name, tensor in tensors.items() if name != "bias"})


def _unfused(problem: Problem, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    result = convolve(problem, tensors)
    for kind, args in problem.epilogue:
        if kind == "batch_norm":
            affine = (tensors.get("gamma"), tensors.get("beta"))
            result = F.batch_norm(result, tensors["mean"], tensors["variance"], *affine, eps=args[0])
        elif kind == "residual_scale":
            tensors = tensors | {"residual": fp8.widened(tensors["residual"], tensors[kind], problem.dtype)}
        elif kind == "residual_stride":
            tensors = tensors | {
                "residual": spread_residual(Op(kind, args), tensors["residual"], problem.output_view.shape)
            }
        elif kind == "residual" and problem.has("blend"):
            result = Blend.of(problem.epilogue).sum(result, tensors["residual"])
        elif kind == "residual":
            result += tensors["residual"]
        elif kind == "relu":
            result.relu_()
        elif kind in ACTIVATIONS:
            result = ACTIVATIONS[kind](result, *args)
        elif kind == "statistics":
            statistics = tensors["statistics"]
            wide = result.to(statistics.dtype)
            statistics[1], statistics[0] = torch.var_mean(wide, (0, *range(2, result.dim())), correction=0)
    return result


class Aten(Solver):
    name = STOCK
    slices = fp8 = odd_residuals = True

    def declines(self, problem: Problem, device: Device) -> str | None:
        return None

    def plan(self, problem: Problem, device: Device, config: Config) -> Plan:
        # Stock has no fast way to get statistics alone or to blend, and an untuned model would pay on every layer.
        has_passes = device.type == "cpu" or compiler.unavailable(device) is None
        if problem.has("statistics") and has_passes and not unfused.declines(problem):
            values = replace(problem, epilogue=problem.epilogue[:-1])
            return self.plan(values, device, config) + unfused.statistics(problem, device)
        if problem.has("blend") and has_passes and not unfused.declines(problem):
            return self.plan(replace(problem, epilogue=()), device, config) + unfused.epilogue(problem, device)
        function = functools.partial(_unfused if problem.epilogue else plain, problem)
        roundings = sum(op.kind != "statistics" for op in problem.epilogue)
        if problem.output_view.is_slice:
            return Plan((Call(lambda tensors: tensors[problem.output].copy_(function(tensors))),), roundings=roundings)
        return Plan((Call(function, returns=problem.output),), roundings=roundings)
