"""Lets one site's backward-data begin the backward of the site that made its input, which saves that a pass.

The later site applies the earlier one's mask and takes its BatchNorm's sums, and leaves them on its autograd node. That
needs a value which nothing else has seen: a hook would find its gradient already masked, or could change it afterwards.
The earlier site uses what it is left only if that very gradient arrives. Otherwise it does the work itself, and a mask
that is applied twice does no harm.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..algorithms.passes.tail import IDENTITY, Slope, Tail
from ..core.device import Device
from ..core.epilogue import GATE, NORM_ACTIVATIONS, RESIDUAL, Ops, norm_gradient
from ..core.problem import Geometry
from ..core.view import View
from ..dispatch.cache import Choice, choose
from ..dispatch.scope import Scope
from . import eligibility
from .autograd import compute
from .eligibility import saving_hooks

_NOTHING = (None, None, None)
NO_INPUT_GRADIENT = (None, None, *_NOTHING)


class Offer(NamedTuple):
    """What a site leaves to its output's reader. Of its saved tensors, `lend` picks `mask`, `raw`, `coefficients`."""

    epilogue: Ops
    lend: Callable[[Sequence[Any]], Sequence[Any]]


class Options(NamedTuple):
    """Of one backward."""

    needs: tuple[bool, ...]
    is_begun: bool  # by the output's reader
    relays: Ops  # what to do for the site that made the input


def has_kernels(device: torch.device) -> bool:
    return eligibility.target(device)[0].arch == 90


def pays(view: View, device: Device) -> bool:
    """On a smaller image it saves the GPU a microsecond or two, and costs the host several times that."""
    return 8 * view.numel > device.l2_bytes


def epilogue_for(tail: Tail, device: torch.device) -> Ops:
    """The part of this tail's backward that is worth relaying."""
    view, kind = tail.view, tail.activation.kind
    usual = tail.training and tail.norm_dtype is torch.float32 and {"gamma", "beta"} <= tail.operands
    if not usual or tail.pool or "factors" in tail.operands or tail.slope is None:
        return ()
    if not (tail.dtype is tail.out_dtype and tail.dtype.itemsize == 2 and view.is_channels_last):
        return ()
    if view.shape[1] % 8 or not (has_kernels(device) and pays(view, eligibility.target(device)[0])):
        return ()
    if tail.slope is Slope.FROM_MASK:
        return (GATE, norm_gradient(IDENTITY)) if kind in ("relu", "clamp") else ()
    needs_residual = tail.slope is Slope.FROM_INPUTS and "residual" in tail.operands
    return (norm_gradient(tail.activation),) if kind in NORM_ACTIVATIONS and not needs_residual else ()


def is_known(choice: Choice) -> bool:
    """With no record of a problem that relays, there may still be one of the plainer problem."""
    return choice.interim or choice.verdict.source != "stock"


def connect(ctx: Any, route: Any, source: Any) -> None:
    """In forward. Hooks on saved tensors may allow only one unpacking, so under them nothing is relayed."""
    linked = getattr(source, "offer", None) and not saving_hooks(False)
    ctx.offer, ctx.handed, ctx.source = route.offer, None, source if linked else None


def _can_hand_to(source: Any, ctx: Any) -> bool:
    # Compiled autograd passes a stand-in for the node, and has already freed what the nodes saved. Under inference
    # mode the gradient would have no version.
    is_usual = isinstance(ctx, torch._C._FunctionBase) and not torch.is_inference_mode_enabled()
    return is_usual and torch._C._will_engine_execute_node(source)


def backward(ctx: Any, run: Any, scope: Scope, grad: Tensor, joined: Any, *saved: Any) -> tuple[Any, ...]:
    """A plain backward, by `run(scope, options, grad, joined, *totals, *lent, *saved)`.

    That returns the gradients, and then what `input_gradient` does after the first.
    """
    source, handed, ctx.handed = ctx.source, ctx.handed, None
    is_begun = handed is not None and handed[0] is grad and handed[1] == grad._version
    relays: Ops = ()
    lent: Sequence[Any] = _NOTHING
    if source is not None and _can_hand_to(source, ctx):
        relays, lent = source.offer.epilogue, source.offer.lend(source.saved_tensors)
    options = Options(ctx.needs_input_grad, is_begun, relays)
    results = run(scope, options, grad, joined, *(handed[2] if is_begun else _NOTHING), *lent, *saved)
    if (begun := results[-4]) is not None:
        source.handed = begun, begun._version, results[-3:]
    return tuple(results[:-4])


def input_gradient(
    x: Tensor, w: Tensor, grad: Tensor, joined: Any, geometry: Geometry, scope: Scope, relays: Ops = (), *lent: Any
) -> Sequence[Any]:
    """Backward-data, plus `joined` unless that is None, in a plain backward.

    Then that gradient again if `relays` were applied, and the corrections, `grad_gamma` and `grad_beta` that they made.
    """
    epilogue, inputs = ((), (w, grad)) if joined is None else ((RESIDUAL,), (w, grad, joined))
    if relays:
        operands = (*inputs, *(one for one in lent if one is not None))
        choice = choose("bwd_data", geometry, epilogue + relays, operands, x, scope)
        if choice and is_known(choice):
            grad_x, *totals = choice.run(*operands)
            return grad_x, grad_x, *(totals or _NOTHING)
    if choice := choose("bwd_data", geometry, epilogue, inputs, x, scope):
        return choice.run(*inputs)[0], None, *_NOTHING
    grad_x = compute("bwd_data", x, w, grad, geometry, scope)
    return grad_x if joined is None else grad_x + joined, None, *_NOTHING
