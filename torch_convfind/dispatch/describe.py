"""Turns a call's tensors into a Problem, or leaves the call to stock PyTorch."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..core.epilogue import Ops
from ..core.problem import (
    DTYPE_NAMES,
    OUTPUT_OF,
    VECTOR_BYTES,
    Direction,
    Geometry,
    Problem,
    cudnn_benchmarks,
    tf32_allowed,
)
from ..core.view import View


def is_channels_last_in_stock(x: torch.Tensor, w: torch.Tensor, geometry: Geometry) -> bool:
    """The layout of stock's output and gradients, which depends on the backend that it would pick."""
    if torch.is_grad_enabled():
        x, w = x.detach(), w.detach()
    backend = torch._C._select_conv_backend(x, w, None, *geometry, None)
    if x.dim() == 3:  # stock runs 1-D as 2-D, on a contiguous input
        x, w = x.contiguous().unsqueeze(2), w.unsqueeze(2)
    return torch._C._conv_determine_backend_memory_format(x, w, backend) != torch.contiguous_format


def describe(
    direction: Direction,
    geometry: Geometry,
    epilogue: Ops,
    inputs: Sequence[torch.Tensor],
    like: torch.Tensor | None,
    prologue: Ops = (),
) -> Problem | None:
    """`inputs` are in the order of `Problem.inputs`, and `like` is the operand whose gradient is wanted.

    Returns None for what no solver of ours should see: invalid or empty arguments, and other dtypes and devices.
    """
    first, output = inputs[0], OUTPUT_OF[direction]
    operands = dict(zip((name for name in "xwy" if name != output), inputs, strict=False))
    if like is not None:
        operands[output] = like
    if first.device.type not in ("cpu", "cuda") or first.dtype not in DTYPE_NAMES:
        return None
    if any(t.device != first.device or t.is_neg() or not t.data_ptr() for t in inputs):
        return None
    x, w = operands["x"], operands["w"]
    try:
        shapes = {"x": x.shape, "w": w.shape, "y": geometry.output_shape(x.shape, w.shape)}
        views = {name: View(tuple(tensor.shape), tensor.stride()) for name, tensor in operands.items()}
        views[output] = View.dense(shapes[output], is_channels_last_in_stock(x, w, geometry))
        aligned = not any(tensor.data_ptr() % VECTOR_BYTES for tensor in inputs)
        tf32 = first.is_cuda and first.dtype == torch.float32 and tf32_allowed()
        x_view, w_view, y_view = (views[name] for name in "xwy")
        problem = Problem(
            direction,
            first.device.type,
            first.dtype,
            x_view,
            w_view,
            y_view,
            geometry,
            epilogue,
            prologue,
            aligned,
            tf32,
            first.is_cuda and cudnn_benchmarks(),
        )
    except torch.OutOfMemoryError:
        raise
    except (ValueError, TypeError, RuntimeError):
        return None
    for tensor, (view, dtype) in zip(inputs, problem.inputs.values(), strict=True):
        actual = View(tuple(tensor.shape), tensor.stride())
        if (actual.shape, actual.significant_strides, tensor.dtype) != (view.shape, view.significant_strides, dtype):
            return None
    return problem
