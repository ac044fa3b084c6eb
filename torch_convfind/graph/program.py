"""A routine at one size, with a solver for each convolution and every kernel loaded."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence

from torch import Tensor

from ..core.formulas import Sizes
from ..core.problem import Problem
from ..dispatch.cache import Choice, choose_for, key_of
from ..dispatch.choosing import waits_for_capture
from ..dispatch.scope import Scope, state
from ..runtime.executable import Loaded, debugging
from . import rules
from .loading import Function, Loader, NotReady, require
from .lowering import Lowering
from .steps import Step


class Program:
    """`run` takes a list of the routine's inputs, which it empties, and returns the results.

    Call `renew` before each run. `tensors` may be in other layouts than the routine's inputs. If it `defers`, torch
    makes the copies whose kernels are not compiled yet, and any other such kernel raises NotReady.
    """

    def __init__(
        self,
        lowering: Lowering,
        sizes: Sizes,
        scope: Scope,
        tensors: Sequence[Tensor] = (),
        defers: bool = False,
        will_vary: bool = False,
    ) -> None:
        self._device, self._scope, self._is_debugged = lowering.device, scope, debugging.on
        self._asked: list[tuple[Hashable, Choice]] = []
        self._born, self._generation, self._has_stand_ins = state.generation, -1, False
        waiting = None if defers else scope
        lowered = lowering.lowered(sizes, self._accepts, waiting, will_vary)
        if tensors and (variant := lowering.adapted(sizes, lowered, tensors))[0] is not lowering:
            lowering, sizes = variant
            lowered = lowering.lowered(sizes, self._accepts, waiting)
        self._lowering, self._sizes, self._served = lowering, sizes, lowered.steps
        self._answers = [answer for _, _, answer in lowered.asked]
        chosen = self._chosen = list(map(self._choose, lowered.problems))
        passes = self._load(lowered.passes, defers)
        steps = [chosen[served[0]].executable if own is None else passes[own] for own, served in lowered.steps]
        self.run = lowered.wiring.joined(steps, lowered.allocations, self._device)
        self.choices = [chosen[number] for _, served in lowered.steps for number in served]
        self._usages = [(choice.usage, choice.verdict) for choice in self.choices]

    def _choose(self, problem: Problem) -> Choice:
        choice = choose_for(problem, self._device, self._scope)
        self._asked.append((key_of(problem, self._device), choice))
        return choice

    def _accepts(self, problem: Problem, needs: rules.Needs) -> bool:
        choice = self._choose(problem)
        if needs == "kernel":
            return not choice.is_stock
        return choice.interim or choice.is_pending or choice.verdict.source != "stock"

    def _load(self, passes: Sequence[tuple[Loader, Sizes]], defers: bool) -> list[Loaded | Function]:
        loaded = []
        for loader, sizes in passes:
            try:
                loaded.append(loader.load(sizes, defers))
            except NotReady:  # the others are to start compiling too
                if in_torch := getattr(loader.work(sizes), "in_torch", None):
                    loaded.append(in_torch)
                    self._has_stand_ins = True
        if defers:
            require([text for choice in self._chosen for text in choice.sources], self._device)
        if len(loaded) < len(passes):
            raise NotReady
        return loaded

    def count(self) -> Program:
        """In place of `renew`, for the run that it was made for."""
        for choice in self.choices:
            choice.count()
        return self

    def renew(self) -> bool:
        """Counts one more run for the report. Or returns False, if the dispatcher may now choose otherwise."""
        if self._generation != (generation := state.generation) or self._is_debugged is not debugging.on:
            table = self._scope.choices
            if self._is_debugged is not debugging.on or (self._has_stand_ins and generation != self._born):
                return False
            if any(table.get(key) is not choice for key, choice in self._asked):
                return False
            is_pending = self._has_stand_ins or any(choice.is_pending for _, choice in self._asked)
            if is_pending and waits_for_capture(self._device):
                return False
            if is_pending or any(choice.expires for choice in self._chosen):  # which counts towards its own end
                return bool(self.count())
            self._generation = generation
        for usage, verdict in self._usages:
            usage.calls += 1
            usage.last = verdict
        return True

    @functools.cached_property
    def steps(self) -> Sequence[Step]:
        answers = iter(self._answers)
        return self._lowering.routine(self._sizes, lambda *_: next(answers)).steps

    @property
    def solvers(self) -> list[str]:
        """Of each step. A pass has none."""
        return [self._chosen[served[0]].verdict.solver if served else "" for _, served in self._served]
