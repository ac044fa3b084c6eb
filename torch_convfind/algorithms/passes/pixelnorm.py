"""Plans for the passes over a channels-last image's pixels. csrc/cuda/passes/pixel.cuh gives the arithmetic."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ...core.device import Device
from ...core.epilogue import ACTIVATIONS, PIXEL_NORMS, Op
from ...core.plan import Address, Constants, Float64, Kernel, Launch, NativeCall, Params, Plan, ceil_div
from ...core.problem import DTYPE_NAMES, VECTOR_BYTES, Operand
from ...core.view import View
from .tail import IDENTITY
from .transpose import transpose
from .walk import MOST_ROWS, THREADS

MODES = ("constant", "replicate", "reflect")
LEARNED = ("gamma", "beta", "bias")
MODULATING = ("multiplier", "addend")
FORWARD_INPUTS = ("x", *LEARNED, "factors", *MODULATING, "residual", "earlier")
BACKWARD_INPUTS = ("grad", "narrow_grad", "x", *LEARNED, "factors", *MODULATING)
_POINTERS = ("bias", "gamma", "beta", "factors", *MODULATING)
_MOST_VECTORS = 4  # of a pixel, in one thread
_TOTALS_LANES, _CPU_PARTS = 8, 64


class Border(NamedTuple):
    """For each spatial axis, how often a position is repeated, and then the padding before and after.

    Negative padding before the first axis crops.
    """

    widths: tuple[tuple[int, int], ...]
    repeats: tuple[int, ...]
    mode: str = "constant"

    @classmethod
    def none(cls, shape: Sequence[int]) -> Border:
        return cls(((0, 0),) * (len(shape) - 2), (1,) * (len(shape) - 2))

    @property
    def pads(self) -> bool:
        return any(side > 0 for pair in self.widths for side in pair)

    def shape(self, shape: Sequence[int], earlier: int = 0) -> tuple[int, ...]:
        """Of the result, with that many `earlier` frames between the padding and the image."""
        first, *rest = (n * k + sum(pair) for n, k, pair in zip(shape[2:], self.repeats, self.widths, strict=True))
        return (*shape[:2], first + earlier, *rest)


@dataclass(frozen=True)
class PixelTail:
    """`activation((norm(x + bias) * gamma * scale + beta) * factors * multiplier + addend) + residual`.

    `operands` names the optional buffers that are given. Gamma and beta are of `table_dtype`, the bias is of `dtype`,
    and the factors, one a sample, are of `out_dtype`. Images are channels-last. The multiplier and the addend are of
    `dtype`, and `spread` gives their shape and the border that enlarges them.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    out_dtype: torch.dtype
    table_dtype: torch.dtype
    residual_dtype: torch.dtype
    operands: frozenset[str] = frozenset()
    norm: str | None = None
    eps: float = 0.0
    scale: float = 1.0
    activation: Op = IDENTITY
    spread: tuple[tuple[int, ...], Border] | None = None
    table_rows: int = 0  # if gamma and beta are the first two of so many rows that each sample has in `coefficients`

    @classmethod
    def copying(cls, shape: tuple[int, ...], dtype: torch.dtype, out_dtype: torch.dtype) -> PixelTail:
        return cls(shape, dtype, out_dtype, dtype, dtype)

    @property
    def view(self) -> View:
        return View.dense(self.shape, channels_last=True)

    @property
    def sum_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    @property
    def is_linear(self) -> bool:
        return self.norm is None and self.activation == IDENTITY and not self.spread


def declines(shape: Sequence[int], *dtypes: torch.dtype) -> str | None:
    """Why the passes cannot take an image of this shape among tensors of these types, if they cannot."""
    if not set(dtypes) <= DTYPE_NAMES.keys() or len({dtype is torch.float64 for dtype in dtypes}) > 1:
        return "the operands are not all float64, nor all of narrower floating-point types"
    if not 3 <= len(shape) <= 5 or shape[0] * math.prod(shape[2:]) > MOST_ROWS:
        return f"the input is no image, or has over {MOST_ROWS} pixels"
    width = _width(int(shape[1]), max(4, *(dtype.itemsize for dtype in dtypes)))
    return "a pixel has too many channels for one block" if shape[1] > THREADS * _MOST_VECTORS * width else None


def _width(channels: int, itemsize: int) -> int:
    return math.gcd(channels, VECTOR_BYTES // itemsize)


def _lanes(tail: PixelTail, itemsize: int, in_flight: int) -> dict[str, int]:
    """The division of a pixel that leaves the fewest threads idle, and then needs the fewest shuffles."""
    width = _width(tail.shape[1], itemsize)
    columns = tail.shape[1] // width
    fitting = [1 << shift for shift in range(9) if min(columns // 2, 4) <= 1 << shift >= columns / _MOST_VECTORS]
    lanes = min(fitting, key=lambda lanes: (lanes > 32, -columns % lanes, lanes))
    vectors = ceil_div(columns, lanes)
    shape = {"WIDTH": width, "VECTORS": vectors, "LANES": lanes, "UNROLL": max(1, in_flight // vectors)}
    return shape | {"EVEN": vectors * lanes == columns}


def _source(tail: PixelTail, pixels: int, x: str | None) -> Params:
    a, b = (*tail.activation.args, 0, 0)[:2]
    given = {name: Address(name) if name in tail.operands else None for name in _POINTERS}
    if tail.table_rows:
        given |= {
            "gamma": Address("coefficients"),
            "beta": Address("coefficients", tail.shape[1] * tail.sum_dtype.itemsize),
        }
    return {
        "x": Address(x) if x else None,
        **given,
        **{name: Float64(value) for name, value in (("eps", tail.eps), ("scale", tail.scale), ("a", a), ("b", b))},
        **{"pixels": pixels, "pixels_per_sample": math.prod(tail.shape[2:]), "channels": tail.shape[1]},
        "table_rows": tail.table_rows,
        "spread": _placed(*tail.spread or (tail.shape, Border.none(tail.shape)), 0, False),
    }


def _constants(tail: PixelTail) -> Constants:
    return {
        "OutT": tail.out_dtype,
        "TableT": tail.table_dtype,
        "NORM": PIXEL_NORMS.index(tail.norm),
        "ACTIVATION": list(ACTIVATIONS).index(tail.activation.kind),
        **{f"HAS_{name.upper()}": name in tail.operands for name in (*LEARNED, "factors")},
        "MODULATED": tail.spread is not None,
    }


def _on_cpu(template: str, tail: PixelTail, params: Params, placed: bool = False) -> Plan:
    types = ("dtype", "out_dtype", "table_dtype", "residual_dtype")
    options = {name: list(DTYPE_NAMES).index(getattr(tail, name)) for name in types}
    options |= {"norm": PIXEL_NORMS.index(tail.norm), "activation": list(ACTIVATIONS).index(tail.activation.kind)}
    name = f"{template}_{DTYPE_NAMES[tail.sum_dtype]}"
    return Plan((NativeCall(name, {"shared": params, "options": options | {"placed": int(placed)}}),))


def _on_gpu(
    template: str,
    tail: PixelTail,
    params: Params,
    constants: Constants,
    grid: tuple[int, ...],
    shared: int,
    resident: int,
) -> Plan:
    name = "convfind" + re.sub("[A-Z]", r"_\g<0>", template).lower()
    kernel = Kernel(name, "passes/pixelnorm.cuh", template, {"T": tail.dtype, **constants}, THREADS, resident)
    return Plan((Launch(kernel, grid, params, shared * tail.sum_dtype.itemsize, dependent=True),))


def _placement(shape: Sequence[int], border: Border, frames: int, gap_at: int, gap: int) -> Params:
    """Missing axes come last, so that frames are along the first."""
    axes = [*zip(shape[2:], border.repeats, border.widths, strict=True), *[(1, 1, (0, 0))] * (5 - len(shape))]
    placed: Params = {
        name: {"size": size, "repeats": repeats, "before": before, "extent": before + size * repeats + after}
        for name, (size, repeats, (before, after)) in zip("dhw", axes, strict=True)
    }
    return placed | {"mode": MODES.index(border.mode), "frames": frames, "gap_at": gap_at, "gap": gap}


def _placed(shape: Sequence[int], border: Border, earlier: int, is_earlier: bool) -> Params:
    """Of the image, or of the frames before it, which are padded alike along the other axes."""
    frames, before = border.shape(shape, earlier)[2], border.widths[0][0]
    if not is_earlier:
        return _placement(shape, border, frames, before, earlier)
    inner = border._replace(widths=((0, 0), *border.widths[1:]))
    return _placement((*shape[:2], earlier, *shape[3:]), inner, frames, 0, before)


def _pass(tail: PixelTail, device: Device, x: str, pixels: int, placement: Params | None, narrow: bool = False) -> Plan:
    params: Params = {
        "from": _source(tail, pixels, x),
        "residual": Address("residual") if "residual" in tail.operands else None,
        "out": Address("out"),
        "narrow": Address("narrow") if narrow else None,
        "placement": placement or _placed(tail.shape, Border.none(tail.shape), 0, False),
    }
    if device.type == "cpu":
        return _on_cpu("PixelPass", tail, params, placement is not None)
    lanes = _lanes(tail, max(tail.dtype.itemsize, tail.out_dtype.itemsize, tail.residual_dtype.itemsize), 4)
    flags = {"HAS_RESIDUAL": "residual" in tail.operands, "HAS_NARROW": narrow, "PLACED": placement is not None}
    constants: Constants = {"ResidualT": tail.residual_dtype, "PER_SAMPLE": tail.table_rows > 0}
    constants |= _constants(tail) | lanes | flags
    blocks = ceil_div(pixels, lanes["UNROLL"] * THREADS // lanes["LANES"])
    return _on_gpu(
        "PixelPass",
        tail,
        params,
        constants,
        (blocks,),
        THREADS // 32,
        2 if tail.dtype.itemsize == 8 or tail.spread else 3,
    )


def reads_in_place(earlier: View, border: Border, device: Device) -> bool:
    """Whether `forward` takes earlier frames with any strides. One sample's are a run of the output's memory."""
    return device.type == "cuda" and earlier.shape[0] == 1 and not any(map(any, border.widths[1:]))


def forward(tail: PixelTail, device: Device, border: Border | None, earlier: Operand | None, narrow: bool) -> Plan:
    """From `FORWARD_INPUTS` to `out`, and perhaps to `narrow`. The frames `earlier` go between padding and image."""
    shape = border.shape(tail.shape) if border else tail.shape
    frames, frame = earlier.view.shape[2] if earlier else 0, math.prod(shape[3:])
    placement = border and _placed(tail.shape, border, frames, False)
    plan = _pass(tail, device, "x", shape[0] * shape[2] * frame, placement, narrow)
    if not (border and earlier):
        return plan
    if earlier.dtype is tail.out_dtype and reads_in_place(earlier.view, border, device):
        (copy,) = transpose(earlier.dtype, "earlier", earlier.view, "out", to_dense=True).launches
        start = Address("out", border.widths[0][0] * frame * shape[1] * earlier.dtype.itemsize)
        return plan + Plan((replace(copy, params={**copy.params, "channels_last": start}),))
    copying = PixelTail.copying(earlier.view.shape, earlier.dtype, tail.out_dtype)
    return plan + _pass(
        copying, device, "earlier", shape[0] * frames * frame, _placed(tail.shape, border, frames, True)
    )


def placement_gradient(tail: PixelTail, device: Device, border: Border, frames: int, is_earlier: bool) -> Plan:
    """From `grad`, that of `forward`'s output, to `grad_x`: that of the image without a border, or of the frames."""
    (samples, channels, depth, *rest), dtype = tail.shape, tail.out_dtype
    pixels = samples * (frames if is_earlier else depth) * math.prod(rest)
    params: Params = {"grad": Address("grad"), "grad_x": Address("grad_x")}
    params |= {"placement": _placed(tail.shape, border, frames, is_earlier), "pixels": pixels, "channels": channels}
    copying, width = PixelTail.copying(tail.shape, dtype, dtype), _width(channels, dtype.itemsize)
    if device.type == "cpu":
        return _on_cpu("PlacementGradient", copying, params)
    blocks = ceil_div(pixels * channels // width, THREADS)
    return _on_gpu("PlacementGradient", copying, params, {"WIDTH": width}, (blocks,), 0, 4)


def reads_x(tail: PixelTail, learning: Collection[str]) -> bool:
    return not tail.is_linear or "gamma" in learning


def backward(tail: PixelTail, device: Device, learning: Collection[str], narrow: bool) -> Plan:
    """From `BACKWARD_INPUTS` to `grad_x` and the gradients of what is `learning`.

    With `narrow`, the output's gradient is the sum of two, which is also written to `total`.
    """
    channels, pixels, has_x = tail.shape[1], tail.view.numel // tail.shape[1], reads_x(tail, learning)
    if device.type == "cpu":
        parts = min(_CPU_PARTS, ceil_div(pixels, 64))
    else:  # vectors of four, since a thread keeps three sums for each of its channels
        is_light = tail.out_dtype.itemsize == 2 and tail.activation == IDENTITY and not tail.spread
        lanes = _lanes(tail, tail.sum_dtype.itemsize, 6 if is_light else 3)
        tiles = ceil_div(pixels, lanes["UNROLL"] * THREADS // lanes["LANES"])
        resident = 1 if tail.dtype.itemsize == 8 or (tail.spread and tail.dtype.itemsize == 4) else 2
        parts = ceil_div(tiles, ceil_div(tiles, resident * device.processors))
    params: Params = {
        "from": _source(tail, pixels, "x" if has_x else None),
        "grad": Address("grad"),
        **{name: Address(name) if narrow else None for name in ("narrow_grad", "total")},
        "grad_x": Address("grad_x"),
        **{f"grad_{name}": Address(f"grad_{name}") if tail.spread else None for name in MODULATING},
        **{"partial": Address("partial"), "parts": parts},
    }
    totals: Params = {
        "partial": Address("partial"),
        **{f"grad_{name}": Address(f"grad_{name}") if name in learning else None for name in LEARNED},
        **{"parts": parts, "channels": channels},
    }
    if device.type == "cpu":
        plan, finish = _on_cpu("PixelGradient", tail, params), _on_cpu("PixelTotals", tail, totals)
    else:
        flags = {"READS_X": has_x, "HAS_NARROW": narrow} | {f"SUMS_{one.upper()}": one in learning for one in LEARNED}
        shared = THREADS * lanes["VECTORS"] * lanes["WIDTH"]
        plan = _on_gpu("PixelGradient", tail, params, _constants(tail) | lanes | flags, (parts,), shared, resident)
        constants: Constants = {"TableT": tail.table_dtype, "LANES": _TOTALS_LANES}
        finish = _on_gpu("PixelTotals", tail, totals, constants, (ceil_div(channels, _TOTALS_LANES), 3), THREADS, 1)
    plan += Plan((), {"partial": parts * 3 * channels * tail.sum_dtype.itemsize})
    return plan + finish if learning else plan
