"""Lets every solver write some channels of a wider image: it writes a dense one, which is then copied there."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor

from ...core.device import Device
from ...core.plan import Call, Plan
from ...core.problem import Operand, Problem
from ...core.solver import Config, Solver
from ...core.view import View
from ..passes.transpose import transpose


def _dense(problem: Problem) -> Problem:
    views: dict[str, Any] = {problem.output: View.dense(problem.output_view.shape, channels_last=True)}
    return replace(problem, **views)


def _typed(memory: Tensor, operand: Operand) -> Tensor:
    return memory.view(operand.dtype).as_strided(*operand.view)


def _on_copies(step: Call, copies: dict[str, str], operand: Operand, tensors: dict[str, Tensor]) -> None:
    tensors = tensors | {name: _typed(tensors[copy], operand) for name, copy in copies.items()}
    result = step.function(tensors)
    if step.returns:
        tensors[step.returns].copy_(result)


def on_copies(plan: Plan, copies: dict[str, str], operand: Operand) -> Plan:
    """The plan with scratch buffers, which it declares, in the place of some operands that are alike."""
    steps = tuple(
        Call(functools.partial(_on_copies, step, copies, operand)) if isinstance(step, Call) else renamed
        for step, renamed in zip(plan.steps, plan.renamed(copies).steps, strict=True)
    )
    scratch = dict.fromkeys(copies.values(), operand.view.numel * operand.dtype.itemsize)
    return Plan((), scratch) + replace(plan, steps=steps)


def _copy(problem: Problem, name: str, copy: str, to_dense: bool) -> Plan:
    if problem.device == "cuda":
        return transpose(problem.dtype, name, problem.output_view, copy, to_dense=to_dense, aligned=problem.aligned)
    operand = _dense(problem).outputs[problem.output]

    def run(tensors: dict[str, Tensor]) -> None:
        pair = tensors[name], _typed(tensors[copy], operand)
        pair[to_dense].copy_(pair[not to_dense])

    return Plan((Call(run),))


class Sliced(Solver):
    slices = True

    def __init__(self, solver: Solver) -> None:
        self._solver = solver
        self.name, self.version, self.shortlist = solver.name, solver.version, solver.shortlist

    def declines(self, problem: Problem, device: Device) -> str | None:
        return self._solver.declines(_dense(problem), device)

    def configs(self, problem: Problem, device: Device) -> Iterable[Config]:
        return self._solver.configs(_dense(problem), device)

    def offers(self, problem: Problem, device: Device, config: Config) -> bool:
        return self._solver.offers(_dense(problem), device, config)

    def least_time_us(self, problem: Problem, device: Device) -> float:
        return self._solver.least_time_us(_dense(problem), device)

    def plan(self, problem: Problem, device: Device, config: Config) -> Plan:
        output, inner = problem.output, self._solver.plan(_dense(problem), device, config)
        copies = {name: f"{name}_dense" for name in (output, *["residual"] * problem.has("residual"))}
        plan = on_copies(inner, copies, _dense(problem).outputs[output])
        if problem.has("residual"):
            plan = _copy(problem, "residual", copies["residual"], to_dense=True) + plan
        return plan + _copy(problem, output, copies[output], to_dense=False)
