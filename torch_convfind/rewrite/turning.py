"""Keeps an NCHW model channels-last inside, where nothing can tell.

A value that stock would have contiguous travels between sites, and between fused blocks, in a `Turned` box. Any call
that is not known to be blind to layout gets it back with stock's strides.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..core.problem import tf32_allowed
from ..core.view import View
from ..ops import deferral
from ..ops.copies import dense_view, relaid
from ..ops.eligibility import is_ordinary, lacks_passes
from ..ops.tracers import constant
from . import known
from .graph import Kind, Node, leaves, mapped

_BLIND = {
    *known.ACTIVATIONS,
    *known.ADDS,
    *known.ADDS_IN_PLACE,
    *(operator.mul, operator.imul, torch.mul, known.Method("mul"), torch.mean, known.Method("mean"), torch.cat),
    *(F.max_pool2d, F.adaptive_avg_pool2d, known.Method("size"), known.Method("dim")),
}


class Turned:
    """Every alias of the tensor shares this box, so that all see the same copy once it is restored."""

    __slots__ = ("is_restored", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.is_restored = tensor, False


def restored(value: Any) -> Any:
    """`value` as stock would have it."""
    if type(value) is not Turned:
        return value
    if not value.is_restored:
        settle(value)
        value.tensor, value.is_restored = relaid(value.tensor, channels_last=False), True
    return value.tensor


def settle(value: Any) -> None:
    """Makes sure that a site's result, boxed or not, has been written."""
    if not torch.compiler.is_dynamo_compiling():
        deferral.settle(_tensor(value))


def turned(value: Any) -> Any:
    """The channels-last tensor of a value that is `plainly_contiguous`."""
    return value if value is None else relaid(_tensor(value), channels_last=True)


def _tensor(value: Any) -> Any:
    return value.tensor if type(value) is Turned else value


def is_turned(value: Any) -> bool:
    return type(value) is Turned and not value.is_restored


def has_contiguous_strides(tensor: Tensor) -> bool:
    dense = View.dense if torch.compiler.is_dynamo_compiling() else dense_view
    return tensor.stride() == dense(tensor.shape, False).strides


def plainly_contiguous(value: Any) -> bool:
    """Whether stock has this as a 4-D tensor with strides that suggest no other layout."""
    if is_turned(value):
        return True
    tensor = _tensor(value)
    if not (is_ordinary(tensor) and tensor.layout is torch.strided and not tensor.is_nested):
        return False
    return tensor.is_contiguous() and tensor.dim() == 4 and has_contiguous_strides(tensor)


def pays(x: Tensor) -> bool:
    """Whether convolutions of `x` run on tensor cores, whose kernels are channels-last."""
    return x.is_cuda and _on_tensor_cores(x.device, x.dtype, torch.is_autocast_enabled("cuda"))


@constant
def _on_tensor_cores(device: torch.device, dtype: torch.dtype, autocast: bool) -> bool:
    narrow = dtype.itemsize == 2 or (dtype is torch.float32 and (autocast or tf32_allowed()))
    return narrow and not lacks_passes(device)


def may_turn(value: Any) -> bool:
    return is_turned(value) or (plainly_contiguous(value) and pays(_tensor(value)))


def is_blind(node: Node) -> bool:
    """Whether the call's values, random draws included, are the same in either layout."""
    if node.kind is not Kind.FUNCTION or "out" in node.kwargs or node.kwargs.get("return_indices"):
        return node.kind is Kind.DROP
    if node.target is getattr:
        return node.args[1] in ("shape", "ndim", "dtype", "device")
    if node.target is F.avg_pool2d:
        return (node.args[3] if len(node.args) > 3 else node.kwargs.get("padding", 0)) == 0
    return node.target in _BLIND


def call(function: Callable[..., Any], args: Any, kwargs: Any, blind: bool) -> Any:
    """Calls `function` on arguments that may hold boxes."""
    boxes = list(leaves((args, kwargs), Turned))
    if not boxes:
        return function(*args, **kwargs)
    given: list[Any] = []
    mapped((args, kwargs), given.append)
    others = [value for value in given if isinstance(value, Tensor)]
    blind = blind and any(map(is_turned, boxes)) and all(map(plainly_contiguous, [*boxes, *others]))
    result = function(*mapped(args, _tensor if blind else restored), **mapped(kwargs, _tensor if blind else restored))
    if not blind or not isinstance(result, Tensor) or any(result is other for other in others):
        return result
    in_place = next((box for box in boxes if box.tensor is result), None)
    return in_place or (Turned(result) if result.dim() == 4 else result.contiguous())
