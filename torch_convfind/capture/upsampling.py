"""Folds a nearest-neighbour doubling into the 3x3 convolution after it, which saves five products in nine.

Two neighbouring taps then read the same pixel. With those added, the pair is one transposed 4x4 convolution.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch._prims_common import suggest_memory_format

from ..core.problem import Geometry
from ..graph.operators import Conv
from . import idioms
from .calls import Named, arguments, example, name_of, recognise

_SAME = Conv(Geometry((1, 1), (1, 1), (1, 1), False, (0, 0), 1))
_DOUBLING = Geometry((2, 2), (1, 1), (1, 1), True, (0, 0), 1)


def folded_filter(weight: Tensor) -> Tensor:
    """In the weight's layout, which decides the output's."""
    wide = F.pad(weight.flip(2, 3).to(torch.promote_types(weight.dtype, torch.float32)), (1, 1, 1, 1))
    wide = wide[..., 1:] + wide[..., :-1]
    wide = (wide[:, :, 1:] + wide[:, :, :-1]).transpose(0, 1)
    return torch.empty_like(wide, dtype=weight.dtype, memory_format=suggest_memory_format(weight)).copy_(wide)


def _doubled(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    return F.conv_transpose2d(x, w, bias, 2, 1)


def pays(image: Tensor, weight: Tensor) -> bool:
    """The filter is folded on every call, by several of torch's kernels. A small image does not earn that back."""
    pixels = image.numel() // image.shape[1]
    return pixels >= 4096 and (not image.is_cuda or pixels * weight.shape[0] * weight.shape[1] >= 1 << 29)


def fold(node: fx.Node) -> None:
    reader = idioms.only_reader(node, "conv2d") if name_of(node) == "interpolate" else None
    call = reader and recognise(reader)
    if not (reader and call and call.op == _SAME):
        return
    unused = dict.fromkeys(("align_corners", "recompute_scale_factor", "antialias"))
    given = arguments(node, size=None, scale_factor=None, mode="nearest", **unused)
    image, weight, bias = call.operands
    if not (given and given.mode in ("nearest", "nearest-exact") and given.scale_factor in (None, 2, (2, 2), [2, 2])):
        return
    if 1 in (*example(node.args[0]).shape[1:], example(reader).shape[1]):  # its layout would be in doubt
        return
    doubled = tuple(2 * size for size in example(node.args[0]).shape[2:])
    is_doubled = image is node and example(node).shape[2:] == doubled
    if is_doubled and example(weight).shape[2:] == (3, 3) and pays(example(node.args[0]), example(weight)):
        with node.graph.inserting_before(reader), (fake := example(weight)).fake_mode:
            folded = node.graph.call_function(Named("folded_filter", folded_filter, pure=True), (weight,))
            folded.meta = reader.meta | {"example_value": folded_filter(fake)}
        idioms.replace(reader, Named("conv", _doubled, Conv(_DOUBLING)), node.args[0], folded, bias)
        node.graph.erase_node(node)
