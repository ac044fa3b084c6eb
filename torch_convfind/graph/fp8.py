"""Moves the convolutions that `quantize` has chosen to FP8, once the rules have given them their epilogues.

On a GPU with FP8, a layer that no checked kernel serves stays in 16 bits. Any other device simulates every layer.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..algorithms.passes import quantize as passes
from ..core.device import Device
from ..core.epilogue import RESIDUAL, RESIDUAL_SCALE, quantize
from ..core.fp8 import CHANNELS
from ..core.problem import Problem, fp8_weight
from ..core.symbols import untraced
from ..core.view import View
from ..runtime import files
from . import fp8_check, hardware
from .fp8_steps import QuantizeImage, QuantizeWeights, Quantizing
from .pairs import Needs
from .pixel_steps import PixelPass
from .steps import Convolve, GroupPass, Pass, Step, Steps, Value


def declines(problem: Problem, target: Device) -> str | None:
    """Why a forward problem has no FP8 form, if it has none."""
    if problem.geometry.groups > 1:
        return "it has groups"
    if problem.x.shape[1] % CHANNELS or problem.y.shape[1] % 8:
        return f"it needs a multiple of {CHANNELS} input channels and of 8 output channels"
    if problem.dtype is torch.float64 or (target.has_fp8 and problem.dtype.itemsize != 2):
        return f"it computes in {problem.dtype}: use bfloat16, float16 or autocast"
    return None


def in_fp8(step: Step) -> Problem:
    """The problem of a convolution that `declines` lets pass. The pass that converts its frames also joins them."""
    assert isinstance(step.work, Convolve)
    problem = step.work.problem
    x, w = View.dense(problem.x.shape, channels_last=True), fp8_weight(problem.w.shape, problem.outputs_axis)
    aligned = all(value.aligned for name, value in step.inputs.items() if name not in ("x", "w"))
    return replace(problem, x=x, w=w, aligned=aligned, fp8=True, frames=None)


def with_fp8_residual(problem: Problem) -> Problem | None:
    try:
        at = problem.epilogue.index(RESIDUAL)
        return replace(problem, epilogue=(*problem.epilogue[:at], RESIDUAL_SCALE, *problem.epilogue[at:]))
    except ValueError:
        return None


def quantizing(maker: Step, image: Value, keeps: bool) -> Convolve | Quantizing | None:
    """The work that makes an image, with FP8 as its output or as one more, if it can write that."""
    work = maker.work
    if image.home or not image.view.is_channels_last or next(iter(maker.outputs.values())) is not image:
        return None
    if isinstance(work, Convolve):
        try:
            return Convolve(replace(work.problem, epilogue=(*work.problem.epilogue, quantize(keeps))))
        except ValueError:
            return None
    if isinstance(work, Pass) and (work.tail.pool or work.tail.training):  # a second launch would count the batch again
        return None
    return Quantizing(work, keeps) if isinstance(work, Pass | GroupPass | PixelPass) else None


def _may_run(device: torch.device, target: Device) -> bool:
    if not target.has_fp8:
        files.warn_once("simulated fp8", f"FP8 is simulated on {target.name}, which lacks it, and so gains no speed")
        return True
    if fault := untraced(fp8_check.fault, device):
        files.warn_once("wrong fp8", f"quantized layers stay in 16 bits, because {fault}")
    return not fault


def _weights(scales: Mapping[Step, float], makers: Mapping[Value, Step], steps: Steps) -> dict[Step, dict[str, Value]]:
    """Adds the steps that round each layer's weight, from the parameter itself and not from its copy."""
    by_type: dict[torch.dtype, list[tuple[Step, Value, passes.Weight]]] = {}
    for layer, scale in scales.items():
        w, steps.origin = layer.inputs["w"], layer.origin
        w = makers[w].inputs["source"] if w in makers else w
        if w.view.layout == "strided":
            w = steps.copy(w, View.dense(w.view.shape), w.dtype, is_weight=True)
        by_type.setdefault(w.dtype, []).append((layer, w, passes.Weight(w.operand, in_fp8(layer).outputs_axis, scale)))
    found = {}
    for listed in by_type.values():
        for start in range(0, len(listed), passes.MOST_WEIGHTS):
            layers, sources, weights = zip(*listed[start : start + passes.MOST_WEIGHTS], strict=True)
            work, steps.origin = QuantizeWeights(weights), layers[0].origin
            made = steps.add(work, **dict(zip(work.inputs, sources, strict=True)))
            for number, (layer, weight) in enumerate(zip(layers, weights, strict=True)):
                found[layer] = {name: made[f"{name}{number}"] for name in weight.outputs}
    return found


def _extended(maker: Step, work: Any, expected: Value, keeps: bool, target: Device) -> tuple[Step, Value]:
    """With the image's FP8 values."""
    outputs = {name: Value(*operand) for name, operand in work.outputs(target).items()}
    values = outputs[name := "quantized" if keeps else next(iter(outputs))]
    inputs = maker.inputs | {"expected_scale": expected}
    return Step(work, inputs, outputs | maker.outputs | {name: values}, maker.origin), values


def lowered(
    written: Sequence[Step],
    fused: list[Step],
    results: Collection[Value],
    device: torch.device,
    accepts: Callable[[Problem, Needs], bool],
) -> list[Step]:
    """`written` are the steps before the rules, which hold the choice, and `fused` those after them."""
    chosen = {step.origin: step.work.expected_scale for step in written if isinstance(step.work, Convolve)}
    if not any(chosen.values()) or not _may_run(device, target := hardware.target(device)):
        return fused

    def is_served(problem: Problem) -> bool:
        return not target.has_fp8 or accepts(problem, "kernel")

    scales = {
        step: scale
        for step in fused
        if isinstance(step.work, Convolve) and (scale := chosen.get(step.origin))
        if not declines(step.work.problem, target) and is_served(in_fp8(step))
    }
    makers = {value: step for step in fused for value in step.outputs.values()}
    problems = {layer: in_fp8(layer) for layer in scales}
    marked = {step.origin for step in written if isinstance(step.work, Convolve) and step.work.fp8_residual}
    converted = set[Value]()
    for layer, problem in problems.items():
        converted.add(layer.inputs["x"])
        if layer.origin in marked and layer.inputs.get("residual") in converted:
            adding = with_fp8_residual(problem)
            problems[layer] = adding if adding and is_served(adding) else problem

    def is_read_in_fp8(step: Step, name: str) -> bool:
        return step in problems and (
            name in ("x", "w") or (name == "residual" and problems[step].has("residual_scale"))
        )

    reads = ((step, name, value) for step in fused for name, value in step.inputs.items())
    needed = {*results, *(value for step, name, value in reads if not is_read_in_fp8(step, name))}
    weights = _weights(scales, makers, first := Steps(target))
    placed = {step: [step] for step in fused}
    images: dict[Value, tuple[Value, Value]] = {}
    for layer in scales:
        if (w := layer.inputs["w"]) in makers and w not in needed:
            placed[makers[w]] = []
        x, weight, before = layer.inputs["x"], weights[layer], Steps(target, origin=layer.origin)
        if x not in images:
            maker = placed[makers[x]][-1] if x in makers and target.has_fp8 else None
            work = maker and quantizing(maker, x, x in needed)
            if maker and work and (isinstance(work, Quantizing) or is_served(work.problem)):
                step, values = _extended(maker, work, weight["expected"], x in needed, target)
                placed[makers[x]][-1], images[x] = step, (values, step.outputs["scale"])
            else:
                source = before.readable(x, View.dense(x.view.shape, channels_last=True), x.dtype)
                made = before.add(QuantizeImage(source.operand), x=source, expected_scale=weight["expected"])
                images[x] = made["out"], made["scale"]
        values, image_scale = images[x]
        operands = {"x": values, "image_scale": image_scale, "w": weight["values"], "weight_scales": weight["scales"]}
        if problems[layer].has("residual_scale"):
            operands["residual"], operands["residual_scale"] = images[layer.inputs["residual"]]
        placed[layer] = [
            *before.written,
            replace(layer, work=Convolve(problems[layer]), inputs=layer.inputs | operands),
        ]
    return [*first.written, *(step for steps in placed.values() for step in steps)]
