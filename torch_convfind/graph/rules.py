"""Fusions. Each rule looks at a step and the one that made its input, and proposes the steps to run in their place.

A proposal is a problem for Find, which times a kernel that does all of it against a convolution and a pass.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import torch

from ..algorithms.passes.tail import IDENTITY, Slope, Tail
from ..core import epilogue as epilogues
from ..core.device import Device
from ..core.epilogue import (
    BIAS,
    GATE,
    MASK,
    RESIDUAL,
    SAMPLE_STATISTICS,
    SCALE_SHIFT,
    STATISTICS,
    Blend,
    Op,
    Ops,
    batch_norm,
    norm_gradient,
)
from ..core.problem import Problem
from ..core.view import View
from .pairs import Needs, Pair, Proposal, Rule
from .pixel_rules import activation, activation_gradient, frames, layer_scale, pixel_norm
from .steps import (
    Convolve,
    GroupPass,
    GroupPassGradient,
    Moments,
    MomentsGradient,
    NormGradient,
    Pass,
    PassGradient,
    Step,
    Value,
)

_LEAST_LEAK = 1 / 128  # a smaller one would push ordinary values among fp16's subnormal numbers


def _as_epilogue(tail: Tail) -> Ops:
    rest = (tail.activation,) * (tail.activation != IDENTITY)
    present = (
        BIAS if "bias" in tail.operands else None,
        tail.norm and batch_norm(float(tail.norm.eps), "gamma" in tail.operands, tail.norm_dtype is torch.float32),
        *(tail.blend.with_activation(tail.activation) if "residual" in tail.operands else rest),
        MASK if tail.slope is Slope.FROM_MASK else None,
    )
    return tuple(op for op in present if op)


def epilogue(pair: Pair) -> Proposal | None:
    """A pass that needs no statistics, and whose input backward does not need, joins the convolution."""
    reader = pair.reader
    if not (pair.convolution("fwd") and pair.is_private and isinstance(reader.work, Pass)):
        return None
    tail, operands = reader.work.tail, dict(reader.inputs)
    is_whole = "factors" not in operands and ("gamma" in operands) == ("beta" in operands)
    if operands.pop("x") is not pair.value or tail.training or not is_whole:
        return None
    if tail.out_dtype is not tail.dtype or reader.outputs.get("coefficients") in pair.results:
        return None
    if tail.pool:
        image, work = Value(tail.view, tail.dtype), Pass(Tail(tail.view, tail.dtype, tail.dtype, pool=tail.pool))
        pooling = replace(reader, work=work, inputs={"x": image})
        return Proposal(pair.extended(_as_epilogue(tail), operands, {"y": image}), pooling)
    fused = pair.extended(_as_epilogue(tail), operands, {"y": reader.outputs["out"], **reader.outputs})
    return Proposal(None, fused, "kernel" if reader.work.after_moments else None)  # stock would make many passes


def statistics(pair: Pair) -> Proposal | None:
    """A norm's statistics come from the convolution's epilogue."""
    reader, work = pair.reader, pair.reader.work
    if not (pair.convolution("fwd") and isinstance(work, Pass | GroupPass) and reader.inputs["x"] is pair.value):
        return None
    if not work.tail.training or (isinstance(work, Pass) and pair.maker.origin != reader.origin):
        return None
    is_per_sample = isinstance(work, GroupPass) and pair.value.view.shape[0] > 1
    if is_per_sample and pair.target.arch != 90:
        return None
    maker = pair.extended((SAMPLE_STATISTICS if is_per_sample else STATISTICS,), {}, {})
    work = replace(work, tail=replace(work.tail, operands=work.tail.operands | {"statistics"}))
    inputs = reader.inputs | {"statistics": maker.outputs["statistics"]}
    return Proposal(maker, replace(reader, work=work, inputs=inputs), "record" if is_per_sample else None)


def residual_gradient(pair: Pair) -> Proposal | None:
    """The convolution that makes a value's second gradient adds the first."""
    maker, reader = pair.maker.work, pair.reader
    if not (isinstance(maker, Convolve) and "second" in reader.inputs and pair.is_private):
        return None
    if maker.problem.epilogue not in ((), (BIAS,)) or reader.inputs["first"] is pair.value:
        return None
    total = {maker.problem.output: reader.outputs["result"]}
    return Proposal(None, pair.extended((RESIDUAL,), {"residual": reader.inputs["first"]}, total))


def _is_usual_training(tail: Tail, target: Device) -> bool:
    """Whether Hopper's convolutions can do parts of this pass."""
    is_affine = tail.training and tail.norm_dtype is torch.float32 and {"gamma", "beta"} <= tail.operands
    if target.arch != 90 or not is_affine or tail.pool or "factors" in tail.operands or tail.slope is None:
        return False
    if any(tail.pitches) or tail.blend.has_weights:
        return False
    is_narrow = tail.dtype is tail.out_dtype and tail.dtype.itemsize == 2
    return is_narrow and tail.view.is_channels_last and tail.view.shape[1] % 8 == 0


def _is_dense(pair: Pair) -> bool:
    problem = pair.convolution("bwd_data")
    return problem is not None and problem.geometry.groups == 1 and pair.reader.inputs.get("grad") is pair.value


def gradient_sums(pair: Pair) -> Proposal | None:
    """Backward-data takes the sums of the BatchNorm that made its input, after applying the activation's mask."""
    reader = pair.reader
    if not (_is_dense(pair) and isinstance(reader.work, PassGradient)):
        return None
    tail, saved = reader.work.tail, reader.inputs
    if not _is_usual_training(tail, pair.target):
        return None
    inputs, outputs = {"raw": saved["x"], "coefficients": saved["coefficients"]}, dict(reader.outputs)
    if tail.slope is Slope.FROM_MASK and tail.activation.kind in ("relu", "clamp") and pair.is_private:
        ops: Ops = (GATE, norm_gradient(IDENTITY))
        inputs["mask"], outputs["x"] = saved["kept"], outputs["g"]
    elif "g" not in outputs and tail.activation.kind in epilogues.NORM_ACTIVATIONS:
        ops = (norm_gradient(tail.activation),)
    else:
        return None
    maker = pair.extended(ops, inputs, outputs)
    rest = saved | {"grad": maker.outputs["x"], "corrections": maker.outputs["corrections"]}
    return Proposal(maker, Step(NormGradient(tail), rest, {"grad_x": outputs["grad_x"]}, reader.origin), "record")


def group_sums(pair: Pair) -> Proposal | None:
    """Backward-data takes the sums of the GroupNorm that made its input."""
    reader, work = pair.reader, pair.reader.work
    if not (_is_dense(pair) and isinstance(work, GroupPassGradient) and pair.target.arch == 90):
        return None
    tail = work.tail
    is_plain = "residual" not in tail.operands and not any(tail.pitches) and tail.dtype is tail.out_dtype
    if not (is_plain and tail.activation.kind in epilogues.NORM_ACTIVATIONS):
        return None
    given = {"raw": reader.inputs["x"], "coefficients": reader.inputs["coefficients"]}
    maker = pair.extended((epilogues.sample_sums(tail.activation),), given, {})
    work = replace(work, tail=replace(tail, operands=tail.operands | {"sums"}))
    return Proposal(maker, replace(reader, work=work, inputs=reader.inputs | {"sums": maker.outputs["sums"]}), "record")


def gate(pair: Pair) -> Proposal | None:
    """Backward-data applies the mask of the widening convolution that made its input."""
    reader = pair.reader
    is_masked = pair.is_private and "mask" in reader.inputs
    if not (_is_dense(pair) and is_masked and isinstance(reader.work, MomentsGradient)):
        return None
    masked, work = reader.outputs["g"], replace(reader.work, tail=replace(reader.work.tail, activation=IDENTITY))
    inputs = {name: value for name, value in reader.inputs.items() if name not in ("out", "mask")} | {"grad": masked}
    maker = pair.extended((GATE,), {"mask": reader.inputs["mask"]}, {"x": masked})
    return Proposal(maker, replace(reader, work=work, inputs=inputs), "record")


def prologue(pair: Pair) -> Proposal | None:
    """The reader of a BatchNorm's output normalises as it loads, and writes the result for backward."""
    maker, reader = pair.maker, pair.reader
    if not isinstance(maker.work, Pass) or reader.inputs.get("x") is not pair.value:
        return None
    tail = maker.work.tail
    if not _is_usual_training(tail, pair.target) or tail.activation.kind not in epilogues.PROLOGUE_ACTIVATIONS:
        return None
    # While the raw and the finished image both fit in the L2 cache, a pass costs next to nothing.
    if "residual" in tail.operands or tail.view.is_contiguous or 4 * tail.view.numel <= pair.target.l2_bytes:
        return None
    ops = (SCALE_SHIFT,) if tail.activation == IDENTITY else (SCALE_SHIFT, tail.activation)
    deferred, raw = replace(maker, work=Pass(tail, deferred=True)), maker.inputs["x"]
    if isinstance(reader.work, Moments):
        inputs = reader.inputs | {"raw": raw, "raw_coefficients": maker.outputs["coefficients"]}
        return Proposal(deferred, replace(reader, work=replace(reader.work, prologue=ops), inputs=inputs))
    if not isinstance(reader.work, Convolve) or reader.inputs.get("residual") is pair.value:
        return None
    problem = reader.work.problem  # a wider 3x3 layer would repeat the prologue for every tap, so no kernel has one
    if problem.geometry.stride != (1, 1) or problem.geometry.groups > 1:
        return None
    if problem.w.shape[2:] != (1, 1) and problem.w.shape[1] > 64:
        return None
    inputs = reader.inputs | {"raw": raw, "coefficients": maker.outputs["coefficients"]}
    return Proposal(deferred, replace(reader, work=Convolve(replace(problem, prologue=ops)), inputs=inputs), "record")


def strided_shortcut(pair: Pair) -> Proposal | None:
    """A strided 1x1 layer's gradient is mostly zeros, which the convolution that adds it does not need to read."""
    problem, reader, image = pair.convolution("bwd_data"), pair.reader, pair.value
    if not (
        problem and pair.is_private and isinstance(reader.work, Convolve) and reader.inputs.get("residual") is image
    ):
        return None
    g, adding = problem.geometry, reader.work.problem
    if problem.epilogue or problem.w.shape[2:] != (1, 1) or g.transposed or any(g.padding) or max(g.stride) == 1:
        return None
    is_served = pair.target.arch == 90 and problem.dtype.itemsize == 2 and adding.geometry.groups == 1
    if not is_served or image.home or 4 * image.view.numel <= pair.target.l2_bytes:  # the L2 cache holds a small one
        return None
    at, strided = adding.epilogue.index(RESIDUAL), Op("residual_stride", tuple(map(float, g.stride)))
    adding = replace(adding, epilogue=(*adding.epilogue[:at], strided, *adding.epilogue[at:]))
    small = Value(View.dense((*problem.x.shape[:2], *problem.y.shape[2:]), channels_last=True), image.dtype)
    making = Convolve(replace(problem, x=small.view, geometry=g._replace(stride=(1, 1))))
    added = replace(reader, work=Convolve(adding), inputs=reader.inputs | {"residual": small})
    return Proposal(replace(pair.maker, work=making, outputs={"x": small}), added, "kernel", is_about_reader=True)


RULES: list[Rule] = [
    *(frames, epilogue, statistics, residual_gradient, gradient_sums, group_sums, gate, prologue),
    *(activation, activation_gradient, pixel_norm, layer_scale, strided_shortcut),
]
_ONLY_IN_16_BITS = (frames, pixel_norm, layer_scale)  # the passes that they remove can write a layer's image in FP8


def _undoes_leak(step: Step | None, before: Value, after: Value, slope: float) -> Step | None:
    """The step with its residual taken from `after` a leaky ReLU, if it reads `before` for nothing else."""
    if not (step and isinstance(step.work, Convolve) and step.inputs.get("residual") is before):
        return None
    problem, inputs = step.work.problem, step.inputs | {"residual": after}
    if before in inputs.values() or (blend := Blend.of(problem.epilogue)).late:
        return None
    ops = [op for op in problem.epilogue if op.kind != "blend"]
    ops.insert(ops.index(RESIDUAL), Op("blend", (blend.own, blend.other, blend.negative / slope)))
    return replace(step, work=Convolve(replace(problem, epilogue=tuple(ops))), inputs=inputs)


def _keep_only_activated(editor: _Editor, first: int, results: Collection[Value]) -> None:
    """A vocoder's blocks read a value through a leaky ReLU, and as their residual. Those readers can undo the leak."""
    maker = editor.steps[first]
    if not (maker and isinstance(maker.work, Convolve) and list(maker.outputs) == ["y"]):
        return
    problem, before = maker.work.problem, maker.outputs["y"]
    if before in results or problem.is_pixelwise or epilogues.activation_of(problem.epilogue) != IDENTITY:
        return
    readers = {place: editor.steps[place] for place in editor.readers[before]}
    for place, reader in readers.items():
        tail = reader.work.tail if reader and isinstance(reader.work, Pass) else None
        if not (reader and tail and tail == Tail(tail.view, tail.dtype, tail.dtype, activation=tail.activation)):
            continue
        (kind, args), after = tail.activation, reader.outputs["out"]
        if kind != "leaky_relu" or not _LEAST_LEAK <= args[0] <= 1:
            continue
        edits = {at: _undoes_leak(other, before, after, args[0]) for at, other in readers.items() if at != place}
        if all(edits.values()):
            work = Convolve(replace(problem, epilogue=(*problem.epilogue, tail.activation)))
            for at, step in (edits | {first: replace(maker, work=work, outputs={"y": after}), place: None}).items():
                editor.put(at, step)
            return


class _Editor:
    """Steps by their places, with the places that read each value."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps: list[Step | None] = [None] * len(steps)
        self.readers: defaultdict[Value, list[int]] = defaultdict(list)
        for place, step in enumerate(steps):
            self.put(place, step)

    def put(self, place: int, step: Step | None) -> None:
        for value in old.inputs.values() if (old := self.steps[place]) else ():
            self.readers[value].remove(place)
        for value in step.inputs.values() if step else ():
            self.readers[value].append(place)
        self.steps[place] = step


def fuse(
    steps: Sequence[Step], results: Collection[Value], target: Device, accepts: Callable[[Problem, Needs], bool]
) -> list[Step]:
    """The steps after every rule. `accepts` says whether a problem has what its proposal needs."""
    editor = _Editor(steps)
    in_fp8 = {step.inputs["x"] for step in steps if isinstance(step.work, Convolve) and step.work.expected_scale}
    for rule, first in itertools.product(RULES, range(len(steps))):
        maker = editor.steps[first]
        value = next(iter(maker.outputs.values()), None) if maker else None
        if not (maker and value and (readers := editor.readers[value])):
            continue
        reader = editor.steps[second := min(readers)]
        assert reader is not None
        if rule in _ONLY_IN_16_BITS and (value if rule is frames else reader.outputs.get("out")) in in_fp8:
            continue
        try:
            proposal = rule(Pair(maker, reader, len(readers) == 1 and value not in results, results, target))
        except ValueError:
            continue
        if proposal and (not proposal.needs or accepts(proposal.problem, proposal.needs)):
            editor.put(first, proposal.maker)
            editor.put(second, proposal.reader)
    for place in range(len(steps)):
        _keep_only_activated(editor, place, results)
    return [step for step in editor.steps if step]
