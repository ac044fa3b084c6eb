"""The fused functions. Each call is a small graph for the planner."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import SymInt, Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_map_only

from ..algorithms.passes.tail import IDENTITY
from ..core.epilogue import ACTIVATIONS, Op
from ..core.problem import Geometry
from ..graph import operators
from ..graph.operators import Graph, Node, Operator, averaged_batch_norm
from . import functional, tracers
from .activations import Activation, parse_activation
from .arguments import Ints, geometry_of, with_named_padding
from .compiled import CompiledRegion
from .eligibility import is_ordinary
from .tracers import only_inlined


class Convolution(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    stride: Ints
    padding: Ints | str
    dilation: Ints
    groups: int


class Norm(NamedTuple):
    """The arguments of `F.batch_norm`, and a module's counter of batches."""

    mean: Tensor | None
    variance: Tensor | None
    gamma: Tensor | None
    beta: Tensor | None
    training: bool
    momentum: float | None
    eps: float
    batches: Tensor | None = None

    @classmethod
    def of(cls, module: Any) -> Norm:
        tracks = module.track_running_stats or not module.training
        mean, variance = (module.running_mean, module.running_var) if tracks else (None, None)
        batches = module.num_batches_tracked if module.training and tracks else None
        momentum = module.momentum or 0.0 if batches is None else module.momentum
        training = module.training or (module.running_mean is None and module.running_var is None)
        return cls(mean, variance, module.weight, module.bias, training, momentum, module.eps, batches)

    def by_stock(self, x: Tensor) -> Tensor:
        if self.batches is not None and self.momentum is None:
            tracers.keep_in_graph("averaged_batch_norm")
            return averaged_batch_norm(x, *self[:4], self.batches, self.eps)
        if self.batches is not None:
            self.batches.add_(1)
        return F.batch_norm(x, *self[:7])  # type: ignore[arg-type]


@only_inlined
def run(x: Tensor, conv: Convolution | None, norm: Norm | None, residual: Any, activation: Op) -> Tensor:
    """`activation(norm(conv(x)) + residual)`. Stock takes whatever is unusual, invalid arguments included."""
    tensors = (x, *(conv[:2] if conv else (None,) * 2), *((*norm[:4], norm.batches) if norm else (None,) * 5), residual)
    numbers = norm is None or (isinstance(norm.eps, int | float) and isinstance(norm.momentum, int | float | None))
    is_given_to_planner = is_dynamo_compiling() and tracers.is_fusing()
    if numbers and not is_given_to_planner and is_ordinary(x, *[one for one in tensors if one is not None]):
        image, geometry = _resolved(x, conv) if conv else (x, None)
        if geometry or not conv:
            if is_dynamo_compiling():
                tracers.keep_in_graph("planned")
            settings = (bool(norm.training), norm.momentum, norm.eps) if norm else None
            return planned(geometry and tuple(geometry), settings, tuple(activation), image, *tensors[1:])
    if conv:
        rank = conv.weight.dim() - 2 if isinstance(conv.weight, Tensor) else 2
        x = (functional.conv1d if rank == 1 else functional.conv3d if rank == 3 else functional.conv2d)(x, *conv)
    return add_and_activate(norm.by_stock(x) if norm else x, residual, activation)


def _resolved(x: Tensor, conv: Convolution) -> tuple[Tensor, Geometry | None]:
    rank, named = x.dim() - 2, isinstance(conv.padding, str)
    if not (1 <= rank <= 3 and isinstance(conv.weight, Tensor) and conv.weight.dim() == x.dim()):
        return x, None
    geometry = geometry_of(rank, conv.stride, 0 if named else conv.padding, conv.dilation, False, 0, conv.groups)
    return with_named_padding(x, conv.weight, str(conv.padding), geometry) if named and geometry else (x, geometry)


def add_and_activate(value: Tensor, residual: Tensor | None, activation: Op) -> Tensor:
    return ACTIVATIONS[activation.kind](value if residual is None else value + residual, *activation.args)


def planned(geometry: Any, norm: Any, activation: Any, *tensors: Tensor | None) -> Tensor:
    """One call in a compiler's graph, which is why its settings are plain tuples. Their numbers may be symbols."""
    kind, args = activation
    if norm:
        norm = norm[0], None if norm[1] is None else float(norm[1]), float(norm[2])
    if geometry and type(tensors[0]) is not Tensor:
        geometry = tree_map_only(SymInt, int, geometry)
    present = tuple([tensor is not None for tensor in tensors])
    region = _region(geometry, norm, Op(kind, tuple(map(float, args))), present)
    return region(*[tensors[number] for number in region.graph.inputs])  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _region(geometry: Any, norm: Any, activation: Op, present: tuple[bool, ...]) -> CompiledRegion:
    x, w, bias, *state, residual = (number if is_there else None for number, is_there in enumerate(present))
    wanted: list[tuple[Operator | None, tuple[int | None, ...]]] = [
        (operators.Conv(Geometry(*geometry)) if geometry else None, (w, bias)),
        (operators.BatchNorm(*norm) if norm else None, tuple(state)),
        (None if residual is None else operators.Add(), (residual,)),
        (None if activation == IDENTITY else operators.Activation(activation), ()),
    ]
    nodes: list[Node] = []
    for op, operands in wanted:
        if op:
            nodes.append(Node(op, (nodes[-1].output if nodes else x, *operands), len(present) + len(nodes)))
    return CompiledRegion(Graph.of(nodes))


tracers.IN_GRAPH.update(planned=planned, averaged_batch_norm=averaged_batch_norm)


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
    conv = Convolution(weight, bias, stride, padding, dilation, groups)
    return run(input, conv, None, residual, parse_activation(activation))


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
    conv = Convolution(weight, bias, stride, padding, dilation, groups)
    norm = Norm(running_mean, running_var, bn_weight, bn_bias, training, momentum, eps)
    return run(input, conv, norm, residual, parse_activation(activation))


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
    norm = Norm(running_mean, running_var, weight, bias, training, momentum, eps)
    return run(input, None, norm, residual, parse_activation(activation))
