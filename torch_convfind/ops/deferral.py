"""Lets a site leave its normalising pass to the prologue of the convolution that reads its output.

The site returns that output unwritten, and leaves a `Pending` on its autograd node. Only a program that `fuse` made
asks for this, for a value that nothing else has seen. Unless the value goes straight to such a reader, it must be given
to `settle` first.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..algorithms import prologue
from ..algorithms.passes.tail import IDENTITY, Tail
from ..core.device import Device
from ..core.epilogue import PROLOGUE_ACTIVATIONS, SCALE_SHIFT, Ops
from ..core.problem import Geometry
from ..core.view import View
from ..dispatch.cache import choose
from ..dispatch.scope import Scope
from ..runtime.executable import Executable
from . import eligibility, relay


class Pending(NamedTuple):
    ops: Ops = ()
    raw: Any = None
    coefficients: Any = None


NOTHING = Pending()


def pays(view: View, device: Device) -> bool:
    """While the raw and the finished output both fit in the L2 cache, a prologue saves less than it costs the host."""
    return 4 * view.numel > device.l2_bytes


def prologue_for(tail: Tail, device: torch.device) -> Ops:
    """This tail's pass as a prologue, if it is worth deferring."""
    view, activation = tail.view, tail.activation
    if activation.kind not in PROLOGUE_ACTIVATIONS or "residual" in tail.operands or view.is_contiguous:
        return ()
    if not (relay.epilogue_for(tail, device) and pays(view, eligibility.target(device)[0])):
        return ()
    return (SCALE_SHIFT,) if activation == IDENTITY else (SCALE_SHIFT, activation)


def settle(value: Any) -> bool:
    """Writes the value if that is still to be done, and says whether it was."""
    node: Any = getattr(value, "grad_fn", None)
    pending = getattr(node, "pending", NOTHING)
    if not pending.ops or value.output_nr:  # a site's other output is its fork
        return False
    finish(value, pending)
    node.pending = NOTHING
    return True


def finish(x: Tensor, pending: Pending) -> None:
    ops, raw, coefficients = pending
    _pass(ops, View(tuple(x.shape), x.stride()), x.dtype, x.device).run(raw, coefficients, x)


@functools.lru_cache(maxsize=1024)
def _pass(ops: Ops, view: View, dtype: torch.dtype, device: torch.device) -> Executable:
    description, gpu = eligibility.target(device)
    plan = prologue.separately(ops, view, dtype, description)
    return Executable(plan, prologue.INPUTS, {}, device, f"the BatchNorm of {list(view.shape)}", gpu)


def convolve(
    geometry: Geometry, epilogue: Ops, inputs: Sequence[Tensor], pending: Pending, scope: Scope
) -> list[Tensor] | None:
    """Writes the first of `inputs`. Returns the convolution's outputs if the same plan has made them."""
    (x, w, *bias), (ops, raw, coefficients) = inputs, pending
    # No other layer has a kernel with a prologue, so Find would have nothing to compare.
    if geometry.stride == (1, 1) and (w.shape[2:] == (1, 1) or w.shape[1] <= 64):
        operands = raw, w, *bias, coefficients, x
        choice = choose("fwd", geometry, epilogue, operands, None, scope, ops)
        if choice and relay.is_known(choice):
            return choice.run(*operands)
    finish(x, pending)
    return None
