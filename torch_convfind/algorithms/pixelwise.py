"""The host side of conv/igemm_sm90_pixelwise.cuh, and the passes that do the same after a kernel that cannot."""

from __future__ import annotations

from dataclasses import replace

import torch

from ..core.device import Device
from ..core.epilogue import ACTIVATIONS, PIXEL_NORMS, PIXEL_TABLES, Op, Pixelwise, differentiated
from ..core.plan import Address, Constants, Int64, Params, Plan
from ..core.problem import Problem
from .epilogue import PARTIAL_STATISTICS
from .passes import batchnorm, pixelnorm
from .passes.pixelnorm import PixelTail
from .passes.pointwise import pointwise
from .passes.tail import Slope, Tail

_OPERANDS = (*PIXEL_TABLES, "factors", "residual")


def _given(problem: Problem) -> list[str]:
    inputs = problem.inputs
    return [name for name in _OPERANDS if f"pixel_{name}" in inputs]


def _activation(problem: Problem) -> Op:
    gradient = differentiated(problem.epilogue)
    return gradient[0] if gradient else (Pixelwise.of(problem.epilogue) or Pixelwise()).activation


def normalises(problem: Problem) -> bool:
    return bool((op := Pixelwise.of(problem.epilogue)) and op.norm)


def stages_twice(problem: Problem) -> bool:
    """Whether a second output leaves as the first does."""
    return bool((op := Pixelwise.of(problem.epilogue)) and op.keeps and not op.stream)


def column_bytes(problem: Problem) -> int:
    """Of shared memory, for each channel of a tile."""
    return 12 * problem.has("pixelwise") + 8 * problem.has("activation_gradient")


def _finished_type(problem: Problem) -> torch.dtype:
    return finished.dtype if (finished := problem.outputs.get("finished")) else problem.dtype


def registers(problem: Problem) -> int:
    """That the epilogue needs beside the accumulators."""
    return 32 * problem.is_pixelwise + 16 * ("finished" in problem.outputs or "pixel_residual" in problem.inputs)


def column_us(problem: Problem) -> float:
    """Of 32 values in one warpgroup, fitted to an H200's times."""
    return 0.02 if problem.has("activation_gradient") else 0.011


def constants(problem: Problem) -> Constants:
    op, residual = Pixelwise.of(problem.epilogue) or Pixelwise(), problem.inputs.get("pixel_residual")
    return {
        "PIXELWISE": problem.has("pixelwise"),
        "HAS_SLOPE": problem.has("activation_gradient"),
        "SUMS_GRADIENT": problem.has("activation_gradient") and "grad_beta" in problem.outputs,
        "PIXEL_ACTIVATION": list(ACTIVATIONS).index(_activation(problem).kind),
        "PIXEL_NORM": PIXEL_NORMS.index(op.norm),
        "PIXEL_CHANNELS": problem.output_view.shape[1] if op.norm else 0,
        "PIXEL_BIAS": "bias" in op.tables,
        "PIXEL_SCALES": "gamma" in op.tables or "beta" in op.tables or op.scale != 1,
        "PixelTableT": torch.float32 if op.fp32 else problem.dtype,
        "WRITES_FINISHED": op.keeps,
        "ADDS_STREAM": op.stream is not None,
        "StreamT": residual.dtype if residual else problem.dtype,
        "FinishedT": _finished_type(problem),
        "STREAM_FACTORS": "pixel_factors" in problem.inputs,
        "WRITES_NARROW": "narrow" in problem.outputs,
    }


def params(problem: Problem) -> Params:
    """`PixelwiseParams`. The gradient's operands are among `RelayParams`."""
    op, (a, b, *_) = Pixelwise.of(problem.epilogue) or Pixelwise(), (*_activation(problem).args, 0, 0)
    return {
        **{name: Address(f"pixel_{name}") if name in _given(problem) else None for name in _OPERANDS},
        "finished": Address("finished" if op.keeps else problem.output) if op.keeps or op.stream else None,
        "narrow": Address("narrow") if "narrow" in problem.outputs else None,
        "sample_elements": Int64(problem.output_view.numel // problem.output_view.shape[0] if op.stream else 0),
        **{name: float(value) for name, value in (("eps", op.eps), ("scale", op.scale), ("a", a), ("b", b))},
    }


def _tail(problem: Problem, has_bias: bool, slope: Slope | None) -> Tail:
    operands = frozenset({"bias"} if has_bias else ())
    return Tail(problem.output_view, problem.dtype, problem.dtype, operands, _activation(problem), slope=slope)


def finish(problem: Problem, device: Device, parts: int) -> Plan:
    """What follows a kernel that has done these operations, and left any sums in `PARTIAL_STATISTICS`."""
    if problem.has("activation_gradient") and "grad_beta" in problem.outputs:
        return batchnorm.bias_totals(_tail(problem, True, Slope.FROM_INPUTS), device, PARTIAL_STATISTICS, parts)
    op = Pixelwise.of(problem.epilogue)
    return Plan((), roundings=int(bool(op and op.stream and not op.keeps)))


def separately(problem: Problem, device: Device) -> Plan:
    """On an output that has been through the rest of the epilogue."""
    image, dtype = problem.output, problem.dtype
    if not (op := Pixelwise.of(problem.epilogue)):
        tail = _tail(problem, "grad_beta" in problem.outputs, Slope.FROM_INPUTS)
        plan = batchnorm.backward(tail, device, parameters=True)[0]
        return replace(plan.renamed({"grad": image, "g": image, "x": "raw"}), roundings=1)
    given, residual = _given(problem), problem.inputs.get("pixel_residual")
    if op.norm or op.scale != 1 or not set(given) <= {"bias"}:
        types = (
            dtype,
            _finished_type(problem),
            torch.float32 if op.fp32 else dtype,
            residual.dtype if residual else dtype,
        )
        whole = PixelTail(problem.output_view.shape, *types, frozenset(given), op.norm, op.eps, op.scale, op.activation)
        plan = pixelnorm.forward(whole, device, None, None, "narrow" in problem.outputs)
    else:
        plan = pointwise(_tail(problem, bool(given), None), device)[0]
    names = {"x": image, "out": "finished" if op.keeps else image, **{name: f"pixel_{name}" for name in given}}
    return replace(plan.renamed(names), roundings=int(not op.keeps))
