"""The host side of common/prologue.cuh, and the pass that does the same before a kernel that cannot."""

from __future__ import annotations

import torch

from ..core.device import Device
from ..core.epilogue import ACTIVATIONS, Ops, activation_of
from ..core.plan import Address, Constants, Params, Plan
from ..core.view import View
from .passes.pointwise import pointwise
from .passes.tail import Slope, Tail

INPUTS = ("raw", "coefficients", "x")
"""A prologue's buffers. It fills the last."""
_FILLED = "filled"


def constants(ops: Ops) -> Constants:
    return {"HAS_PROLOGUE": bool(ops), "PROLOGUE_ACTIVATION": list(ACTIVATIONS).index(activation_of(ops).kind)}


def params(ops: Ops, channels: int) -> Params:
    """`PrologueParams`, for a launch that then goes through `from_raw`."""
    a, b, *_ = *activation_of(ops).args, 0, 0
    coefficients, x = (Address(name) if ops else None for name in ("coefficients", _FILLED))
    return {"coefficients": coefficients, "x": x, "a": float(a), "b": float(b), "channels": channels}


def from_raw(plan: Plan, ops: Ops) -> Plan:
    """With a prologue, the kernel loads `raw` wherever it would have loaded `x`."""
    return plan.renamed({"x": "raw", _FILLED: "x"}) if ops else plan


def separately(ops: Ops, view: View, dtype: torch.dtype, device: Device) -> Plan:
    tail = Tail(view, dtype, dtype, activation=activation_of(ops), slope=Slope.NONE)
    return pointwise(tail, device, "raw", "x", from_coefficients=True)[0]
