"""Changes an image's layout as an autograd node, whose gradient goes back in the first layout."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ..core.view import View
from ..graph import hardware
from ..graph.lowering import loaded
from ..graph.steps import Copy, Value
from .directions import bare_apply
from .eligibility import is_ordinary, is_readable
from .tracers import only_inlined

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_dense = functools.lru_cache(maxsize=4096)(View.dense)


@only_inlined
def relaid(image: Tensor, channels_last: bool) -> Tensor:
    """The values with exactly the strides of that layout."""
    if not (is_ordinary(image) and is_readable(image)) or hardware.lacks_passes(image.device):
        if image.stride() == View.dense(image.shape, channels_last).strides:
            return image
        if channels_last and image.dim() == 3:
            return image.mT.contiguous().mT
        return image.clone(memory_format=_FORMATS[image.dim()] if channels_last else torch.contiguous_format)
    view = _dense(image.shape, channels_last)
    return image if image.stride() == view.strides else _apply(image, view)


class _Relaid(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, image: Tensor, view: View) -> Tensor:
        ctx.channels_last, source = image.stride(1) < image.stride(2), Value.of(image)
        copy = Copy(source.operand, source.operand._replace(view=view), source.aligned)
        executable = loaded(copy, image.device)
        return (executable.run if executable else copy.in_torch)(image)[0]

    @staticmethod
    @only_inlined
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return relaid(grad, ctx.channels_last), None


_apply = bare_apply(_Relaid)
