"""The convolutions of torch.nn.functional, through the Find cache.

Whatever is not plainly ours to compute goes to torch's own function, which runs it or raises as it always does.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..core.problem import Geometry
from ..dispatch.scope import Scope, state
from . import library, tracers
from .arguments import Ints, autocast, geometry_of, with_named_padding
from .convolution import at_new_size, layer_for, layers, remember
from .eligibility import is_ordinary, whole_call
from .tracers import only_inlined


@only_inlined
def try_convolve(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    output_padding: Any = 0,
    transposed: bool = False,
) -> Tensor | None:
    """The result, or None to leave the call to stock."""
    if not (compiling := is_dynamo_compiling()):
        kind = -rank if transposed else rank
        key = whole_call(input, weight, bias, kind, stride, padding, dilation, groups, output_padding)
        if key and (layer := layers.get(key) or at_new_size(key, input, weight)):
            return layer.run(state.scope, input, weight, bias)
    elif tracers.is_fusing():
        return None

    parameters = (weight,) if bias is None else (weight, bias)
    if not is_ordinary(input, *parameters):
        return None
    named = isinstance(padding, str) and not transposed
    geometry = geometry_of(rank, stride, 0 if named else padding, dilation, transposed, output_padding, groups)
    unbatched = (dimensions := input.dim()) == rank + 1
    if geometry is None or weight.dim() != rank + 2 or dimensions + unbatched != rank + 2:
        return None
    x = input.unsqueeze(0) if unbatched else input
    if named:
        x, geometry = with_named_padding(x, weight, padding, geometry)
        if geometry is None:
            return None
    (x,) = autocast(x)
    if compiling:
        weight, *rest = autocast(*parameters)
        output = library.convolution(x, weight, rest[0] if rest else None, *geometry)
    elif layer := layer_for(x, weight, bias, geometry):
        if key and x is input:
            remember(key, layer)
        output = layer.run(state.scope, x, weight, bias)
    else:
        return None
    return output.squeeze(0) if unbatched else output


def convolve(x: Tensor, w: Tensor, bias: Tensor | None, geometry: Geometry, scope: Scope | None = None) -> Tensor:
    """`torch.convolution`, through the Find cache if the operands allow it."""
    if is_ordinary(x, w, *[bias] * (bias is not None)):
        (x,) = autocast(x)
        if layer := layer_for(x, w, bias, geometry):
            return layer.run(scope or state.scope, x, w, bias)
    return by_stock(x, w, bias, geometry)


def by_stock(x: Tensor, w: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    stride, padding, dilation, transposed, output_padding, groups = geometry
    if transposed:
        stock = getattr(torch, f"conv_transpose{len(stride)}d")
        return stock(x, w, bias, stride, padding, output_padding, groups, dilation)
    return getattr(torch, f"conv{len(stride)}d")(x, w, bias, stride, padding, dilation, groups)


def padded(conv: Any, input: Tensor) -> tuple[Tensor, Any]:
    """The input with a module's padding applied unless that is zeros, and the padding left to the convolution."""
    if conv.padding_mode == "zeros":
        return input, conv.padding
    return F.pad(input, conv._reversed_padding_repeated_twice, mode=conv.padding_mode), 0


def _plain(rank: int) -> Any:
    stock = getattr(torch, f"conv{rank}d")

    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
    ) -> Tensor:
        output = try_convolve(rank, input, weight, bias, stride, padding, dilation, groups)
        return stock(input, weight, bias, stride, padding, dilation, groups) if output is None else output

    return _named_after(stock, conv)


def _transposed(rank: int) -> Any:
    stock = getattr(torch, f"conv_transpose{rank}d")

    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        dilation: Ints = 1,
    ) -> Tensor:
        output = try_convolve(rank, input, weight, bias, stride, padding, dilation, groups, output_padding, True)
        return (
            stock(input, weight, bias, stride, padding, output_padding, groups, dilation) if output is None else output
        )

    return _named_after(stock, conv)


def _named_after(stock: Any, function: Any) -> Any:
    function.__name__ = function.__qualname__ = stock.__name__
    function.__doc__ = f"`torch.nn.functional.{stock.__name__}`, by the fastest solver that Find knows."
    return function


conv1d, conv2d, conv3d = map(_plain, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed, (1, 2, 3))
