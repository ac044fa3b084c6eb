"""Lets every solver read a volume that is given as `frames`: they are first copied into one."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ...core.device import Device
from ...core.plan import Plan
from ...core.problem import Operand, Problem
from ...core.solver import Config, Solver
from ..passes import pixelnorm
from ..passes.pixelnorm import Border, PixelTail
from .sliced import on_copies

_JOINED = "x_joined"


def whole(problem: Problem) -> Problem:
    return replace(problem, frames=None)


def _join(problem: Problem, device: Device) -> Plan:
    assert problem.frames is not None
    (zeros, _, before, after), inputs = problem.frames, problem.inputs
    mode = "replicate" if problem.frames.are_copies else "constant"
    border = Border(((zeros + before, after), (0, 0), (0, 0)), (1, 1, 1), mode)
    tail = PixelTail.copying(inputs["x"].view.shape, problem.dtype, problem.dtype)
    return pixelnorm.forward(tail, device, border, inputs.get("earlier"), narrow=False).renamed({"out": _JOINED})


class Joined(Solver):
    """`direct` is the same solver if it `joins`. Nothing is copied for a problem that it takes as it is."""

    slices = True

    def __init__(self, solver: Solver, direct: Solver | None) -> None:
        self._solver, self._direct = solver, direct
        self.name, self.version, self.shortlist = solver.name, solver.version, solver.shortlist

    def _served(self, problem: Problem, device: Device) -> tuple[Solver, Problem]:
        if self._direct and not self._direct.declines(problem, device):
            return self._direct, problem
        return self._solver, whole(problem)

    def declines(self, problem: Problem, device: Device) -> str | None:
        solver, served = self._served(problem, device)
        copying = None if served.frames else pixelnorm.declines(problem.x.shape, problem.dtype)
        return copying or solver.declines(served, device)

    def configs(self, problem: Problem, device: Device) -> Iterable[Config]:
        solver, served = self._served(problem, device)
        return solver.configs(served, device)

    def offers(self, problem: Problem, device: Device, config: Config) -> bool:
        solver, served = self._served(problem, device)
        return solver.offers(served, device, config)

    def least_time_us(self, problem: Problem, device: Device) -> float:
        solver, served = self._served(problem, device)
        return solver.least_time_us(served, device)

    def plan(self, problem: Problem, device: Device, config: Config) -> Plan:
        solver, served = self._served(problem, device)
        plan = solver.plan(served, device, config)
        if served.frames:
            return plan
        return _join(problem, device) + on_copies(plan, {"x": _JOINED}, Operand(problem.x, problem.dtype))
