"""Gives every solver the operations that few kernels have as passes, with which those kernels compete."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from ...core.device import Device
from ...core.epilogue import PER_SAMPLE, PIXELWISE, RELAYS
from ...core.plan import Plan
from ...core.problem import Operand, Problem
from ...core.solver import Config, Solver
from .. import per_sample, pixelwise, prologue, relay
from ..passes import quantize
from . import rank, transposed
from .adapted import Adapted
from .joined import Joined, whole
from .sliced import Sliced, on_copies

_IN_KERNEL = "relay"  # the config's entry that says so


def without_relay(problem: Problem) -> Problem:
    rest = tuple(op for op in problem.epilogue if op.kind not in (*RELAYS, *PER_SAMPLE, *PIXELWISE, "quantize"))
    return replace(problem, prologue=(), epilogue=rest)


def _own(config: Config) -> Config:
    return {name: number for name, number in config.items() if name != _IN_KERNEL}


class Relayed(Solver):
    def __init__(self, solver: Solver, problem: Problem) -> None:
        self._solver, bare = solver, solver.solver if isinstance(solver, Adapted) else solver
        self._whole = bare if bare.relays and problem.is_relay else None
        has_kernel = (problem.is_per_sample and bare.per_sample) or (problem.is_pixelwise and bare.pixelwise)
        if has_kernel or (problem.has("quantize") and bare.quantizes):
            self._whole = Adapted(bare, (rank.forms, transposed.forms))
        self.name, self.version = solver.name, solver.version
        self.shortlist = solver.shortlist * (2 if self._whole else 1)

    def declines(self, problem: Problem, device: Device) -> str | None:
        return self._solver.declines(without_relay(problem), device)

    def configs(self, problem: Problem, device: Device) -> Iterator[Config]:
        whole = (
            self._whole.configs(problem, device) if self._whole and not self._whole.declines(problem, device) else ()
        )
        in_kernel = ({**config, _IN_KERNEL: 1} for config in whole)
        for pair in itertools.zip_longest(in_kernel, self._solver.configs(without_relay(problem), device)):
            yield from (config for config in pair if config is not None)

    def offers(self, problem: Problem, device: Device, config: Config) -> bool:
        if not (self._whole and _IN_KERNEL in config):
            return self._solver.offers(without_relay(problem), device, config)
        return not self._whole.declines(problem, device) and self._whole.offers(problem, device, _own(config))

    def least_time_us(self, problem: Problem, device: Device) -> float:
        return self._solver.least_time_us(without_relay(problem), device)

    def plan(self, problem: Problem, device: Device, config: Config) -> Plan:
        if self._whole and _IN_KERNEL in config:
            return self._whole.plan(problem, device, _own(config))
        plan = self._solver.plan(without_relay(problem), device, config)
        if problem.prologue:
            return prologue.separately(problem.prologue, problem.x, problem.dtype, device) + plan
        if problem.has("quantize"):
            return _then_quantized(plan, problem, device)
        passes = per_sample if problem.is_per_sample else pixelwise if problem.is_pixelwise else relay
        return plan + passes.separately(problem, device)


def _then_quantized(plan: Plan, problem: Problem, device: Device) -> Plan:
    image, source = Operand(problem.output_view, problem.dtype), problem.output
    if problem.quantized == source:
        plan = on_copies(plan, {problem.output: (source := "unquantized")}, image)
    return plan + quantize.image(image, device, source, problem.quantized)


def for_problem(solver: Solver, problem: Problem) -> Solver:
    if problem.frames and not isinstance(solver, Joined):
        bare = solver.solver if isinstance(solver, Adapted) else solver
        return Joined(for_problem(solver, whole(problem)), for_problem(bare, whole(problem)) if bare.joins else None)
    if problem.output_view.is_slice and not solver.slices:
        return Sliced(solver)
    is_relayed = problem.is_relay or problem.is_per_sample or problem.is_pixelwise or problem.has("quantize")
    return Relayed(solver, problem) if is_relayed and not isinstance(solver, Relayed) else solver
