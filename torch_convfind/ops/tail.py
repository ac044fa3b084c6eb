"""Loads and runs the streaming passes, forward and backward."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..algorithms.passes import batchnorm, walk
from ..algorithms.passes.tail import IDENTITY, TWO_SLOPES, Slope, Tail
from ..core.epilogue import ACTIVATIONS, Op, unpacked
from ..core.problem import DTYPE_NAMES
from ..core.view import View
from ..runtime.executable import Executable
from . import eligibility
from .copies import laid_out
from .eligibility import is_plain_backward, lacks_passes

_ABSENT: tuple[Any, ...] = (None,) * len(batchnorm.FORWARD_INPUTS)
_GRADIENTS = ("grad_x", "g", "grad_gamma", "grad_beta")


def slope_for(activation: Op, has_residual: bool, device: torch.device) -> Slope:
    if activation == IDENTITY:
        return Slope.NONE
    masks = has_residual and activation.kind in TWO_SLOPES and eligibility.target(device)[0].type == "cuda"
    return Slope.FROM_MASK if masks else Slope.FROM_INPUTS


class Passes:
    """One tail on one device. Each plan is loaded when it is first run."""

    def __init__(self, tail: Tail, device: torch.device) -> None:
        self.tail, self._device, self._output_view = tail, device, tail.output_view
        self._label = f"{tail.activation} after {tail.norm or 'a bias'} on {list(tail.view.shape)} {tail.dtype}"
        self._backward: dict[bool, tuple[Executable | None, list[int]]] = {}

    @functools.cached_property
    def _forward(self) -> Executable:
        return self._load_forward(deferred=False)

    @functools.cached_property
    def deferred_forward(self) -> Executable:
        return self._load_forward(deferred=True)

    def _load_forward(self, deferred: bool) -> Executable:
        description, gpu = eligibility.target(self._device)
        plan, outputs = batchnorm.forward(self.tail, description, deferred)
        return Executable(plan, batchnorm.FORWARD_INPUTS, outputs, self._device, self._label, gpu)

    def forward(self, *inputs: Any) -> list[Tensor]:
        """The outputs of `batchnorm.forward`, given `FORWARD_INPUTS`, of which the last may be left out."""
        return self._forward.run(*inputs, *_ABSENT[len(inputs) :])

    def kept(self, written: list[Tensor], residual: Tensor | None) -> list[Any]:
        """The last three of `BACKWARD_INPUTS`, given forward's outputs after the first."""
        return [*written, residual if self.tail.slope is Slope.FROM_INPUTS else None, None][:3]

    def backward(self, parameters: bool, grad: Tensor, *saved: Any) -> tuple[Tensor, Tensor, Any, Any]:
        """The gradients of x, the residual, gamma, and beta or the bias; the last two only with `parameters`.

        Its tensors are `BACKWARD_INPUTS`.
        """
        grad = laid_out(grad, self._output_view)
        results: list[Any] = [*self.written_backward(parameters, grad, *saved), None]
        grad_x, g, grad_gamma, grad_beta = [results[place] for place in self._backward[parameters][1]]
        g = grad if g is None else g
        return g if grad_x is None else grad_x, g, grad_gamma, grad_beta

    @functools.cached_property
    def _relayed_backward(self) -> Executable:
        description, gpu = eligibility.target(self._device)
        plan, outputs = batchnorm.relayed_backward(self.tail, description)
        return Executable(plan, batchnorm.RELAYED_INPUTS, outputs, self._device, f"the gradient of {self._label}", gpu)

    def relayed_backward(self, grad: Tensor, x: Tensor, coefficients: Tensor, corrections: Tensor) -> Tensor:
        """The gradient of x, after a backward-data with `norm_gradient` has taken these very tensors."""
        return self._relayed_backward.run(grad, x, coefficients, corrections)[0]

    def written_backward(
        self, parameters: bool, grad: Tensor, x: Any, factors: Any, coefficients: Any, kept: Any, places: Any
    ) -> list[Tensor]:
        """`batchnorm.backward_outputs`, given a gradient with the output's layout."""
        executable, _ = self._backward.get(parameters) or self._load_backward(parameters)
        if executable is None:
            return []
        # Hooks on saved tensors may hand them back in another layout.
        if x is not None:
            x = laid_out(x, self.tail.view)
        if kept is not None and self.tail.slope is not Slope.FROM_MASK:
            view = self._output_view
            kept, places = laid_out(kept, view), places if places is None else laid_out(places, view)
        return executable.run(grad, x, factors, coefficients, kept, places)

    def _load_backward(self, parameters: bool) -> tuple[Executable | None, list[int]]:
        description, gpu = eligibility.target(self._device)
        plan, outputs = batchnorm.backward(self.tail, description, parameters)
        label = f"the gradient of {self._label}"
        loaded = Executable(plan, batchnorm.BACKWARD_INPUTS, outputs, self._device, label, gpu) if outputs else None
        self._backward[parameters] = (
            loaded,
            [list(outputs).index(name) if name in outputs else -1 for name in _GRADIENTS],
        )
        return self._backward[parameters]

    def stock_backward(
        self, grad: Tensor, x: Tensor, gamma: Any, shift: Any, factors: Any, coefficients: Any, kept: Any, places: Any
    ) -> list[Any]:
        """The same gradients, differentiably, by computing the tail again with stock operators."""
        tail, create_graph = self.tail, torch.is_grad_enabled()
        if tail.slope is Slope.FROM_MASK:
            leak = tail.activation.args[0] if tail.activation.kind == "leaky_relu" else 0
            grad = torch.where(unpacked(kept, tail.view), grad, grad * leak)
        residual = kept if tail.slope is Slope.FROM_INPUTS and not tail.pool else None

        def each_channel(values: Tensor) -> Tensor:
            return values.view(-1, *[1] * (x.dim() - 2))

        with torch.enable_grad(), torch.autocast(x.device.type, enabled=False):
            # Fresh views, because one input may have been computed from another.
            inputs: list[Any] = [one if one is None else one.view_as(one) for one in (x, residual, gamma, shift)]
            z = inputs[0].to(tail.sum_dtype)
            residual, gamma, shift = inputs[1:]
            if tail.norm and tail.training:
                z = F.batch_norm(z, None, None, training=True, eps=tail.norm.eps)
            elif tail.norm:
                z = (z - each_channel(coefficients[2])) * each_channel(coefficients[3])
            z = z if gamma is None else z * each_channel(gamma)
            z = z if shift is None else z + each_channel(shift)
            z = z if factors is None else z * factors
            z = z if residual is None else z + residual
            if tail.slope is Slope.FROM_INPUTS:
                z = ACTIVATIONS[tail.activation.kind](z, *tail.activation.args)
            out = (F.max_pool2d(z, *tail.pool) if tail.pool else z).to(tail.out_dtype)
        wanted = {place: one for place, one in enumerate(inputs) if one is not None and one.requires_grad}
        found = torch.autograd.grad(out, list(wanted.values()), grad, create_graph=create_graph) if wanted else ()
        gradients = {1: grad} | dict(zip(wanted, found, strict=True))
        return [gradients.get(place) for place in range(len(inputs))]


@functools.lru_cache(maxsize=4096)
def _after_epilogue(view: View, dtype: torch.dtype, device: torch.device, activation: Op) -> Passes | None:
    if dtype not in DTYPE_NAMES or lacks_passes(device) or walk.declines(view):
        return None
    slope = Slope.NONE if activation == IDENTITY else Slope.FROM_OUTPUT
    return Passes(Tail(view, dtype, dtype, frozenset({"bias"}), activation, slope=slope), device)


def bias_gradient(grad: Tensor) -> Tensor:
    if is_plain_backward(grad):
        view = View(tuple(grad.shape), grad.stride())
        if passes := _after_epilogue(view, grad.dtype, grad.device, IDENTITY):
            return passes.backward(True, grad, None, None, None, None, None)[3]
    return grad.sum((0, *range(2, grad.dim())))


def through_output(grad: Tensor, output: Tensor, view: View, activation: Op, wants_bias: bool) -> tuple[Tensor, Any]:
    """In one pass, the gradient before an activation in `INVERTIBLE`, and if wanted that of the bias."""
    if is_plain_backward(grad) and (passes := _after_epilogue(view, grad.dtype, grad.device, activation)):
        _, g, _, grad_bias = passes.backward(wants_bias, grad, None, None, None, output, None)
        return g, grad_bias
    if activation.kind == "relu":
        grad = torch.ops.aten.threshold_backward(grad, output, 0)
    else:
        grad = getattr(torch.ops.aten, f"{activation.kind}_backward")(grad, output)
    return grad, bias_gradient(grad) if wants_bias else None
