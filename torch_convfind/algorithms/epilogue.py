"""The host side of common/epilogue.cuh."""

from __future__ import annotations

import torch

from ..core.epilogue import ACTIVATIONS, Blend, activation_of, differentiated, find_op
from ..core.plan import Address, Constants, Float64, Params
from ..core.problem import Problem

PARTIAL_STATISTICS = "partial_statistics"
"""The scratch buffer that a kernel fills; `passes.reduce.finish_statistics` declares and finishes it."""


def activation_number(problem: Problem) -> int:
    return list(ACTIVATIONS).index(activation_of(problem.epilogue).kind)


def sums_channels(problem: Problem) -> bool:
    """Whether the kernel is to fill `PARTIAL_STATISTICS`."""
    _, sums_gradient = differentiated(problem.epilogue) or (None, False)
    return problem.has("statistics") or problem.has("norm_gradient") or problem.is_per_sample or sums_gradient


def constants(problem: Problem) -> Constants:
    """The members of a kernel's `Config` that `Epilogue` reads."""
    mean = problem.inputs.get("mean")
    return {
        "T": problem.dtype,
        "NormT": mean.dtype if mean else torch.float32,
        "HAS_BIAS": problem.has("bias"),
        "HAS_NORM": mean is not None,
        "HAS_RESIDUAL": problem.has("residual"),
        "HAS_STATISTICS": problem.has("statistics"),
        "ACTIVATION": activation_number(problem),
        **blend_constants(Blend.of(problem.epilogue)),
    }


def blend_constants(blend: Blend) -> Constants:
    return {"BLENDS": blend.has_weights, "LATE": blend.late}


def blend_params(blend: Blend) -> Params:
    """`Blend` of common/activation.cuh."""
    return {name: Float64(getattr(blend, name)) for name in ("own", "other", "negative")} | {"late": int(blend.late)}


def params(problem: Problem) -> Params:
    """`EpilogueParams`."""
    inputs, norm = problem.inputs, find_op(problem.epilogue, "batch_norm")
    a, b, *_ = (*activation_of(problem.epilogue).args, 0, 0)
    names = ("bias", "mean", "variance", "gamma", "beta", "residual")
    return {
        **{name: Address(name) if name in inputs else None for name in names},
        "statistics": Address(PARTIAL_STATISTICS) if sums_channels(problem) else None,
        "eps": Float64(norm.args[0] if norm else 0),
        "a": Float64(a),
        "b": Float64(b),
        "blend": blend_params(Blend.of(problem.epilogue)),
    }
