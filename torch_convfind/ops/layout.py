"""Changes an image's layout as an autograd node, whose gradient goes back in the first layout."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..core.problem import VECTOR_BYTES
from ..core.view import View
from ..graph import hardware
from ..graph.shuffling import MOST_PIXELS, Shuffle
from ..graph.steps import Steps, Value
from .directions import bare_apply
from .eligibility import is_ordinary, is_readable
from .single import OnOneImage
from .tracers import only_inlined

Order: TypeAlias = tuple[int, ...]
"""Of a dense tensor's axes in memory, outermost first."""


def _inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


def view_in(shape: Sequence[int], layout: Order | bool) -> View:
    """A bool says whether it is channels-last or contiguous."""
    if isinstance(layout, bool):
        return View.dense(shape, layout)
    strides = View.dense([shape[axis] for axis in layout]).strides
    return View(tuple(shape), tuple(strides[place] for place in _inverse(layout)))


_view_in = functools.lru_cache(maxsize=4096)(view_in)


@only_inlined
def relaid(image: Tensor, channels_last: Order | bool, copy: bool = False) -> Tensor:
    """The values with exactly the strides of that layout, and with `copy` always in new memory."""
    is_ours = is_ordinary(image) and is_readable(image) and not hardware.lacks_passes(image.device)
    view = (_view_in if is_ours else view_in)(image.shape, channels_last)
    if not copy and image.stride() == view.strides:
        return image
    if is_ours:
        return _apply(image, channels_last)
    axes = tuple(range(image.dim()))
    order = {False: axes, True: (0, *axes[2:], 1)}[channels_last] if isinstance(channels_last, bool) else channels_last
    if order == axes:
        return image.clone(memory_format=torch.contiguous_format)
    if order == (0, *axes[2:], 1) and image.dim() > 3:
        return image.clone(memory_format=torch.channels_last if image.dim() == 4 else torch.channels_last_3d)
    return image.permute(order).clone(memory_format=torch.contiguous_format).permute(_inverse(order))


@only_inlined
def restrided(image: Tensor) -> Tensor:
    """After a reshape, a channels-last image may have any strides along its axes of size one. This view has ours."""
    if image.stride(1) != 1 or image.stride() == View.dense(image.shape, channels_last=True).strides:
        return image
    pixels = image.movedim(1, -1)
    return pixels.view(pixels.shape).movedim(-1, 1) if pixels.is_contiguous() else image


@only_inlined
def contiguous(tensor: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
    """With the usual strides along axes of size one too."""
    tensor = tensor.contiguous(memory_format=memory_format)
    return tensor.view(tensor.shape) if memory_format is torch.contiguous_format else restrided(tensor)


@only_inlined
def merged(tensor: Tensor, counts: Sequence[int]) -> Tensor:
    """A reshape that makes one axis of each `counts` neighbours. What it has to copy, it copies to channels-last."""
    first, second, *_ = ends = list(itertools.accumulate(counts))
    samples, channels, *space = (math.prod(tensor.shape[start:end]) for start, end in itertools.pairwise([0, *ends]))
    if set(counts[2:]) == {2} and (deep := _before_shuffling(tensor, samples, channels, second)) is not None:
        return shuffled(deep, tuple(tensor.shape[second + 1 :: 2]))
    pixels = tensor.permute(*range(first), *range(second, tensor.dim()), *range(first, second))
    return pixels.reshape(samples, *space, channels).movedim(-1, 1)


def _before_shuffling(tensor: Tensor, samples: int, channels: int, start: int) -> Tensor | None:
    """The channels-last image of which it is a view, if our pass can shuffle that. From `start`, axes are in pairs."""
    if not is_ordinary(tensor) or tensor.requires_grad or hardware.lacks_passes(tensor.device):
        return None
    sides, factors = tensor.shape[start::2], tensor.shape[start + 1 :: 2]
    is_whole = not (channels * tensor.itemsize % VECTOR_BYTES or tensor.data_ptr() % VECTOR_BYTES)
    if not (is_whole and 1 < math.prod(factors) <= MOST_PIXELS and 0 < samples * math.prod(sides) < 1 << 31):
        return None
    deep = View.dense((samples, channels * math.prod(factors), *sides), channels_last=True)
    inner = View.dense((channels, *factors)).strides
    pairs = (stride for pair in zip(deep.strides[2:], inner[1:], strict=True) for stride in pair)
    wanted = View((samples, channels, *tensor.shape[start:]), (deep.strides[0], inner[0], *pairs))
    # Axes of size one may stand anywhere before `start`.
    views = (tensor.shape, tensor.stride()), wanted
    found, expected = ([pair for pair in zip(*view, strict=True) if pair[0] != 1] for view in views)
    is_served = found == expected and hardware.target(tensor.device).type == "cuda"
    return image if is_served and is_readable(image := tensor.as_strided(*deep)) else None


@OnOneImage
def shuffled(steps: Steps, image: Value, factors: Any) -> Value:
    return steps.add(Shuffle(image.operand, factors), deep=image)["wide"]


@OnOneImage
def copy_in(steps: Steps, image: Value, layout: Any) -> Value:
    return steps.copy(image, view_in(image.view.shape, layout), image.dtype)


class _Relaid(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, image: Tensor, layout: Order | bool) -> Tensor:
        ctx.channels_last = image.stride(1) < min(image.stride()[2:])
        return copy_in(image, layout)

    @staticmethod
    @only_inlined
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return relaid(grad, ctx.channels_last), None


_apply = bare_apply(_Relaid)
