"""A widening 1x1 convolution with training BatchNorm, whose raw output is neither written nor kept.

csrc/cuda/passes/expansion.cuh gives the algebra. Whether a call comes here depends on its shapes alone.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..algorithms.passes import expansion
from ..algorithms.passes.tail import IDENTITY, Slope, Tail
from ..core.epilogue import BIAS, GATE, MASK, RELU, RESIDUAL, Op, Ops, batch_norm
from ..core.problem import Geometry
from ..core.view import View
from ..dispatch.cache import choose
from ..dispatch.replays import FUSED_PYTHON_US, Replays
from ..dispatch.scope import Scope, state
from ..runtime.executable import Executable
from . import deferral, eligibility, relay
from .autograd import bare_apply, compute
from .copies import WeightCopy, laid_out
from .norm import BatchNorm
from .routes import are_plain
from .tail import Passes
from .tracers import only_inlined

_POINTWISE = Geometry((1, 1), (0, 0), (1, 1), False, (0, 0), 1)
_RELU6 = Op("clamp", (0.0, 6.0))


def output_view(
    x: Tensor, w: Tensor, geometry: Geometry, norm: BatchNorm, activation: Op, private: bool
) -> View | None:
    """The output's view if this path applies. Unlike stock's ReLU6 it saves the output, which must be `private`."""
    if geometry != _POINTWISE or x.dtype is not torch.bfloat16:
        return None
    if not (activation in (IDENTITY, RELU) or (activation == _RELU6 and private)):
        return None
    if norm.gamma is None or norm.beta is None or norm.gamma.dtype is not torch.float32:
        return None
    if (w.dtype, w.device, w.shape[1:]) != (x.dtype, x.device, (x.shape[1], 1, 1)) or not (x.numel() and w.numel()):
        return None
    dense = x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous() and w.is_contiguous()
    y, device = View.dense((len(x), len(w), *x.shape[2:]), channels_last=True), eligibility.target(x.device)[0]
    return y if dense and device.type == "cuda" and expansion.pays(x.shape[1], y, device) else None


class Expansion:
    """A `Route`."""

    def __init__(self, tail: Tail, w: Tensor, copy: WeightCopy, reaches_back: bool) -> None:
        assert tail.norm is not None
        self.copy, self.reaches_back = copy, reaches_back
        self.tail, self._w, self._device = tail, View(tuple(w.shape), w.stride()), w.device
        self.x = View.dense((tail.view.shape[0], w.shape[1], *tail.view.shape[2:]), channels_last=True)
        self._label = f"BatchNorm of {list(self.x.shape)} widened to {tail.channels} channels"
        self.epilogue: Ops = (batch_norm(float(tail.norm.eps)), *[RESIDUAL] * ("residual" in tail.operands))
        self.epilogue += () if tail.activation == IDENTITY else (tail.activation,)
        # A block's output is read by the next block's first convolution, whose backward-data can apply the mask.
        masks = self.epilogue[1:] == (RESIDUAL, RELU) and relay.has_kernels(w.device)
        self.offer = relay.Offer((GATE,), lambda saved: (saved[-1], None, None)) if masks else None
        self.epilogue += (MASK,) * masks
        operands = tail.operands - {"statistics", "batches"} | {"mean", "variance"}
        slope = Slope.FROM_MASK if masks else None
        given = replace(tail, operands=operands, norm=tail.norm._replace(training=False), slope=slope)
        self._instead_of_epilogue = Passes(given, w.device)
        self._statistics = functools.cache(self._load_statistics)
        self.forward = Replays(self._forward, FUSED_PYTHON_US, are_alike=True).run
        self.backward = Replays(self._backward, FUSED_PYTHON_US).run

    def _load_statistics(self, before: Ops) -> Executable:
        description, gpu = eligibility.target(self._device)
        plan, outputs = expansion.forward(self.tail, self._w.shape[1], description, before)
        return Executable(plan, expansion.FORWARD_INPUTS, outputs, self._device, self._label, gpu)

    @functools.cached_property
    def _sums(self) -> Executable:
        return self._load_sums(self.tail)

    @functools.cached_property
    def _sums_when_masked(self) -> Executable:
        return self._load_sums(replace(self.tail, activation=IDENTITY))

    def _load_sums(self, tail: Tail) -> Executable:
        description, gpu = eligibility.target(self._device)
        plan, outputs = expansion.backward(tail, self._w, description)
        return Executable(plan, expansion.BACKWARD_INPUTS, outputs, self._device, self._label, gpu)

    def __call__(
        self, x: Tensor, w: Tensor, bias: None, norm: Any, residual: Any, forks: bool
    ) -> tuple[Tensor, Tensor]:
        if norm.momentum is None and norm.batches is not None:
            norm.batches.add_(1)
        result = _apply(x, w, norm.gamma, norm.beta, residual, (self, norm, state.scope, forks))
        return result if forks else (result, x)

    def _forward(
        self, scope: Scope, before: Ops, x: Tensor, w: Tensor, gamma: Tensor, beta: Tensor, residual: Any, *others: Any
    ) -> Sequence[Any]:
        view, x, w = self.tail.view, laid_out(x, self.x), self.copy.of(w)
        mean, variance, projection, coefficients = self._statistics(before).run(x, w, gamma, beta, *others)
        inputs = (x, w, mean, variance, gamma, beta, *[residual] * (residual is not None))
        choice = choose("fwd", _POINTWISE, self.epilogue, inputs, None, scope)
        if choice and not choice.is_stock and choice.problem.y == view:
            written = choice.run(*inputs)
        else:  # stock would make a pass for each operation
            y = laid_out(compute("fwd", x, w, x, _POINTWISE, scope), view)
            residual = residual if residual is None else laid_out(residual, view)
            written = self._instead_of_epilogue.forward(y, residual, None, None, gamma, beta, mean, variance)
        return written[0], w, projection, coefficients, written[-1] if self.offer else None

    def _backward(self, scope: Scope, options: relay.Options, grad: Tensor, joined: Any, *rest: Any) -> Sequence[Any]:
        out: Any
        lent, (x, w, out, *kept), view, needs = rest[3:6], rest[6:], self.tail.view, options.needs
        sums, out = self._sums_when_masked if options.is_begun else self._sums, None if options.is_begun else out
        grad, x, out = laid_out(grad, view), laid_out(x, self.x), out if out is None else laid_out(out, view)
        grad_w, scaled_w, grad_gamma, grad_beta, mixing, offset, *written = sums.run(grad, out, x, w, *kept)
        g = grad if out is None else written[0]
        grad_w = self.copy.gradient(grad_w) if needs[1] else grad_w
        found: Sequence[Any] = relay.NO_INPUT_GRADIENT
        if needs[0]:
            joined = _correction(x, mixing, offset, joined, scope)
            found = relay.input_gradient(x, scaled_w, g, joined, _POINTWISE, scope, options.relays, *lent)
        return *_wanted([found[0], grad_w, grad_gamma, grad_beta, g, None], needs), *found[1:]


def _wanted(gradients: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
    return [gradient if needed else None for gradient, needed in zip(gradients, needs, strict=True)]


class _Expansion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, gamma: Tensor, beta: Tensor, residual: Any, rest: Any) -> Any:
        route, norm, scope, forks = rest
        running = norm.mean, norm.variance, norm.batches
        source: Any = x.grad_fn if route.reaches_back else None
        before, *pending = getattr(source, "pending", deferral.NOTHING)
        out, w, *kept = route.forward(scope, before, x, weight, gamma, beta, residual, *running, *pending)
        if before:
            source.pending = deferral.NOTHING
        ctx.options = route, scope, weight
        ctx.save_for_backward(x, w, gamma, beta, None if route.tail.activation == IDENTITY else out, *kept)
        ctx.set_materialize_grads(False)
        relay.connect(ctx, route, source)
        return (out, x) if forks else out

    @staticmethod
    @only_inlined
    def backward(ctx: Any, grad: Tensor | None, joined: Tensor | None = None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return joined, *[None] * 5
        (route, scope, weight), needs = ctx.options, ctx.needs_input_grad
        x, w, gamma, beta, out, *kept, _ = ctx.saved_tensors
        if are_plain(grad, joined):
            return relay.backward(ctx, route.backward, scope.resumed(), grad, joined, x, w, out, *kept)
        w = route.copy.with_history(w, weight)
        gradients = _stock_backward(route.tail, scope.resumed(), needs, grad, out, x, w, gamma, beta)
        if joined is not None:
            gradients[0] = gradients[0] + joined
        return tuple(_wanted(gradients, needs))


_apply = bare_apply(_Expansion)


def _correction(x: Tensor, mixing: Tensor, offset: Tensor, joined: Tensor | None, scope: Scope) -> Tensor:
    """The part of the input's gradient that comes through the statistics, plus `joined`."""
    if joined is not None and (
        choice := choose("fwd", _POINTWISE, (BIAS, RESIDUAL), (x, mixing, offset, joined), None, scope)
    ):
        return choice.run(x, mixing, offset, joined)[0]
    choice = choose("fwd", _POINTWISE, (BIAS,), (x, mixing, offset), None, scope)
    result = choice.run(x, mixing, offset)[0] if choice else torch.convolution(x, mixing, offset, *_POINTWISE)
    return result if joined is None else result + joined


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
