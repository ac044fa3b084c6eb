"""The steps of the operators in pixels.py, and their gradients."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

from ..algorithms.passes import groupnorm, pixelnorm
from ..algorithms.passes.pixelnorm import LEARNED, MODULATING, Border, PixelTail
from ..algorithms.passes.tail import IDENTITY, Slope
from ..core.device import Device
from ..core.plan import Plan
from ..core.problem import Operand
from ..core.view import View
from .steps import GroupPass, Step, Value

if TYPE_CHECKING:
    from .gradients import Backward


def _described(tail: PixelTail) -> list[str]:
    present = {
        "bias": "bias" in tail.operands,
        tail.norm or "layer_scale": tail.norm or "gamma" in tail.operands,
        "drop_path": "factors" in tail.operands,
        "modulation": tail.spread,
        str(tail.activation): tail.activation != IDENTITY,
        "residual": "residual" in tail.operands,
    }
    return [name for name, is_there in present.items() if is_there]


def border_name(border: Border, has_earlier: bool) -> str:
    present = {"upsample": max(border.repeats) > 1, "cat": has_earlier, "pad": border.pads}
    return " + ".join(name for name, is_there in present.items() if is_there) or "copy"


@dataclass(frozen=True)
class PixelPass:
    """With `narrow` it writes its result in the input's type too, for a convolution under autocast."""

    tail: PixelTail
    border: Border | None = None
    earlier: Operand | None = None
    narrow: bool = False
    inputs: ClassVar = pixelnorm.FORWARD_INPUTS

    @property
    def frames(self) -> int:
        return self.earlier.view.shape[2] if self.earlier else 0

    def outputs(self, target: Device) -> Mapping[str, Operand]:
        tail = self.tail
        view = View.dense(self.border.shape(tail.shape, self.frames), channels_last=True) if self.border else tail.view
        return {"out": Operand(view, tail.out_dtype)} | ({"narrow": Operand(view, tail.dtype)} if self.narrow else {})

    def plan(self, target: Device) -> Plan:
        return pixelnorm.forward(self.tail, target, self.border, self.earlier, self.narrow)

    def differentiate(self, backward: Backward, step: Step, grad: Value) -> None:
        steps, given, tail = backward.steps, step.inputs, self.tail
        grad = steps.like(grad, *step.outputs["out"].operand)
        if (earlier := given.get("earlier")) and earlier.learns:
            _give(backward, earlier, steps.add(BorderGradient(self, True), grad=grad)["grad_x"])
        if not any(value.learns for name, value in given.items() if name != "earlier"):
            return
        if self.border:
            grad = steps.add(BorderGradient(self, False), grad=grad)["grad_x"]
        if tail.is_linear and not tail.operands:
            return _give(backward, given["x"], grad)
        other = backward.gradients.pop(step.outputs["narrow"], None) if self.narrow else None
        tables = {name: given[name] for name in LEARNED if name in given}
        learning = tuple((name, value.operand) for name, value in tables.items() if value.learns)
        found = steps.add(
            PixelPassGradient(tail, learning, other is not None),
            grad=grad,
            narrow_grad=other and steps.like(other, tail.view, tail.dtype),
            x=given["x"] if pixelnorm.reads_x(tail, dict(learning)) else None,
            **{name: given.get(name) for name in ("factors", *MODULATING)},
            **tables,
        )
        _give(backward, given.get("residual"), found.get("total", grad))
        for name in ("x", *LEARNED):
            backward.give(given.get(name), found.get(f"grad_{name}"))
        for name in (name for name in MODULATING if name in given and given[name].learns):
            assert tail.spread is not None
            (shape, border), own = tail.spread, found[f"grad_{name}"]
            if border != Border.none(shape):
                enlarging = PixelPass(PixelTail.copying(shape, tail.dtype, tail.dtype), border)
                own = steps.add(BorderGradient(enlarging, False), grad=own)["grad_x"]
            backward.give(given[name], own)

    @property
    def parts(self) -> list[str]:
        return _described(self.tail) + ([border_name(self.border, bool(self.earlier))] if self.border else [])

    def __str__(self) -> str:
        return f"pass {' + '.join(self.parts)}" + ", in two types" * self.narrow


@dataclass(frozen=True)
class GroupedPixelPass(GroupPass):
    """A GroupNorm that nothing is learnt through, with `then` in the place of its own pass."""

    then: PixelPass
    inputs: ClassVar = (*GroupPass.inputs, *MODULATING, "earlier")  # type: ignore[assignment]

    def outputs(self, target: Device) -> Mapping[str, Operand]:
        return self.then.outputs(target)

    def plan(self, target: Device) -> Plan:
        tail = self.then.tail
        rows = groupnorm.forward_outputs(replace(self.tail, slope=Slope.NONE), target)["coefficients"].view.shape[1]
        tail = replace(tail, operands=tail.operands | {"gamma", "beta"}, table_dtype=tail.sum_dtype, table_rows=rows)
        return groupnorm.coefficients(self.tail, target) + replace(self.then, tail=tail).plan(target)

    def __str__(self) -> str:
        return " + ".join([super().__str__(), *self.then.parts])


def _give(backward: Backward, value: Value | None, grad: Value) -> None:
    if value and value.learns:
        backward.give(value, backward.steps.like(grad, grad.view, value.dtype))


@dataclass(frozen=True)
class PixelPassGradient:
    tail: PixelTail
    learning: tuple[tuple[str, Operand], ...]
    narrow: bool
    inputs: ClassVar = pixelnorm.BACKWARD_INPUTS

    def outputs(self, target: Device) -> Mapping[str, Operand]:
        view = self.tail.view
        outputs = {"grad_x": Operand(view, self.tail.dtype)} | {f"grad_{name}": one for name, one in self.learning}
        outputs |= {f"grad_{name}": outputs["grad_x"] for name in MODULATING if self.tail.spread}
        return outputs | ({"total": Operand(view, self.tail.out_dtype)} if self.narrow else {})

    def plan(self, target: Device) -> Plan:
        return pixelnorm.backward(self.tail, target, dict(self.learning), self.narrow)

    def __str__(self) -> str:
        return f"gradient of {' + '.join(_described(self.tail))}" + ", from two" * self.narrow


@dataclass(frozen=True)
class BorderGradient:
    """The share of a pass's gradient that goes to its image, or to the frames before that."""

    of: PixelPass
    is_earlier: bool
    inputs: ClassVar = ("grad",)

    def outputs(self, target: Device) -> Mapping[str, Operand]:
        shape = self.of.earlier.view.shape if self.is_earlier and self.of.earlier else self.of.tail.shape
        return {"grad_x": Operand(View.dense(shape, channels_last=True), self.of.tail.out_dtype)}

    def plan(self, target: Device) -> Plan:
        assert self.of.border is not None
        return pixelnorm.placement_gradient(self.of.tail, target, self.of.border, self.of.frames, self.is_earlier)

    def __str__(self) -> str:
        assert self.of.border is not None
        return f"gradient of {border_name(self.of.border, bool(self.of.earlier))}"
