"""Runs convolution, BatchNorm, drop-path, residual, activation and max-pool in as few kernels as the call allows.

The first call of each kind is checked and given a route. Later ones cost a dictionary lookup.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..algorithms.passes import pool as pooling
from ..algorithms.passes import walk
from ..algorithms.passes.tail import Tail
from ..core.epilogue import Op
from ..core.problem import Geometry
from ..core.view import View
from ..dispatch.scope import state
from ..runtime.executable import signature
from . import deferral, expansion, relay, traced
from .call import NO_EXTRAS, NOT_PLAIN, Call, Conv, Extras, Unfit, autocast_dtype_for, prepared
from .copies import WeightCopy
from .eligibility import is_ordinary, whole_call
from .norm import BatchNorm
from .routes import InEpilogue, Route, ThroughPasses, choose_forward
from .tail import Passes
from .tracers import only_inlined

_MOST_ROUTES = 4096
_NO_CONV = (None,) * 6


class _Known(NamedTuple):
    """How one kind of call runs."""

    route: Route
    pools_apart: bool  # the route leaves the max-pool to stock
    forks: bool
    prepares: bool  # the input or bias must first be cast or padded
    settles: bool  # the input may be unwritten, and the route cannot write it


routes: dict[Any, _Known] = {}


@only_inlined
def run(
    input: Any, conv: Conv | None, norm: BatchNorm | None, residual: Any, activation: Op, extras: Extras = NO_EXTRAS
) -> tuple[Tensor, Tensor, bool]:
    """The output, what the input's later users should read, and whether a max-pool ran apart.

    Needs `conv` or `norm`. Raises Unfit for anything unusual, invalid arguments included.
    """
    if torch.compiler.is_dynamo_compiling():
        return *traced.run(input, conv, norm, residual, activation, extras), False
    w, bias, stride, padding, dilation, groups = conv or _NO_CONV
    if norm:
        mean, variance, gamma, beta, training, momentum, eps, batches, frozen = norm
        call = whole_call(
            input, w, bias, residual, stride, padding, dilation, groups, mean, variance, gamma, beta, batches
        )
        key: tuple[Any, ...] = (call, activation, extras, training, momentum, eps, frozen)
    else:
        key = (whole_call(input, w, bias, residual, stride, padding, dilation, groups), activation, extras)
    try:
        known = routes.get(key)
    except TypeError:
        raise Unfit(NOT_PLAIN) from None
    x = input
    if known is None or known.prepares:
        if not is_ordinary(input):
            raise Unfit(NOT_PLAIN)
        given, autocast_dtype = bias, autocast_dtype_for(input)
        geometry, x, w, bias = prepared(input, conv, autocast_dtype) if conv else (None, input, None, None)
        if conv and x is not input and deferral.settle(input):
            x = prepared(input, conv, autocast_dtype)[1]
        if known is None:
            if key[0] is None:
                raise Unfit(NOT_PLAIN)
            planned = _plan(Call(geometry, x, w, bias, norm, residual, activation, extras, autocast_dtype))
            forks = extras.forks and torch.is_grad_enabled() and x is input and x.requires_grad
            if len(routes) >= _MOST_ROUTES:
                routes.clear()
            settles = extras.sole_reader and not planned[0].reaches_back
            known = routes[key] = _Known(*planned, forks, x is not input or bias is not given, settles)
    route, pools_apart, forks, _, settles = known
    if settles:
        deferral.settle(x)
    output, x = route(x, w, bias, norm, residual, forks)
    if pools_apart and extras.pool:
        output = F.max_pool2d(output, *extras.pool)
    return output, x if forks else input, pools_apart


def _plan(call: Call) -> tuple[Route, bool]:
    geometry, x, _, bias, norm, _, activation, extras, _ = call
    if not (is_ordinary(*call.tensors) and signature(*call.tensors)):
        raise Unfit(NOT_PLAIN)
    call.require_passes()
    if geometry is None:
        passes = Passes(call.tail(View(tuple(x.shape), x.stride())), x.device)
        route = ThroughPasses(None, (), None, passes, extras.drop, relays=relay.epilogue_for(passes.tail, x.device))
        return route, passes.tail.pool != extras.pool

    copy = WeightCopy(call.w, call.weight_dtype, extras.channels_last)
    w = copy.of(call.w)
    if call.fits_epilogue:
        return _in_epilogue(call, geometry, copy, w)
    reaches_back = extras.sole_reader and geometry.groups == 1 and relay.has_kernels(x.device)
    if norm and norm.training and bias is None and not (extras.drop or extras.pool):
        widened = expansion.output_view(x, w, geometry, norm, activation, extras.feeds_convolutions)
        if widened:
            return expansion.Expansion(call.tail(widened), w, copy, reaches_back), False

    inputs, epilogue = (x, w) if bias is None or norm is None else (x, w, bias), call.epilogue_before_passes
    passes = Passes(call.tail(choose_forward(geometry, epilogue, inputs, state.scope).problem.y), x.device)
    relays = relay.epilogue_for(passes.tail, x.device)
    deferred = deferral.prologue_for(passes.tail, x.device) if extras.defers else ()
    route = ThroughPasses(geometry, epilogue, copy, passes, extras.drop, reaches_back, relays, deferred)
    return route, passes.tail.pool != extras.pool


def _in_epilogue(call: Call, geometry: Geometry, copy: WeightCopy, w: Tensor) -> tuple[Route, bool]:
    x, pool, epilogue = call.x, call.extras.pool, call.whole_epilogue
    view, passes = choose_forward(geometry, epilogue, call._replace(w=w).tensors, state.scope).problem.y, None
    if pool and pooling.applies(pool, view, x.device.type) and not walk.declines(view):
        passes = Passes(Tail(view, x.dtype, x.dtype, pool=pool), x.device)
    route = InEpilogue(geometry, epilogue, copy, call.activation, call.is_differentiable, passes)
    return route, bool(pool and not passes)
