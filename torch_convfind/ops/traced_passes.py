"""The streaming passes as custom operators. A `Tail` travels as text, and its sizes with the tensors."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..algorithms.passes import batchnorm
from ..algorithms.passes.tail import Norm, Pool, Slope, Tail
from ..core.epilogue import Op
from ..core.problem import DTYPE_NAMES, Operand
from ..core.view import View
from . import eligibility
from .copies import laid_out
from .library import define
from .tail import Passes

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


def _text(tail: Tail) -> str:
    norm = tail.norm and (tail.norm.eps, DTYPE_NAMES[tail.norm.dtype], tail.norm.training, tail.norm.momentum)
    dtypes = DTYPE_NAMES[tail.dtype], DTYPE_NAMES[tail.out_dtype]
    fields = (tail.view.is_channels_last, dtypes, sorted(tail.operands), tail.activation, norm, tail.pool, tail.slope)
    return json.dumps(fields)


def _tail(text: str, shape: Sequence[int]) -> Tail:
    channels_last, (dtype, out_dtype), operands, (kind, args), norm, pool, slope = json.loads(text)
    return Tail(
        View.dense(shape, channels_last),
        _DTYPES[dtype],
        _DTYPES[out_dtype],
        frozenset(operands),
        Op(kind, tuple(args)),
        norm and Norm(norm[0], _DTYPES[norm[1]], *norm[2:]),
        pool and Pool(*pool),
        None if slope is None else Slope(slope),
    )


@functools.lru_cache(maxsize=4096)
def _passes(text: str, shape: tuple[int, ...], device: torch.device) -> Passes:
    return Passes(_tail(text, shape), device)


def _allocated(operands: dict[str, Operand], like: Tensor) -> list[Tensor]:
    return [like.new_empty_strided(*view, dtype=dtype) for view, dtype in operands.values()]


def _four(tensors: list[Tensor]) -> tuple[Tensor, ...]:
    """An operator that changes an argument can be made functional only if it returns a fixed number of tensors."""
    return *tensors, *[tensors[0].new_empty(0) for _ in range(4 - len(tensors))]


def _forward(text: str, inputs: list[Any], mean: Any, variance: Any, batches: Any) -> tuple[Tensor, ...]:
    x, residual, factors, bias, gamma, beta, given_mean, given_variance, statistics = inputs
    passes = _passes(text, tuple(x.shape), x.device)
    x, residual = (one if one is None else laid_out(one, passes.tail.view) for one in (x, residual))
    if mean is None:
        mean, variance = given_mean, given_variance
    return _four(passes.forward(x, residual, factors, bias, gamma, beta, mean, variance, statistics, batches))


def _fake_forward(text: str, inputs: list[Any], *_: Any) -> tuple[Tensor, ...]:
    x = inputs[0]
    return _four(_allocated(batchnorm.forward_outputs(_tail(text, x.shape), eligibility.target(x.device)[0]), x))


def _backward(text: str, shape: list[int], parameters: bool, inputs: list[Any]) -> list[Tensor]:
    grad, *saved = inputs
    passes = _passes(text, tuple(shape), grad.device)
    return passes.written_backward(parameters, laid_out(grad, passes.tail.output_view), *saved)


def _fake_backward(text: str, shape: list[int], parameters: bool, inputs: list[Any]) -> list[Tensor]:
    return _allocated(batchnorm.backward_outputs(_tail(text, shape), parameters), inputs[0])


_tail_forward = define(
    "tail(str tail, Tensor?[] inputs, Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? batches)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _forward,
    _fake_forward,
)
_tail_backward = define(
    "tail_backward(str tail, SymInt[] shape, bool parameters, Tensor?[] inputs) -> Tensor[]", _backward, _fake_backward
)


class TracedPasses(Passes):
    """The same passes, run through the operators."""

    def __init__(self, tail: Tail, device: torch.device) -> None:
        # How many elements share a byte of the mask would depend on the image's size.
        planar = not tail.view.is_channels_last or tail.channels == 1
        self.tail = replace(tail, slope=Slope.FROM_INPUTS) if tail.slope is Slope.FROM_MASK and planar else tail
        self._text, self._device = _text(self.tail), device

    def forward(self, *inputs: Any) -> list[Tensor]:
        inputs += (None,) * (len(batchnorm.FORWARD_INPUTS) - len(inputs))
        *first, mean, variance, statistics, batches = inputs
        read, updated = ((None, None), (mean, variance)) if self.tail.training else ((mean, variance), (None, None))
        written = _tail_forward(self._text, [*first, *read, statistics], *updated, batches)
        return list(written[: len(batchnorm.forward_outputs(self.tail, eligibility.target(self._device)[0]))])

    def backward(self, parameters: bool, grad: Tensor, *saved: Any) -> tuple[Tensor, Tensor, Any, Any]:
        names = list(batchnorm.backward_outputs(self.tail, parameters))
        written = _tail_backward(self._text, self.tail.view.shape, parameters, [grad, *saved]) if names else []
        found = dict(zip(names, written, strict=True))
        g = found.get("g", grad)
        return found.get("grad_x", g), g, found.get("grad_gamma"), found.get("grad_beta")
