"""Copies operands into and out of aligned channels-last scratch, for GPU solvers that need that layout."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...core.device import Device
from ...core.plan import Plan
from ...core.problem import Problem
from ...core.view import View
from ..passes.transpose import transpose
from .form import Form


def forms(problem: Problem, device: Device) -> Iterator[Form]:
    yield Form(problem)
    operands = problem.inputs | problem.outputs
    moved = {
        name: (view, View.dense(view.shape, channels_last=True))
        for name, (view, _) in operands.items()
        if name in ("x", "w", "y", "residual")
        and not (view.is_channels_last and (problem.aligned or name == problem.output))
    }
    if device.type != "cuda" or not moved:
        return

    def wrap(plan: Plan) -> Plan:
        plan = plan.renamed({name: f"{name}_channels_last" for name in moved})
        for name, (view, dense) in moved.items():
            copy = f"{name}_channels_last"
            plan += Plan((), {copy: view.numel * problem.dtype.itemsize})
            if name == problem.output:
                plan += transpose(problem.dtype, copy, dense, name, view)
            else:
                plan = transpose(problem.dtype, name, view, copy, dense) + plan
        return plan

    x, w, y = (View.dense(view.shape, channels_last=True) for view in problem.views.values())
    yield Form(replace(problem, x=x, w=w, y=y, aligned=True), wrap)
