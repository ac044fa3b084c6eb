"""Convolution in float64, as one matrix product a filter tap. It calls no convolution, not even torch's."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from ..core.epilogue import (
    ACTIVATIONS,
    Blend,
    Pixelwise,
    activation_of,
    differentiated,
    find_op,
    spread_residual,
    unpacked,
)
from ..core.problem import Problem
from ..core.view import View
from .deadline import seconds_until

CHUNK_ELEMENTS = 1 << 24
_CACHED_ELEMENTS = 1 << 18  # a thread; each tap passes over the chunk again, which on the CPU must stay in cache
Box = tuple[slice, ...]
# On a GPU, torch's own two take 1/6 from float32, even in float64.
_EXACT_ACTIVATIONS = ACTIVATIONS | {
    "hardsigmoid": lambda x: (x + 3).clamp(0, 6) / 6,
    "hardswish": lambda x: x * (x + 3).clamp(0, 6) / 6,
}


def _gelu_tanh_slope(z: torch.Tensor) -> torch.Tensor:
    tanh = ((k := math.sqrt(2 / math.pi)) * (z + 0.044715 * z**3)).tanh()
    return (1 + tanh + z * (1 - tanh**2) * k * (1 + 3 * 0.044715 * z**2)) / 2


# Of the value before the activation, and its arguments. Corners go as in torch.
SLOPES: dict[str, Callable[..., torch.Tensor | int]] = {
    "identity": lambda z: 1,
    "relu": lambda z: z > 0,
    "clamp": lambda z, low, high: (z > low) & (z < high),
    "leaky_relu": lambda z, leak: torch.where(z > 0, 1, leak),
    "gelu": lambda z: (1 + (z / math.sqrt(2)).erf()) / 2 + z * (-z * z / 2).exp() / math.sqrt(2 * math.pi),
    "gelu_tanh": _gelu_tanh_slope,
    "silu": lambda z: z.sigmoid() * (1 + z * (-z).sigmoid()),
}


class Reference(NamedTuple):
    values: torch.Tensor
    rms: float  # of the values before the activation, which may flatten them
    peak: float  # the largest magnitude that any step of the epilogue saw


def chunks(shape: Sequence[int], device: torch.device, elements: int = 0, least: int = 0) -> Iterator[Box]:
    """Boxes that tile a tensor which stands for so many `elements`. The batch is cut first, and channels never."""
    cached = max(least, _CACHED_ELEMENTS * torch.get_num_threads())
    most = min(CHUNK_ELEMENTS, cached) if device.type == "cpu" else CHUNK_ELEMENTS
    left, axes = elements or math.prod(shape), []
    for axis, size in enumerate(shape):
        step = size if axis == 1 else min(size, max(1, most * size // left))
        axes.append([slice(start, min(size, start + step)) for start in range(0, size, step)])
        left = max(1, left * step // size)
    return itertools.product(*axes)


def _reached(problem: Problem, box: Box, shape: Sequence[int], from_narrow: bool) -> Box:
    """The part of the other image, which has `shape`, that the filter joins to a box."""
    g, spans = problem.geometry, [box[0], slice(0, shape[1])]
    axes = zip(box[2:], shape[2:], problem.w.shape[2:], g.stride, g.padding, g.dilation, strict=True)
    for span, size, taps, stride, pad, dilation in axes:
        reach = (taps - 1) * dilation
        if from_narrow:
            first, last = span.start * stride - pad, (span.stop - 1) * stride - pad + reach
        else:
            first, last = (span.start + pad - reach) // stride, (span.stop - 1 + pad) // stride
        spans.append(slice(*(min(size, max(0, end)) for end in (first, last + 1))))
    return tuple(spans)


def _taps(problem: Problem, wide: Box, narrow: Box) -> Iterator[tuple[tuple, tuple, tuple]]:
    """For each tap: its index in the filter, and the pixels of the wide and the narrow box that it joins."""
    g, axes = problem.geometry, []
    for outer, inner, taps, stride, pad, dilation in zip(
        wide[2:], narrow[2:], problem.w.shape[2:], g.stride, g.padding, g.dilation, strict=True
    ):
        size, count, spans = outer.stop - outer.start, inner.stop - inner.start, []
        for tap in range(taps):
            shift = inner.start * stride + tap * dilation - pad - outer.start
            first, last = max(0, -(shift // stride)), min(count - 1, (size - 1 - shift) // stride)
            if first <= last:
                spans.append(
                    (tap, slice(first * stride + shift, last * stride + shift + 1, stride), slice(first, last + 1))
                )
        axes.append(spans)
    for spans_of_tap in itertools.product(*axes):
        tap_index, in_wide, in_narrow = zip(*spans_of_tap, strict=True)
        yield (..., *tap_index), (slice(None), *in_wide), (slice(None), *in_narrow)


def _accumulate(taps: Iterator[tuple], unknown: str, wide: torch.Tensor, w: torch.Tensor, narrow: torch.Tensor) -> None:
    """Adds to one of three operands its sum over the other two. Images are [N, space..., group, channel]."""
    depthwise = w.shape[2] == 1 and w.shape[1] == 1
    for tap, in_wide, in_narrow in taps:
        a, b, weights = wide[in_wide], narrow[in_narrow], w[tap]
        if unknown == "w":
            weights += (a * b).flatten(0, -3).sum(0)[..., None] if depthwise else torch.einsum("...gk,...gc->gkc", b, a)
        elif depthwise:
            (b if unknown == "narrow" else a).addcmul_(a if unknown == "narrow" else b, weights[..., 0])
        elif unknown == "narrow":
            b += torch.einsum("...gc,gkc->...gk", a, weights)
        else:
            a += torch.einsum("...gk,gkc->...gc", b, weights)


def _epilogue(
    problem: Problem, sums: torch.Tensor, inputs: Mapping[str, torch.Tensor], box: Box
) -> Iterator[torch.Tensor]:
    """The values after each step but a last activation, with channels last."""
    blend = Blend.of(problem.epilogue)
    if problem.fp8:
        sums = sums * inputs["image_scale"] * inputs["weight_scales"]
    yield sums
    for kind, args in problem.epilogue:
        if kind == "bias":
            yield (sums := sums + inputs["bias"])
        elif kind == "batch_norm":
            sums = (sums - inputs["mean"]) / (inputs["variance"].double() + args[0]).sqrt()
            yield (sums := sums * inputs["gamma"] + inputs["beta"] if args[1] else sums)
        elif kind in ACTIVATIONS and blend.late:
            yield (sums := _EXACT_ACTIVATIONS[kind](sums, *args))
        elif kind == "residual":
            residual = inputs["residual"][box].movedim(1, -1).double() * inputs.get("residual_scale", 1)
            yield (sums := blend.sum(sums, residual))
        elif kind == "activation_gradient" and (gradient := differentiated(problem.epilogue)):
            (scale, shift, *_), (name, arguments) = inputs["coefficients"].double(), gradient[0]
            yield (sums := sums * SLOPES[name]((inputs["raw"][box].movedim(1, -1) * scale + shift).float(), *arguments))


def pixelwise(
    op: Pixelwise, values: torch.Tensor, inputs: Mapping[str, torch.Tensor], box: Box
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Of a box in float64, channels last: the result, that before its activation, and how much errors have grown."""
    values = values + inputs.get("pixel_bias", 0)
    values = values - values.mean(-1, keepdim=True) if op.norm == "layer_norm" else values
    gain = op.scale * inputs.get("pixel_gamma", values.new_ones(())).double()
    if op.norm == "normalize":
        gain = gain / torch.linalg.vector_norm(values, dim=-1, keepdim=True).clamp(min=op.eps)
    elif op.norm:
        gain = gain / (values.square().mean(-1, keepdim=True) + op.eps).sqrt()
    values = values * gain + inputs.get("pixel_beta", 0)
    if "pixel_factors" in inputs:
        factors = inputs["pixel_factors"][box[0]].view(-1, *[1] * (values.dim() - 1))
        values, gain = values * factors, gain * factors
    if op.stream:
        values = values + inputs["pixel_residual"][box].movedim(1, -1)
    return _EXACT_ACTIVATIONS[op.activation.kind](values, *op.activation.args), values, gain.abs()


def _finished(
    problem: Problem, sums: torch.Tensor, inputs: Mapping[str, torch.Tensor], box: Box
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A box of the output, with its share of the squares for `Reference.rms`, and its peak."""
    steps = list(_epilogue(problem, sums, inputs, box))
    values = steps[-1]
    for kind, args in () if Blend.of(problem.epilogue).late else problem.epilogue:
        values = _EXACT_ACTIVATIONS[kind](values, *args) if kind in ACTIVATIONS else values
    if (op := Pixelwise.of(problem.epilogue)) and not op.keeps:
        result, before, gain = pixelwise(op, values, inputs, box)
        values, steps = result, [*(step * gain for step in (*steps, values)), before]
    peak = torch.stack([torch.linalg.vector_norm(step, torch.inf) for step in steps]).max()
    return values, torch.linalg.vector_norm(steps[-1]) ** 2, peak


def _joined(problem: Problem, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    if not (frames := problem.frames):
        return {}
    x = inputs["x"]
    first = [inputs["earlier"]] if frames.earlier else [x[:, :, :1]] * frames.before
    return {
        "x": torch.cat([*[torch.zeros_like(x[:, :, :1])] * frames.zeros, *first, x, *[x[:, :, -1:]] * frames.after], 2)
    }


def filled(problem: Problem, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The input that a prologue writes, to the bit: a fused multiply-add in float32, and then a rounding."""
    if not problem.prologue:
        return {}
    raw, (scale, shift, *_) = inputs["raw"], inputs["coefficients"].double()[..., None, None]
    (kind, args), x = activation_of(problem.prologue), torch.empty_like(raw)
    for box in chunks(raw.shape, raw.device):
        x[box] = ACTIVATIONS[kind]((raw[box] * scale + shift).float(), *args)
    return {"x": x}


def reference(problem: Problem, inputs: Mapping[str, torch.Tensor], deadline: float = math.inf) -> Reference:
    """The output, before any `quantize`. For 16-bit problems it is float32, whose rounding is far below the check's."""
    inputs = {**inputs, **filled(problem, inputs), **_joined(problem, inputs)}
    if op := find_op(problem.epilogue, "residual_stride"):
        inputs["residual"] = spread_residual(op, inputs["residual"], problem.output_view.shape)
    groups, like = problem.geometry.groups, next(iter(inputs.values()))
    wide, narrow = ("y", "x") if problem.geometry.transposed else ("x", "y")
    unknown = {wide: "wide", narrow: "narrow", "w": "w"}[problem.output]
    view = (
        View.dense(problem.output_view.shape, channels_last=True)
        if problem.output_view.is_slice
        else problem.output_view
    )
    values = like.new_empty_strided(*view, dtype=torch.float32 if problem.dtype.itemsize == 2 else torch.float64)
    w = inputs["w"].double() if "w" in inputs else like.new_zeros(problem.w.shape, dtype=torch.float64)
    squares, peak = w.new_zeros(()), w.new_zeros(())

    def image(name: str, box: Box) -> torch.Tensor:
        batch, channels, *space = (span.stop - span.start for span in box)
        copy = w.new_zeros(batch, *space, channels)
        if name in inputs:
            copy.copy_(inputs[name][box].movedim(1, -1))
        return copy.unflatten(-1, (groups, -1))

    cut, other = (wide, narrow) if unknown == "wide" else (narrow, wide)
    for box in chunks(problem.views[cut].shape, like.device, max(problem.x.numel, problem.y.numel), problem.w.numel):
        seconds_until(deadline)
        boxes = {cut: box, other: _reached(problem, box, problem.views[other].shape, cut == narrow)}
        images = {name: image(name, boxes[name]) for name in "xy"}
        _accumulate(
            _taps(problem, boxes[wide], boxes[narrow]),
            unknown,
            images[wide],
            w.unflatten(0, (groups, -1)),
            images[narrow],
        )
        if unknown == "w":
            continue
        finished, own_squares, own_peak = _finished(problem, images[problem.output].flatten(-2), inputs, box)
        values[box], squares, peak = finished.movedim(-1, 1), squares + own_squares, torch.maximum(peak, own_peak)
    if problem.has("gate"):
        values.masked_fill_(~unpacked(inputs["mask"], problem.output_view), 0)
    if unknown == "w":
        values.copy_(w)
        squares, peak = w.square().sum(), w.abs().max()
    return Reference(values, float(squares / values.numel()) ** 0.5, float(peak))
