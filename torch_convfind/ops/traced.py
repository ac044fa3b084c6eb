"""A fused call under torch.compile.

Dynamo records one composite operator. The tracer below it then runs that operator's Python on fake tensors, so the
checks are those of eager mode, and the graph is left with our convolutions and passes.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..algorithms.passes.tail import IDENTITY, Pool, Slope, Tail
from ..core.epilogue import Op, Ops
from ..core.problem import Geometry
from ..core.view import View
from . import library
from .arguments import geometry_of
from .call import NOT_PLAIN, Call, Conv, Extras, Unfit, autocast_dtype_for, prepared
from .eligibility import is_ordinary
from .norm import BatchNorm
from .traced_passes import TracedPasses

_NO_NORM = BatchNorm(None, None, None, None, False, 0.0, 0.0)
# Inductor's disk cache knows an operator by its arguments alone, and would outlive a change to what it stands for.
_REVISION = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


def run(
    input: Any, conv: Conv | None, norm: BatchNorm | None, residual: Any, activation: Op, extras: Extras
) -> tuple[Tensor, Tensor]:
    """`fused.run`, as Dynamo traces it."""
    w, bias, stride, padding, dilation, groups = conv or (None, None, 1, 0, 1, 1)
    mean, variance, gamma, beta, training, momentum, eps, batches, frozen = norm or _NO_NORM
    operands = [w, bias, residual, gamma, beta]
    if not is_ordinary(input, *[one for one in (*operands, mean, variance, batches) if one is not None]):
        raise Unfit(NOT_PLAIN)
    named = padding if isinstance(padding, str) else None
    geometry = geometry_of(max(1, input.dim() - 2), stride, 0 if named else padding, dilation, False, 0, groups)
    if geometry is None or (conv is not None and w is None) or input.dim() < 2:
        raise Unfit("the arguments are not those of a batched call")
    factors = extras.drop(input.new_ones((input.shape[0], *[1] * (input.dim() - 1)))) if extras.drop else None
    results = _site(
        _REVISION,
        input,
        [*operands, factors],
        mean,
        variance,
        batches,
        [norm is not None, training, frozen, extras.forks, extras.channels_last, extras.feeds_convolutions],
        momentum,
        eps,
        activation.kind,
        list(activation.args),
        list(extras.pool or ()),
        named,
        *geometry,
    )
    if not results:
        raise Unfit("the kernels do not take these tensors")
    return results[0], results[1] if len(results) > 1 else input


def _site_or_nothing(
    revision: int,
    input: Tensor,
    operands: list[Any],
    mean: Any,
    variance: Any,
    batches: Any,
    flags: list[bool],
    momentum: float | None,
    eps: float,
    activation: str,
    activation_args: list[float],
    pool: list[int],
    named_padding: str | None,
    *arguments: Any,
) -> list[Tensor]:
    """The output, then the input's fork if there is one; or nothing, since no exception gets back to Dynamo's trace."""
    w, bias, residual, gamma, beta, factors = operands
    has_norm, training, frozen, forks, channels_last, feeds_convolutions = flags
    stride, padding, dilation, _, _, groups = arguments
    norm = BatchNorm(mean, variance, gamma, beta, training, momentum, eps, batches, frozen) if has_norm else None
    drop = None if factors is None else lambda _: factors
    extras = Extras(drop, Pool(*pool) if pool else None, forks, channels_last, feeds_convolutions)
    dtype, conv = autocast_dtype_for(input), (w, bias, stride, named_padding or padding, dilation, groups)
    try:
        geometry, x, w, bias = (None, input, None, None) if w is None else prepared(input, conv, dtype)
        call = Call(geometry, x, w, bias, norm, residual, Op(activation, tuple(activation_args)), extras, dtype)
        call.require_passes()
        if geometry:
            w = call.w.to(
                call.weight_dtype, memory_format=torch.channels_last if channels_last else torch.preserve_format
            )
            call = call._replace(w=w)
        tail = call.tail(_output_view(x, w, geometry) if geometry else View(tuple(x.shape), x.stride()))
    except Unfit:
        return []

    forks = forks and x is input and x.requires_grad and torch.is_grad_enabled()
    if factors is not None:
        factors = factors.to(tail.out_dtype)
    if momentum is None and batches is not None:
        batches.add_(1)
    rest = (call, tail, geometry is not None and call.fits_epilogue, factors, forks)
    output, *fork = _Site.apply(x, w, bias, gamma, beta, residual, rest)
    return [F.max_pool2d(output, *extras.pool) if extras.pool and not tail.pool else output, *fork]


def _output_view(x: Tensor, w: Tensor, geometry: Geometry) -> View:
    if (x.dtype, x.device) != (w.dtype, w.device):
        raise Unfit("the input and the weight differ in type or device")
    try:
        return View.dense(geometry.output_shape(x.shape, w.shape), library.layout_of(x, w) != torch.contiguous_format)
    except ValueError as error:
        raise Unfit(str(error)) from None


def _convolved(inputs: Sequence[Tensor], epilogue: Ops, geometry: Any) -> list[Tensor]:
    return library.fused_convolution(inputs, json.dumps(epilogue), *geometry)


class _Site(torch.autograd.Function):
    """The routes of `routes.py` in operators."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Any, bias: Any, gamma: Any, beta: Any, residual: Any, rest: Any) -> Any:
        call, tail, in_epilogue, factors, forks = rest
        geometry, norm = call.geometry, call.norm or _NO_NORM
        if in_epilogue:
            (out,) = _convolved(call.tensors, call.whole_epilogue, geometry)
            slope = Slope.NONE if call.activation == IDENTITY else Slope.FROM_OUTPUT
            passes = TracedPasses(replace(tail, operands=frozenset({"bias"}), slope=slope), x.device)
            saved = [None, None, None, out if slope else None, None]
            if tail.pool:
                (out,) = TracedPasses(Tail(tail.view, x.dtype, x.dtype, pool=tail.pool), x.device).forward(out)
        else:
            inputs = (x, w) if bias is None or call.norm is None else (x, w, bias)
            y, statistics, *_ = *(_convolved(inputs, call.epilogue_before_passes, geometry) if geometry else [x]), None
            passes, late_bias = TracedPasses(tail, x.device), None if call.norm else bias
            given = (y, residual, factors, late_bias, gamma, beta, norm.mean, norm.variance, statistics, norm.batches)
            out, *written = passes.forward(*given)
            saved = [y, factors, *passes.kept(written, residual)]
        ctx.options = passes, geometry
        ctx.save_for_backward(x, w, *saved)
        ctx.set_materialize_grads(False)
        return (out, x) if forks else (out,)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Any, joined: Any = None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return joined, *[None] * 6
        (passes, geometry), (x, w, *saved) = ctx.options, ctx.saved_tensors
        wants_x, wants_w, wants_bias, wants_gamma, wants_beta, *_ = ctx.needs_input_grad
        has_norm = passes.tail.norm is not None
        parameters = wants_gamma or wants_beta or (wants_bias and not has_norm)
        grad_y, g, grad_gamma, grad_shift = passes.backward(parameters, grad, *saved)
        grad_x, grad_w, grad_bias = grad_y, None, grad_shift
        if wants_w:
            grad_w = library.gradient("bwd_weights", x, w, grad_y, *geometry)
        if wants_bias and has_norm:
            grad_bias = grad_y.sum((0, *range(2, grad_y.dim())))
        if wants_x and joined is not None:
            grad_x = library.joined_gradient(x, w, grad_y, joined, *geometry)
        elif wants_x and geometry:
            grad_x = library.gradient("bwd_data", x, w, grad_y, *geometry)
        found = (grad_x, grad_w, grad_bias, grad_gamma, grad_shift, g, None)
        return tuple(one if wanted else None for one, wanted in zip(found, ctx.needs_input_grad, strict=True))


_site = library.define(
    "site(int revision, Tensor(a -> *) x, Tensor?[] operands, Tensor(b!)? mean, Tensor(c!)? variance,"
    " Tensor(d!)? batches, bool[] flags, float? momentum, float eps, str activation, float[] activation_args,"
    f" int[] pool, str? named_padding, {library.GEOMETRY}) -> Tensor(a)[]",
    _site_or_nothing,
    None,
)
