"""The one autograd Function, through which each direction goes to the Find cache on its own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..algorithms import aten
from ..core.problem import Direction, Geometry
from ..dispatch.cache import Choice, choose, run_together
from ..dispatch.choosing import is_capturing
from ..dispatch.replays import Replays
from ..dispatch.scope import Scope, state
from .eligibility import is_ordinary
from .shortcut import Shortcut
from .tail import bias_gradient
from .tracers import only_inlined


class Convolution(torch.autograd.Function):
    """Computes one of `x`, `w` and `y` from the other two, as `choice` says.

    The three are factors of one trilinear form. So the gradient for an input is the direction that computes that
    input, with the incoming gradient in the output's place, and derivatives of any order need nothing else.

    A forward choice with a `narrowing` takes the weight and bias as they are before autocast.
    """

    @staticmethod
    def forward(ctx: Any, choice: Choice, scope: Scope, *inputs: Tensor) -> Tensor:
        if choice.narrowing:
            (output, second), weight = choice.narrowing.convolve(scope, None, *inputs), inputs[1]
        else:
            output, second, weight = choice.run(*inputs)[0], inputs[1], None
        ctx.options = choice, scope, weight
        ctx.save_for_backward(inputs[0], second)
        return output

    @staticmethod
    @only_inlined
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (choice, saved_scope, weight), (first, second) = ctx.options, ctx.saved_tensors
        problem, scope, needs = choice.problem, saved_scope.resumed(), ctx.needs_input_grad
        if problem.direction == "fwd":
            if torch.is_grad_enabled() or not is_ordinary(grad, first, second):
                second = choice.narrowing.copies[0].with_history(second, weight) if choice.narrowing else second
                found = gradients(grad, first, second, problem.geometry, _wanted(needs), scope)
                return None, None, *found[: len(needs) - 2]
            if choice.backward is None:
                choice.backward = Replays(functools.partial(_plain_gradients, choice)).run
            return None, None, *choice.backward(scope, (needs, scope is saved_scope), grad, first, second)
        geometry, (_, _, wants_first, wants_second) = problem.geometry, needs
        if problem.direction == "bwd_data":  # of w and y
            grads = (
                compute("bwd_weights", grad, first, second, geometry, scope) if wants_first else None,
                compute("fwd", grad, first, second, geometry, scope) if wants_second else None,
            )
        else:  # of x and y
            grads = (
                compute("bwd_data", first, grad, second, geometry, scope) if wants_first else None,
                compute("fwd", first, grad, second, geometry, scope) if wants_second else None,
            )
        return None, None, *grads


def _wanted(needs: Sequence[bool]) -> tuple[bool, bool, bool]:
    return needs[2], needs[3], any(needs[4:])


def _plain_gradients(forward: Choice, scope: Scope, options: Any, grad: Tensor, x: Tensor, w: Tensor) -> Sequence[Any]:
    needs, is_forwards_scope = options
    settled = forward if is_forwards_scope else None
    grad_x, *others = gradients(grad, x, w, forward.problem.geometry, _wanted(needs), scope, settled)[: len(needs) - 2]
    return grad_x, *(forward.narrowing.widened(others) if forward.narrowing else others)


def bare_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without the Python round it, which serves only transforms, and those never come here."""
    return super(torch.autograd.Function, function).apply


_apply = bare_apply(Convolution)


def run(choice: Choice, scope: Scope, inputs: Sequence[Tensor]) -> Tensor:
    """Runs a choice, through the Function only if a gradient can be asked for."""
    if torch.is_grad_enabled():
        for tensor in inputs:
            if tensor.requires_grad:
                return _apply(choice, scope, *inputs)
    return (choice.narrowing.convolve(scope, None, *inputs) if choice.narrowing else choice.run(*inputs))[0]


def compute(direction: Direction, x: Tensor, w: Tensor, y: Tensor, geometry: Geometry, scope: Scope) -> Tensor:
    """One direction, differentiably. Of the operand that it computes, only the sizes and strides are used."""
    inputs, like = {"fwd": ((x, w), None), "bwd_data": ((w, y), x), "bwd_weights": ((x, y), w)}[direction]
    if is_ordinary(x, w, y) and (choice := choose(direction, geometry, (), inputs, like, scope)):
        return run(choice, scope, inputs)
    if direction == "fwd":
        return torch.convolution(x, w, None, *geometry)
    mask = (direction == "bwd_data", direction == "bwd_weights", False)
    return aten.convolution_backward(y, x, w, None, *geometry, mask)[mask.index(True)]


def gradients(
    grad: Tensor,
    x: Tensor,
    w: Tensor,
    geometry: Geometry,
    wanted: tuple[bool, bool, bool],
    scope: Scope,
    forward: Choice | None = None,
) -> Sequence[Tensor | None]:
    """The gradients of a forward convolution's input, weight and bias, each only if it is wanted."""
    wants_x, wants_w, wants_bias = wanted
    if not torch.is_grad_enabled() and is_ordinary(grad, x, w):
        data = choose("bwd_data", geometry, (), (w, grad), x, scope) if wants_x else None
        weights = choose("bwd_weights", geometry, (), (x, grad), w, scope) if wants_w else None
        if (data or not wants_x) and (weights or not wants_w):
            chosen = [choice for choice in (data, weights) if choice]
            stock = [choice for choice in chosen if choice.is_stock]
            if stock == chosen:
                if forward and _is_settled_on_stock(forward, chosen) and not is_capturing(grad.device):
                    forward.shortcut = Shortcut(forward, scope, grad, (wants_x, wants_w), chosen, gradients)
                return run_together(stock, aten.gradients(geometry, wanted), grad, x, w)
            grad_x, grad_w, mask = None, None, (data in stock, weights in stock, False)
            if stock:
                grad_x, grad_w, _ = run_together(stock, aten.gradients(geometry, mask), grad, x, w)
            grad_x = data.run(w, grad)[0] if data and grad_x is None else grad_x
            grad_w = weights.run(x, grad)[0] if weights and grad_w is None else grad_w
            return grad_x, grad_w, bias_gradient(grad) if wants_bias else None
    return (
        compute("bwd_data", x, w, grad, geometry, scope) if wants_x else None,
        compute("bwd_weights", x, w, grad, geometry, scope) if wants_w else None,
        bias_gradient(grad) if wants_bias else None,
    )


def _is_settled_on_stock(forward: Choice, backward: list[Choice]) -> bool:
    if not forward.is_stock or state.is_overridden or any(choice.interim for choice in (forward, *backward)):
        return False
    return forward.shortcut is None or forward.shortcut.generation != state.generation
