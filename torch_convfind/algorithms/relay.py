"""The host side of common/relay.cuh, and the passes that do the same after a kernel that cannot."""

from __future__ import annotations

from dataclasses import replace

import torch

from ..core.device import Device
from ..core.epilogue import ACTIVATIONS, RELU, Op, find_op, norm_activation
from ..core.plan import Address, Constants, Params, Plan
from ..core.problem import Problem
from .epilogue import PARTIAL_STATISTICS
from .passes import batchnorm
from .passes.pointwise import pointwise
from .passes.tail import IDENTITY, Norm, Slope, Tail


def _activation(problem: Problem) -> Op:
    op = find_op(problem.epilogue, "norm_gradient")
    return norm_activation(op) if op else IDENTITY


def constants(problem: Problem) -> Constants:
    return {
        "WRITES_MASK": problem.has("mask"),
        "HAS_GATE": problem.has("gate"),
        "HAS_NORM_GRADIENT": problem.has("norm_gradient"),
        "NORM_ACTIVATION": list(ACTIVATIONS).index(_activation(problem).kind),
    }


def params(problem: Problem) -> Params:
    """`RelayParams`."""
    operands, (a, b, *_) = problem.inputs | problem.outputs, (*_activation(problem).args, 0, 0)
    addresses = {name: Address(name) if name in operands else None for name in ("mask", "raw", "coefficients")}
    return {**addresses, "a": float(a), "b": float(b)}


def finish(problem: Problem, device: Device, parts: int) -> Plan:
    """As `reduce.finish_statistics`, for a kernel that has left the sums of `norm_gradient` there."""
    if not problem.has("norm_gradient"):
        return Plan(())
    return batchnorm.gradient_totals(_tail(problem), device, PARTIAL_STATISTICS, parts)


def separately(problem: Problem, device: Device) -> Plan:
    """The problem's relay operations, on an output that has been through the rest of the epilogue."""
    tail = _tail(problem)
    if problem.has("mask"):
        plan, written = pointwise(tail, device, "y", "y")
        return plan + Plan((), {"coefficients": 4 * written["coefficients"].view.numel})
    sums = batchnorm.gradient_sums(tail, device, batchnorm.backward_outputs(tail, parameters=True))
    return sums.renamed({"grad": "x", "g": "x", "x": "raw", "kept": "mask"})


def _tail(problem: Problem) -> Tail:
    """The part of the earlier site that these operations know of."""
    tail = Tail(problem.output_view, problem.dtype, problem.dtype, activation=RELU, slope=Slope.FROM_MASK)
    if not problem.has("norm_gradient"):
        return tail
    tail = replace(tail, operands=frozenset({"gamma", "beta"}), norm=Norm(0, torch.float32, training=True))
    if problem.has("gate"):
        return replace(tail, operands=tail.operands | {"residual"})
    activation = _activation(problem)
    return replace(tail, activation=activation, slope=Slope.NONE if activation == IDENTITY else Slope.FROM_INPUTS)
