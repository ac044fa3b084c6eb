"""The planner's output: steps that read and write named values. Sizes may be symbolic until the steps are lowered."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from ..algorithms import aten
from ..algorithms.passes import batchnorm, copy_weights, expansion, groupnorm
from ..algorithms.passes.pointwise import channel_outputs, pointwise, pointwise_outputs, publish
from ..algorithms.passes.tail import Pitches, Tail
from ..algorithms.passes.transpose import transpose
from ..algorithms.passes.walk import MOST_ROWS
from ..core.device import Device
from ..core.epilogue import Ops
from ..core.plan import Plan
from ..core.problem import DTYPE_NAMES, VECTOR_BYTES, Operand, Problem
from ..core.view import View


@dataclass(eq=False)
class Value:
    """A tensor that exists when the steps run."""

    view: View
    dtype: torch.dtype
    learns: bool = False  # its gradient is wanted
    aligned: bool = True  # its memory starts on a vector's boundary, and holds its values as they are
    home: tuple[Value, int] | None = None  # the image of which it is a view, and its first channel there

    @classmethod
    def of(cls, tensor: Tensor, learns: bool = False) -> Value:
        aligned = tensor.data_ptr() % VECTOR_BYTES == 0 and not tensor.is_neg()
        return cls(View(tuple(tensor.shape), tensor.stride()), tensor.dtype, learns, aligned)

    @property
    def operand(self) -> Operand:
        return Operand(self.view, self.dtype)

    def is_like(self, view: View, dtype: torch.dtype) -> bool:
        own = self.view
        return (self.dtype, own.shape, own.significant_strides) == (dtype, view.shape, view.significant_strides)

    def cut(self, start: int, stop: int) -> Value:
        view = View((self.view.shape[0], stop - start, *self.view.shape[2:]), self.view.strides)
        return Value(view, self.dtype, self.learns, self.aligned, (self, start))

    @property
    def root(self) -> Value:
        return self.home[0].root if self.home else self

    @property
    def first_channel(self) -> int:
        """In its `root`."""
        return self.home[1] + self.home[0].first_channel if self.home else 0

    @property
    def gaps(self) -> int:
        """Its entry in `Pitches`."""
        return (self.view.pitch or 0) if self.view.is_slice else 0

    def is_slice_like(self, view: View, dtype: torch.dtype) -> bool:
        """Whether a kernel that takes a pitch can read it in place of a dense channels-last image."""
        if not (self.view.is_slice and view.is_channels_last and not view.is_contiguous):
            return False
        is_aligned = self.aligned and not any(n * dtype.itemsize % VECTOR_BYTES for n in (self.gaps, view.shape[1]))
        return is_aligned and (self.view.shape, self.dtype) == (view.shape, dtype)


class Work(Protocol):
    """What a step does."""

    @property
    def inputs(self) -> Sequence[str]: ...

    def outputs(self, target: Device) -> Mapping[str, Operand]: ...


@dataclass(eq=False)
class Step:
    work: Work
    inputs: dict[str, Value]
    outputs: dict[str, Value]
    origin: int | None = None  # the output of the first operator of its chain


@dataclass
class Steps:
    """A list of steps that is being written."""

    target: Device
    written: list[Step] = field(default_factory=list)
    origin: int | None = None

    def add(self, work: Work, into: Value | None = None, /, **given: Value | None) -> dict[str, Value]:
        """The first output is written `into` a slice, if there is one."""
        inputs = {name: value for name, value in given.items() if value is not None}
        learns = any(value.learns for value in inputs.values())
        outputs = {name: Value(*operand, learns) for name, operand in work.outputs(self.target).items()}
        if into:
            outputs[next(iter(outputs))], into.learns = into, learns
        self.written.append(Step(work, inputs, outputs, self.origin))
        return outputs

    def link(self, work: Cut | Join, sources: Sequence[Value], result: Value) -> Value:
        inputs = {str(number): value for number, value in enumerate(sources)}
        self.written.append(Step(work, inputs, {"result": result}, self.origin))
        return result

    def cut(self, value: Value, start: int, stop: int) -> Value:
        return self.link(Cut(), [value], value.cut(start, stop))

    def move(self, value: Value, into: Value, added: Value | None = None) -> Value:
        """Writes a channels-last value, or its sum with another."""
        view = dense_like(into.view)
        x, residual = self.readable(value, view, into.dtype), added and self.readable(added, view, into.dtype)
        tail = Tail(view, into.dtype, into.dtype, frozenset({"residual"} if added else ()))
        return self.add(Move(with_pitches(tail, x=x, residual=residual, out=into)), into, x=x, residual=residual)["out"]

    def readable(self, value: Value, view: View, dtype: torch.dtype) -> Value:
        """As `like`, for a step that also reads slices."""
        return value if value.is_slice_like(view, dtype) else self.like(value, view, dtype)

    def copy(self, value: Value, view: View, dtype: torch.dtype, is_weight: bool = False) -> Value:
        return self.add(Copy(value.operand, Operand(view, dtype), value.aligned, is_weight), source=value)["result"]

    def like(self, value: Value, view: View, dtype: torch.dtype, is_weight: bool = False) -> Value:
        """The value, or an aligned copy if it has another layout or type. Only a weight may stay unaligned."""
        is_fit = value.is_like(view, dtype) and (value.aligned or is_weight)
        return value if is_fit else self.copy(value, view, dtype, is_weight)


def dense_like(view: View) -> View:
    return view if view.is_contiguous or view.is_channels_last else View.dense(view.shape, view.is_slice)


def with_pitches(tail: Tail, **operands: Value | None) -> Tail:
    return replace(tail, pitches=Pitches(**{name: value.gaps for name, value in operands.items() if value}))


class _Link:
    """Nothing runs. It tells the rules and backward that its result shares memory with its inputs."""

    inputs: ClassVar = ()

    def outputs(self, target: Device) -> Mapping[str, Operand]:
        return {}


class Cut(_Link):
    """Its result is some of its input's channels."""


class Join(_Link):
    """Its inputs lie side by side in its result."""


@dataclass(frozen=True)
class Convolve:
    """One direction of a convolution, by the solver that Find picks. fp8.py acts on an `expected_scale`."""

    problem: Problem
    expected_scale: float | None = None
    fp8_residual: bool = False

    @property
    def problems(self) -> Sequence[Problem]:
        return (self.problem,)

    @property
    def inputs(self) -> Sequence[str]:
        return tuple(self.problem.inputs)

    def outputs(self, target: Device) -> Mapping[str, Operand]:
        return self.problem.outputs

    def __str__(self) -> str:
        return f"{self.problem.direction} {self.problem}"


@dataclass(frozen=True)
class StockGradients:
    """The directions that stock serves, as one call: that saves host time, and shares changes of layout."""

    problems: tuple[Problem, ...]
    with_bias: bool
    inputs: ClassVar = ("y", "x", "w")

    def outputs(self, target: Device) -> Mapping[str, Operand]:
        first, outputs = self.problems[0], {one.output: one.outputs[one.output] for one in self.problems}
        return outputs | ({"bias": Operand(View.dense(first.y.shape[1:2]), first.dtype)} if self.with_bias else {})

    def in_torch(self, y: Tensor, x: Tensor, w: Tensor) -> list[Tensor]:
        views = {problem.output: problem.output_view for problem in self.problems}
        found = aten.gradients(y, x, w, self.problems[0].geometry, ("x" in views, "w" in views, self.with_bias))
        gradients = [_laid_out(found["xw".index(name)], view) for name, view in views.items()]
        return [*gradients, found[2]] if self.with_bias else gradients


def _laid_out(tensor: Tensor, view: View) -> Tensor:
    is_fit = tensor.stride() == view.strides or Value.of(tensor).is_like(view, tensor.dtype)
    return tensor if is_fit else tensor.new_empty_strided(*view).copy_(tensor)


def _described(tail: Tail) -> str:
    present = {
        "bias": "bias" in tail.operands,
        "offsets": "offsets" in tail.operands,
        "group_norm" if tail.norm and tail.norm.groups else "batch_norm": tail.norm,
        "scales": "scales" in tail.operands,
        "drop_path": "factors" in tail.operands,
        "scaled " * tail.blend.has_weights + "residual": "residual" in tail.operands and not tail.blend.late,
        str(tail.activation): tail.activation.kind != "identity",
        "late residual": tail.blend.late,
        "max_pool": tail.pool,
    }
    return " + ".join(name for name, is_there in present.items() if is_there)


@dataclass(frozen=True)
class Pass:
    """One trip through memory. If `deferred`, it makes only the coefficients, and a prologue writes `out`."""

    tail: Tail
    deferred: bool = False
    after_moments: bool = False  # its mean and variance are the batch's, which `Moments` has worked out
    inputs: ClassVar = batchnorm.FORWARD_INPUTS

    def outputs(self, target: Device) -> Mapping[str, Operand]:
        return batchnorm.forward_outputs(self.tail, target)

    def plan(self, target: Device) -> Plan:
        return batchnorm.forward(self.tail, target, self.deferred)[0]

    def __str__(self) -> str:
        return "coefficients of batch_norm" if self.deferred else f"pass {_described(self.tail)}"


@dataclass(frozen=True)
class Coefficients:
    """What is left of a `Pass` that a convolution's epilogue has taken over: the table that its gradient reads."""

    tail: Tail
    inputs: ClassVar = ("bias",)

    def outputs(self, target: Device) -> Mapping[str, Operand]:
        return channel_outputs(self.tail)

    def plan(self, target: Device) -> Plan:
        return publish(self.tail, target)[0]

    def __str__(self) -> str:
        return f"coefficients of {_described(self.tail)}"


@dataclass(frozen=True)
class Move:
    """A copy or a sum, where any operand may be a slice."""

    tail: Tail
    inputs: ClassVar = ("x", "residual")

    def outputs(self, target: Device) -> Mapping[str, Operand]:
        return pointwise_outputs(self.tail, target)

    def plan(self, target: Device) -> Plan:
        return pointwise(self.tail, target)[0]

    def __str__(self) -> str:
        return (
            "sum of gradients" if self.tail.operands else f"copy {'x'.join(map(str, self.tail.view.shape))} to a slice"
        )


@dataclass(frozen=True)
class PassGradient:
    """A reduction and a pass. Only with `parameters` does it make the gradients of gamma, and of beta or the bias."""

    tail: Tail
    parameters: bool
    inputs: ClassVar = batchnorm.BACKWARD_INPUTS

    def outputs(self, target: Device) -> Mapping[str, Operand]:
        return batchnorm.backward_outputs(self.tail, self.parameters)

    def plan(self, target: Device) -> Plan:
        return batchnorm.backward(self.tail, target, self.parameters)[0]

    def __str__(self) -> str:
        return f"gradient of {_described(self.tail)}"


@dataclass(frozen=True)
class GroupPass:
    """A GroupNorm's reduction, unless the tail is given its statistics, and one pass."""

    tail: Tail
    inputs: ClassVar = groupnorm.FORWARD_INPUTS

    def outputs(self, target: Device) -> Mapping[str, Operand]:
        return groupnorm.forward_outputs(self.tail, target)

    def plan(self, target: Device) -> Plan:
        return groupnorm.forward(self.tail, target)

    def __str__(self) -> str:
        return f"{'pass' if 'statistics' in self.tail.operands else 'reduction and pass'} {_described(self.tail)}"


@dataclass(frozen=True)
class GroupPassGradient:
    tail: Tail
    learning: frozenset[str]
    inputs: ClassVar = groupnorm.BACKWARD_INPUTS

    def outputs(self, target: Device) -> Mapping[str, Operand]:
        return groupnorm.backward_outputs(self.tail, self.learning)

    def plan(self, target: Device) -> Plan:
        return groupnorm.backward(self.tail, target, self.learning)

    def __str__(self) -> str:
        return f"gradient of {_described(self.tail)}" + ", added to another" * ("addend" in self.tail.operands)


@dataclass(frozen=True)
class NormGradient:
    """What is left of a `PassGradient` once backward-data has applied its mask and taken its sums."""

    tail: Tail
    inputs: ClassVar = batchnorm.RELAYED_INPUTS

    def outputs(self, target: Device) -> Mapping[str, Operand]:
        return {"grad_x": Operand(self.tail.view, self.tail.dtype)}

    def plan(self, target: Device) -> Plan:
        return batchnorm.relayed_backward(self.tail, target)[0]

    def __str__(self) -> str:
        return "gradient of batch_norm, from the sums"


@dataclass(frozen=True)
class Moments:
    """The statistics of a widening 1x1 convolution's output, from its input, as passes/expansion.cuh explains."""

    tail: Tail
    channels: int
    prologue: Ops = ()
    inputs: ClassVar = expansion.FORWARD_INPUTS

    def outputs(self, target: Device) -> Mapping[str, Operand]:
        return expansion.forward(self.tail, self.channels, target)[1]

    def plan(self, target: Device) -> Plan:
        return expansion.forward(self.tail, self.channels, target, self.prologue)[0]

    def __str__(self) -> str:
        return " ".join(["statistics from the input's covariance", *(f"{op}>" for op in self.prologue)])


@dataclass(frozen=True)
class MomentsGradient:
    """The gradients of the parameters behind `Moments`, and the operands of the two convolutions for the input's."""

    tail: Tail
    w: View
    inputs: ClassVar = expansion.BACKWARD_INPUTS

    def outputs(self, target: Device) -> Mapping[str, Operand]:
        return expansion.backward(self.tail, self.w, target)[1]

    def plan(self, target: Device) -> Plan:
        return expansion.backward(self.tail, self.w, target)[0]

    def __str__(self) -> str:
        return f"gradient of {_described(self.tail)} and of the weight"


@dataclass(frozen=True)
class Copy:
    """Into another type or a dense layout, by our own kernels where those are faster than torch's."""

    source: Operand
    result: Operand
    aligned: bool = True
    is_weight: bool = False
    inputs: ClassVar = ("source",)

    def outputs(self, target: Device) -> Mapping[str, Operand]:
        return {"result": self.result}

    def plan(self, target: Device) -> Plan:
        (source, old), (result, new) = self.source, self.result
        if target.type == "cuda" and self.aligned and old in (*DTYPE_NAMES, torch.bool) and result.numel:
            if source.significant_strides == result.significant_strides:
                if {old.itemsize, new.itemsize} == {2, 4} and result.layout != "strided" and result.numel <= MOST_ROWS:
                    return pointwise(Tail(View.dense((1, 1, result.numel)), old, new), target, "source", "result")[0]
            elif self.is_weight:
                if copy_weights.applies(*(pair := copy_weights.Pair(self.source, self.result))):
                    return copy_weights.copy_weights([pair], ["source"], ["result"])
            elif old is new and 3 <= len(result.shape) <= 5:
                if result.is_channels_last:
                    return transpose(old, "source", source, "result", to_dense=True)
                if source.is_channels_last:
                    return transpose(old, "result", result, "source", to_dense=False)
        return Plan(())

    def in_torch(self, source: Tensor) -> list[Tensor]:
        return [source.new_empty_strided(*self.result.view, dtype=self.result.dtype).copy_(source)]

    def __str__(self) -> str:
        view, dtype = self.result
        return f"copy {'x'.join(map(str, view.shape))} to {DTYPE_NAMES.get(dtype, dtype)} {view.layout}"


@dataclass(frozen=True)
class InTorch:
    """Small work that is left to one of torch's operators."""

    label: str
    inputs: tuple[str, ...]
    function: Callable[..., Tensor]
    result: Operand | None = None  # None if it changes its input in place
    sizes: tuple[tuple[int, ...], ...] = ()  # further arguments: a closure would keep those of one size

    def outputs(self, target: Device) -> Mapping[str, Operand]:
        return {"result": self.result} if self.result else {}

    def in_torch(self, *inputs: Tensor) -> list[Tensor]:
        return [self.function(*inputs, *self.sizes)][: bool(self.result)]

    def __str__(self) -> str:
        return self.label
