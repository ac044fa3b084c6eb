"""The two general ways to run a fused call. `fused.py` picks and checks one for each kind of call, once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from ..algorithms.passes.tail import IDENTITY, Slope
from ..core.epilogue import Op, Ops
from ..core.problem import Geometry
from ..dispatch.cache import Choice, choose
from ..dispatch.replays import FUSED_PYTHON_US, Replays
from ..dispatch.scope import Scope, state
from . import deferral, relay
from .autograd import bare_apply, compute
from .call import Unfit, epilogue_inputs
from .copies import WeightCopy, laid_out
from .eligibility import is_plain_backward
from .tail import Passes, bias_gradient, through_output
from .tracers import only_inlined


class Route(Protocol):
    @property
    def reaches_back(self) -> bool:
        """Whether it does what the site that made its input has left to it: see deferral.py and relay.py."""

    def __call__(self, x: Tensor, w: Any, bias: Any, norm: Any, residual: Any, forks: bool) -> tuple[Tensor, Tensor]:
        """The output and x.

        With `forks`, x comes back as a view for its other users to read. Their gradient then arrives at this
        convolution, whose backward-data adds it as a residual. That saves autograd's own pass over three tensors.
        """


def choose_forward(geometry: Geometry, epilogue: Ops, inputs: tuple[Tensor, ...], scope: Scope) -> Choice:
    if choice := choose("fwd", geometry, epilogue, inputs, None, scope):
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
    reaches_back = False

    def __call__(self, x: Tensor, w: Tensor, bias: Any, norm: Any, residual: Any, forks: bool) -> tuple[Tensor, Tensor]:
        inputs = epilogue_inputs(x, self.copy.of(w), bias, norm, residual)
        choice = choose_forward(self.geometry, self.epilogue, inputs, state.scope)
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
        if are_plain(grad, joined):
            grad_x, grad_w, *_ = _gradients(route, x, w, grad, joined, scope.resumed(), (wants_x, wants_w))
        else:
            w = route.copy.with_history(w, weight)
            grad_x, grad_w = _gradients_with_history(route, x, w, grad, joined, scope.resumed(), wants_x, wants_w)
        return grad_x, grad_w, grad_bias, grad if wants_residual else None, None


class ThroughPasses:
    """A convolution, if there is one, that leaves its raw output and statistics, and one pass for the rest."""

    def __init__(
        self,
        geometry: Geometry | None,
        epilogue: Ops,
        copy: WeightCopy | None,
        passes: Passes,
        drop: Callable[[Tensor], Tensor] | None = None,
        reaches_back: bool = False,
        relays: Ops = (),
        deferred: Ops = (),
    ) -> None:
        self.geometry, self.epilogue, self.copy, self.passes, self.drop = geometry, epilogue, copy, passes, drop
        self.reaches_back, self.deferred = reaches_back, deferred
        self.offer = relay.Offer(relays, self._lend) if relays else None
        self.forward = Replays(self._forward, FUSED_PYTHON_US, are_alike=True).run
        self.backward = Replays(self._backward, FUSED_PYTHON_US).run

    def __call__(self, x: Tensor, w: Any, bias: Any, norm: Any, residual: Any, forks: bool) -> tuple[Tensor, Tensor]:
        tail, factors = self.passes.tail, None
        if self.drop:
            factors = self.drop(x.new_ones((len(x), *[1] * (x.dim() - 1)), dtype=tail.out_dtype))
        mean, variance, gamma, beta, _, momentum, _, batches, _ = norm or _NO_NORM
        if momentum is None and batches is not None:
            batches.add_(1)  # the pass divides by this count, and so cannot be the one to raise it
        others = (factors, mean, variance, batches)
        if tail.slope is None:
            return self.forward(state.scope, (), x, w, bias, gamma, beta, residual, *others)[0], x
        result = _apply_through_passes(x, w, bias, gamma, beta, residual, (self, others, forks))
        return result if forks else (result, x)

    def _forward(
        self,
        scope: Scope,
        before: Ops,
        x: Tensor,
        w: Any,
        bias: Any,
        gamma: Any,
        beta: Any,
        residual: Any,
        *others: Any,
    ) -> Sequence[Any]:
        """The output, and then what backward needs besides `x`, if there is to be one.

        `before` is the prologue that is pending for `x`, whose tensors then come last.
        """
        (factors, mean, variance, batches, *pending), tail, y, statistics = others, self.passes.tail, None, None
        if self.geometry and self.copy:
            w = self.copy.of(w)
            inputs = (x, w, bias) if bias is not None and tail.norm else (x, w)
            problem = self.geometry, self.epilogue, inputs
            made = deferral.convolve(*problem, deferral.Pending(before, *pending), scope) if before else None
            y, statistics, *_ = *(made or choose_forward(*problem, scope).run(*inputs)), None
        raw = laid_out(x if y is None else y, tail.view)
        if residual is not None:
            residual = laid_out(residual, tail.view)
        run: Any = self.passes.deferred_forward.run if self.deferred else self.passes.forward
        out, *kept = run(raw, residual, factors, bias, gamma, beta, mean, variance, statistics, batches)
        return (out,) if tail.slope is None else (out, w, y, factors, *self.passes.kept(kept, residual))

    def _lend(self, saved: Sequence[Any]) -> Sequence[Any]:
        x, _, y, _, coefficients, kept, _ = saved
        return kept if self.passes.tail.slope is Slope.FROM_MASK else None, x if y is None else y, coefficients

    def _backward(self, scope: Scope, options: relay.Options, grad: Tensor, joined: Any, *rest: Any) -> Sequence[Any]:
        (corrections, grad_gamma, grad_beta), lent, (x, w, y, *kept) = rest[:3], rest[3:6], rest[6:]
        needs, raw = options.needs, x if y is None else y
        _, _, wants_bias, wants_gamma, wants_beta, *_ = needs
        if options.is_begun:
            found = self.passes.relayed_backward(grad, raw, kept[1], corrections), grad, grad_gamma, grad_beta
        else:
            parameters = wants_gamma or wants_beta or (wants_bias and not self.passes.tail.norm)
            found = self.passes.backward(parameters, grad, raw, *kept)
        conv: Sequence[Any] = (found[0], *relay.NO_INPUT_GRADIENT)
        if self.geometry:
            conv = _gradients(self, x, w, found[0], joined, scope, needs, options.relays, *lent)
        return *self.wanted(needs, conv[:2], found), *conv[2:]

    def wanted(self, needs: Any, conv: Sequence[Any], passes: Sequence[Any]) -> list[Any]:
        """What `_ThroughPasses.backward` returns, from the gradients of the convolution and those of the passes."""
        grad_y, g, grad_gamma, grad_shift = passes
        grad_bias = bias_gradient(grad_y) if needs[2] and self.passes.tail.norm else grad_shift
        gradients = (*conv, grad_bias, grad_gamma, grad_shift, g, None)
        return [gradient if needed else None for gradient, needed in zip(gradients, needs, strict=True)]


_NO_NORM = (None,) * 9


class _ThroughPasses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Any, bias: Any, gamma: Any, beta: Any, residual: Any, rest: Any) -> Any:
        (route, others, forks), scope = rest, state.scope
        source: Any = x.grad_fn if route.reaches_back else None
        before, *pending = getattr(source, "pending", deferral.NOTHING)
        out, *saved = route.forward(scope, before, x, w, bias, gamma, beta, residual, *others, *pending)
        if before:
            source.pending = deferral.NOTHING
        if route.deferred:
            _, y, _, coefficients, *_ = saved
            ctx.pending = deferral.Pending(route.deferred, y, coefficients)
        # Only a backward that is itself differentiated needs the parameters, and saving costs host time.
        ctx.options = route, scope, w, bias, gamma, beta
        ctx.save_for_backward(x, *saved)
        relay.connect(ctx, route, source)
        if not forks:
            return out
        ctx.set_materialize_grads(False)
        return out, x

    @staticmethod
    @only_inlined
    def backward(ctx: Any, grad: Any, joined: Any = None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return joined, *[None] * 6
        (route, scope, weight, bias, gamma, beta), needs = ctx.options, ctx.needs_input_grad
        if are_plain(grad, joined):
            return relay.backward(ctx, route.backward, scope.resumed(), grad, joined, *ctx.saved_tensors)

        (x, w, y, *kept), passes, scope = ctx.saved_tensors, route.passes, scope.resumed()
        with torch.enable_grad():  # the saved y has no history
            w = route.copy.with_history(w, weight) if route.geometry else w
            y = compute("fwd", x, w, y, route.geometry, scope) if route.geometry else x
            if passes.tail.norm and bias is not None:
                y = y + bias.view(-1, *[1] * (y.dim() - 2))
        found = passes.stock_backward(grad, y, gamma, beta if passes.tail.norm else bias, *kept)
        conv = (found[0], None)
        if route.geometry:
            conv = _gradients_with_history(route, x, w, found[0], joined, scope, *needs[:2])
        return tuple(route.wanted(needs, conv, found))


_apply_in_epilogue, _apply_through_passes = bare_apply(_InEpilogue), bare_apply(_ThroughPasses)


def are_plain(grad: Tensor, joined: Tensor | None) -> bool:
    return is_plain_backward(grad) and (joined is None or is_plain_backward(joined))


def _gradients(
    route: Any, x: Tensor, w: Tensor, grad: Tensor, joined: Any, scope: Scope, needs: Sequence[bool], *relays: Any
) -> Sequence[Any]:
    """For the input, and for the weight of which `w` is the copy, in a plain backward. Then what was relayed."""
    geometry, grad_w = route.geometry, None
    if needs[1]:
        choice = choose("bwd_weights", geometry, (), (x, grad), w, scope)
        grad_w = choice.run(x, grad)[0] if choice else compute("bwd_weights", x, w, grad, geometry, scope)
        grad_w = route.copy.gradient(grad_w)
    # The input's gradient is made last, so that the next pass finds it in L2.
    found = relay.input_gradient(x, w, grad, joined, geometry, scope, *relays) if needs[0] else relay.NO_INPUT_GRADIENT
    return found[0], grad_w, *found[1:]


def _gradients_with_history(
    route: Any, x: Tensor, w: Tensor, grad: Tensor, joined: Any, scope: Scope, wants_x: bool, wants_w: bool
) -> tuple[Any, Any]:
    grad_x = compute("bwd_data", x, w, grad, route.geometry, scope) if wants_x else None
    grad_w = compute("bwd_weights", x, w, grad, route.geometry, scope) if wants_w else None
    return grad_x if joined is None else grad_x + joined, grad_w
