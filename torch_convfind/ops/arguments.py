"""Brings the arguments of torch.nn.functional's convolutions into one form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.bounded import BoundedDict
from ..core.problem import Geometry
from ..runtime.executable import signer

Ints = int | Sequence[int]


def _per_axis(value: Any, rank: int) -> tuple[int, ...] | None:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, rank) or any(type(one) is not int or one >= 1 << 62 for one in values):
        return None
    return values * (rank // len(values))


def _geometry(rank: int, transposed: bool, groups: Any, *lists: Any) -> Geometry | None:
    stride, padding, dilation, output_padding = (_per_axis(value, rank) for value in lists)
    if stride and padding and dilation and output_padding and type(groups) is int:
        return Geometry(stride, padding, dilation, transposed, output_padding, groups)
    return None


_exactly = signer([], None, [Tensor])  # as a key, (1.0, 1.0) would equal (1, 1), and a list could not be one
_geometries: BoundedDict[bytes, Geometry | None] = BoundedDict(1024)


def geometry_of(
    rank: int, stride: Any, padding: Any, dilation: Any, transposed: bool, output_padding: Any, groups: Any
) -> Geometry | None:
    """None unless the arguments are plain integers, one or one an axis. Their values are not judged here."""
    lists = stride, padding, dilation, output_padding
    if torch.compiler.is_dynamo_compiling() or not (key := _exactly(rank, int(transposed), groups, *lists)):
        return _geometry(rank, transposed, groups, *lists)
    if (geometry := _geometries.get(key)) is None:
        geometry = _geometries[key] = _geometry(rank, transposed, groups, *lists)
    return geometry


def with_named_padding(
    input: Tensor, weight: Tensor, padding: str, geometry: Geometry
) -> tuple[Tensor, Geometry | None]:
    """Resolves "valid" and "same". An even filter's extra row goes after the image, by copying it, as in stock."""
    if padding == "valid":
        return input, geometry
    totals = [dilation * (taps - 1) for dilation, taps in zip(geometry.dilation, weight.shape[2:], strict=True)]
    if padding != "same" or any(stride != 1 for stride in geometry.stride) or min(totals) < 0:
        return input, None
    if any(total % 2 for total in totals):
        input = torch.constant_pad_nd(input, [side for total in reversed(totals) for side in (0, total % 2)])
    stride, _, dilation, transposed, output_padding, groups = geometry
    return input, Geometry(stride, tuple(total // 2 for total in totals), dilation, transposed, output_padding, groups)


def autocast(*tensors: Tensor) -> Sequence[Tensor]:
    """The casts that autocast would give a convolution's operands."""
    if not torch._C._is_any_autocast_enabled():
        return tensors
    first = tensors[0]
    device = "cuda" if first.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device) or first.device.type != device:
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return [t.to(dtype) if t.dtype not in (dtype, torch.float64) and t.is_floating_point() else t for t in tensors]
