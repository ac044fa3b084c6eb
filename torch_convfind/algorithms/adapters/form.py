"""What an adapter returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ...core.plan import Plan
from ...core.problem import Problem


class Form(NamedTuple):
    """Another way to state a problem. `wrap` turns a plan for this form into a plan for the original."""

    problem: Problem
    wrap: Callable[[Plan], Plan] = lambda plan: plan

    def inside(self, outer: Form) -> Form:
        return Form(self.problem, lambda plan: outer.wrap(self.wrap(plan)))
