"""The host side of common/prologue.cuh, and the pass that does the same before a kernel that cannot."""

from __future__ import annotations

import torch

from ..core.device import Device
from ..core.epilogue import ACTIVATIONS, MASK, RESIDUAL, Ops, activation_of
from ..core.plan import Address, Constants, Params, Plan
from ..core.view import View
from .passes.pointwise import pointwise
from .passes.tail import Slope, Tail

INPUTS = ("raw", "coefficients", "shortcut", "x", "mask")
"""Every buffer that a prologue may have. It fills the last two."""
_FILLED = "filled"


def constants(ops: Ops) -> Constants:
    return {
        "HAS_PROLOGUE": bool(ops),
        "HAS_SHORTCUT": RESIDUAL in ops,
        "PROLOGUE_MASK": MASK in ops,
        "PROLOGUE_ACTIVATION": list(ACTIVATIONS).index(activation_of(ops).kind),
    }


def params(ops: Ops, channels: int) -> Params:
    """`PrologueParams`, for a launch that then goes through `from_raw`."""
    a, b, *_ = *activation_of(ops).args, 0, 0
    buffers = {"coefficients": ops and "coefficients", "x": ops and _FILLED, "mask": MASK in ops and "mask"}
    addresses = {member: Address(name) if name else None for member, name in buffers.items()}
    return {**addresses, "a": float(a), "b": float(b), "channels": channels}


def from_raw(plan: Plan, ops: Ops) -> Plan:
    """With a prologue, the kernel loads `raw` wherever it would have loaded `x`."""
    return plan.renamed({"x": "raw", _FILLED: "x"}) if ops else plan


def separately(ops: Ops, view: View, dtype: torch.dtype, device: Device) -> Plan:
    operands, slope = frozenset(["residual"] * (RESIDUAL in ops)), Slope.FROM_MASK if MASK in ops else Slope.NONE
    tail = Tail(view, dtype, dtype, operands, activation_of(ops), slope=slope)
    return pointwise(tail, device, "raw", "x", from_coefficients=True)[0].renamed({"residual": "shortcut"})
