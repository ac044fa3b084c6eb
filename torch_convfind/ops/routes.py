"""The two general ways to run a fused call. `fused.py` picks and checks one for each kind of call, once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..algorithms.passes.tail import IDENTITY
from ..core.epilogue import RESIDUAL, Op, Ops
from ..core.problem import Geometry
from ..dispatch.cache import Choice, choose
from ..dispatch.scope import Scope, state
from .autograd import bare_apply, compute
from .call import Unfit, epilogue_inputs
from .copies import WeightCopy, laid_out
from .eligibility import is_plain_backward
from .tail import Passes, bias_gradient, through_output
from .tracers import only_inlined

# Takes x, w, bias, norm, residual and `forks`, and gives the output and x.
#
# With `forks`, x comes back as a view for its other users to read. Their gradient then arrives at this convolution,
# whose backward-data adds it as a residual. That saves autograd's own pass over three tensors.
Route = Callable[[Tensor, Any, Any, Any, Any, bool], tuple[Tensor, Tensor]]


def choose_forward(geometry: Geometry, epilogue: Ops, inputs: tuple[Tensor, ...]) -> Choice:
    if choice := choose("fwd", geometry, epilogue, inputs, None, state.scope):
        return choice
    raise Unfit("the operands are empty, or differ in shape, layout, type or device")


@dataclass(frozen=True)
class InEpilogue:
    """One kernel. With gradients there is no BatchNorm, and the activation's output tells its slope."""

    geometry: Geometry
    epilogue: Ops
    copy: WeightCopy
    activation: Op
    differentiable: bool
    pool: Passes | None

    def __call__(self, x: Tensor, w: Tensor, bias: Any, norm: Any, residual: Any, forks: bool) -> tuple[Tensor, Tensor]:
        inputs = epilogue_inputs(x, self.copy.of(w), bias, norm, residual)
        choice = choose_forward(self.geometry, self.epilogue, inputs)
        if self.differentiable:
            result = _apply_in_epilogue(x, w, bias, residual, (self, choice, inputs, forks))
            return result if forks else (result, x)
        y = choice.run(*inputs)[0]
        return self.pool.forward(laid_out(y, self.pool.tail.view))[0] if self.pool else y, x


class _InEpilogue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Any, residual: Any, rest: Any) -> Any:
        route, choice, inputs, forks = rest
        output = choice.run(*inputs)[0]
        ctx.options = route, choice.problem.y, state.scope, w
        ctx.save_for_backward(x, inputs[1], None if route.activation == IDENTITY else output)
        ctx.set_materialize_grads(False)
        return (output, x) if forks else output

    @staticmethod
    @only_inlined
    def backward(ctx: Any, grad: Any, joined: Any = None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return joined, None, None, None, None
        (route, view, scope, weight), (x, w, output) = ctx.options, ctx.saved_tensors
        wants_x, wants_w, wants_bias, wants_residual, _ = ctx.needs_input_grad
        if output is not None:
            grad, grad_bias = through_output(grad, output, view, route.activation, wants_bias)
        else:
            grad_bias = bias_gradient(grad) if wants_bias else None
        grad_x, grad_w = _gradients(route, x, w, weight, grad, joined, scope.resumed(), wants_x, wants_w)
        return grad_x, grad_w, grad_bias, grad if wants_residual else None, None


@dataclass(frozen=True)
class ThroughPasses:
    """A convolution, if there is one, that leaves its raw output and statistics, and one pass for the rest."""

    geometry: Geometry | None
    epilogue: Ops
    copy: WeightCopy | None
    passes: Passes
    drop: Callable[[Tensor], Tensor] | None = None

    def __call__(self, x: Tensor, w: Any, bias: Any, norm: Any, residual: Any, forks: bool) -> tuple[Tensor, Tensor]:
        tail, choice, factors = self.passes.tail, None, None
        inputs: tuple[Tensor, ...] = ()
        if self.geometry and self.copy:
            inputs = (x, self.copy.of(w)) if bias is None or norm is None else (x, self.copy.of(w), bias)
            choice = choose_forward(self.geometry, self.epilogue, inputs)
            if choice.problem.y != tail.view:
                raise Unfit("stock's layout for the output has changed")
        if self.drop:
            factors = self.drop(x.new_ones((len(x), *[1] * (x.dim() - 1)), dtype=tail.out_dtype))
        mean, variance, gamma, beta, _, momentum, _, batches, _ = norm or _NO_NORM
        if momentum is None and batches is not None:
            batches.add_(1)  # the pass divides by this count, and so cannot be the one to raise it
        rest = (self, choice, inputs, factors, (mean, variance, batches), forks)
        if tail.slope is None:
            return _forward(x, bias, gamma, beta, residual, rest)[1][0], x
        result = _apply_through_passes(x, w, bias, gamma, beta, residual, rest)
        return result if forks else (result, x)


_NO_NORM = (None,) * 9


def _forward(x: Tensor, bias: Any, gamma: Any, beta: Any, residual: Any, rest: Any) -> tuple[Any, list[Tensor]]:
    """What the pass reads, and what it writes."""
    route, choice, inputs, factors, (mean, variance, batches), _ = rest
    passes = route.passes
    y, statistics, *_ = (*choice.run(*inputs), None) if choice else (laid_out(x, passes.tail.view), None)
    if residual is not None:
        residual = laid_out(residual, passes.tail.view)
    return y, passes.forward(y, residual, factors, bias, gamma, beta, mean, variance, statistics, batches)


class _ThroughPasses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Any, bias: Any, gamma: Any, beta: Any, residual: Any, rest: Any) -> Any:
        route, choice, inputs, factors, _, forks = rest
        y, (out, *kept) = _forward(x, bias, gamma, beta, residual, rest)
        # Only a backward that is itself differentiated needs the parameters, and saving costs host time.
        ctx.options = route, state.scope, w, bias, gamma, beta
        w, y = (inputs[1], y) if choice else (None, None)
        ctx.save_for_backward(x, w, y, factors, *route.passes.kept(kept, residual))
        if not forks:
            return out
        ctx.set_materialize_grads(False)
        return out, x

    @staticmethod
    @only_inlined
    def backward(ctx: Any, grad: Any, joined: Any = None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return joined, *[None] * 6
        route, scope, weight, bias, gamma, beta = ctx.options
        passes, geometry, scope = route.passes, route.geometry, scope.resumed()
        wants_x, wants_w, wants_bias, wants_gamma, wants_beta, wants_residual, _ = ctx.needs_input_grad
        x, w, y, *kept = ctx.saved_tensors
        early_bias, late_bias = (bias, None) if passes.tail.norm else (None, bias)
        if is_plain_backward(grad):
            parameters = wants_gamma or wants_beta or (wants_bias and late_bias is not None)
            grad_y, g, grad_gamma, grad_shift = passes.backward(parameters, grad, x if y is None else y, *kept)
        else:
            with torch.enable_grad():  # the saved y has no history
                y = compute("fwd", x, route.copy.with_history(w, weight), y, geometry, scope) if geometry else x
                y = y if early_bias is None else y + early_bias.view(-1, *[1] * (y.dim() - 2))
            shift = beta if late_bias is None else late_bias
            grad_y, g, grad_gamma, grad_shift = passes.stock_backward(grad, y, gamma, shift, *kept)

        grad_x, grad_w = (
            _gradients(route, x, w, weight, grad_y, joined, scope, wants_x, wants_w) if geometry else (grad_y, None)
        )
        return (
            grad_x if wants_x else None,
            grad_w,
            None if not wants_bias else grad_shift if early_bias is None else bias_gradient(grad_y),
            grad_gamma if wants_gamma else None,
            grad_shift if wants_beta else None,
            g if wants_residual else None,
            None,
        )


_apply_in_epilogue, _apply_through_passes = bare_apply(_InEpilogue), bare_apply(_ThroughPasses)


def _gradients(
    route: Any,
    x: Tensor,
    w: Tensor,
    weight: Tensor,
    grad: Tensor,
    joined: Any,
    scope: Scope,
    wants_x: bool,
    wants_w: bool,
) -> tuple[Any, Any]:
    """For the input, and for the `weight` of which `w` is the copy."""
    geometry, grad_w = route.geometry, None
    if not is_plain_backward(grad) or not (joined is None or is_plain_backward(joined)):
        w = route.copy.with_history(w, weight)
        grad_x = compute("bwd_data", x, w, grad, geometry, scope) if wants_x else None
        grad_w = compute("bwd_weights", x, w, grad, geometry, scope) if wants_w else None
        return grad_x if joined is None else grad_x + joined, grad_w
    if wants_w:
        choice = choose("bwd_weights", geometry, (), (x, grad), w, scope)
        grad_w = choice.run(x, grad)[0] if choice else compute("bwd_weights", x, w, grad, geometry, scope)
        grad_w = route.copy.gradient(grad_w)
    # The input's gradient is made last, so that the next pass finds it in L2.
    return input_gradient(x, w, grad, joined, geometry, scope) if wants_x else None, grad_w


def input_gradient(x: Tensor, w: Tensor, grad: Tensor, joined: Any, geometry: Geometry, scope: Scope) -> Tensor:
    """Backward-data, plus `joined` unless that is None, in a plain backward."""
    epilogue, inputs = ((), (w, grad)) if joined is None else ((RESIDUAL,), (w, grad, joined))
    if choice := choose("bwd_data", geometry, epilogue, inputs, x, scope):
        return choice.run(*inputs)[0]
    grad_x = compute("bwd_data", x, w, grad, geometry, scope)
    return grad_x if joined is None else grad_x.add_(joined)
