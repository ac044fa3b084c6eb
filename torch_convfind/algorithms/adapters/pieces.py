"""Runs a huge batch as several equal ones, for GPU solvers whose indices are 32 bits wide."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from ...core.device import Device
from ...core.plan import Address, Call, Plan, Step, TensorMap
from ...core.problem import Problem
from ...core.view import View
from .form import Form

MOST_ELEMENTS, _MOST_PIECES = (1 << 31) - 1, 128


def forms(problem: Problem, device: Device) -> Iterator[Form]:
    yield Form(problem)
    sums_samples = problem.direction == "bwd_weights" or problem.has("statistics") or problem.is_relay
    is_odd = problem.fp8 or problem.has_odd_residual
    if device.type != "cuda" or sums_samples or is_odd or max(problem.x.span, problem.y.span) <= MOST_ELEMENTS:
        return
    batch = problem.x.shape[0]
    for count in (count for count in range(2, _MOST_PIECES + 1) if batch % count == 0):
        x, y = (View((batch // count, *view.shape[1:]), view.strides) for view in (problem.x, problem.y))
        is_aligned = all(view.shape[0] * view.strides[0] % 8 == 0 for view in (x, y))
        if is_aligned and max(x.span, y.span) <= MOST_ELEMENTS:
            piece = replace(problem, x=x, y=y)
            yield Form(piece, functools.partial(_repeated, piece, count))
            return


def _repeated(piece: Problem, count: int, plan: Plan) -> Plan:
    return replace(plan, steps=tuple(_moved(step, piece, index) for index in range(count) for step in plan.steps))


def _moved(step: Step, piece: Problem, index: int) -> Step:
    """The same step on the images of a later piece."""
    views = {"x": piece.x, "y": piece.y, "residual": piece.output_view}
    starts = {name: index * view.shape[0] * view.strides[0] for name, view in views.items()}

    def value(v: Any) -> Any:
        if isinstance(v, Address):
            return replace(v, offset=v.offset + starts.get(v.buffer, 0) * piece.dtype.itemsize)
        if isinstance(v, TensorMap):
            return replace(v, address=value(v.address))
        if isinstance(v, Mapping):
            return {name: value(member) for name, member in v.items()}
        return tuple(map(value, v)) if isinstance(v, tuple) else v

    if not isinstance(step, Call):
        return replace(step, params=value(step.params))

    def call(tensors: dict[str, Tensor]) -> None:
        typed = {name: tensors[name].view(piece.dtype) for name in views.keys() & tensors.keys()}
        own = {name: t.as_strided(*views[name], t.storage_offset() + starts[name]) for name, t in typed.items()}
        result = step.function(tensors | own)
        if step.returns:
            own[step.returns].copy_(result)

    return Call(call)
