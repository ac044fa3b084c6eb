"""Convolutions as custom operators, which torch.compile keeps in its graph and which go through the Find cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from ..core.epilogue import BIAS
from ..core.problem import Geometry
from ..dispatch.cache import choose
from ..dispatch.scope import state
from .arguments import geometry_of
from .directions import bias_gradient, compute
from .tracers import only_inlined

GEOMETRY = "int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups"
_library = torch.library.Library("torch_convfind", "FRAGMENT")


def define(schema: str, function: Callable[..., Any], fake: Callable[..., Any] | None) -> Any:
    """A new operator. Without `fake` it is composite: a compiler traces `function`, and keeps what that calls."""
    name = _library.define(schema)
    _library.impl(name, only_inlined(function), f"Composite{'Explicit' if fake else 'Implicit'}Autograd")
    operator = getattr(torch.ops.torch_convfind, name).default
    if fake:
        torch.library.register_fake(operator, fake, lib=_library)
    return operator


def layout_of(x: Tensor, w: Tensor) -> torch.memory_format:
    """The operators' own rule: stock's depends on its backend, which a fake tensor does not show."""
    if x.is_cuda and x.dtype is torch.float64:  # stock keeps that from cuDNN's channels-last kernels
        return torch.contiguous_format
    layout = suggest_memory_format(x)
    return suggest_memory_format(w) if layout == torch.contiguous_format else layout


def _geometry(x: Tensor, arguments: Sequence[Any]) -> Geometry:
    geometry = geometry_of(x.dim() - 2, *arguments)
    assert geometry is not None, "the arguments were checked when the call was traced"
    return geometry


def _convolution(x: Tensor, w: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    inputs, epilogue = ((x, w), ()) if bias is None else ((x, w, bias), (BIAS,))
    geometry = geometry_of(x.dim() - 2, *arguments)
    choice = geometry and choose("fwd", geometry, epilogue, inputs, None, state.scope)
    y = choice.run(*inputs)[0] if choice else torch.convolution(x, w, bias, *arguments)
    return y.contiguous(memory_format=layout_of(x, w))


def _fake_convolution(x: Tensor, w: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    return torch.empty_like(torch.convolution(x, w, bias, *arguments), memory_format=layout_of(x, w))


def _gradient(direction: Any, x: Tensor, w: Tensor, y: Tensor, *arguments: Any) -> Tensor:
    return compute(direction, x, w, y, _geometry(x, arguments), state.scope).contiguous(memory_format=layout_of(x, w))


def _fake_gradient(direction: str, x: Tensor, w: Tensor, y: Tensor, *arguments: Any) -> Tensor:
    return torch.empty_like(x if direction == "bwd_data" else w, memory_format=layout_of(x, w))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, w, _, *ctx.arguments = inputs
    ctx.save_for_backward(x, w)


@only_inlined
def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wants_x, wants_w, wants_bias, *_ = ctx.needs_input_grad
    x, w = ctx.saved_tensors
    return (
        gradient("bwd_data", x, w, grad, *ctx.arguments) if wants_x else None,
        gradient("bwd_weights", x, w, grad, *ctx.arguments) if wants_w else None,
        bias_gradient(grad) if wants_bias else None,
        *[None] * len(ctx.arguments),
    )


convolution = define(
    f"convolution(Tensor x, Tensor w, Tensor? bias, {GEOMETRY}) -> Tensor", _convolution, _fake_convolution
)
gradient = define(
    f"gradient(str direction, Tensor x, Tensor w, Tensor y, {GEOMETRY}) -> Tensor", _gradient, _fake_gradient
)
torch.library.register_autograd(convolution, _backward, setup_context=_save, lib=_library)
