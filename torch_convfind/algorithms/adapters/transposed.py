"""A transposed convolution is a plain one with `x` and `y`, and so forward and backward-data, exchanged."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...core.device import Device
from ...core.problem import Direction, Problem
from .form import Form

MIRROR: dict[Direction, Direction] = {"fwd": "bwd_data", "bwd_data": "fwd", "bwd_weights": "bwd_weights"}


def forms(problem: Problem, device: Device) -> Iterator[Form]:
    if not problem.geometry.transposed:
        yield Form(problem)
        return
    geometry = problem.geometry._replace(transposed=False, output_padding=(0,) * problem.rank)
    # An output_padding of a whole stride or more, which dilation permits, has no plain counterpart.
    if geometry.output_shape(problem.y.shape, problem.w.shape) == problem.x.shape:
        plain = replace(problem, direction=MIRROR[problem.direction], x=problem.y, y=problem.x, geometry=geometry)
        yield Form(plain, lambda plan: plan.renamed({"x": "y", "y": "x"}))
