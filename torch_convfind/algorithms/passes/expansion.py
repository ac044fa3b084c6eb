"""Training BatchNorm after a widening 1x1 convolution, from its input's moments. See csrc/cuda/passes/expansion.cuh."""

from __future__ import annotations

import torch

from ...core.device import Device
from ...core.epilogue import Ops
from ...core.plan import Address, Constants, Kernel, Launch, Params, Plan, ceil_div
from ...core.problem import Operand
from ...core.view import View
from .. import prologue
from .pointwise import channel_params
from .reduce import PARTIALS, sum_partials, welford_bytes
from .tail import IDENTITY, Tail
from .walk import MOST_ROWS, THREADS, activation_number

FORWARD_INPUTS = ("x", "w", "gamma", "beta", "mean", "variance", "batches", "raw", "raw_coefficients")
BACKWARD_INPUTS = ("grad", "out", "x", "w", "projection", "coefficients")

_MOST_CHANNELS = 128  # a warp's products must fit its registers
_STAGES, _WARPS, _MIXING_WARPS, _COVARIANCE_LANES = 4, 4, 16, 16
_SPARE_COLUMNS, _ONES_BYTES = 8, 2048


def pays(channels: int, y: View, device: Device) -> bool:
    """Whether a bf16 channels-last `y` is so large, and so much wider than its input, that not storing it is faster."""
    widened = y.shape[1]
    fits = channels % 8 == widened % 8 == 0 and channels <= _MOST_CHANNELS and y.numel // widened <= MOST_ROWS
    return fits and widened >= 2 * channels and 2 * y.numel > device.l2_bytes


def forward(tail: Tail, channels: int, device: Device, before: Ops = ()) -> tuple[Plan, dict[str, Operand]]:
    """The plan on `FORWARD_INPUTS` for a tail whose input has so many `channels`, and what it writes.

    With a prologue `before` it, it also fills `x`.
    """
    statistics = {"mean": Address("batch_mean"), "variance": Address("batch_variance")}
    params: Params = {
        **_addresses("x", "w", "moments"),
        **statistics,
        "projection": Address("projection"),
        "channel": channel_params(tail) | statistics | {"coefficients": Address("coefficients")},
        "rows": tail.count,
    }
    shared_bytes = max(4 * channels**2, 32 * _WARPS * welford_bytes(torch.float32, _WARPS))
    project = _small("Project", tail, channels, params, tail.channels // _WARPS, _WARPS, shared_bytes)
    outputs = {address.buffer: _floats(tail.channels) for address in statistics.values()} | {
        "projection": _floats(tail.channels + 1, channels)
    }
    moments = prologue.from_raw(_moments(tail, channels, device, gram=True, before=before), before)
    plan = moments.renamed({"coefficients": "raw_coefficients"}) + project
    return plan, outputs | {"coefficients": _floats(4, tail.channels)}


def backward(tail: Tail, w: View, device: Device) -> tuple[Plan, dict[str, Operand]]:
    """The plan on `BACKWARD_INPUTS`, and what it writes. Without an activation there is no `g`, as it equals `grad`."""
    (k, c, *taps), share = w.shape, {"reciprocal_count": 1 / tail.count}
    written = _addresses("grad_w", "scaled_w", "grad_gamma", "grad_beta", "slopes")
    first: Params = {**_addresses("w", "moments", "projection", "coefficients"), **written, **share}
    second: Params = {
        **_addresses("w", "scaled_w", "slopes"),
        "sums": Address("grad_beta"),
        **_addresses("projection", "mixing", "offset"),
        **share,
    }
    plan = _moments(tail, c, device, gram=False) + Plan((), {"slopes": 4 * k})
    plan += _small("WeightGradient", tail, c, first, k // _WARPS, _WARPS)
    plan += _small("Mixing", tail, c, second, c, _MIXING_WARPS, 4 * _MIXING_WARPS * (c + 1))
    outputs = {
        **dict.fromkeys(("grad_w", "scaled_w"), Operand(w, tail.dtype)),
        **dict.fromkeys(("grad_gamma", "grad_beta"), _floats(k)),
        "mixing": Operand(View.dense((c, c, *taps), channels_last=True), tail.dtype),
        "offset": Operand(View.dense((c,)), tail.dtype),
    }
    return plan, outputs if tail.activation == IDENTITY else outputs | {"g": Operand(tail.view, tail.dtype)}


def _moments(tail: Tail, c: int, device: Device, gram: bool, before: Ops = ()) -> Plan:
    k, wide, masks = c if gram else tail.channels, ceil_div(c, 16) * 16, not gram and tail.activation != IDENTITY
    slices = ceil_div(k, 256 if wide <= 32 else 128)
    width = ceil_div(k, 16 * slices) * 16
    uses_wgmma = device.arch == 90 and wide % 64 == width % 64 == 0
    gap, ones_bytes = (0, _ONES_BYTES) if uses_wgmma else (16, 0)
    row_bytes = 2 * wide + gap + (0 if gram else (1 + masks) * (2 * width + gap))
    resident, room = 2, (device.shared_bytes // 2 - 1024 - ones_bytes) // _STAGES
    if room < 16 * row_bytes or (uses_wgmma and (wide > 64 or not gram)):  # one block leaves half the partial sums
        resident, room = 1, (device.shared_bytes - ones_bytes) // _STAGES
    most = 16384 if uses_wgmma and resident == 1 else 8192  # a larger tile would need more registers
    rows = min(room // row_bytes // 16 * 16, most // wide // 16 * 16, 256)
    parts = min(ceil_div(tail.count, rows), max(1, device.processors * resident // slices))
    constants: Constants = {
        "T": tail.dtype,
        "C": c,
        "K": k,
        "SLICE": width,
        "ROWS": rows,
        "STAGES": _STAGES,
        "GRAM": gram,
        "WGMMA": uses_wgmma,
    }
    constants = {**constants, **prologue.constants(before), "ACTIVATION": activation_number(tail) if masks else 0}
    a, b, *_ = *tail.activation.args, 0.0, 0.0
    params: Params = {
        "x": Address("x"),
        "left": Address("x" if gram else "grad"),
        "out": Address("out") if masks else None,
        "g": Address("g") if masks else None,
        "partial": Address(PARTIALS),
        "a": a,
        "b": b,
        "rows": tail.count,
        "parts": parts,
        "prologue": prologue.params(before, c),
    }
    name = "convfind_covariance" if gram else "convfind_gradient_moments"
    kernel = Kernel(name, "passes/expansion.cuh", "Moments", constants, THREADS, resident)
    launch = Launch(kernel, (parts * slices,), params, _STAGES * rows * row_bytes + ones_bytes, dependent=True)
    if gram:
        return Plan((launch,)) + _covariance(c, parts)
    count = k * (c + _SPARE_COLUMNS)
    return Plan((launch,), {"moments": 4 * count}) + sum_partials(torch.float32, parts, (count,), (1,), out="moments")


def _covariance(c: int, parts: int) -> Plan:
    constants: Constants = {"C": c, "LANES": _COVARIANCE_LANES, "SLICES": THREADS // _COVARIANCE_LANES}
    kernel = Kernel("convfind_merge_covariance", "passes/expansion.cuh", "Covariance", constants, THREADS)
    params: Params = {"partial": Address(PARTIALS), "moments": Address("moments"), "parts": parts}
    launch = Launch(kernel, (c * c // _COVARIANCE_LANES,), params, 16 * THREADS, dependent=True)
    return Plan((launch,), {PARTIALS: 4 * parts * (c + 1) * (c + _SPARE_COLUMNS), "moments": 4 * (c + 1) * c})


def _small(
    template: str, tail: Tail, channels: int, params: Params, blocks: int, warps: int, shared_bytes: int = 0
) -> Plan:
    constants: Constants = {"T": tail.dtype, "C": channels, "K": tail.channels, "WARPS": warps}
    kernel = Kernel(f"convfind_expansion_{template.lower()}", "passes/expansion.cuh", template, constants, 32 * warps)
    return Plan((Launch(kernel, (blocks,), params, shared_bytes, dependent=True),))


def _addresses(*names: str) -> dict[str, Address]:
    return {name: Address(name) for name in names}


def _floats(*shape: int) -> Operand:
    return Operand(View.dense(shape), torch.float32)
