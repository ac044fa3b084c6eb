"""What each layer would gain from FP8, from the steps that the fused model has just run."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ..algorithms.passes.quantize import Weight
from ..capture.listing import latest_runs
from ..capture.names import programs
from ..core.fp8 import E4M3
from ..core.problem import Operand, Problem
from ..core.view import View
from ..dispatch.cache import choose_for
from ..dispatch.scope import state
from ..graph import fp8, fp8_check, hardware
from ..graph.fp8_steps import QuantizeImage, QuantizeWeights
from ..graph.loading import loader_for
from ..graph.lowering import as_it_runs
from ..graph.steps import Convolve, Step, Value
from ..search.check import seeded_inputs
from ..search.contest import apart_from_the_program
from ..search.timing import Stopwatch

_KEPT_SHARE = 1 / 3
"""A pass moves three bytes a value. Writing a second copy on the way moves one more, and only FP8 one less."""
_FLOPS_A_BYTE = 500  # that FP8 must halve, to save the time of moving one


class Site(NamedTuple):
    """One call of a layer, among the steps of its region."""

    problem: Problem
    step: Step
    steps: Sequence[Step]

    def _is_made_in_fp8(self, image: Value) -> bool:
        return any(fp8.quantizing(step, image, False) for step in self.steps if image in step.outputs.values())

    @property
    def readers_of_residual(self) -> list[Step]:
        """The earlier convolutions that read it, if nothing else would need it in 16 bits."""
        residual = self.step.inputs.get("residual")
        if not (residual and self._is_made_in_fp8(residual) and fp8.with_fp8_residual(self.problem)):
            return []
        reads = [(step, name) for step in self.steps for name, value in step.inputs.items() if value.root is residual]
        *others, last = reads
        is_alone = last == (self.step, "residual") and all(step.inputs[name] is residual for step, name in others)
        return [step for step, _ in others] if is_alone and all(name == "x" for _, name in others) else []

    @property
    def share_of_a_pass(self) -> float:
        """What it costs to have its image in FP8. If only convolutions read that, each gains a share of the bytes."""
        x = self.step.inputs["x"]
        makers = [step.work for step in self.steps if x in step.outputs.values()]
        if not self._is_made_in_fp8(x) or (self.problem.frames and isinstance(makers[0], Convolve)):
            return 1.0
        reads = [(step, name) for step in self.steps for name, value in step.inputs.items() if value.root is x]
        if all(isinstance(step.work, Convolve) and name == "x" for step, name in reads):
            return -_KEPT_SHARE / len(reads)
        return _KEPT_SHARE


def sites(model: nn.Module) -> dict[nn.Module, list[Site]]:
    """Of each convolution module, in the latest call of the block that ran it."""
    latest: dict[nn.Module, list[Site]] = {}
    for block, run in latest_runs(model):
        inside, found = dict(block.named_modules()), defaultdict[nn.Module, list[Site]](list)
        for placed in run.placed:
            for _, program in (pair for part in placed.region.ran() for pair in programs(part)):
                for step in program.steps:
                    module = inside.get(placed.modules.get(step.origin, ""))  # type: ignore[arg-type]
                    if module is not None and isinstance(step.work, Convolve):
                        found[module].append(Site(step.work.problem, step, program.steps))
        latest |= found
    return latest


def time_us(run: Callable[..., Any], operands: Callable[[], list[torch.Tensor]], output: Operand) -> float:
    return Stopwatch(operands, output.view.numel * output.dtype.itemsize).compare([run])[0]


class Gains:
    """In microseconds if `is_timed`, and otherwise in the arithmetic that FP8 would halve."""

    def __init__(self, is_timed: bool) -> None:
        self._is_timed = is_timed
        self._convolution_us = functools.cache(_convolution_us)
        self._image_us, self._weight_us = functools.cache(_image_us), functools.cache(_weight_us)

    def of(self, own: Sequence[Site], flops: Sequence[int], device: torch.device) -> float | str:
        """Or why it cannot run in FP8. `flops` are those of all the layer's calls, of which `own` are the last."""
        target, total = hardware.target(device), 0.0
        for site in own:
            if reason := fp8.declines(site.problem, target):
                return reason
            gain = self._timed(site, device) if self._is_timed else site.problem.flops
            if isinstance(gain, str):
                return gain
            total += gain
        return total * sum(flops) / sum(flops[-len(own) :])

    def of_residual(self, own: Sequence[Site], flops: Sequence[int], device: torch.device) -> float:
        """Its maker writes two bytes a value less, and the layer reads one less: as much as a pass moves."""
        images = [Operand(site.problem.y, site.problem.dtype) for site in own]
        if self._is_timed:
            with apart_from_the_program(own[0].problem, device):
                total = sum(self._image_us(image, device) for image in images)
        else:
            total = 3 * _FLOPS_A_BYTE * sum(image.view.numel for image in images)
        return total * sum(flops) / sum(flops[-len(own) :])

    def _timed(self, site: Site, device: torch.device) -> float | str:
        before, after = as_it_runs(site.problem), as_it_runs(fp8.in_fp8(site.step))
        if fault := fp8_check.fault(device):
            return fault
        if choose_for(after, device, state.scope).is_stock:
            return "no FP8 kernel is right and fast on it"
        with apart_from_the_program(after, device):
            image_us, weight_us = self._image_us(Operand(after.x, after.dtype), device), self._weight_us(after, device)
        saved_us = self._convolution_us(before, device) - self._convolution_us(after, device)
        is_copied = any(site.step.inputs["w"] in step.outputs.values() for step in site.steps)  # in 16 bits too
        return saved_us - weight_us * (not is_copied) - site.share_of_a_pass * image_us


def _convolution_us(problem: Problem, device: torch.device) -> float:
    run = choose_for(problem, device, state.scope).executable.run
    with apart_from_the_program(problem, device):
        return time_us(run, lambda: list(seeded_inputs(problem, device).values()), problem.outputs["y"])


def _conversion_us(work: Any, source: Operand, device: torch.device, *others: torch.Tensor) -> float:
    def operands() -> list[torch.Tensor]:  # a scale of one fits these values
        return [torch.empty_strided(*source.view, dtype=source.dtype, device=device).fill_(64), *others]

    executable: Any = loader_for(work, device).load()
    return time_us(executable.run, operands, source._replace(dtype=E4M3))


def _image_us(image: Operand, device: torch.device) -> float:
    """By a pass of its own."""
    return _conversion_us(QuantizeImage(image), image, device, torch.ones(1, dtype=torch.float32, device=device))


def _weight_us(problem: Problem, device: torch.device) -> float:
    weight = Operand(View.dense(problem.w.shape), problem.dtype)
    return _conversion_us(QuantizeWeights((Weight(weight, problem.outputs_axis, 1),)), weight, device)
