"""What a fusion rule is given, and what it answers."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from ..core.device import Device
from ..core.epilogue import (
    Ops,
)
from ..core.problem import Problem
from .steps import (
    Convolve,
    Step,
    Value,
)

Needs: TypeAlias = Literal["record", "kernel"]
"""Of a proposed problem: that Find has or will have a record of it, or that one of our kernels serves it."""


class Proposal(NamedTuple):
    """What takes the place of the maker of a value, and of its reader."""

    maker: Step | None
    reader: Step | None
    needs: Needs | None = None
    is_about_reader: bool = False  # if both convolve

    @property
    def problem(self) -> Problem:
        steps = (self.reader,) if self.is_about_reader else (self.maker, self.reader)
        return next(step.work.problem for step in steps if step and isinstance(step.work, Convolve))


@dataclass
class Pair:
    """A step, and the first to read its first output."""

    maker: Step
    reader: Step
    is_private: bool  # nothing else reads that value
    results: Collection[Value]  # what is saved or returned
    target: Device

    @property
    def value(self) -> Value:
        return next(iter(self.maker.outputs.values()))

    def convolution(self, direction: str) -> Problem | None:
        work = self.maker.work
        return work.problem if isinstance(work, Convolve) and work.problem.direction == direction else None

    def extended(self, epilogue: Ops, inputs: dict[str, Value], outputs: dict[str, Value]) -> Step:
        """The making convolution with more in its epilogue. Raises ValueError if there is no such problem."""
        maker = self.maker
        assert isinstance(maker.work, Convolve)
        plain, aligned = maker.work.problem, all(value.aligned for value in inputs.values())
        known = maker.outputs | outputs
        output, residual = known[plain.output], inputs.get("residual")
        if residual and residual.gaps != output.gaps:
            raise ValueError("the residual is laid out as the output")
        sliced: dict[str, Any] = {plain.output: output.view} if output.gaps else {}
        problem = replace(plain, epilogue=plain.epilogue + epilogue, aligned=plain.aligned and aligned, **sliced)
        written = {name: known.get(name) or Value(*operand) for name, operand in problem.outputs.items()}
        return Step(Convolve(problem), maker.inputs | inputs, written, maker.origin)


Rule: TypeAlias = Callable[[Pair], Proposal | None]
