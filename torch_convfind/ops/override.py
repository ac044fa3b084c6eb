"""`enable()`: takes over `aten::convolution` and its backward for the whole process, below autograd and autocast."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from ..core.epilogue import BIAS
from ..dispatch.cache import choose
from ..dispatch.scope import state
from ..runtime.executable import this_thread
from .arguments import geometry_of
from .directions import bias_gradient
from .tracers import only_inlined

_registrations: list[torch.library.Library] = []


@only_inlined
def _convolution(stock: Any, keys: Any, x: Tensor, w: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    if not this_thread.in_solver and (geometry := geometry_of(max(1, w.dim() - 2), *arguments)):
        inputs, epilogue = ((x, w), ()) if bias is None else ((x, w, bias), (BIAS,))
        if choice := choose("fwd", geometry, epilogue, inputs, None, state.scope):
            return choice.run(*inputs)[0]
    return stock.call_boxed(keys, x, w, bias, *arguments)


@only_inlined
def _convolution_backward(stock: Any, keys: Any, y: Tensor, x: Tensor, w: Tensor, *arguments: Any) -> Any:
    _, *shape_arguments, (wants_x, wants_w, wants_bias) = arguments
    if not this_thread.in_solver and (geometry := geometry_of(max(1, w.dim() - 2), *shape_arguments)):
        data = choose("bwd_data", geometry, (), (w, y), x, state.scope) if wants_x else None
        weights = choose("bwd_weights", geometry, (), (x, y), w, state.scope) if wants_w else None
        choices = [choice for choice in (data, weights) if choice]
        if len(choices) == wants_x + wants_w and not all(choice.is_stock for choice in choices):
            grad_x, grad_w = data and data.run(w, y)[0], weights and weights.run(x, y)[0]
            return grad_x, grad_w, bias_gradient(y) if wants_bias else None
        for choice in choices:
            choice.count()
    return stock.call_boxed(keys, y, x, w, *arguments)


def _register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, function in (("convolution", _convolution), ("convolution_backward", _convolution_backward)):
            for key in ("CPU", "CUDA"):
                stock = torch.library.get_kernel(f"aten::{name}", key)
                library.impl(name, functools.partial(function, stock), key, with_keyset=True)
    return library


class enable:
    """Sends every convolution of this process through the Find cache, until `disable()`.

    As `with enable():`, it puts back the earlier state when the block ends.
    """

    def __init__(self) -> None:
        self._was_enabled = bool(_registrations)
        if not _registrations:
            _registrations.append(_register())
            state.is_overridden = True
            state.generation += 1  # a shortcut would now reach the dispatcher twice

    def __enter__(self) -> None:
        enable()

    def __exit__(self, *_: object) -> None:
        if self._was_enabled:
            enable()
        else:
            disable()


def disable() -> None:
    """Undoes `enable()`. Patched models stay patched."""
    while _registrations:
        _registrations.pop()._destroy()
        state.generation += 1  # shortcuts may be taken again
    state.is_overridden = False
