"""Which tensors may be handed to a kernel as raw memory."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from ..dispatch.cache import PRECISION, SETTINGS
from ..runtime.executable import signature, signer

_PLAIN = (Tensor, torch.nn.Parameter)
_dispatch_modes, _tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
_transforming = torch._C._are_functorch_transforms_active
saving_hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks


def has_function_mode() -> bool:
    """Whether a `TorchFunctionMode` is to see each call. That of `torch.set_default_device` changes none of ours."""
    return any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack())


def is_ordinary(*tensors: object) -> bool:
    """False for subclasses, and under transforms, modes and tracers: all of those know only the aten operator."""
    for tensor in tensors:
        if type(tensor) not in _PLAIN:
            return False
    if torch._C._len_torch_function_stack() and has_function_mode():
        return False
    if torch.compiler.is_dynamo_compiling():
        # An exported program gets the standard operators. In torch 2.11, `is_exporting()` traces to True here too.
        return not (torch.compiler._is_exporting_flag or _transforming()) and all(map(_has_solvers, tensors))
    return not (_dispatch_modes() or _transforming() or forward_ad._current_level >= 0 or _tracing())


whole_call = signer(
    [
        *SETTINGS,
        *((ask, (), 0) for ask in (_dispatch_modes, _transforming, _tracing, torch.is_grad_enabled)),
        (getattr, (forward_ad, "_current_level"), 0),
        (torch._C._is_torch_function_mode_enabled, (), 1),
        (has_function_mode, (), 0),
        (torch._C._is_any_autocast_enabled, (), 4),
        *((torch.is_autocast_enabled, (kind,), 0) for kind in ("cuda", "cpu")),
        *((torch.get_autocast_dtype, (kind,), 0) for kind in ("cuda", "cpu")),
    ],
    PRECISION,
    _PLAIN,
)
"""Of tensors and integer arguments: their `call_signature`, and all that `is_ordinary`, autograd and autocast look at.

What was worked out for one call holds for any other with the same bytes. None stands for a call that has no such key.
"""


def _has_solvers(tensor: Any) -> bool:
    return tensor.device.type in ("cpu", "cuda")


def is_plain_backward(grad: Tensor) -> bool:
    """False if this backward is itself differentiated, vectorised or traced."""
    return not torch.is_grad_enabled() and is_ordinary(grad) and torch._C._has_storage(grad)


def is_readable(*tensors: Tensor) -> bool:
    """False if a tensor has no memory, as a zero tensor, or its memory holds the values negated."""
    return signature(*tensors) is not None and not any(map(Tensor.is_neg, tensors))


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
