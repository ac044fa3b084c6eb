"""Upsampling as an operator. Nearest-neighbour doubling can also be folded into the 3x3 convolution after it.

Folding a doubling saves five products in nine. Two neighbouring taps then read the same pixel, and with those added the
pair is one transposed 4x4 convolution.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch._prims_common import suggest_memory_format

from ..core.problem import Geometry
from ..graph import hardware
from ..graph.operators import LINEAR_MODES, Conv, Upsample
from . import aliases, idioms, strides
from .calls import Named, arguments, example, name_of, recognise

_SAME = Conv(Geometry((1, 1), (1, 1), (1, 1), False, (0, 0), 1))
_DOUBLING = Geometry((2, 2), (1, 1), (1, 1), True, (0, 0), 1)


def folded_filter(weight: Tensor) -> Tensor:
    """In the weight's layout, which decides the output's."""
    # The pool sums in fp32. With padding, torch's channels-last backward is wrong on the GPU.
    sums = F.avg_pool2d(weight.flip(2, 3).contiguous(), 2, 1, 1, divisor_override=1)
    return sums.transpose(0, 1).clone(memory_format=suggest_memory_format(weight))


def _doubled(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    return F.conv_transpose2d(x, w, bias, 2, 1)


def pays(image: Tensor, weight: Tensor) -> bool:
    """The filter is folded on every call, by several of torch's kernels. A small image does not earn that back."""
    pixels = image.numel() // image.shape[1]
    return pixels >= 4096 and (not image.is_cuda or pixels * weight.shape[0] * weight.shape[1] >= 1 << 29)


def _given(node: Any) -> Any:
    """The arguments of an `interpolate`."""
    unset = dict.fromkeys(("align_corners", "recompute_scale_factor", "antialias"))
    return name_of(node) == "interpolate" and arguments(node, size=None, scale_factor=None, mode="nearest", **unset)


def nearest_repeats(node: Any) -> tuple[int, ...] | None:
    """How often an `interpolate` repeats each position along each axis."""
    return _factors(node, given) if (given := _given(node)) and given.mode in ("nearest", "nearest-exact") else None


def _linear(node: fx.Node) -> Upsample | None:
    """Only the GPU has a pass for it."""
    if not ((given := _given(node)) and given.mode in LINEAR_MODES and not given.antialias):
        return None
    is_served = hardware.target(example(node).device).type == "cuda" and example(node).is_floating_point()
    return Upsample(factors, bool(given.align_corners)) if is_served and (factors := _factors(node, given)) else None


def _factors(node: Any, given: Any) -> tuple[int, ...] | None:
    """If they are powers of two, for which torch's arithmetic is exact."""
    pairs = zip(example(node.args[0]).shape[2:], example(node).shape[2:], strict=True)
    factors = given.scale_factor if isinstance(given.scale_factor, list | tuple) else [given.scale_factor] * 3
    repeats = [
        next((k for k in (1, 2, 4, 8, 16) if example(factor) in (None, k) and new == k * old), 0)
        for (old, new), factor in zip(pairs, factors, strict=False)
    ]
    return tuple(repeats) if all(repeats) else None


def drop_casts(node: fx.Node) -> None:
    """Libraries widen an image to repeat its pixels, which old versions of torch could not do in bf16."""
    repeated: Any = aliases.cast_source(node)
    wide: Any = repeated.args[0] if nearest_repeats(repeated) and len(repeated.users) == 1 else None
    x = aliases.cast_source(wide)
    if x is None or example(x).dtype is not example(node).dtype or not aliases.is_undisturbed(wide, repeated, x):
        return
    if torch.promote_types(example(x).dtype, example(wide).dtype) is example(wide).dtype:
        repeated.replace_input_with(wide, x)
        repeated.meta["example_value"] = strides.in_stock(node)
        node.replace_all_uses_with(repeated)
        aliases.prune([node, wide])


def fold(node: fx.Node) -> None:
    reader = idioms.only_reader(node, "conv2d") if name_of(node) == "interpolate" else None
    call = reader and recognise(reader)
    if not (reader and call and call.op == _SAME):
        return
    image, weight, bias = call.operands
    if 1 in (*example(node.args[0]).shape[1:], example(reader).shape[1]):  # its layout would be in doubt
        return
    is_doubled = image is node and nearest_repeats(node) == (2, 2)
    if is_doubled and example(weight).shape[2:] == (3, 3) and pays(example(node.args[0]), example(weight)):
        with node.graph.inserting_before(reader), (fake := example(weight)).fake_mode:
            folded = node.graph.call_function(Named("folded_filter", folded_filter, pure=True), (weight,))
            folded.meta = reader.meta | {"example_value": folded_filter(fake)}
        idioms.replace(reader, Named("conv", _doubled, Conv(_DOUBLING)), node.args[0], folded, bias)
        node.graph.erase_node(node)


def _is_convolved(node: fx.Node, dtype: torch.dtype) -> bool:
    """Whether only convolutions in this type read it."""
    calls = [(user, recognise(user)) for user in node.users]
    return all(
        call and isinstance(call.op, Conv) and node not in call.operands[1:] and example(user).dtype is dtype
        for user, call in calls
    )


def _narrow(node: fx.Node, dtype: torch.dtype) -> None:
    with (fake := strides.in_stock(node)).fake_mode:
        node.meta["example_value"] = torch.empty_like(fake, dtype=dtype, requires_grad=fake.requires_grad)


def _is_cast_back(node: fx.Node, dtype: torch.dtype) -> bool:
    """If it only goes to convolutions, perhaps through a `cat`, then its fakes are given that type."""
    cat = idioms.only_reader(node, "cat", "concat")
    parts: Any = cat.args[0] if cat and cat.args else [node]
    if not _is_convolved(cat or node, dtype) or any(
        example(one).dtype is not dtype for one in parts if one is not node
    ):
        return False
    for widened in (node, cat) if cat else (node,):
        _narrow(widened, dtype)
    return True


def as_operator(node: fx.Node) -> None:
    """Autocast widens the result, which is left out where nothing would notice."""
    op, x = Upsample(repeats) if (repeats := nearest_repeats(node)) else _linear(node), next(iter(node.args), None)
    if not (op and x is not None and example(x).is_floating_point()):
        return
    dtype, is_linear = example(x).dtype, op.align_corners is not None
    if example(node).dtype is dtype:
        if not (is_linear or all(recognise(user) for user in node.users)):
            return
    elif not _is_cast_back(node, dtype):
        if not (is_linear and example(node).dtype is torch.float32):
            return
        op = replace(op, widens=True)
    idioms.replace(node, Named("upsample", op.reference, op), x)
