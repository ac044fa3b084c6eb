"""Upsampling as one pass, which may write its slice of a concatenation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from ..algorithms.passes.interpolate import LONGEST_SIDE, interpolate
from ..algorithms.passes.repeat import repeat
from ..core.device import Device
from ..core.plan import Plan
from ..core.problem import Operand
from ..core.view import View
from .operators import Node, Unfit, Upsample
from .slices import Placement, can_be_cut
from .steps import Step, Steps, Value, dense_like

if TYPE_CHECKING:
    from .gradients import Backward


@dataclass(frozen=True)
class Enlarge:
    op: Upsample
    small: Operand
    large: Operand
    backward: bool = False

    @property
    def inputs(self) -> Sequence[str]:
        return ("large" if self.backward else "small",)

    def outputs(self, target: Device) -> Mapping[str, Operand]:
        return {"small": self.small} if self.backward else {"large": self.large}

    def plan(self, target: Device) -> Plan:
        if self.op.align_corners is None:
            return repeat(self.small.view, self.large.view, self.small.dtype, target, self.backward)
        return interpolate(self.small, self.large, self.op.repeats, self.op.align_corners, self.backward)

    def differentiate(self, backward: Backward, step: Step, grad: Value) -> None:
        grad = backward.steps.readable(grad, dense_like(self.large.view), self.large.dtype)
        small = Operand(dense_like(self.small.view), self.small.dtype)
        work = replace(self, small=small, large=grad.operand, backward=True)
        backward.give(step.inputs["small"], backward.steps.add(work, large=grad)["small"])

    def __str__(self) -> str:
        name = "upsample" if self.op.align_corners is None else "linear upsample"
        return f"gradient of {name}" if self.backward else f"pass {name}"


def write(node: Node, x: Value, steps: Steps, placement: Placement) -> Value:
    """Raises Unfit."""
    assert isinstance(node.op, Upsample)
    samples, channels, *image = x.view.shape
    sizes = (size * count for size, count in zip(image, node.op.repeats, strict=True))
    large = View.dense((samples, channels, *sizes), channels_last=True)
    if not (x.aligned and can_be_cut(*x.operand, channels) and can_be_cut(large, x.dtype)):
        raise Unfit(node, "the image is not channels-last, or not of whole vectors")
    if node.op.align_corners is not None and any(side > LONGEST_SIDE for side in large.shape[2:]):
        raise Unfit(node, f"a side of its result is over {LONGEST_SIDE}")
    dtype = torch.float32 if node.op.widens else x.dtype
    into = placement.place(node.output, large, dtype)
    work = Enlarge(node.op, x.operand, Operand(into.view if into else large, dtype))
    return steps.add(work, into, small=x)["large"]
