"""The streaming passes as one differentiable operator."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..algorithms.passes import batchnorm, walk
from ..algorithms.passes.tail import IDENTITY, TWO_SLOPES, Norm, Pool, Slope, Tail
from ..core.device import Device
from ..core.epilogue import ACTIVATIONS, Op
from ..core.problem import DTYPE_NAMES, VECTOR_BYTES
from ..core.view import View
from ..runtime import driver
from ..runtime.executable import Executable
from .eligibility import is_plain_backward, lacks_passes

_OPTIONAL = batchnorm.FORWARD_INPUTS[1:]


def target(device: torch.device) -> tuple[Device, driver.Gpu | None]:
    """What to plan for, and what launches the plans."""
    return driver.describe_device(device), driver.gpu(device.index) if device.type == "cuda" else None


class Passes:
    """One tail on one device. Each plan is built when it is first run."""

    def __init__(self, tail: Tail, device: torch.device) -> None:
        self.tail, self.device = tail, device
        self.output_view = tail.output_view
        self._backward: dict[bool, tuple[Executable | None, list[str]]] = {}

    @functools.cached_property
    def forward(self) -> Executable:
        description, gpu = target(self.device)
        plan, outputs = batchnorm.forward(self.tail, description)
        return Executable(plan, batchnorm.FORWARD_INPUTS, outputs, self.device, self._label("forward"), gpu)

    def backward(self, parameters: bool, grad: Tensor, *saved: Tensor | None) -> dict[str, Tensor]:
        """The outputs of `batchnorm.backward`, by name, given its inputs in order."""
        if parameters not in self._backward:
            description, gpu = target(self.device)
            plan, outputs = batchnorm.backward(self.tail, description, parameters)
            label = self._label("backward")
            loaded = Executable(plan, batchnorm.BACKWARD_INPUTS, outputs, self.device, label, gpu) if outputs else None
            self._backward[parameters] = loaded, list(outputs)
        executable, names = self._backward[parameters]
        return dict(zip(names, executable.run(grad, *saved), strict=True)) if executable else {}

    def _label(self, direction: str) -> str:
        return f"the {direction} pass of {self.tail.activation} on {list(self.tail.view.shape)} {self.tail.dtype}"


def has_layout(tensor: Tensor, view: View) -> bool:
    strides = tensor.stride()
    return strides == view.strides or View(view.shape, strides).significant_strides == view.significant_strides


def laid_out(tensor: Tensor, view: View) -> Tensor:
    """`tensor`, or a copy of it, with this dense layout and aligned for vectors."""
    if tensor.data_ptr() % VECTOR_BYTES == 0 and has_layout(tensor, view) and not tensor.is_neg():
        return tensor
    return tensor.new_empty_strided(*view).copy_(tensor)


@functools.lru_cache(maxsize=4096)
def _passes(
    view: View,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    device: torch.device,
    absent: tuple[bool, ...],
    activation: Op,
    norm: Norm | None,
    pool: Pool | None,
    differentiable: bool,
) -> Passes:
    operands = frozenset(name for name, missing in zip(_OPTIONAL, absent, strict=True) if not missing)
    if not differentiable:
        slope = None
    elif activation == IDENTITY:
        slope = Slope.NONE
    elif "residual" in operands and activation.kind in TWO_SLOPES and target(device)[0].type == "cuda":
        slope = Slope.FROM_MASK
    else:
        slope = Slope.FROM_INPUTS
    return Passes(Tail(view, dtype, out_dtype, operands, activation, norm, pool, slope), device)


def run_tail(
    x: Tensor,
    view: View,
    out_dtype: torch.dtype,
    operands: tuple[Tensor | None, ...],
    activation: Op,
    norm: Norm | None = None,
    pool: Pool | None = None,
) -> Tensor:
    """`operands` follow `x` in `FORWARD_INPUTS`. They must be as `Tail` describes, and `x` dense with this `view`."""
    residual, factors, bias, gamma, beta, *buffers = operands
    differentiable = torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in (x, residual, bias, gamma, beta)
    )
    absent = tuple([operand is None for operand in operands])
    passes = _passes(view, x.dtype, out_dtype, x.device, absent, activation, norm, pool, differentiable)
    if differentiable:
        return _TailFunction.apply(x, residual, bias, gamma, beta, (passes, factors, buffers))
    return _forward(passes, x, residual, factors, bias, gamma, beta, *buffers)[0]


def _forward(passes: Passes, x: Tensor, residual: Tensor | None, *others: Any) -> list[Tensor]:
    view = passes.tail.view
    return passes.forward.run(laid_out(x, view), residual if residual is None else laid_out(residual, view), *others)


class _TailFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Any, bias: Any, gamma: Any, beta: Any, rest: Any) -> Tensor:
        passes, factors, buffers = rest
        out, coefficients, kept, places, *_ = (
            *_forward(passes, x, residual, factors, bias, gamma, beta, *buffers),
            None,
            None,
        )
        if kept is None and passes.tail.slope is Slope.FROM_INPUTS:
            kept = residual
        ctx.passes = passes
        ctx.save_for_backward(x, factors, coefficients, kept, places, bias, gamma, beta)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        passes, needs = ctx.passes, ctx.needs_input_grad
        tail, view = passes.tail, passes.output_view
        if not is_plain_backward(grad):
            return *_stock_backward(tail, needs, grad, *ctx.saved_tensors), None
        # Hooks on saved tensors may hand them back in another layout.
        x, factors, coefficients, kept, places = ctx.saved_tensors[:5]
        if kept is not None and tail.slope is not Slope.FROM_MASK:
            kept = laid_out(kept, view)
        places = places if places is None else laid_out(places, view)
        grad = laid_out(grad, view)
        results = passes.backward(any(needs[2:]), grad, laid_out(x, tail.view), factors, coefficients, kept, places)
        g, grad_beta = results.get("g", grad), results.get("grad_beta")
        gradients = (results.get("grad_x", g), g, grad_beta, results.get("grad_gamma"), grad_beta, None)
        return tuple([gradient if needed else None for gradient, needed in zip(gradients, needs, strict=True)])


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
            return passes.backward(True, laid_out(grad, view), None, None, None, None, None)["grad_beta"]
    return grad.sum((0, *range(2, grad.dim())))


def through_output(grad: Tensor, output: Tensor, view: View, activation: Op, wants_bias: bool) -> tuple[Tensor, Any]:
    """In one pass, the gradient before an activation in `INVERTIBLE`, and if wanted that of the bias."""
    if is_plain_backward(grad) and (passes := _after_epilogue(view, grad.dtype, grad.device, activation)):
        results = passes.backward(wants_bias, laid_out(grad, view), None, None, None, laid_out(output, view), None)
        return results["g"], results.get("grad_beta")
    if activation.kind == "relu":
        grad = torch.ops.aten.threshold_backward(grad, output, 0)
    else:
        grad = getattr(torch.ops.aten, f"{activation.kind}_backward")(grad, output)
    return grad, bias_gradient(grad) if wants_bias else None


def _stock_backward(tail: Tail, needs: tuple[bool, ...], grad: Tensor, *saved: Any) -> list[Tensor | None]:
    """The same gradients, by computing the tail again with stock operators."""
    x, factors, coefficients, kept, _, bias, gamma, beta = saved
    create_graph, reads_residual = torch.is_grad_enabled(), tail.slope is Slope.FROM_INPUTS and not tail.pool
    if tail.slope is Slope.FROM_MASK:
        grad = torch.where(
            _unpacked(kept, tail.view), grad, grad * (tail.activation.kind == "leaky_relu" and tail.activation.args[0])
        )

    def each_channel(values: Tensor) -> Tensor:
        return values.view(-1, *[1] * (x.dim() - 2))

    with torch.enable_grad(), torch.autocast(x.device.type, enabled=False):
        # Fresh views, because one input may have been computed from another.
        inputs = [
            one if one is None else one.view_as(one) for one in (x, kept if reads_residual else None, bias, gamma, beta)
        ]
        z, residual, bias, gamma, beta = (one if one is None else one.to(tail.sum_dtype) for one in inputs)
        if tail.norm and tail.training:
            z = F.batch_norm(z, None, None, training=True, eps=tail.norm.eps)
        elif tail.norm:
            z = (z - each_channel(coefficients[2])) * each_channel(coefficients[3])
        z = z if gamma is None else z * each_channel(gamma)
        for shift in (bias, beta):
            z = z if shift is None else z + each_channel(shift)
        z = z if factors is None else z * factors
        z = z if residual is None else z + residual
        if tail.slope is Slope.FROM_INPUTS:
            z = ACTIVATIONS[tail.activation.kind](z, *tail.activation.args)
        out = (F.max_pool2d(z, *tail.pool) if tail.pool else z).to(tail.out_dtype)
    wanted = {place: one for place, one in enumerate(inputs) if one is not None and needs[place]}
    found = torch.autograd.grad(out, list(wanted.values()), grad, create_graph=create_graph) if wanted else ()
    gradients = {1: grad if needs[1] else None} | dict(zip(wanted, found, strict=True))
    return [gradients.get(place) for place in range(len(inputs))]


def _unpacked(mask: Tensor, view: View) -> Tensor:
    bits = torch.arange(view.numel // len(mask), dtype=torch.uint8, device=mask.device)
    return (mask[:, None] >> bits & 1).bool().as_strided(*view)
