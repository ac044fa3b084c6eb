"""Plans that store images and weights in FP8. Where the device has no FP8, torch gives the same bits."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...core import fp8
from ...core.device import Device
from ...core.plan import Address, Call, Constants, Kernel, Launch, Params, Plan
from ...core.problem import SCALE, Operand, fp8_weight
from ...core.symbols import least
from ...core.view import View
from ..fp8 import PEAKS, quantize_params
from .pointwise import pointwise
from .tail import Pitches, Tail
from .walk import THREADS

MOST_WEIGHTS = 15
"""In a launch: the launcher takes 64 buffers."""
_HEADER = "passes/quantize.cuh"
_OUT, _FRAMES = "out", "frames"


def has_kernels(image: Operand, device: Device) -> bool:
    return device.has_fp8 and image.dtype.itemsize == 2 and image.view.pitch is not None


def _in_torch(source: str, out: str, dtype: torch.dtype, tensors: dict[str, Tensor]) -> None:
    given, values = tensors[source], tensors[out]
    if given.dtype is torch.uint8:  # scratch
        given = given.view(dtype).as_strided(values.shape, values.stride())
    for result, made in zip(
        (values, tensors["scale"]), fp8.quantized_image(given, tensors["expected_scale"]), strict=True
    ):
        result.copy_(made)


def image(operand: Operand, device: Device, source: str, out: str) -> Plan:
    """From an aligned image or slice, and `expected_scale`, to dense values and their `scale`."""
    if not has_kernels(operand, device):
        return Plan((Call(functools.partial(_in_torch, source, out, operand.dtype)),))
    (view, dtype), pitch = operand, operand.view.pitch if operand.view.is_slice else 0
    tail = Tail(View.dense(view.shape, channels_last=True), dtype, dtype, pitches=Pitches(x=pitch or 0))
    return fused(pointwise(tail, device, source)[0], device, keeps=False).renamed({_OUT: out})


def _writes_out(launch: Launch) -> bool:
    return launch.kernel.template in ("Pointwise", "SamplePointwise", "PixelPass")


def _with_frames_by_a_pass(plan: Plan, frames: Operand, device: Device) -> Plan:
    """A layout copy that fills a run of `out` cannot convert. It fills scratch instead, which a pass moves there."""
    *others, copy = plan.launches
    if not isinstance(start := copy.params.get("channels_last"), Address):
        return plan
    view, dtype = View.dense(frames.view.shape, channels_last=True), frames.dtype
    if frames.view.is_channels_last and isinstance(source := copy.params["strided"], Address):  # they need no copy
        moving = pointwise(Tail(view, dtype, dtype), device, source.buffer)[0].shifted({_OUT: start.offset})
        return Plan(tuple(others), plan.scratch) + moving
    steps = (*others, replace(copy, params={**copy.params, "channels_last": Address(_FRAMES)}))
    moving = pointwise(Tail(view, dtype, dtype), device, _FRAMES)[0].shifted({_OUT: start.offset})
    return Plan(steps, {**plan.scratch, _FRAMES: view.numel * dtype.itemsize}) + moving


def _quantizing(launch: Launch, device: Device, keeps: bool, is_second: bool) -> Launch:
    (blocks, samples, *_), kernel = (*launch.grid, 1), launch.kernel
    constants = {**kernel.constants, "KEEPS": keeps, "SECOND": is_second, "PEAKS_AT": launch.shared_bytes}
    name = f"{kernel.name}_fp8" + "_again" * is_second
    kernel = replace(kernel, name=name, header=_HEADER, template=f"Fp8{kernel.template}", constants=constants)
    params: Params = {
        "pass": launch.params,
        "out": quantize_params("quantized" if keeps else _OUT, 1, is_second),
        "origin": Address(_OUT),
        "blocks": blocks,
        "samples": samples,
    }
    if is_second:
        kernel, grid = replace(kernel, blocks_per_processor=1), (least(blocks * samples, 2 * device.processors),)
        return replace(launch, kernel=kernel, grid=grid, params=params)
    return replace(launch, kernel=kernel, params=params, shared_bytes=launch.shared_bytes + 4 * THREADS // 32)


def fused(plan: Plan, device: Device, keeps: bool, earlier: Operand | None = None) -> Plan:
    """A pass's plan, which wrote a dense channels-last `out`, with `quantize(keeps)` of core/epilogue.py."""
    plan = _with_frames_by_a_pass(plan, earlier, device) if earlier else plan
    clear = Launch(Kernel("clear_peak", _HEADER, "ClearPeak", {}, 32), (1,), {"peak": Address(PEAKS)}, dependent=True)
    first = [_quantizing(one, device, keeps, False) if _writes_out(one) else one for one in plan.launches]
    second = [_quantizing(one, device, keeps, True) for one in plan.launches if _writes_out(one)]
    return Plan((clear, *first, *second), {**plan.scratch, PEAKS: 4})


class Weight(NamedTuple):
    """A dense one, with the scale that is expected of its layer's image."""

    source: Operand
    outputs_axis: int
    expected_scale: float

    @property
    def outputs(self) -> Mapping[str, Operand]:
        shape = self.source.view.shape
        return {
            "values": Operand(fp8_weight(shape, self.outputs_axis), fp8.E4M3),
            "scales": Operand(View.dense((shape[self.outputs_axis],)), torch.float32),
            "expected": SCALE,
        }


def _weights_in_torch(listed: Sequence[Weight], tensors: dict[str, Tensor]) -> None:
    for number, weight in enumerate(listed):
        values, scales = fp8.quantized_weight(tensors[f"source{number}"], weight.outputs_axis)
        tensors[f"values{number}"].copy_(values)
        tensors[f"scales{number}"].copy_(scales)
        tensors[f"expected{number}"].fill_(weight.expected_scale)


def weights(listed: Sequence[Weight], device: Device) -> Plan:
    """From `source0` and so on, which have one type, to each one's `outputs` with the same number."""
    if not device.has_fp8:
        return Plan((Call(functools.partial(_weights_in_torch, listed)),))
    entries, blocks = list[Params](), 0
    for number, weight in enumerate(listed):
        ((shape, strides), _), axis, expected = weight
        entry: Params = {name: Address(f"{name}{number}") for name in ("source", *weight.outputs)}
        entry |= {"expected_value": float(expected), "first_block": blocks}
        entry |= {"channels": shape[1 - axis], "taps": math.prod(shape[2:])}
        entry |= {"filter_stride": strides[axis], "channel_stride": strides[1 - axis]}
        entries.append(entry | {"tap_stride": 1 if weight.source.view.is_contiguous else shape[1]})
        blocks += shape[axis]
    params: Params = {"weights": (*entries, *entries[-1:] * (MOST_WEIGHTS - len(listed))), "count": len(listed)}
    # A block takes a filter, and would wait for memory many times over if a long one had few threads.
    length = sum(weight.source.view.numel for weight in listed) // blocks
    threads = 512 if length > 4096 else 256 if length > 2048 else 128
    constants: Constants = {"T": listed[0].source.dtype, "WEIGHTS": MOST_WEIGHTS, "THREADS": threads}
    kernel = Kernel("quantize_weights", _HEADER, "QuantizeWeights", constants, threads)
    return Plan((Launch(kernel, (blocks,), params, 4 * threads // 32, dependent=True),))
