"""Convolution in float64, as one matrix product a filter tap. It calls no convolution, not even torch's."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from ..core.epilogue import ACTIVATIONS
from ..core.problem import Problem

CHUNK_ELEMENTS = 1 << 24


class Reference(NamedTuple):
    values: torch.Tensor
    rms: float  # of the values before the activation, which may flatten them
    peak: float  # the largest magnitude that any step of the epilogue saw


def batch_chunks(batch: int, elements: int) -> Iterator[slice]:
    step = max(1, CHUNK_ELEMENTS * batch // elements)
    return (slice(start, start + step) for start in range(0, batch, step))


def _taps(problem: Problem, wide: tuple[int, ...], narrow: tuple[int, ...]) -> Iterator[tuple[tuple, tuple, tuple]]:
    """For each tap: its index in the filter, and the pixels of the wide and the narrow image that it joins."""
    g, axes = problem.geometry, []
    for size, count, taps, stride, pad, dilation in zip(
        wide, narrow, problem.w.shape[2:], g.stride, g.padding, g.dilation, strict=True
    ):
        spans = []
        for tap in range(taps):
            shift = tap * dilation - pad
            first, last = max(0, -(shift // stride)), min(count - 1, (size - 1 - shift) // stride)
            if first <= last:
                spans.append(
                    (tap, slice(first * stride + shift, last * stride + shift + 1, stride), slice(first, last + 1))
                )
        axes.append(spans)
    for spans_of_tap in itertools.product(*axes):
        tap_index, in_wide, in_narrow = zip(*spans_of_tap, strict=True)
        yield (..., *tap_index), (slice(None), *in_wide), (slice(None), *in_narrow)


def _accumulate(problem: Problem, unknown: str, wide: torch.Tensor, w: torch.Tensor, narrow: torch.Tensor) -> None:
    """Adds to one of three operands its sum over the other two. Images are [N, space..., group, channel]."""
    depthwise = w.shape[2] == 1 and w.shape[1] == 1
    for tap, in_wide, in_narrow in _taps(problem, wide.shape[1:-2], narrow.shape[1:-2]):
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
    problem: Problem, sums: torch.Tensor, inputs: Mapping[str, torch.Tensor], rows: slice
) -> Iterator[torch.Tensor]:
    """The values after each step before the activation, with channels last."""
    yield sums
    for kind, args in problem.epilogue:
        if kind == "bias":
            yield (sums := sums + inputs["bias"])
        elif kind == "batch_norm":
            sums = (sums - inputs["mean"]) / (inputs["variance"].double() + args[0]).sqrt()
            yield (sums := sums * inputs["gamma"] + inputs["beta"] if args[1] else sums)
        elif kind == "residual":
            yield (sums := sums + inputs["residual"][rows].movedim(1, -1))


def reference(problem: Problem, inputs: Mapping[str, torch.Tensor]) -> Reference:
    """The problem's output. For 16-bit problems it is kept in float32, whose rounding is far below what is checked."""
    groups, like = problem.geometry.groups, next(iter(inputs.values()))
    wide, narrow = ("y", "x") if problem.geometry.transposed else ("x", "y")
    unknown = {wide: "wide", narrow: "narrow", "w": "w"}[problem.output]
    values = like.new_empty_strided(*problem.output_view, dtype=torch.float32 if like.itemsize == 2 else torch.float64)
    w = inputs["w"].double() if "w" in inputs else like.new_zeros(problem.w.shape, dtype=torch.float64)
    squares, peak = w.new_zeros(()), w.new_zeros(())

    def image(name: str, rows: slice) -> torch.Tensor:
        batch, channels, *space = problem.views[name].shape
        copy = w.new_zeros(len(range(batch)[rows]), *space, channels)
        if name in inputs:
            copy.copy_(inputs[name][rows].movedim(1, -1))
        return copy.unflatten(-1, (groups, -1))

    for rows in batch_chunks(problem.x.shape[0], max(problem.x.numel, problem.y.numel)):
        images = {name: image(name, rows) for name in "xy"}
        _accumulate(problem, unknown, images[wide], w.unflatten(0, (groups, -1)), images[narrow])
        if unknown == "w":
            continue
        for step in _epilogue(problem, images[problem.output].flatten(-2), inputs, rows):
            peak = torch.maximum(peak, torch.linalg.vector_norm(step, torch.inf))
        squares += torch.linalg.vector_norm(step) ** 2
        for kind, args in problem.epilogue:
            step = ACTIVATIONS[kind](step, *args) if kind in ACTIVATIONS else step
        values[rows] = step.movedim(-1, 1)
    if unknown == "w":
        values.copy_(w)
        squares, peak = w.square().sum(), w.abs().max()
    return Reference(values, float(squares / values.numel()) ** 0.5, float(peak))
