"""BatchNorm with its residual and activation, after a convolution or alone."""

from __future__ import annotations

from torch import Tensor

from . import fused
from .activations import Activation, parse_activation
from .arguments import Ints
from .call import Unfit
from .functional import add_and_activate, convolution_for
from .norm import BatchNorm


def conv_bn_act(
    input: Tensor,
    weight: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    bn_weight: Tensor | None = None,
    bn_bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
    activation: Activation = "relu",
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(batch_norm(conv(input, weight, bias)) + residual)`, differentiable, in one to three dimensions.

    The arguments from `running_mean` to `eps` are those of `torch.nn.functional.batch_norm`, and in training the
    running statistics are updated as it updates them.
    """
    op, conv = parse_activation(activation), (weight, bias, stride, padding, dilation, groups)
    norm = BatchNorm(running_mean, running_var, bn_weight, bn_bias, training, momentum, eps)
    try:
        return fused.run(input, conv, norm, residual, op)[0]
    except Unfit:
        pass
    return add_and_activate(norm.stock(convolution_for(weight)(input, *conv)), residual, op)


def bn_act(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation = "relu",
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(torch.nn.functional.batch_norm(...) + residual)`, differentiable."""
    op, norm = parse_activation(activation), BatchNorm(running_mean, running_var, weight, bias, training, momentum, eps)
    try:
        return fused.run(input, None, norm, residual, op)[0]
    except Unfit:
        pass
    return add_and_activate(norm.stock(input), residual, op)
