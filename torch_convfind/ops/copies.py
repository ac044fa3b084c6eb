"""Copies into another layout or type, by our own kernels where those are faster than torch's."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ..algorithms.passes import turn_filters
from ..algorithms.passes.pointwise import pointwise
from ..algorithms.passes.tail import Tail
from ..algorithms.passes.transpose import transpose
from ..algorithms.passes.walk import MOST_ROWS
from ..core.problem import DTYPE_NAMES, VECTOR_BYTES, Operand
from ..core.view import View
from ..runtime.executable import Executable
from . import eligibility
from .tracers import only_inlined

dense_view = functools.lru_cache(maxsize=4096)(View.dense)


def has_layout(tensor: Tensor, view: View) -> bool:
    strides = tensor.stride()
    return strides == view.strides or View(view.shape, strides).significant_strides == view.significant_strides


def _is_addressable(tensor: Tensor) -> bool:
    return tensor.data_ptr() % VECTOR_BYTES == 0 and not tensor.is_neg()


def laid_out(tensor: Tensor, view: View) -> Tensor:
    """`tensor`, or a copy of it without history, with this dense layout and aligned for vectors."""
    if _is_addressable(tensor):
        if has_layout(tensor, view):
            return tensor
        if executable := _transposition(View(view.shape, tensor.stride()), view, tensor.dtype, tensor.device):
            return executable.run(tensor)[0]
    return tensor.new_empty_strided(*view).copy_(tensor.detach())


@functools.lru_cache(maxsize=1024)
def _transposition(source: View, result: View, dtype: torch.dtype, device: torch.device) -> Executable | None:
    if not (_has_kernels(device) and dtype in DTYPE_NAMES and 3 <= len(result.shape) <= 5 and result.numel):
        return None
    if result.is_channels_last:
        plan = transpose(dtype, "source", source, "result", to_dense=True)
    elif source.is_channels_last:
        plan = transpose(dtype, "result", result, "source", to_dense=False)
    else:
        return None
    label, gpu = f"a transposition of {list(result.shape)}", eligibility.target(device)[1]
    return Executable(plan, ["source"], {"result": Operand(result, dtype)}, device, label, gpu)


def _has_kernels(device: torch.device) -> bool:
    return not eligibility.lacks_passes(device) and eligibility.target(device)[0].type == "cuda"


def relaid(tensor: Tensor, channels_last: bool) -> Tensor:
    """The values with exactly the strides of that layout. Their gradient goes back in the other one."""
    compiling = torch.compiler.is_dynamo_compiling()
    view = (View.dense if compiling else dense_view)(tensor.shape, channels_last)
    if tensor.stride() == view.strides:
        return tensor
    if compiling or not (eligibility.is_ordinary(tensor) and torch._C._has_storage(tensor)):
        return tensor.clone(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
    return _Relaid.apply(tensor, view, channels_last)


class _Relaid(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, view: View, channels_last: bool) -> Tensor:
        ctx.channels_last = channels_last
        return tensor.new_empty_strided(*view).copy_(tensor) if has_layout(tensor, view) else laid_out(tensor, view)

    @staticmethod
    @only_inlined
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return relaid(grad, not ctx.channels_last), None, None


class WeightCopy:
    """A weight in the type and layout in which a convolution takes it, made anew on each call and outside autograd.

    The fused operators own this step: as an autograd node of its own it would cost more host time than they do.
    """

    def __init__(self, w: Tensor, dtype: torch.dtype, channels_last: bool) -> None:
        own = View(tuple(w.shape), torch.empty_like(w, device="meta").stride())
        self._own, self._own_dtype, self._dtype = own, w.dtype, dtype
        self._view = View.dense(w.shape, channels_last=True) if channels_last else own
        self._is_needed = dtype is not w.dtype or (channels_last and not has_layout(w, self._view))
        self._there, self._back = None, None
        if not (self._is_needed and has_layout(w, own) and _has_kernels(w.device)):
            return
        if has_layout(w, self._view):
            if w.dtype is torch.float32 and dtype.itemsize == 2 and 0 < w.numel() <= MOST_ROWS:
                self._there = _cast(self._view, w.dtype, dtype, w.device)
                self._back = _cast(own, dtype, w.dtype, w.device)
        elif own.is_contiguous and turn_filters.applies(w.shape, w.dtype, dtype):
            self._there, self._back = _turn(self._view, w.dtype, dtype, w.device), _turn(own, dtype, w.dtype, w.device)

    def of(self, w: Tensor) -> Tensor:
        if self._there and _is_addressable(w):
            return self._there.run(w)[0]
        return w.new_empty_strided(*self._view, dtype=self._dtype).copy_(w.detach()) if self._is_needed else w

    def gradient(self, grad: Tensor) -> Tensor:
        """The weight's gradient, from that of its copy."""
        if self._back and has_layout(grad, self._view) and _is_addressable(grad):
            return self._back.run(grad)[0]
        return grad.new_empty_strided(*self._own, dtype=self._own_dtype).copy_(grad) if self._is_needed else grad

    def with_history(self, copy: Tensor, w: Tensor) -> Tensor:
        """The copy as a function of the weight, for a backward that is itself differentiated."""
        with torch.enable_grad():
            return copy + (w - w.detach()).to(self._dtype) if self._is_needed else copy


@functools.lru_cache(maxsize=1024)
def _cast(view: View, source: torch.dtype, result: torch.dtype, device: torch.device) -> Executable:
    description, gpu = eligibility.target(device)
    plan, _ = pointwise(Tail(View.dense((1, 1, view.numel)), source, result), description)
    return Executable(plan, ["x"], {"out": Operand(view, result)}, device, f"a cast of {list(view.shape)}", gpu)


@functools.lru_cache(maxsize=1024)
def _turn(view: View, source: torch.dtype, result: torch.dtype, device: torch.device) -> Executable:
    plan, label = turn_filters.turn_filters(view.shape, source, result, view.is_channels_last), "a copy of a weight"
    return Executable(plan, ["source"], {"result": Operand(view, result)}, device, label, eligibility.target(device)[1])
