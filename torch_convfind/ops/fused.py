"""Runs convolution, BatchNorm, drop-path, residual, activation and max-pool in as few kernels as the call allows.

The first call of each kind is checked and given a route. Later ones cost a dictionary lookup.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..algorithms.passes import pool as pooling
from ..algorithms.passes import walk
from ..algorithms.passes.tail import IDENTITY, INVERTIBLE, Pool, Tail
from ..core.epilogue import BIAS, RESIDUAL, STATISTICS, Op, batch_norm
from ..core.problem import DTYPE_NAMES, Geometry
from ..core.view import View
from ..runtime.executable import signature
from . import expansion
from .arguments import autocast, geometry_of, with_named_padding
from .copies import WeightCopy, has_layout
from .eligibility import is_ordinary, lacks_passes
from .norm import BatchNorm
from .routes import InEpilogue, Route, ThroughPasses, Unfit, choose_forward, epilogue_inputs
from .tail import Passes, slope_for

_MOST_ROUTES = 4096
_NOT_PLAIN = "an operand is not a plain tensor, or a transform or tracer is active"
_cudnn_enabled, _mkldnn_enabled = torch._C._get_cudnn_enabled, torch._C._get_mkldnn_enabled

Conv = tuple[Any, Any, Any, Any, Any, Any]
"""Weight, bias, stride, padding, dilation and groups."""


class Extras(NamedTuple):
    """What only `fuse` asks for."""

    drop: Callable[[Tensor], Tensor] | None = None  # scales each sample of its argument at random
    pool: Pool | None = None
    forks: bool = False  # see `Route`
    channels_last: bool = False  # the input has been made so, and the weight should be too
    feeds_convolutions: bool = False  # and nothing else, so nothing sees the output's own type or changes it in place


class _Call(NamedTuple):
    geometry: Geometry | None
    x: Tensor
    w: Any
    bias: Tensor | None
    norm: BatchNorm | None
    residual: Tensor | None
    activation: Op
    extras: Extras
    autocast_dtype: torch.dtype | None
    differentiable: bool = False

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return epilogue_inputs(*self[1:6])

    @property
    def out_dtype(self) -> torch.dtype:
        dtype, norm = self.x.dtype, self.norm
        if norm is None or not norm.frozen or (self.extras.feeds_convolutions and self.autocast_dtype is dtype):
            return dtype
        return torch.promote_types(dtype, norm.dtype(dtype))


NO_EXTRAS = Extras()
routes: dict[Any, tuple[Route, bool]] = {}
"""For each kind of call: its route, and whether that leaves the max-pool to stock."""


def run(
    input: Any, conv: Conv | None, norm: BatchNorm | None, residual: Any, activation: Op, extras: Extras = NO_EXTRAS
) -> tuple[Tensor, Tensor, bool]:
    """The output, what the input's later users should read, and whether a max-pool ran apart.

    Needs `conv` or `norm`. Raises Unfit for anything unusual, invalid arguments included.
    """
    if not is_ordinary(input):
        raise Unfit(_NOT_PLAIN)
    device, grad_enabled = "cuda" if input.is_cuda else "cpu", torch.is_grad_enabled()
    autocast_dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    geometry, x, w, bias = _prepared(input, conv, autocast_dtype) if conv else (None, input, None, None)
    try:
        tensors = (x, w, bias, residual, *norm[:4], norm.batches) if norm else (x, w, bias, residual)
        key = (
            (geometry, activation, extras, grad_enabled, autocast_dtype, _cudnn_enabled(), _mkldnn_enabled()),
            norm and (norm.training, norm.momentum, norm.eps, norm.frozen),
            signature(*tensors),
            *[t is None or (type(t), t.requires_grad) for t in tensors],
        )
        found = routes.get(key)
    except (AttributeError, TypeError, RuntimeError):
        raise Unfit(_NOT_PLAIN) from None
    if found is None:
        found = _plan(_Call(geometry, x, w, bias, norm, residual, activation, extras, autocast_dtype))
        if len(routes) >= _MOST_ROUTES:
            routes.clear()
        routes[key] = found
    route, pools_apart = found
    forks = extras.forks and grad_enabled and x is input and x.requires_grad
    output, x = route(x, w, bias, norm, residual, forks)
    if pools_apart and extras.pool:
        output = F.max_pool2d(output, *extras.pool)
    return output, x if forks else input, pools_apart


def _prepared(x: Tensor, conv: Conv, autocast_dtype: torch.dtype | None) -> tuple[Geometry, Tensor, Tensor, Any]:
    """The geometry, and the input and bias as autocast and named padding leave them. The route casts the weight."""
    w, bias, stride, padding, dilation, groups = conv
    if not (isinstance(w, Tensor) and (bias is None or isinstance(bias, Tensor))):
        raise Unfit(_NOT_PLAIN)
    rank, named = w.dim() - 2, type(padding) is str
    if not 1 <= rank <= 3 or x.dim() != rank + 2:
        raise Unfit("the input is not a batch")
    geometry = geometry_of(rank, stride, 0 if named else padding, dilation, False, 0, groups)
    if autocast_dtype and (x.dtype is not autocast_dtype or bias is not None):
        x, *rest = autocast(x) if bias is None else autocast(x, bias)
        bias = rest[0] if rest else None
    if named and geometry:
        x, geometry = with_named_padding(x, w, padding, geometry)
    if geometry is None:
        raise Unfit("the convolution's arguments are not plain integers")
    return geometry, x, w, bias


def _plan(call: _Call) -> tuple[Route, bool]:
    geometry, x, w, bias, norm, _, activation, extras, autocast_dtype, _ = call
    if not (is_ordinary(*call.tensors) and signature(*call.tensors)):
        raise Unfit(_NOT_PLAIN)
    if reason := lacks_passes(x.device):
        raise Unfit(reason)
    if activation.kind == "softplus" and x.is_cuda and autocast_dtype and not extras.feeds_convolutions:
        raise Unfit("autocast gives softplus a float32 output")
    if x.dtype not in DTYPE_NAMES or x.dim() < 2:
        raise Unfit("the input is not a floating-point batch")
    if norm and (reason := norm.objection(len(w) if geometry else x.shape[1], x.dtype, x.device)):
        raise Unfit(reason)

    call = call._replace(differentiable=torch.is_grad_enabled() and any(one.requires_grad for one in call.tensors))
    if geometry is None:
        passes = Passes(_tail(call, View(tuple(x.shape), x.stride())), x.device)
        return ThroughPasses(None, (), None, passes, extras.drop), passes.tail.pool != extras.pool

    casts = w.is_floating_point() and w.dtype is not torch.float64
    copy = WeightCopy(w, autocast_dtype if autocast_dtype and casts else w.dtype, extras.channels_last)
    call = call._replace(w=(w := copy.of(w)))
    if _fits_epilogue(call):
        return _in_epilogue(call, geometry, copy)
    if norm and norm.training and bias is None and not (extras.drop or extras.pool):
        widened = expansion.output_view(x, w, geometry, norm, activation, extras.feeds_convolutions)
        if widened:
            return expansion.Expansion(_tail(call, widened), w, copy), False

    inputs = (x, w) if bias is None or norm is None else (x, w, bias)
    epilogue = (BIAS,) * (len(inputs) == 3) + (STATISTICS,) * bool(norm and norm.training)
    passes = Passes(_tail(call, choose_forward(geometry, epilogue, inputs).problem.y), x.device)
    return ThroughPasses(geometry, epilogue, copy, passes, extras.drop), passes.tail.pool != extras.pool


def _fits_epilogue(call: _Call) -> bool:
    if (norm := call.norm) is None:
        return not call.differentiable or call.activation == IDENTITY or call.activation.kind in INVERTIBLE
    if call.differentiable or norm.training or call.extras.drop or (norm.gamma is None) != (norm.beta is None):
        return False
    return call.out_dtype is call.x.dtype


def _in_epilogue(call: _Call, geometry: Geometry, copy: WeightCopy) -> tuple[Route, bool]:
    x, norm, activation, pool = call.x, call.norm, call.activation, call.extras.pool
    steps = (
        BIAS if call.bias is not None else None,
        norm and batch_norm(float(norm.eps), norm.gamma is not None, norm.dtype(x.dtype) is torch.float32),
        RESIDUAL if call.residual is not None else None,
        activation if activation != IDENTITY else None,
    )
    epilogue = tuple(step for step in steps if step)
    view, passes = choose_forward(geometry, epilogue, call.tensors).problem.y, None
    if pool and pooling.applies(pool, view, x.device.type) and not walk.declines(view):
        passes = Passes(Tail(view, x.dtype, x.dtype, pool=pool), x.device)
    return InEpilogue(geometry, epilogue, copy, activation, call.differentiable, passes), bool(pool and not passes)


def _tail(call: _Call, view: View) -> Tail:
    """What the passes are to do to a tensor with this view, if they can."""
    geometry, x, _, bias, norm, residual, activation, (drop, pool, *_), *_ = call
    if reason := walk.declines(view):
        raise Unfit(reason)
    if norm and norm.training and view.numel == view.shape[1]:
        raise Unfit("there is one value a channel")
    if call.out_dtype is not x.dtype and not x.is_cuda:
        raise Unfit("a frozen BatchNorm widens its input, which the CPU's passes do not")
    if residual is not None:
        alike = (residual.shape, residual.dtype, residual.device) == (view.shape, call.out_dtype, x.device)
        if not (alike and has_layout(residual, view)):
            raise Unfit("the residual differs from the output in shape, layout, type or device")
    if bias is not None and (bias.shape, bias.stride(), bias.dtype, bias.device) != (
        view.shape[1:2],
        (1,),
        x.dtype,
        x.device,
    ):
        raise Unfit("the bias does not match the weight")

    given: dict[str, Any] = {"residual": residual, "factors": drop, "bias": None if norm else bias}
    if norm:
        given |= {"gamma": norm.gamma, "beta": norm.beta, "mean": norm.mean, "variance": norm.variance}
        given |= {"batches": norm.batches, "statistics": geometry if norm.training else None}
    operands = frozenset(name for name, operand in given.items() if operand is not None)
    pool = pool if pool and pooling.applies(pool, view, x.device.type) else None
    slope = slope_for(activation, residual is not None, x.device) if call.differentiable else None
    return Tail(view, x.dtype, call.out_dtype, operands, activation, norm and norm.described(x.dtype), pool, slope)
