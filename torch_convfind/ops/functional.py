"""The convolutions of torch.nn.functional, and the fused one, through the Find cache.

Whatever is not plainly ours to compute goes to torch's own function, which runs it or raises as it always does.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..core.epilogue import ACTIVATIONS, BIAS, Op
from ..core.problem import Geometry
from ..dispatch.cache import Choice, choose, choose_narrowed, remember
from ..dispatch.scope import Scope, state
from . import fused, library
from .activations import Activation, parse_activation
from .arguments import Ints, autocast, geometry_of, with_named_padding
from .autograd import run
from .call import Unfit, autocast_dtype_for
from .eligibility import is_ordinary, whole_call
from .narrowing import Narrowing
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
    inputs: Sequence[Tensor] = (input, weight) if bias is None else (input, weight, bias)
    choice, unbatched = None, False
    if not (compiling := is_dynamo_compiling()):
        scope, kind = state.scope, -rank if transposed else rank
        key = whole_call(input, weight, bias, kind, stride, padding, dilation, groups, output_padding)
        choice = scope.choices.get(key)

    if choice is None:
        if not is_ordinary(*inputs):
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
        if compiling:
            x, weight, *rest = autocast(x, *inputs[1:])
            y = library.convolution(x, weight, rest[0] if rest else None, *geometry)
            return y.squeeze(0) if unbatched else y
        given, (choice, inputs) = inputs, _choose(geometry, (x, *inputs[1:]), scope)
        if choice is None:
            return None
        if key and not choice.interim and all(map(operator.is_, inputs, given)):
            remember(choice, scope, key, x.device)

    if (output := choice.shortcut and choice.shortcut.convolve(scope, *inputs)) is None:
        output = run(choice, scope, inputs)
    return output.squeeze(0) if unbatched else output


def _choose(geometry: Geometry, inputs: Sequence[Tensor], scope: Scope) -> tuple[Choice | None, Sequence[Tensor]]:
    """The forward choice, and the inputs with those of autocast's casts that it does not make itself."""
    x, dtype = inputs[0], autocast_dtype_for(inputs[0])
    epilogue = (BIAS,) if len(inputs) == 3 else ()
    if dtype and inputs[1].dtype is inputs[-1].dtype is torch.float32 and dtype.itemsize == 2:
        if x.dtype is not dtype:
            inputs = (*autocast(x), *inputs[1:])
            if inputs[0].dtype is not dtype:
                return None, inputs
        choice = choose_narrowed(geometry, epilogue, inputs, scope)
        if choice and not choice.narrowing:
            choice.narrowing = Narrowing(choice, inputs[1:])
    else:
        choice = choose("fwd", geometry, epilogue, inputs := autocast(*inputs) if dtype else inputs, None, scope)
    return choice, inputs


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


def conv_bias_act(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    activation: Activation = "relu",
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(conv(input, weight, bias) + residual)`, differentiable, in one to three dimensions.

    `activation` is a name such as "relu", "relu6", "gelu_tanh" or "identity", or the `torch.nn` module.
    """
    op, conv = parse_activation(activation), (weight, bias, stride, padding, dilation, groups)
    try:
        return fused.run(input, conv, None, residual, op)[0]
    except Unfit:
        pass
    return add_and_activate(convolution_for(weight)(input, *conv), residual, op)


def convolution_for(weight: Tensor) -> Any:
    rank = weight.dim() - 2 if isinstance(weight, Tensor) else 2
    return conv1d if rank == 1 else conv3d if rank == 3 else conv2d


def add_and_activate(value: Tensor, residual: Tensor | None, activation: Op) -> Tensor:
    """The end of a fused operator, by stock operators."""
    return ACTIVATIONS[activation.kind](value if residual is None else value + residual, *activation.args)
