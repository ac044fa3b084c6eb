"""The routines of a convolution that runs on its own, at any batch and image size."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..core.bounded import BoundedDict
from ..core.epilogue import BIAS
from ..core.formulas import Formulas, Sizes
from ..core.problem import Geometry, Problem
from ..core.view import View
from ..dispatch.describe import describe, is_channels_last_in_stock
from ..graph import hardware
from ..graph.inputs import Image, numbers, values
from ..graph.lowering import Accepts, Lowering
from ..graph.schedule import Routine
from ..graph.steps import Convolve, Steps, StockGradients, Value, dense_like
from .arguments import autocast
from .directions import summed
from .eligibility import is_readable, whole_call


class Lone:
    """It makes autocast's copies of the weight and bias itself.

    As autograd nodes of their own they would cost nearly as much host time as the convolution.
    """

    def __init__(self, problem: Problem, channels_last: bool, x: Tensor, w: Tensor, bias: Tensor | None) -> None:
        self.problem, self.first_sizes, self.device, self._channels_last = problem, numbers(x), x.device, channels_last
        self.wanted = [one is not None and one.requires_grad and torch.is_grad_enabled() for one in (x, w, bias)]
        self.learns, self._image = any(self.wanted), Image.of(x)
        self._parameters = {name: Value.of(one) for name, one in (("w", w), ("bias", bias)) if one is not None}
        self.only_convolves = not self.learns and all(one.dtype is problem.dtype for one in self._parameters.values())
        axes = zip(w.shape[2:], problem.geometry.dilation, problem.geometry.padding, strict=True)
        self._least_sizes = 1, 1, *(max(1, (taps - 1) * gap + 1 - 2 * pad) for taps, gap, pad in axes)
        self._is_planar = _has_rows_inside(w.shape, w.stride()) and not (channels_last or problem.geometry.transposed)
        self.forward, self._problems = Lowering(self._write_forward, x.device), Formulas[Problem]()
        self._backward: BoundedDict[Hashable, Lowering] = BoundedDict(16)

    def takes(self, x: Tensor, w: Tensor) -> bool:
        """For a call that is like the first but for the shape and strides of `x`."""
        shape, strides = x.shape, x.stride()
        if shape[1] != self._image.channels:
            return False
        # Asking stock for its layout would be a tenth of the cost of a new size.
        if self._is_planar and _has_rows_inside(shape, strides) and all(map(operator.ge, shape, self._least_sizes)):
            return True
        return _stock_layout(x, w, self.problem.geometry) is self._channels_last

    def problem_at(self, sizes: Sizes) -> Problem:
        return self._problems(self._resized, sizes, will_vary=True)

    def _resized(self, sizes: Sizes) -> Problem:
        (x,), problem = values([self._image], sizes), self.problem
        y = View.dense(problem.geometry.output_shape(x.view.shape, problem.w.shape), self._channels_last)
        return replace(problem, x=x.view, y=y)

    def _write_forward(self, sizes: Sizes, _: Accepts) -> Routine:
        (x,), steps = values([self._image], sizes), Steps(hardware.target(self.device))
        problem, operands = self._resized(sizes), dict(self._parameters)
        for name, value in self._parameters.items():
            if value.dtype is not problem.dtype:
                operands[name] = steps.copy(value, *problem.inputs[name], is_weight=True)
        results = [steps.add(Convolve(problem), x=x, **operands)["y"], operands["w"]]
        return Routine([x, self._parameters["w"], self._parameters.get("bias") or replace(x)], steps.written, results)

    def backward(self, grad: Tensor, x: Tensor, w: Tensor) -> Lowering | None:
        """Its sizes are the `numbers` of the gradient and of `x`. None if no solver of ours should see these."""
        geometry, (wants_x, wants_w, _) = self.problem.geometry, self.wanted
        images, channels_last = [Image.of(grad), Image.of(x)], _stock_layout(x, w, geometry)
        if (lowering := self._backward.get(key := (whole_call(w), channels_last, *images))) is None:
            described = [describe("bwd_weights", geometry, (), (x, grad), w)] if wants_w else []
            described += [describe("bwd_data", geometry, (), (w, grad), x)] if wants_x else []
            if channels_last is None or not all(described):
                return None
            write = functools.partial(self._write_backward, described, [*images, Value.of(w)], channels_last)  # type: ignore[arg-type]
            lowering = self._backward[key] = Lowering(write, self.device)
        return lowering

    def _write_backward(
        self,
        like: Sequence[Problem],
        given: Sequence[Value | Image],
        channels_last: bool,
        sizes: Sizes,
        accepts: Accepts,
    ) -> Routine:
        steps, operands = Steps(hardware.target(self.device)), dict(zip("yxw", values(given, sizes), strict=True))
        x, y = operands["x"].view, operands["y"].view
        images = {"bwd_weights": x, "bwd_data": View.dense(x.shape, channels_last)}
        problems = [replace(problem, x=images[problem.direction], y=y) for problem in like]
        stock = tuple(problem for problem in problems[::-1] if not accepts(problem, "kernel"))
        ours = [problem for problem in problems if problem not in stock]
        bias_in_stock = self.wanted[2] and bool(stock) and not ours
        found = dict(steps.add(StockGradients(stock, bias_in_stock), **operands)) if stock else {}
        if self.wanted[2] and not bias_in_stock:
            found["bias"] = summed(steps, operands["y"], self.device)
        for problem in ours:
            found |= steps.add(Convolve(problem), **{name: operands[name] for name in problem.inputs})
        for name, parameter in self._parameters.items():
            if name in found and parameter.dtype is not found[name].dtype:
                found[name] = steps.copy(found[name], dense_like(parameter.view), parameter.dtype, is_weight=True)
        return Routine(
            list(operands.values()), steps.written, [found.get(name) for name in ("x", "w", "bias", "nothing")]
        )


def _stock_layout(x: Tensor, w: Tensor, geometry: Geometry) -> bool | None:
    """Whether its results are channels-last, or None if it refuses these sizes."""
    try:
        if geometry.transposed:  # stock's choice of a backend checks only the others
            geometry.output_shape(x.shape, w.shape)
        return is_channels_last_in_stock(x, w if w.dtype is x.dtype else torch.empty_like(w, dtype=x.dtype), geometry)
    except torch.OutOfMemoryError:
        raise
    except (ValueError, TypeError, RuntimeError):
        return None


def _has_rows_inside(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Then no backend takes the tensor for channels-last."""
    return strides[-1] == 1 < strides[1] and shape[-1] > 1


lones: BoundedDict[Hashable, Lone] = BoundedDict(2048)


def lone_for(x: Tensor, w: Tensor, bias: Tensor | None, geometry: Geometry) -> Lone | None:
    parameters = (w,) if bias is None else (w, bias)
    if not is_readable(x, *parameters):
        return None
    if (channels_last := _stock_layout(x, w, geometry)) is None:
        return None
    key = whole_call(w, bias), geometry, Image.of(x, x.requires_grad), channels_last
    if (lone := lones.get(key)) is None:
        with torch.no_grad():
            problem = describe("fwd", geometry, (BIAS,) * (bias is not None), (x, *autocast(*parameters)), None)
        if problem:
            lone = lones[key] = Lone(problem, channels_last, x, w, bias)
    return lone
