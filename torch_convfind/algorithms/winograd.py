"""Winograd's F(2x2, 3x3) and F(4x4, 3x3), which need 2.25 and 4 times fewer products than the definition."""

from __future__ import annotations

from collections.abc import Iterable
from types import ModuleType

from ..core.device import Device
from ..core.plan import Plan
from ..core.problem import Problem
from ..core.solver import Config, Solver
from .cpu import winograd as on_cpu
from .cuda import winograd as on_gpu


def _on(device: Device) -> ModuleType:
    return on_gpu if device.type == "cuda" else on_cpu


class Winograd(Solver):
    name = "winograd"
    adaptable = True
    shortlist = 3

    def declines(self, problem: Problem, device: Device) -> str | None:
        g = problem.geometry
        if problem.w.shape[2:] != (3, 3) or g.stride != (1, 1) or g.dilation != (1, 1):
            return "it takes only 3x3 filters at stride 1 and without dilation"
        return _on(device).declines(problem, device)

    def configs(self, problem: Problem, device: Device) -> Iterable[Config]:
        return _on(device).configs(problem)

    def least_time_us(self, problem: Problem, device: Device) -> float:
        return _on(device).least_time_us(problem, device)

    def plan(self, problem: Problem, device: Device, config: Config) -> Plan:
        return _on(device).plan(problem, device, config)
