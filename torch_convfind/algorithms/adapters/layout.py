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


def _without_skipped_pixels(problem: Problem) -> Problem:
    """A strided 1x1 filter reads only some of `x`, so if `x` must be copied, only those pixels need be."""
    g, x = problem.geometry, problem.x
    if problem.direction == "bwd_data" or x.is_channels_last or max(problem.w.shape[2:]) > 1 or any(g.padding):
        return problem
    strides = (stride * step for stride, step in zip(x.strides[2:], g.stride, strict=True))
    read = View((*x.shape[:2], *problem.y.shape[2:]), (*x.strides[:2], *strides))
    return replace(problem, x=read, geometry=g._replace(stride=(1,) * problem.rank))


def forms(problem: Problem, device: Device) -> Iterator[Form]:
    yield Form(problem)
    if device.type != "cuda":
        return
    original, problem = problem, _without_skipped_pixels(problem)
    moved = {
        name: view
        for name, (view, _) in (problem.inputs | problem.outputs).items()
        if name in ("x", "w", "y", "residual")
        and not (view.is_channels_last and (problem.aligned or name == problem.output))
    }

    def wrap(plan: Plan) -> Plan:
        plan = plan.renamed({name: f"{name}_channels_last" for name in moved})
        for name, view in moved.items():
            copy = f"{name}_channels_last"
            plan += Plan((), {copy: view.numel * problem.dtype.itemsize})
            if name == problem.output:
                plan += transpose(problem.dtype, name, view, copy, to_dense=False)
            else:
                plan = transpose(problem.dtype, name, view, copy, to_dense=True, aligned=problem.aligned) + plan
        return plan

    x, w, y = (View.dense(view.shape, channels_last=True) for view in problem.views.values())
    if moved or problem != original:
        yield Form(replace(problem, x=x, w=w, y=y, aligned=True), wrap)
