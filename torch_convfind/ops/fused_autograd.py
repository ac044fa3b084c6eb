"""A forward convolution with an epilogue, as one autograd node."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..algorithms.passes.tail import IDENTITY
from ..core.epilogue import RESIDUAL, activation_of
from ..core.problem import Geometry
from ..dispatch.cache import Choice, choose
from ..dispatch.scope import Scope
from .autograd import compute
from .eligibility import is_plain_backward
from .tail import bias_gradient, through_output


def convolve(choice: Choice, scope: Scope, forks: bool, inputs: tuple[Tensor, ...]) -> tuple[Tensor, Any, Tensor]:
    """The output, its statistics or None, and the input.

    With `forks`, what comes back is a view of the input for its other users to read. Their gradient then arrives here,
    and backward-data adds it as a residual, which saves autograd's own pass over three tensors.
    """
    x = inputs[0]
    if not (torch.is_grad_enabled() and any([tensor.requires_grad for tensor in inputs])):  # noqa: C419
        output, statistics, *_ = *choice.run(*inputs), None
        return output, statistics, x  # type: ignore[return-value]
    statistics_out: list[Tensor] = []
    forks = forks and x.requires_grad
    result = _FusedConvolution.apply((choice, scope, forks, statistics_out), *inputs)
    output, x = result if forks else (result, x)
    return output, statistics_out[0] if statistics_out else None, x


class _FusedConvolution(torch.autograd.Function):
    """The epilogue may hold a bias, a residual, statistics, and an activation whose output tells its slope."""

    @staticmethod
    def forward(ctx: Any, options: tuple[Choice, Scope, bool, list[Tensor]], *inputs: Tensor) -> Any:
        choice, scope, forks, statistics_out = options
        output, *statistics = choice.run(*inputs)
        statistics_out += statistics
        activation = activation_of(choice.problem.epilogue)
        ctx.options = choice.problem, scope, activation
        ctx.save_for_backward(inputs[0], inputs[1], None if activation == IDENTITY else output)
        ctx.set_materialize_grads(False)
        return (output, inputs[0]) if forks else output

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, joined: Tensor | None = None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        problem, scope, activation = ctx.options
        _, wants_x, wants_w, *wants_more = ctx.needs_input_grad
        if grad is None:
            return None, joined, None, *[None] * len(wants_more)
        x, w, output = ctx.saved_tensors
        wants_bias = bool(wants_more) and wants_more[0] and problem.has("bias")
        if output is not None:
            grad, grad_bias = through_output(grad, output, problem.y, activation, wants_bias)
        else:
            grad_bias = bias_gradient(grad) if wants_bias else None

        # The input's gradient comes last, so that the next pass finds it in L2.
        geometry, scope = problem.geometry, scope.resumed()
        grad_w = compute("bwd_weights", x, w, grad, geometry, scope) if wants_w else None
        grad_x = input_gradient(x, w, grad, joined, geometry, scope) if wants_x else None
        more = [
            None if not wanted else grad_bias if op.kind == "bias" else grad
            for op, wanted in zip(problem.epilogue, wants_more, strict=False)
        ]
        return None, grad_x, grad_w, *more


def input_gradient(
    x: Tensor, w: Tensor, grad: Tensor, joined: Tensor | None, geometry: Geometry, scope: Scope
) -> Tensor:
    if joined is None:
        return compute("bwd_data", x, w, grad, geometry, scope)
    if is_plain_backward(joined) and is_plain_backward(grad):
        inputs = (w, grad, joined)
        if choice := choose("bwd_data", geometry, (RESIDUAL,), inputs, x, scope):
            return choice.run(*inputs)[0]
    return compute("bwd_data", x, w, grad, geometry, scope) + joined
