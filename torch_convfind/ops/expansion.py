"""A widening 1x1 convolution with training BatchNorm, whose raw output is neither written nor kept.

csrc/cuda/passes/expansion.cuh gives the algebra. Whether a call comes here depends on its shapes alone.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..algorithms.passes import expansion
from ..algorithms.passes.tail import IDENTITY, Norm, Slope, Tail
from ..core.epilogue import BIAS, RELU, RESIDUAL, Op, batch_norm
from ..core.problem import Geometry
from ..core.view import View
from ..dispatch.cache import choose
from ..dispatch.scope import Scope, state
from ..runtime.executable import Executable
from . import tail as passes
from .autograd import compute
from .eligibility import is_plain_backward
from .fused_autograd import input_gradient
from .norm import BatchNorm

_POINTWISE = Geometry((1, 1), (0, 0), (1, 1), False, (0, 0), 1)
_RELU6 = Op("clamp", (0.0, 6.0))


def output_view(
    x: Tensor, w: Tensor, geometry: Geometry, norm: BatchNorm, activation: Op, private: bool
) -> View | None:
    """The output's view if this path applies. Unlike stock's ReLU6 it saves the output, which must be `private`."""
    if geometry != _POINTWISE or x.dtype is not torch.bfloat16:
        return None
    view = _view(x.shape, x.stride(), w.shape, w.stride(), x.device)
    if view is None or not (activation in (IDENTITY, RELU) or (activation == _RELU6 and private)):
        return None
    affine = norm.gamma is not None and norm.beta is not None and norm.gamma.dtype is torch.float32
    return view if affine and (w.dtype, w.device) == (x.dtype, x.device) and not w.is_neg() else None


@functools.lru_cache(maxsize=4096)
def _view(x_shape: Any, x_strides: Any, w_shape: Any, w_strides: Any, device: torch.device) -> View | None:
    x, w, description = View(tuple(x_shape), x_strides), View(tuple(w_shape), w_strides), passes.target(device)[0]
    if description.type != "cuda" or w.shape[1:] != (x.shape[1], 1, 1) or not (x.numel and w.numel):
        return None
    y = View.dense((x.shape[0], w.shape[0], *x.shape[2:]), channels_last=True)
    dense = x.is_channels_last and not x.is_contiguous and w.is_contiguous
    return y if dense and expansion.pays(x.shape[1], y, description) else None


class _Plans:
    def __init__(self, tail: Tail, w: View, device: torch.device) -> None:
        self.tail, self.w, self.device = tail, w, device
        self.x = View.dense((tail.view.shape[0], w.shape[1], *tail.view.shape[2:]), channels_last=True)
        self._label = f"BatchNorm of the widening of {list(self.x.shape)} to {tail.channels} channels"

    @functools.cached_property
    def forward(self) -> Executable:
        description, gpu = passes.target(self.device)
        plan, outputs = expansion.forward(self.tail, self.w.shape[1], description)
        return Executable(plan, expansion.FORWARD_INPUTS, outputs, self.device, self._label, gpu)

    @functools.cached_property
    def backward(self) -> Executable:
        description, gpu = passes.target(self.device)
        plan, outputs = expansion.backward(self.tail, self.w, description)
        return Executable(plan, expansion.BACKWARD_INPUTS, outputs, self.device, self._label, gpu)


@functools.lru_cache(maxsize=1024)
def _plans(view: View, w: View, device: torch.device, activation: Op, norm: Norm, tracks: bool, counts: bool) -> _Plans:
    operands = frozenset(["gamma", "beta", *["running_mean", "running_variance"] * tracks, *["batches"] * counts])
    return _Plans(
        Tail(view, torch.bfloat16, torch.bfloat16, operands, activation, norm, slope=Slope.FROM_OUTPUT), w, device
    )


def run(x: Tensor, w: Tensor, view: View, norm: BatchNorm, residual: Tensor | None, activation: Op, forks: bool) -> Any:
    """The output and the input, as in `fused_autograd.convolve`."""
    description = norm.begin(torch.float32)
    tracks, counts = norm.mean is not None, norm.batches is not None
    plans = _plans(view, View(tuple(w.shape), w.stride()), x.device, activation, description, tracks, counts)
    forks = forks and x.requires_grad
    result = _Expansion.apply(x, w, norm.gamma, norm.beta, residual, (plans, norm, state.scope, forks))
    return result if forks else (result, x)


class _Expansion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, w: Tensor, gamma: Tensor, beta: Tensor, residual: Any, rest: Any) -> Any:
        plans, norm, scope, forks = rest
        tail, x = plans.tail, passes.laid_out(input, plans.x)
        mean, variance, projection, coefficients = plans.forward.run(
            x, w, gamma, beta, norm.mean, norm.variance, norm.batches
        )

        epilogue, inputs = [batch_norm(float(norm.eps))], [x, w, mean, variance, gamma, beta]
        if residual is not None:
            epilogue, inputs = [*epilogue, RESIDUAL], [*inputs, residual]
        if tail.activation != IDENTITY:
            epilogue.append(tail.activation)
        choice = choose("fwd", _POINTWISE, tuple(epilogue), inputs, None, scope)
        if choice and not choice.is_stock and choice.problem.y == tail.view:
            out = choice.run(*inputs)[0]
        else:  # stock would make a pass for each operation
            y, operands = (
                compute("fwd", x, w, x, _POINTWISE, scope),
                (residual, None, None, gamma, beta, mean, variance),
            )
            out = passes.run_tail(
                y, tail.view, y.dtype, (*operands, *[None] * 4), tail.activation, Norm(norm.eps, mean.dtype)
            )

        ctx.options = plans, scope
        ctx.save_for_backward(
            input, w, gamma, beta, None if tail.activation == IDENTITY else out, projection, coefficients
        )
        ctx.set_materialize_grads(False)
        return (out, input) if forks else out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, joined: Tensor | None = None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if grad is None:
            return joined, *[None] * 5
        (plans, scope), needs = ctx.options, ctx.needs_input_grad
        x, w, gamma, beta, out, projection, coefficients = ctx.saved_tensors
        if is_plain_backward(grad) and (joined is None or is_plain_backward(joined)):
            view, scope = plans.tail.view, scope.resumed()
            grad, x, out = (
                passes.laid_out(grad, view),
                passes.laid_out(x, plans.x),
                out if out is None else passes.laid_out(out, view),
            )
            results = plans.backward.run(grad, out, x, w, projection, coefficients)
            grad_w, scaled_w, grad_gamma, grad_beta, mixing, offset, g, *_ = *results, grad
            grad_x = None
            if needs[0]:
                grad_x = input_gradient(
                    x, scaled_w, g, _correction(x, mixing, offset, joined, scope), _POINTWISE, scope
                )
            gradients = [grad_x, grad_w, grad_gamma, grad_beta, g, None]
        else:
            gradients = _stock_backward(plans.tail, scope.resumed(), needs, grad, out, x, w, gamma, beta)
            if joined is not None:
                gradients[0] = gradients[0] + joined
        return tuple([gradient if needed else None for gradient, needed in zip(gradients, needs, strict=True)])


def _correction(x: Tensor, mixing: Tensor, offset: Tensor, joined: Tensor | None, scope: Scope) -> Tensor:
    """The part of the input's gradient that comes through the statistics, plus `joined`."""
    if joined is not None and (
        choice := choose("fwd", _POINTWISE, (BIAS, RESIDUAL), (x, mixing, offset, joined), None, scope)
    ):
        return choice.run(x, mixing, offset, joined)[0]
    choice = choose("fwd", _POINTWISE, (BIAS,), (x, mixing, offset), None, scope)
    result = choice.run(x, mixing, offset)[0] if choice else torch.convolution(x, mixing, offset, *_POINTWISE)
    return result if joined is None else result.add_(joined)


def _stock_backward(tail: Tail, scope: Scope, needs: Any, grad: Tensor, out: Any, *inputs: Tensor) -> list[Any]:
    """The same gradients, differentiably, by computing the convolution and BatchNorm again."""
    assert tail.norm is not None
    create_graph = torch.is_grad_enabled()
    if out is not None:
        low, high = tail.activation.args or (0.0, torch.inf)
        grad = torch.ops.aten.hardtanh_backward(grad, out.detach(), low, high)
    with torch.enable_grad():
        x, w, gamma, beta = views = [tensor.view_as(tensor) for tensor in inputs]
        z = F.batch_norm(compute("fwd", x, w, x, _POINTWISE, scope), None, None, gamma, beta, True, 0.0, tail.norm.eps)
    wanted = [view for view, needed in zip(views, needs, strict=False) if needed]
    found = iter(torch.autograd.grad(z, wanted, grad, create_graph=create_graph) if wanted else ())
    return [*(next(found) if needed else None for needed in needs[:4]), grad, None]
