"""Leaves to the streaming passes what a solver's epilogue lacks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...core.device import Device
from ...core.epilogue import STATISTICS, Blend, activation_of, find_op
from ...core.plan import Plan
from ...core.problem import Problem
from ...core.view import View
from ..passes import batchnorm, walk
from ..passes.pointwise import pointwise
from ..passes.tail import Norm, Pitches, Tail
from .form import Form


def forms(problem: Problem, device: Device) -> Iterator[Form]:
    yield Form(problem)
    if not problem.epilogue or declines(problem):
        return
    values = tuple(op for op in problem.epilogue if op != STATISTICS)
    if problem.has("statistics"):
        yield Form(replace(problem, epilogue=values), lambda plan: plan + statistics(problem, device))
    if values:
        yield Form(replace(problem, epilogue=()), lambda plan: plan + epilogue(problem, device))


def declines(problem: Problem) -> str | None:
    """Why the passes cannot finish this problem's output, if they cannot."""
    if problem.has_odd_residual:
        return "a pass takes only a residual that is stored as the output is"
    return walk.declines(_dense(problem.output_view))


def _dense(view: View) -> View:
    return View.dense(view.shape, channels_last=True) if view.is_slice else view


def epilogue(problem: Problem, device: Device) -> Plan:
    """The whole epilogue, in place on the output of a plain convolution."""
    plan = Plan(())
    if problem.epilogue != (STATISTICS,):
        plan = replace(pointwise(_tail(problem), device, problem.output, problem.output)[0], roundings=1)
    return plan + statistics(problem, device) if problem.has("statistics") else plan


def statistics(problem: Problem, device: Device) -> Plan:
    return batchnorm.statistics(_tail(problem), device, problem.output)


def _tail(problem: Problem) -> Tail:
    inputs, op = problem.inputs, find_op(problem.epilogue, "batch_norm")
    norm = op and Norm(op.args[0], inputs["mean"].dtype)
    dtype, view = problem.dtype, problem.output_view
    aligned = problem.aligned or "residual" not in inputs  # the output always is
    operands = frozenset(inputs.keys() - problem.views.keys())
    tail = Tail(_dense(view), dtype, dtype, operands, activation_of(problem.epilogue), norm or None, aligned=aligned)
    pitch = view.is_slice * (view.pitch or 0)
    return replace(tail, blend=Blend.of(problem.epilogue), pitches=Pitches(pitch, pitch, pitch))
