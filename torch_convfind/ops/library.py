"""Custom operators, which torch.compile keeps in its graph and which go through the Find cache when it runs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from ..core.epilogue import BIAS
from ..dispatch.cache import choose
from ..dispatch.scope import state
from .arguments import geometry_of
from .autograd import compute
from .tail import bias_gradient

_GEOMETRY = "int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups"
_library = torch.library.Library("torch_convfind", "FRAGMENT")
_library.define(f"convolution(Tensor x, Tensor w, Tensor? bias, {_GEOMETRY}) -> Tensor")
_library.define(f"gradient(str direction, Tensor x, Tensor w, Tensor y, {_GEOMETRY}) -> Tensor")
convolution = torch.ops.torch_convfind.convolution.default
gradient = torch.ops.torch_convfind.gradient.default


def takes(*tensors: Any) -> bool:
    """Whether a traced call should become our operator. An exported program gets the standard one."""
    # In torch 2.11, `is_exporting()` traces to True under torch.compile as well.
    if torch.compiler._is_exporting_flag or torch._C._are_functorch_transforms_active():
        return False
    return all(type(t) in (Tensor, torch.nn.Parameter) and t.device.type in ("cpu", "cuda") for t in tensors)


def _layout(x: Tensor, w: Tensor) -> torch.memory_format:
    """The operators' own rule: stock's depends on its backend, which a fake tensor does not show."""
    layout = suggest_memory_format(x)
    return suggest_memory_format(w) if layout == torch.contiguous_format else layout


def _convolution(x: Tensor, w: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    inputs, epilogue = ((x, w), ()) if bias is None else ((x, w, bias), (BIAS,))
    geometry = geometry_of(x.dim() - 2, *arguments)
    choice = geometry and choose("fwd", geometry, epilogue, inputs, None, state.scope)
    y = choice.run(*inputs)[0] if choice else torch.convolution(x, w, bias, *arguments)
    return y.contiguous(memory_format=_layout(x, w))


def _fake_convolution(x: Tensor, w: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    return torch.empty_like(torch.convolution(x, w, bias, *arguments), memory_format=_layout(x, w))


def _gradient(direction: Any, x: Tensor, w: Tensor, y: Tensor, *arguments: Any) -> Tensor:
    geometry = geometry_of(x.dim() - 2, *arguments)
    assert geometry is not None, "forward took the same arguments"
    return compute(direction, x, w, y, geometry, state.scope).contiguous(memory_format=_layout(x, w))


def _fake_gradient(direction: str, x: Tensor, w: Tensor, y: Tensor, *arguments: Any) -> Tensor:
    return torch.empty_like(x if direction == "bwd_data" else w, memory_format=_layout(x, w))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, w, _, *ctx.arguments = inputs
    ctx.save_for_backward(x, w)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wants_x, wants_w, wants_bias, *_ = ctx.needs_input_grad
    return (
        gradient("bwd_data", *ctx.saved_tensors, grad, *ctx.arguments) if wants_x else None,
        gradient("bwd_weights", *ctx.saved_tensors, grad, *ctx.arguments) if wants_w else None,
        bias_gradient(grad) if wants_bias else None,
        *[None] * len(ctx.arguments),
    )


_library.impl("convolution", _convolution, "CompositeExplicitAutograd")
_library.impl("gradient", _gradient, "CompositeExplicitAutograd")
torch.library.register_fake(convolution, _fake_convolution, lib=_library)
torch.library.register_fake(gradient, _fake_gradient, lib=_library)
torch.library.register_autograd(convolution, _backward, setup_context=_save, lib=_library)
