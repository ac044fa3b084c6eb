"""Operators on a channels-last image's pixels: norms over their channels, layer scale, modulation and padding.

All run as one kind of pass, so each can take over the step that made its image.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..algorithms.passes import groupnorm, pixelnorm
from ..algorithms.passes.pixelnorm import LEARNED, MODULATING, Border, PixelTail
from ..algorithms.passes.tail import IDENTITY, Slope, Tail
from ..core.epilogue import ACTIVATIONS, Op
from ..core.problem import Operand
from ..core.view import View
from .operators import Conv, Node, Standalone, Unfit
from .pixel_steps import GroupedPixelPass, PixelPass, border_name
from .steps import Copy, GroupPass, Pass, Step, Value

if TYPE_CHECKING:
    from .forward import Forward


def _maker(forward: Forward, value: Value) -> Step | None:
    return next((step for step in reversed(forward.steps.written) if step.outputs.get("out") is value), None)


def _private_maker(forward: Forward, node: Node) -> Step | None:
    """The pass that made the node's first image, if no other operator reads that under any of its numbers."""
    x = forward.values[node.images[0]]
    numbers = {number for number, value in forward.values.items() if value is x}
    readers = [one for one in forward.graph.nodes for n in one.inputs if n in numbers and one.output not in numbers]
    return _maker(forward, x) if readers == [node] else None


def _stored_type(forward: Forward, node: Node, dtype: torch.dtype) -> torch.dtype:
    """Autocast would narrow an image for each convolution. If nothing else reads it, it is stored so."""
    readers = [reader for reader in forward.graph.nodes if node.output in reader.inputs]
    is_cast = readers and all(isinstance(reader.op, Conv) for reader in readers) and dtype is torch.float32
    return forward.context.autocast if is_cast and forward.context.autocast else dtype


def _add_pass(forward: Forward, node: Node, tail: PixelTail, given: dict[str, Value]) -> Value:
    """`given` has the operands as they come. Raises Unfit."""
    steps, shape = forward.steps, tail.shape
    if reason := pixelnorm.declines(shape, tail.out_dtype, *(value.dtype for value in given.values())):
        raise Unfit(node, reason)
    maker = _private_maker(forward, node)
    if maker and isinstance(maker.work, Pass) and "bias" in maker.inputs and maker.inputs["bias"].learns:
        plain = Tail(tail.view, tail.dtype, tail.dtype, frozenset({"bias"}), slope=maker.work.tail.slope)
        if maker.work == Pass(plain):  # the sums that backward takes anyway then give the bias its gradient
            steps.written.remove(maker)
            given |= maker.inputs
    tables = [given[name].dtype for name in ("gamma", "beta") if name in given] or [tail.dtype]
    table_dtype = torch.promote_types(tables[0], tables[-1])
    for name, value in given.items():
        dtype = table_dtype if name in ("gamma", "beta") else tail.out_dtype if name == "factors" else value.dtype
        given[name] = steps.like(value, tail.view if name in ("x", "residual") else View.dense(value.view.shape), dtype)
    tail = replace(tail, operands=frozenset(given) - {"x"}, table_dtype=table_dtype)
    return steps.add(PixelPass(tail), **given)["out"]


def _given(forward: Forward, node: Node, *names: str) -> dict[str, Value]:
    return {name: value for name, value in zip(names, forward.operands(node), strict=True) if value}


def _is_only_channels_last(view: View) -> bool:
    return view == View.dense(view.shape, channels_last=True) and not view.is_contiguous


def _per_channel(table: Tensor, x: Tensor) -> Tensor:
    return table.reshape(-1, *[1] * (x.dim() - 2))


def channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@dataclass(frozen=True)
class PixelNorm(Standalone, name="pixel_norm"):
    """`activation(norm(x) * scale * gamma + beta)` as `dtype`, where gamma and beta hold one value a channel."""

    norm: str  # one of `PIXEL_NORMS`
    eps: float
    dtype: torch.dtype
    turns: bool = False  # the result is channels-last, and not laid out as the input
    scale: float = 1.0
    activation: Op = IDENTITY

    def reference(self, x: Tensor, gamma: Tensor | None, beta: Tensor | None) -> Tensor:
        x = (channels_last(x) if self.turns else x).to(torch.promote_types(x.dtype, torch.float32))
        if self.norm == "normalize":
            x = F.normalize(x, eps=self.eps)
        else:
            x = x - x.mean(1, keepdim=True) if self.norm == "layer_norm" else x
            x = x * (x.square().mean(1, keepdim=True) + self.eps).rsqrt()
        x = x if self.scale == 1 else x * self.scale
        x = x if gamma is None else x * _per_channel(gamma, x)
        x = x if beta is None else x + _per_channel(beta, x)
        return ACTIVATIONS[self.activation.kind](x, *self.activation.args).to(self.dtype)

    def write(self, forward: Forward, node: Node) -> Value:
        given = _given(forward, node, "x", "gamma", "beta")
        (view, dtype), stored = given["x"].operand, _stored_type(forward, node, self.dtype)
        stays = forward.context.channels_last or self.turns or _is_only_channels_last(view)
        if not stays and (view != View.dense(view.shape) or view.is_channels_last):
            raise Unfit(node, "the norm's input has unusual strides, or one channel or one pixel")
        tail = PixelTail.copying(view.shape, dtype, stored)
        tail = replace(tail, norm=self.norm, eps=self.eps, scale=self.scale, activation=self.activation)
        out = _add_pass(forward, node, tail, given)
        return out if stays else forward.steps.copy(out, view, stored)

    def __str__(self) -> str:
        return self.norm + f" + {self.activation}" * (self.activation != IDENTITY)


@dataclass(frozen=True)
class LayerScale(Standalone, name="layer_scale + residual"):
    """Of an image, the residual, one factor a channel, and drop-path's one a sample."""

    dtype: torch.dtype
    residual_first: bool  # the first operand of a sum decides its strides
    turns: bool = False  # the image stands for the output of a `Linear`, which is channels-last
    scale: float = 1.0
    images: ClassVar[int] = 2
    reads_images_again: ClassVar[bool] = False

    def reference(self, x: Tensor, residual: Tensor, gamma: Tensor, factors: Tensor | None) -> Tensor:
        x = (channels_last(x) if self.turns else x) * _per_channel(gamma, x)
        x = x if self.scale == 1 else x * self.scale
        x = x if factors is None else x * factors
        return (residual + x if self.residual_first else x + residual).to(self.dtype)

    def write(self, forward: Forward, node: Node) -> Value:
        given = _given(forward, node, "x", "residual", "gamma", "factors")
        x, residual = given["x"], given["residual"]
        if not (forward.context.channels_last or _is_only_channels_last((residual if self.residual_first else x).view)):
            raise Unfit(node, "the sum is not channels-last")
        if "factors" in given and given["factors"].learns:
            raise Unfit(node, "drop-path's factors require gradients")
        tail = PixelTail.copying(x.view.shape, x.dtype, _stored_type(forward, node, self.dtype))
        out = _add_pass(forward, node, replace(tail, residual_dtype=residual.dtype, scale=self.scale), given)
        _write_both_types(forward, residual)
        return out


def _write_both_types(forward: Forward, stream: Value) -> None:
    """The pass that made a wide residual also makes autocast's copy of it, and in backward adds the two gradients."""
    maker = _maker(forward, stream)
    if not (maker and isinstance(work := maker.work, PixelPass)) or work.border or work.narrow:
        return
    cast = Copy(stream.operand, Operand(stream.view, work.tail.dtype))
    for step in forward.steps.written:
        if step.inputs.get("source") is stream and step.work == cast:
            maker.work, maker.outputs["narrow"] = replace(work, narrow=True), step.outputs["result"]
            return forward.steps.written.remove(step)


@dataclass(frozen=True)
class ChannelsLast(Standalone, name="channels_last"):
    """Follows a 1x1 convolution that stands for a `Linear` between permutes."""

    reads_images_again: ClassVar[bool] = False

    def reference(self, x: Tensor) -> Tensor:
        return channels_last(x)

    def write(self, forward: Forward, node: Node) -> Value:
        x, is_given = forward.values[node.images[0]], node.images[0] in forward.graph.inputs
        view = View.dense(x.view.shape, channels_last=True)
        return x if x.view == view and not is_given else forward.steps.copy(x, view, x.dtype)


class _Draft(NamedTuple):
    """A pass to which an operator may still add."""

    tail: PixelTail
    inputs: dict[str, Value]
    grouped: Tail | None = None  # the GroupNorm that it begins with

    def add(self, forward: Forward, border: Border | None = None, earlier: Value | None = None) -> Value:
        work = PixelPass(self.tail, border, earlier.operand if earlier else None)
        whole = GroupedPixelPass(self.grouped, work) if self.grouped else work
        return forward.steps.add(whole, earlier=earlier, **self.inputs)["out"]


def _as_draft(forward: Forward, step: Step) -> _Draft | None:
    if isinstance(work := step.work, GroupedPixelPass):
        return None if work.then.border else _Draft(work.then.tail, step.inputs, work.tail)
    if isinstance(work, PixelPass):
        return None if work.border else _Draft(work.tail, step.inputs)
    if not isinstance(work, Pass | GroupPass) or work != type(work)(own := work.tail):
        return None
    tail = replace(PixelTail.copying(own.view.shape, own.dtype, own.out_dtype), activation=own.activation)
    if own != Tail(tail.view, own.dtype, own.out_dtype, own.operands, own.activation, own.norm, slope=own.slope):
        return None
    if isinstance(work, Pass):  # a lone activation, if stock would save its input too
        is_lone = not (own.operands or own.norm) and own.slope in (None, Slope.FROM_INPUTS)
        return _Draft(tail, step.inputs) if is_lone else None
    if not own.operands <= {*LEARNED, *groupnorm.PER_SAMPLE} or any(value.learns for value in forward.values.values()):
        return None
    return _Draft(tail, step.inputs, replace(own, activation=IDENTITY))


def _draft(forward: Forward, node: Node, dtype: torch.dtype, must_be_open: bool = False) -> _Draft:
    """The step that made the node's first image, or else a copy of that. An open one has nothing after its beta."""
    x, maker = forward.values[node.images[0]], _private_maker(forward, node)
    draft = _as_draft(forward, maker) if maker else None
    if draft and must_be_open and (draft.tail.activation != IDENTITY or not draft.tail.operands <= {*LEARNED}):
        draft = None
    if maker and draft and "factors" not in draft.tail.operands:  # they have the type of the output as it was
        forward.steps.written.remove(maker)
        return draft._replace(tail=replace(draft.tail, out_dtype=dtype))
    tail = PixelTail.copying(x.view.shape, x.dtype, dtype)
    return _Draft(tail, {"x": forward.steps.like(x, tail.view, x.dtype)})


def _enlarged(x: Tensor, border: Border, earlier: Tensor | None = None) -> Tensor:
    (widths, repeats, mode), cropped = border, max(0, -border.widths[0][0])
    x = F.interpolate(x, scale_factor=tuple(map(float, repeats))) if max(repeats) > 1 else x
    x = x if earlier is None else torch.cat([earlier, x], 2)
    x = x[:, :, cropped:].clone() if cropped else x
    return F.pad(x, [max(0, side) for pair in reversed(widths) for side in pair], mode) if border.pads else x


@dataclass(frozen=True)
class Modulate(Standalone, name="modulation"):
    """`activation(x * multiplier + addend)` of three images, where `border` enlarges the last two, as in SPADE."""

    border: Border
    dtype: torch.dtype
    activation: Op = IDENTITY
    images: ClassVar[int] = 3
    reads_images_again: ClassVar[bool] = False

    def reference(self, x: Tensor, multiplier: Tensor, addend: Tensor) -> Tensor:
        x = x * _enlarged(multiplier, self.border) + _enlarged(addend, self.border)
        return ACTIVATIONS[self.activation.kind](x, *self.activation.args).to(self.dtype)

    def write(self, forward: Forward, node: Node) -> Value:
        given, dtype = _given(forward, node, "x", *MODULATING), _stored_type(forward, node, self.dtype)
        if not forward.context.channels_last:
            raise Unfit(node, "the image is not kept channels-last")
        if reason := pixelnorm.declines(given["x"].view.shape, dtype, *(value.dtype for value in given.values())):
            raise Unfit(node, reason)
        draft, shape = _draft(forward, node, dtype, must_be_open=True), given["addend"].view.shape
        if any(torch.promote_types(given[name].dtype, draft.tail.dtype) is not draft.tail.dtype for name in MODULATING):
            raise Unfit(node, "the multiplier or the addend is of a wider type than the image")
        inputs = {
            name: forward.steps.like(given[name], View.dense(shape, True), draft.tail.dtype) for name in MODULATING
        }
        if any(value.learns for value in given.values()):
            inputs["addend"] = forward._private(inputs["addend"])
        operands = draft.tail.operands | {*MODULATING}
        tail = replace(draft.tail, operands=operands, activation=self.activation, spread=(shape, self.border))
        return draft._replace(tail=tail, inputs=draft.inputs | inputs).add(forward)

    def __str__(self) -> str:
        return self.name + f" + {self.activation}" * (self.activation != IDENTITY)


@dataclass(frozen=True)
class Extend(Standalone, name="pad"):
    """Of an image, and perhaps of earlier frames, which come before it along its first spatial axis."""

    border: Border
    has_earlier: bool = False
    images: ClassVar[int] = 2
    reads_images_again: ClassVar[bool] = False

    def reference(self, x: Tensor, earlier: Tensor | None) -> Tensor:
        return _enlarged(x, self.border, earlier)

    def write(self, forward: Forward, node: Node) -> Value:
        given, steps = _given(forward, node, "x", "earlier"), forward.steps
        x, earlier = given["x"], given.get("earlier")
        if not forward.context.channels_last:
            raise Unfit(node, "the image is not kept channels-last")
        dtype = _stored_type(forward, node, torch.promote_types(x.dtype, (earlier or x).dtype))
        shape = self.border.shape(x.view.shape, earlier.view.shape[2] if earlier else 0)
        if reason := pixelnorm.declines(shape, dtype, *(value.dtype for value in given.values())):
            raise Unfit(node, reason)
        draft = _draft(forward, node, dtype)
        if earlier:
            is_direct = earlier.aligned and earlier.dtype is dtype
            if not (is_direct and pixelnorm.reads_in_place(earlier.view, self.border, steps.target)):
                earlier = steps.like(earlier, View.dense(earlier.view.shape, channels_last=True), earlier.dtype)
        return draft.add(forward, self.border, earlier)

    def __str__(self) -> str:
        return border_name(self.border, self.has_earlier)
