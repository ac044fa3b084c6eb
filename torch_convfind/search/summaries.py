"""Checks what an epilogue writes besides the output, against that output once it is known to be right."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ..core import fp8
from ..core.epilogue import Pixelwise, norm_activation, unpacked
from ..core.problem import Problem
from .reference import SLOPES, chunks, pixelwise


def fault(problem: Problem, inputs: Mapping[str, Tensor], output: Tensor, *others: Tensor) -> str | None:
    """What is wrong with the problem's other outputs, if anything."""
    if problem.has("mask"):
        agrees = torch.equal(unpacked(others[0], problem.output_view), output != 0)
        return None if agrees else "the mask does not describe the output"
    if problem.has("quantize"):
        values, scale = fp8.quantized_image(output, inputs["expected_scale"])
        agrees = torch.equal(others[1], scale) and torch.equal(others[0].float(), values.float())
        return None if agrees else "the FP8 copy is not that of the output"
    if op := Pixelwise.of(problem.epilogue):
        what, holds = (
            "finished values",
            torch.stack([_finished_holds(op, inputs, output, one) for one in others]).all(0),
        )
    elif problem.has("activation_gradient"):
        what, holds = "sums", _sums_hold(output, *others)
    elif problem.has("statistics"):
        what, holds = "statistics", _statistics_hold(output, *others)
    elif problem.has("sample_statistics"):
        each = [_statistics_hold(sample, own) for sample, own in zip(output.split(1), others[0], strict=True)]
        what, holds = "statistics", torch.stack(each).all(0)
    elif problem.has("sample_sums"):
        samples = zip(output.split(1), inputs["raw"].split(1), inputs["coefficients"], others[0], strict=True)
        what, holds = "sums", torch.stack([_sample_sums_hold(problem, *sample) for sample in samples]).all(0)
    else:
        what, holds = "BatchNorm gradients", _norm_gradient_holds(problem, inputs, output, *others)
    wrong = (~holds).nonzero()
    return f"the {what} of channel {int(wrong[0])} do not describe the output" if len(wrong) else None


def scale_fault(scale: float, peak: float, allowed: float) -> str | None:
    """Of an output that is stored only in FP8, and whose largest magnitude is within `allowed` of `peak`."""
    fits = peak - allowed <= fp8.LARGEST * scale and (peak <= allowed or peak + allowed >= fp8.LEAST_PEAK * scale)
    return None if fits and math.frexp(scale)[0] == 0.5 else f"the scale {scale:g} does not fit a peak of {peak:g}"


def _finished_holds(op: Pixelwise, inputs: Mapping[str, Tensor], output: Tensor, finished: Tensor) -> Tensor:
    """To one rounding, and the error of arithmetic in float32."""
    holds, eps = [], torch.finfo(finished.dtype).eps
    for box in chunks(output.shape, output.device):
        values, given = (image[box].movedim(1, -1).double() for image in (output, finished))
        expected, before, gain = pixelwise(op, values, inputs, box)
        largest = values.abs().amax(-1, keepdim=True) + 1
        allowed = eps / 2 * expected.abs() + 4e-6 * (1 + before.abs() + largest * gain)
        holds.append(((given - expected).abs() <= allowed).flatten(0, -2).all(0))
    return torch.stack(holds).all(0)


def _sums_hold(output: Tensor, sums: Tensor) -> Tensor:
    """Their terms may have been rounded or not, and they may overflow."""
    axes, eps = (0, *range(2, output.dim())), torch.finfo(output.dtype).eps
    parts = [output[box] for box in chunks(output.shape, output.device)]
    expected = torch.stack([chunk.sum(axes, dtype=torch.float64) for chunk in parts]).sum(0)
    squares = torch.stack([chunk.double().square().sum(axes) for chunk in parts]).sum(0)
    allowed = 2 * eps * squares.sqrt() + 1e-6
    return (sums >= (expected - allowed).to(sums.dtype)) & (sums <= (expected + allowed).to(sums.dtype))


def _statistics_hold(output: Tensor, statistics: Tensor) -> Tensor:
    axes, count = (0, *range(2, output.dim())), output.numel() // output.shape[1]
    parts = [output[box] for box in chunks(output.shape, output.device)]
    mean = torch.stack([chunk.sum(axes, dtype=torch.float64) for chunk in parts]).sum(0) / count
    power = torch.stack([chunk.double().square().sum(axes) for chunk in parts]).sum(0) / count
    variance = power - mean**2
    mean_holds = (statistics[0] - mean).abs() <= 1e-4 * power.sqrt()
    return mean_holds & ((statistics[1] - variance).abs() <= 1e-3 * variance + 1e-6 * power)


def _gradient_sums(problem: Problem, output: Tensor, image: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
    """And their allowed errors: 1e-4 of the terms' Euclidean norm, so one missing term shows among up to about 10^7."""
    (scale, shift, mean), (kind, args) = coefficients[:3].double(), norm_activation(problem.epilogue[-1])
    sums, squares = scale.new_zeros(2, 2, len(scale))
    for box in chunks(output.shape, output.device):
        grad, raw = (tensor[box].movedim(1, -1).flatten(0, -2).double() for tensor in (output, image))
        slopes = SLOPES[kind]((raw * scale + shift).float(), *args)
        for place, terms in enumerate((grad, grad * (raw - mean))):
            sums[place] += (terms * slopes).sum(0)
            squares[place] += terms.square().sum(0)
    return sums, 1e-4 * squares.sqrt() + 1e-6 * sums.abs()


def _sample_sums_hold(problem: Problem, output: Tensor, raw: Tensor, coefficients: Tensor, sums: Tensor) -> Tensor:
    expected, allowed = _gradient_sums(problem, output, raw, coefficients)
    return ((sums.T - expected).abs() <= allowed).all(0)


def _norm_gradient_holds(
    problem: Problem, inputs: Mapping[str, Tensor], output: Tensor, corrections: Tensor, gamma: Tensor, beta: Tensor
) -> Tensor:
    (scale, _, mean, inverse), count = inputs["coefficients"].double(), output.numel() // output.shape[1]
    (first, second), (first_off, second_off) = _gradient_sums(problem, output, inputs["raw"], inputs["coefficients"])
    to_slope, to_offset = -scale * inverse**2 / count, -scale / count
    slope, slope_off = to_slope * second, to_slope.abs() * second_off
    expected = torch.stack([first, second * inverse, slope, to_offset * first - slope * mean])
    allowed = [first_off, second_off * inverse.abs(), slope_off, to_offset.abs() * first_off + slope_off * mean.abs()]
    return ((torch.stack([beta, gamma, *corrections]) - expected).abs() <= torch.stack(allowed)).all(0)
