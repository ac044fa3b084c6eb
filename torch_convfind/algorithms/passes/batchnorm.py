"""Whole plans for a tail: statistics and one pass forward; one reduction and one pass backward."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from ...core.device import Device
from ...core.plan import Address, Float64, Plan, Step, Value, ceil_div
from ...core.problem import Operand
from ...core.view import View
from ..epilogue import PARTIAL_STATISTICS
from .pointwise import pointwise, pointwise_outputs, publish
from .pool import cells_of, max_pool, max_pool_outputs, pool_constants, pool_params
from .reduce import merge_statistics, welford_bytes
from .tail import Slope, Tail
from .walk import THREADS, Style, Walk, activation_number, activation_params, given, residual_params

REDUCING = Style(vectors=4, lanes=8, reversed=True, resident=2, persistent=True)
APPLYING = Style(vectors=4, lanes=32, reversed=False, resident=3)
ADDING = Style(vectors=2, lanes=32, reversed=False, resident=3)
UNPOOLING = Style(vectors=1, lanes=32, reversed=False, resident=2)
_TOTALS_CHANNELS = 4

FORWARD_INPUTS = ("x", "residual", "factors", "bias", "gamma", "beta", "mean", "variance", "statistics", "batches")
# After `coefficients` comes what the slope needs: the residual, the mask or the output; or a pool's winners and places.
BACKWARD_INPUTS = ("grad", "x", "factors", "coefficients", "kept", "places")
RELAYED_INPUTS = ("grad", "x", "coefficients", "corrections")


def statistics(tail: Tail, device: Device, source: str = "x") -> Plan:
    """Writes the mean and biased variance of each channel of `source` to `statistics`."""
    walk = Walk.over(tail.view, tail, device, REDUCING)
    buffers = {"x": Address(source), "partial": Address(PARTIAL_STATISTICS), "statistics": Address("statistics")}
    params: dict[str, Value] = {**buffers, "pitches": tail.pitches._asdict(), "walk": walk.params}
    parts = walk.params["parts"]
    shared_bytes = THREADS * welford_bytes(tail.sum_dtype, 1 if walk.planar else walk.width)
    step = walk.step("batchnorm", "Statistics", tail, params, {}, shared_bytes)
    if device.type == "cpu":
        return Plan((step,), {PARTIAL_STATISTICS: parts * tail.channels * welford_bytes(torch.float64)})
    return Plan((step,)) + merge_statistics(tail.channels, tail.sum_dtype, parts)


def forward_outputs(tail: Tail, device: Device) -> dict[str, Operand]:
    """`out`, then what backward needs."""
    return max_pool_outputs(tail) if tail.pool else pointwise_outputs(tail, device)


def forward(tail: Tail, device: Device, deferred: bool = False) -> tuple[Plan, dict[str, Operand]]:
    """The plan on `FORWARD_INPUTS`, and what it writes. If `deferred`, it leaves `out` to a prologue."""
    plan, outputs = (publish if deferred else max_pool if tail.pool else pointwise)(tail, device)
    if tail.training and "statistics" not in tail.operands:
        plan = Plan((), {"statistics": 2 * tail.channels * tail.sum_dtype.itemsize}) + statistics(tail, device) + plan
    return plan, outputs


def backward_outputs(tail: Tail, parameters: bool) -> dict[str, Operand]:
    """`g` is the gradient before the activation, and so that of the residual, and without a norm that of `x` too; where
    it is not among the outputs it equals `grad`, or is not needed. `grad_beta` is also the gradient of a bias.
    """
    outputs = {}
    if tail.slope is not Slope.NONE and ("residual" in tail.operands or tail.norm is None):
        outputs["g"] = Operand(tail.view, tail.out_dtype)
    for operand, name in (("gamma", "grad_gamma"), ("beta", "grad_beta"), ("bias", "grad_beta")):
        if parameters and operand in tail.operands:
            outputs[name] = Operand(View.dense((tail.channels,)), tail.norm_dtype)
    if tail.norm:
        outputs["grad_x"] = Operand(tail.view, tail.dtype)
    return outputs


def backward(tail: Tail, device: Device, parameters: bool) -> tuple[Plan, dict[str, Operand]]:
    """The plan on `BACKWARD_INPUTS`, and what it writes. Without a norm or an activation there must be `parameters`."""
    assert tail.slope is not None
    plan, outputs = Plan(()), backward_outputs(tail, parameters)
    if outputs.keys() - {"grad_x"} or tail.training:
        plan = gradient_sums(tail, device, outputs)
    if tail.training:
        plan += Plan((), {"corrections": 2 * tail.channels * tail.sum_dtype.itemsize})
    if tail.norm:
        plan += Plan((input_gradient(tail, device, from_g="g" in outputs),))
    return plan, outputs


def relayed_backward(tail: Tail, device: Device) -> tuple[Plan, dict[str, Operand]]:
    """What is left of `backward`, on `RELAYED_INPUTS`, once a backward-data has applied any mask and taken the sums."""
    step = input_gradient(tail, device, from_g=tail.slope is Slope.FROM_MASK)
    return Plan((step,)).renamed({"g": "grad"}), {"grad_x": Operand(tail.view, tail.dtype)}


def gradient_sums(tail: Tail, device: Device, outputs: dict[str, Operand]) -> Plan:
    """Writes those of `backward_outputs` that are not `grad_x`, and in training `corrections`."""
    walk = Walk.over(tail.output_view, tail, device, REDUCING)
    correlates = tail.training or "grad_gamma" in outputs
    source, constants = _through_activation(tail, walk, "grad", "kept" if tail.pool else "x", tail.slope, correlates)
    wanted = {name: Address(name) if name in outputs else None for name in ("g", "grad_gamma", "grad_beta")}
    params = {"from": source, "g": wanted.pop("g"), "partial": Address("partial_sums")}
    constants["WRITES_G"] = "g" in outputs
    first = walk.step("batchnorm", "GradientSums", tail, params, constants, _sum_bytes(tail, walk))
    corrections = Address("corrections") if tail.training else None
    coefficients = Address("coefficients") if correlates else None
    totals = _totals(tail, walk, coefficients=coefficients, corrections=corrections, **wanted)
    return Plan((first,)) + (totals if tail.training or any(wanted.values()) else Plan((), totals.scratch))


def gradient_totals(tail: Tail, device: Device, partial: str, parts: int) -> Plan:
    """Ends `gradient_sums` in training, for another kernel that has left its sums in the scratch `partial`."""
    wanted = {name: Address(name) for name in ("coefficients", "corrections", "grad_gamma", "grad_beta")}
    return _totals(tail, Walk.over(tail.view, tail, device, REDUCING), (partial, parts), **wanted)


def bias_totals(tail: Tail, device: Device, partial: str, parts: int) -> Plan:
    """As `gradient_totals`, without a norm."""
    return _totals(tail, Walk.over(tail.view, tail, device, REDUCING), (partial, parts), grad_beta=Address("grad_beta"))


def input_gradient(tail: Tail, device: Device, from_g: bool) -> Step:
    adds = "addend" in tail.operands
    tail = replace(tail, pitches=tail.pitches._replace(grad=0)) if from_g else tail
    walk = Walk.over(cells_of(tail), tail, device, UNPOOLING if tail.pool else ADDING if adds else APPLYING)
    grad, slope = ("g", Slope.NONE) if from_g else ("grad", tail.slope)
    source, constants = _through_activation(tail, walk, grad, "x", slope, tail.training)
    params = {
        "from": source | {"coefficients": Address("coefficients")},
        "corrections": Address("corrections") if tail.training else None,
        "places": Address("places") if tail.pool else None,
        "addend": given(tail, "addend"),
        "grad_x": Address("grad_x"),
        "pool": pool_params(tail),
    }
    constants |= {"TRAINING": tail.training, "HAS_ADDEND": adds, **pool_constants(tail)}
    return walk.step("batchnorm", "Unpool" if tail.pool else "InputGradient", tail, params, constants)


def _through_activation(
    tail: Tail, walk: Walk, grad: str, x: str, slope: Slope | None, needs_x: bool
) -> tuple[dict[str, Value], dict[str, Any]]:
    """`GradientParams`, and the constants of `ActivationGradient`."""
    reads_x = needs_x or slope is Slope.FROM_INPUTS
    adds_residual = slope is Slope.FROM_INPUTS and "residual" in tail.operands
    params = {
        "grad": Address(grad),
        "x": Address(x) if reads_x else None,
        "kept": Address("kept") if adds_residual or slope in (Slope.FROM_MASK, Slope.FROM_OUTPUT) else None,
        "factors": given(tail, "factors"),
        "coefficients": Address("coefficients") if reads_x else None,
        **activation_params(tail),
        **residual_params(tail),
        "walk": walk.params,
    }
    return params, {
        "SLOPE": int(slope or 0),
        "ACTIVATION": activation_number(tail) if slope else 0,
        "READS_X": reads_x,
        "HAS_RESIDUAL": adds_residual,
        "HAS_FACTORS": "factors" in tail.operands,
        "BLENDS": tail.blend.has_weights,
    }


def _sum_bytes(tail: Tail, walk: Walk) -> int:
    return (1 if walk.planar else walk.width) * (THREADS + 1) * 2 * tail.sum_dtype.itemsize


def _totals(tail: Tail, walk: Walk, source: tuple[str, int] | None = None, /, **wanted: Value) -> Plan:
    pointers = ("coefficients", "grad_gamma", "grad_beta", "corrections")
    partial, parts = source or ("partial_sums", walk.params["parts"])
    params = {
        "partial": Address(partial),
        **dict.fromkeys(pointers),
        "reciprocal_count": Float64(1 / tail.count),
        "parts": parts,
        "channels": tail.channels,
    } | wanted
    shared_bytes, blocks = THREADS // 32 * _TOTALS_CHANNELS * 16, ceil_div(tail.channels, _TOTALS_CHANNELS)
    totals = walk.step("batchnorm", "Totals", tail, params, {"NormT": tail.norm_dtype}, shared_bytes, blocks)
    return Plan((totals,), {partial: parts * tail.channels * 2 * tail.sum_dtype.itemsize})
