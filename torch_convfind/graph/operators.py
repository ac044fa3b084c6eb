"""The operators that the planner knows, each with a reference in torch, and graphs of them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from ..algorithms.passes.sync_batchnorm import Ranks
from ..algorithms.passes.tail import Pool
from ..core.epilogue import ACTIVATIONS, Op
from ..core.problem import Geometry
from . import sync_batchnorm

if TYPE_CHECKING:
    from .forward import Forward
    from .steps import Value


class _Operator:
    images: ClassVar[int] = 1  # how many inputs are images. The others are parameters, which a region never computes.
    name: ClassVar[str]

    def __init_subclass__(cls, name: str) -> None:
        cls.name = name

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Conv(_Operator, name="conv"):
    """Of an image, a weight and a bias. With an `expected_scale` for its image, it may run in FP8."""

    geometry: Geometry
    expected_scale: float | None = None
    fp8_residual: bool = False  # it may then also add its residual as other layers have it in FP8


@dataclass(frozen=True)
class BatchNorm(_Operator, name="batch_norm"):
    """Of an image, the running mean and variance, gamma, beta, and the counter of batches, which it raises."""

    training: bool  # normalises by the batch's statistics, and updates the running ones
    momentum: float | None  # None: a plain average over the counted batches
    eps: float
    frozen: bool = False  # written as arithmetic, so the output has the wider of its own and the input's types
    ranks: Ranks | None = None  # over which the batch is spread

    def reference(self, x: Tensor, *state: Tensor | None) -> Tensor:
        (mean, variance, gamma, beta, batches), momentum = state, self.momentum
        if self.ranks:
            return sync_batchnorm.reference(x, state, momentum, self.eps, self.ranks)
        if self.frozen:
            mean, variance, gamma, beta = (one.reshape(1, -1, *[1] * (x.dim() - 2)) for one in state if one is not None)
            scale = gamma * (variance + self.eps).rsqrt()
            return x * scale + (beta - mean * scale)
        if batches is not None and momentum is None:
            return averaged_batch_norm(x, mean, variance, gamma, beta, batches, self.eps)
        if batches is not None:
            batches.add_(1)
        return F.batch_norm(x, mean, variance, gamma, beta, self.training, momentum, self.eps)  # type: ignore[arg-type]

    def __str__(self) -> str:
        return "sync_batch_norm" if self.ranks else self.name


def averaged_batch_norm(
    x: Tensor, mean: Any, variance: Any, gamma: Any, beta: Any, batches: Tensor, eps: float
) -> Tensor:
    """Training with `momentum=None`. Unlike stock's modules it never reads the counter as a number, so it traces."""
    batches.add_(1)
    latest = [None if running is None else torch.zeros_like(running) for running in (mean, variance)]
    y = F.batch_norm(x, latest[0], latest[1], gamma, beta, True, 1.0, eps)
    for running, value in zip((mean, variance), latest, strict=True):
        if running is not None and x.numel():
            running.add_((value - running) / batches)
    return y


@dataclass(frozen=True)
class GroupNorm(_Operator, name="group_norm"):
    """`norm(x + offsets, gamma, beta) * scales + shifts`, of those in that order, as a time embedding has them."""

    groups: int | None  # None: an InstanceNorm
    eps: float

    def reference(self, x: Tensor, *operands: Tensor | None) -> Tensor:
        offsets, gamma, beta, scales, shifts = operands
        x = x if offsets is None else x + offsets
        if self.groups is None:
            x = F.instance_norm(x, weight=gamma, bias=beta, eps=self.eps)
        else:
            x = F.group_norm(x, self.groups, gamma, beta, self.eps)
        x = x if scales is None else x * scales
        return x if shifts is None else x + shifts

    def __str__(self) -> str:
        return "instance_norm" if self.groups is None else self.name


@dataclass(frozen=True)
class Scale(_Operator, name="drop_path"):
    """An image times one factor a sample, as in drop-path."""

    def reference(self, x: Tensor, factors: Tensor) -> Tensor:
        return x * factors


@dataclass(frozen=True)
class Add(_Operator, name="residual"):
    """No operator changes an image. `in_place` says that the sum has its first operand's type and strides."""

    in_place: bool = False
    factors: tuple[float, float, float] = (1.0, 1.0, 1.0)  # of the first operand, of the second, and of their sum
    images: ClassVar[int] = 2

    def reference(self, first: Tensor, second: Tensor) -> Tensor:
        first, second = _times(first, self.factors[0]), _times(second, self.factors[1])
        return _times(_like(first, first + second) if self.in_place else first + second, self.factors[2])

    @property
    def has_factors(self) -> bool:
        return self.factors != (1, 1, 1)

    def __str__(self) -> str:
        return f"scaled {self.name}" if self.has_factors else self.name


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


@dataclass(frozen=True)
class Concat(_Operator, name="cat"):
    """Of images with these numbers of channels."""

    sizes: tuple[int, ...]
    images: ClassVar[int] = sys.maxsize

    def reference(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, 1)


@dataclass(frozen=True)
class Slice(_Operator, name="slice"):
    """A view of some of an image's `channels`. It belongs to each region that reads it, and is never an output."""

    start: int
    stop: int
    channels: int

    def reference(self, x: Tensor) -> Tensor:
        return x[:, self.start : self.stop]


LINEAR_MODES = ("linear", "bilinear", "trilinear")


@dataclass(frozen=True)
class Upsample(_Operator, name="upsample"):
    """Enlarges each axis so many times. The type stays, even under autocast, unless it `widens` to fp32."""

    repeats: tuple[int, ...]
    align_corners: bool | None = None  # of linear interpolation. None repeats each position.
    widens: bool = False

    def reference(self, x: Tensor) -> Tensor:
        mode = "nearest" if self.align_corners is None else LINEAR_MODES[len(self.repeats) - 1]
        with torch._C._DisableAutocast():
            factors = tuple(map(float, self.repeats))
            return F.interpolate(x.float() if self.widens else x, None, factors, mode, self.align_corners)


@dataclass(frozen=True)
class Activation(_Operator, name="activation"):
    op: Op
    in_place: bool = False

    def reference(self, x: Tensor) -> Tensor:
        result = ACTIVATIONS[self.op.kind](x, *self.op.args)
        return _like(x, result) if self.in_place else result

    def __str__(self) -> str:
        return str(self.op)


@dataclass(frozen=True)
class MaxPool(_Operator, name="max_pool"):
    pool: Pool

    def reference(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, *self.pool)


@dataclass(frozen=True)
class Cast(_Operator, name="cast"):
    """What autocast does to a convolution's image."""

    dtype: torch.dtype

    def reference(self, x: Tensor) -> Tensor:
        return x.to(self.dtype)


class Standalone(_Operator, name="operator"):
    """An operator that is a chain by itself, and writes its own steps. Subclasses are frozen dataclasses."""

    reads_images_again: ClassVar[bool] = True  # stock saves them for backward, so nobody may change them before that

    def reference(self, *operands: Any) -> Tensor:
        raise NotImplementedError

    def write(self, forward: Forward, node: Node) -> Value:
        """Adds to `forward.steps`, and returns the output. Raises Unfit."""
        raise NotImplementedError


def _like(target: Tensor, result: Tensor) -> Tensor:
    is_alike = result.dtype == target.dtype and result.stride() == target.stride()
    return result if is_alike else torch.empty_like(target).copy_(result)


Head: TypeAlias = Conv | BatchNorm | GroupNorm | Standalone
"""What always starts a chain."""
Link: TypeAlias = Add | Activation | Concat | Slice | Upsample
"""What starts one on the way to another, so that the region stays whole."""
Operator: TypeAlias = Head | Link | Scale | MaxPool | Cast
Convolver: TypeAlias = Callable[[Tensor, Tensor, Tensor | None, Geometry], Tensor]


class Node(NamedTuple):
    """Values are known by number. None stands for an operand that is left out."""

    op: Operator
    inputs: tuple[int | None, ...]
    output: int

    @property
    def images(self) -> tuple[int, ...]:
        return tuple(number for number in self.inputs[: self.op.images] if number is not None)

    @property
    def parameters(self) -> tuple[int, ...]:
        return tuple(number for number in self.inputs[self.op.images :] if number is not None)

    @property
    def ranks(self) -> Ranks | None:
        """With which it communicates. Such nodes keep their order, since each rank may divide its graph differently."""
        return self.op.ranks if isinstance(self.op, BatchNorm) else None


class Unfit(Exception):
    """This operator cannot be planned for these tensors. It is to run apart, or to raise as stock does."""

    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(reason)
        self.node, self.reason = node, reason


class Graph(NamedTuple):
    """Nodes in the order in which they run. Only the last one's output is returned."""

    inputs: tuple[int, ...]
    nodes: tuple[Node, ...]

    @classmethod
    def of(cls, nodes: Sequence[Node]) -> Graph:
        made = {node.output for node in nodes}
        read = (number for node in nodes for number in node.inputs if number is not None and number not in made)
        return cls(tuple(dict.fromkeys(read)), tuple(nodes))

    @property
    def output(self) -> int:
        return self.nodes[-1].output

    def reference(self, inputs: Sequence[Tensor], convolve: Convolver, again: bool = False) -> Tensor:
        """The output, an operator at a time. Computing it `again` leaves the running statistics alone."""
        values: dict[int | None, Tensor] = dict(zip(self.inputs, inputs, strict=True))
        last_reader = {number: node for node in self.nodes for number in node.inputs}
        for node in self.nodes:
            op, operands = node.op, [values.get(number) for number in node.inputs]
            if again and isinstance(op, BatchNorm) and op.training:
                op, operands = replace(op, momentum=0.0), [operands[0], None, None, *operands[3:5], None]
            run: Callable[..., Tensor] = convolve if isinstance(op, Conv) else op.reference
            values[node.output] = run(*operands, op.geometry) if isinstance(op, Conv) else run(*operands)
            for number in node.inputs:
                if last_reader[number] is node:
                    values.pop(number, None)
        return values[self.output]
