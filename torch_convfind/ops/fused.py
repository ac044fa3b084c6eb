"""Runs convolution, BatchNorm, drop-path, residual, activation and max-pool in as few kernels as the call allows.

Without gradients or batch statistics, all but the pool go into the convolution's epilogue. Otherwise the convolution
leaves its raw output, with its statistics, for backward, and one pass does the rest.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..algorithms.passes import pool as pooling
from ..algorithms.passes import walk
from ..algorithms.passes.tail import IDENTITY, INVERTIBLE, Pool
from ..core.epilogue import BIAS, RESIDUAL, STATISTICS, Op, batch_norm
from ..core.problem import DTYPE_NAMES, Geometry
from ..core.view import View
from ..dispatch.cache import Choice, choose
from ..dispatch.scope import state
from . import expansion
from .arguments import autocast, geometry_of, with_named_padding
from .eligibility import is_ordinary, lacks_passes
from .fused_autograd import convolve
from .norm import BatchNorm
from .tail import has_layout, run_tail


class Unfit(Exception):
    """These tensors cannot be fused. Nothing has been changed, and the caller should run the operations one by one."""


class Conv(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    stride: Any
    padding: Any
    dilation: Any
    groups: int


class Extras(NamedTuple):
    """What only `fuse` asks for."""

    drop: Callable[[Tensor], Tensor] | None = None  # scales each sample of its argument at random
    pool: Pool | None = None
    forks: bool = False  # see `convolve`
    feeds_convolutions: bool = False  # under autocast, the output may have their type whatever stock's would be


class Result(NamedTuple):
    output: Tensor
    input: Tensor  # what the input's later users should read
    pooled_apart: bool = False


_NO_EXTRAS = Extras()
_NO_OPERANDS = (None,) * 11


def run(
    input: Tensor,
    conv: Conv | None,
    norm: BatchNorm | None,
    residual: Tensor | None,
    activation: Op,
    extras: Extras = _NO_EXTRAS,
) -> Result:
    """Needs `conv` or `norm`. Raises Unfit for anything unusual, invalid arguments included."""
    tensors = [input, *conv[:2]] if conv else [input]
    tensors = [tensor for tensor in (*tensors, *(norm[:4] if norm else ()), residual) if tensor is not None]
    if input is None or not is_ordinary(*tensors):
        raise Unfit("an operand is not a plain tensor, or a transform or tracer is active")
    if reason := lacks_passes(input.device):
        raise Unfit(reason)
    if (
        activation.kind == "softplus"
        and input.is_cuda
        and torch.is_autocast_enabled()
        and not extras.feeds_convolutions
    ):
        raise Unfit("autocast gives softplus a float32 output")
    if conv is None:
        if input.dtype not in DTYPE_NAMES or input.dim() < 2 or not torch._C._has_storage(input) or input.is_nested:
            raise Unfit("the input is not a dense floating-point batch")
        view = View(tuple(input.shape), input.stride())
        out_dtype = _check(view, input, norm, residual, extras)
        return Result(*_finish(input, view, out_dtype, None, norm, None, residual, activation, extras, input))

    geometry, (x, weight, *bias) = _prepared(input, conv)
    differentiable = torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])  # noqa: C419
    inputs, epilogue = (x, weight, *bias), (BIAS,) * len(bias)
    forks, scope = extras.forks and x is input, state.scope

    if _fits_epilogue(x, norm, activation, extras, differentiable):
        if norm:
            if reason := norm.objection(len(weight), x.dtype, x.device):
                raise Unfit(reason)
            inputs += norm[: 2 if norm.gamma is None else 4]  # type: ignore[arg-type]
            epilogue += (batch_norm(float(norm.eps), norm.gamma is not None, norm.dtype(x.dtype) is torch.float32),)
        if residual is not None:
            inputs, epilogue = (*inputs, residual), (*epilogue, RESIDUAL)
        choice = _choose(geometry, epilogue if activation == IDENTITY else (*epilogue, activation), inputs)
        y, _, x = convolve(choice, scope, forks, inputs)
        if extras.pool:
            return Result(*_finish(y, choice.problem.y, y.dtype, None, None, None, None, IDENTITY, extras, input))
        return Result(y, x if forks else input)

    if norm and norm.training and not (bias or extras.drop or extras.pool):
        widened = expansion.output_view(x, weight, geometry, norm, activation, extras.feeds_convolutions)
        if widened:
            _check(widened, x, norm, residual, extras)
            y, x = expansion.run(x, weight, widened, norm, residual, activation, forks)
            return Result(y, x if forks else input)

    # A bias goes with the activation, so that one pass makes both gradients; before a BatchNorm it cannot.
    late_bias = bias[0] if bias and not norm else None
    if late_bias is not None:
        if (late_bias.shape, late_bias.dtype, late_bias.device) != (weight.shape[:1], x.dtype, x.device):
            raise Unfit("the bias does not match the weight")
        inputs, epilogue, late_bias = inputs[:2], (), late_bias.contiguous()
    choice = _choose(geometry, (*epilogue, STATISTICS) if norm and norm.training else epilogue, inputs)
    view = choice.problem.y
    out_dtype = _check(view, x, norm, residual, extras)
    y, statistics, x = convolve(choice, scope, forks, inputs)
    return Result(
        *_finish(y, view, out_dtype, late_bias, norm, statistics, residual, activation, extras, x if forks else input)
    )


def _prepared(input: Tensor, conv: Conv) -> tuple[Geometry, Any]:
    """The geometry, and the input, weight and any bias as autocast and named padding leave them."""
    weight, bias, stride, padding, dilation, groups = conv
    rank, named = (0 if weight is None else weight.dim() - 2), isinstance(padding, str)
    if not 1 <= rank <= 3 or input.dim() != rank + 2:
        raise Unfit("the input is not a batch")
    geometry = geometry_of(rank, stride, 0 if named else padding, dilation, False, 0, groups)
    tensors = autocast(input, weight) if bias is None else autocast(input, weight, bias)
    if named and geometry:
        padded, geometry = with_named_padding(tensors[0], weight, padding, geometry)
        tensors = [padded, *tensors[1:]]
    if geometry is None:
        raise Unfit("the convolution's arguments are not plain integers")
    return geometry, tensors


def _choose(geometry: Geometry, epilogue: tuple[Op, ...], inputs: tuple[Tensor, ...]) -> Choice:
    if choice := choose("fwd", geometry, epilogue, inputs, None, state.scope):
        return choice
    raise Unfit("the operands are empty, or differ in shape, layout, type or device")


def _fits_epilogue(x: Tensor, norm: BatchNorm | None, activation: Op, extras: Extras, differentiable: bool) -> bool:
    if norm is None:
        return not differentiable or activation == IDENTITY or activation.kind in INVERTIBLE
    if differentiable or norm.training or extras.drop or (norm.gamma is None) != (norm.beta is None):
        return False
    return _output_dtype(x, norm, extras) is x.dtype


def _output_dtype(x: Tensor, norm: BatchNorm | None, extras: Extras) -> torch.dtype:
    if norm is None or not norm.frozen:
        return x.dtype
    device = x.device.type
    if extras.feeds_convolutions and torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) is x.dtype:
        return x.dtype
    return torch.promote_types(x.dtype, norm.dtype(x.dtype))


def _check(view: View, like: Tensor, norm: BatchNorm | None, residual: Tensor | None, extras: Extras) -> torch.dtype:
    """The output's type, if the passes can take a tensor with this view, and `like`'s type and device."""
    device, out_dtype = like.device, _output_dtype(like, norm, extras)
    reason = walk.declines(view) or (norm and norm.objection(view.shape[1], like.dtype, device))
    if reason:
        raise Unfit(reason)
    if norm and norm.training and view.numel == view.shape[1]:
        raise Unfit("there is one value a channel")
    if out_dtype is not like.dtype and device.type == "cpu":
        raise Unfit("a frozen BatchNorm widens its input, which the CPU's passes do not")
    if residual is not None:
        alike = (residual.shape, residual.dtype, residual.device) == (view.shape, out_dtype, device)
        if not (alike and torch._C._has_storage(residual) and has_layout(residual, view)):
            raise Unfit("the residual differs from the output in shape, layout, type or device")
    return out_dtype


def _finish(
    y: Tensor,
    view: View,
    out_dtype: torch.dtype,
    bias: Tensor | None,
    norm: BatchNorm | None,
    statistics: Tensor | None,
    residual: Tensor | None,
    activation: Op,
    extras: Extras,
    input: Tensor,
) -> tuple[Tensor, Tensor, bool]:
    pool = extras.pool if extras.pool and pooling.applies(extras.pool, view, y.device.type) else None
    factors = extras.drop and extras.drop(y.new_ones((len(y), *[1] * (y.dim() - 1)), dtype=out_dtype))
    if norm:
        mean, variance, gamma, beta, training, _, _, batches, _ = norm
        buffers = (None, None, statistics, mean, variance, batches) if training else (mean, variance, *_NO_OPERANDS[:4])
        description = norm.begin(y.dtype)
        y = run_tail(
            y, view, out_dtype, (residual, factors, None, gamma, beta, *buffers), activation, description, pool
        )
    elif pool or activation != IDENTITY:
        y = run_tail(y, view, out_dtype, (residual, None, bias, *_NO_OPERANDS[:8]), activation, None, pool)
    if extras.pool and not pool:
        return F.max_pool2d(y, *extras.pool), input, True
    return y, input, False
