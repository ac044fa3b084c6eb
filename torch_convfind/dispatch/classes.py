"""Choices that serve a class of sizes. At a new size in one, a formula only works out the kernels' numbers."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

import torch

from ..algorithms import registry
from ..algorithms.registry import Candidate
from ..core.bounded import BoundedDict
from ..core.formulas import MOST_TRACES, Sizes, evaluated, traced
from ..core.policy import Policy
from ..core.problem import Problem
from ..core.sizes import kind_of, pitches_of, pixels_of, resized, sizes_of
from ..core.solver import STOCK
from ..core.symbols import Formula, Untraceable
from ..core.view import View
from ..records import casualties, nearest, store
from ..records.record import key_of
from ..runtime import driver, source
from ..runtime.binding import Binding, with_fixed_kernels
from ..runtime.executable import Bound, Executable, Loaded, debugging
from ..search import samples
from . import background, choosing
from .checking import Check
from .choosing import Decision, Terms
from .scope import Scope, state

_MOST_CLASSES = 128  # of one layer


class InPython(NamedTuple):
    """Stands for a plan that runs Python, which is made again at each size."""

    sources: tuple[str, ...]


class Offer(NamedTuple):
    terms: Terms
    load: Callable[[], Loaded]
    sources: Sequence[str] = ()  # of kernels that may not be compiled yet


def numbers_of(problem: Problem) -> Sizes:
    (batch, _, *image), strides = problem.x
    return batch, *image, *strides, *problem.y.strides


def bound(
    numbers: Sizes, like: Candidate, gpu: driver.Gpu | None, policy: Policy, rivals: Sequence[str] = ()
) -> Binding | InPython:
    """The candidate's plan for a problem's `numbers_of`. Traced, it ends its class wherever another plan is needed.

    That is also where one of the `rivals` changes its mind about declining.
    """
    solver, config, device, rank = like.solver, like.config, like.device, like.problem.rank
    if (pitches := pitches_of(like.problem)) is None:
        raise Untraceable
    problem = resized(like.problem, pitches, [1 if size == 1 else size for size in numbers[: rank + 1]])
    for name, strides in (("x", numbers[rank + 1 : 2 * rank + 3]), ("y", numbers[2 * rank + 3 :])):
        view = problem.views[name]
        given = View(view.shape, strides)
        if given != view if name == problem.output else given.significant_strides != view.significant_strides:
            raise Untraceable
    for name in rivals:
        with contextlib.suppress(Untraceable):
            registry.declines(name, problem, device)
    if not pitches_of(problem) or solver.declines(problem, device) or not solver.offers(problem, device, config):
        raise Untraceable
    plan = with_fixed_kernels(solver.plan(problem, device, config))
    if not policy.fits(plan.workspace_bytes):
        raise Untraceable
    if plan.has_python:
        return InPython(tuple(map(source.translation_unit, plan.launches)))
    return Binding.of(plan, list(problem.inputs), problem.outputs, gpu)


_formulas: BoundedDict[Hashable, list[Formula | None]] = BoundedDict(1024)  # None for a trace that failed
_first_sizes: BoundedDict[Hashable, Sizes] = BoundedDict(4096)


def forget() -> None:
    _formulas.clear()
    _first_sizes.clear()


def is_first(problem: Problem) -> bool:
    """Whether this is the size at which the layer was first met."""
    return _first_sizes.setdefault(kind_of(problem), sizes_of(problem)) == sizes_of(problem)


def _gpu(candidate: Candidate, where: torch.device) -> driver.Gpu | None:
    return driver.gpu(where.index) if candidate.plan.launches and not candidate.plan.has_python else None


def _rivals(candidate: Candidate) -> tuple[str, ...]:
    """The solvers that did better at the nearest size, and decline this one."""
    problem, device, own = candidate.problem, candidate.device, candidate.solver.name
    for record, _ in nearest.neighbours(store.Family(problem, device)):
        better = itertools.takewhile(own.__ne__, (result.solver for result in record.timed))
        known = registry.BUILT_IN.intersection(better, registry.solvers())
        return tuple(sorted(name for name in known if registry.declines(name, problem, device)))
    return ()


def formula_for(candidate: Candidate, where: torch.device, policy: Policy) -> Formula | None:
    """One that gives exactly the candidate's own plan at its own size."""
    problem, rivals, limit = candidate.problem, _rivals(candidate), policy.tuning and policy.tuning.workspace_limit
    key = kind_of(problem), where, candidate.device, key_of(candidate.solver.name, candidate.config), rivals, limit
    known, numbers = _formulas.setdefault(key, []), numbers_of(problem)
    if found := next((one for one in known if one and evaluated(one, numbers) is not None), None):
        return found
    if len(known) < MOST_TRACES:
        known.append(None)
        with contextlib.suppress(Exception):
            context = candidate, _gpu(candidate, where), policy, rivals
            formula = traced(bound, numbers, *context)
            if formula(*numbers) == bound(numbers, *context):
                known[-1] = formula
                return formula
    return None


class _Class:
    """`problem` is the one that founded it."""

    usage = None

    def __init__(
        self,
        like: Candidate,
        terms: Terms,
        formula: Formula,
        where: torch.device,
        filed: Collection[int],
        policy: Policy,
    ) -> None:
        self.problem = problem = like.problem
        self.verdict, self.interim, self.is_pending, self.is_stopgap = self._terms = terms
        self.tuning, self._formula, self._where, self._filed = policy.tuning, formula, where, filed
        self.least, self.beyond = nearest.span(filed, pixels_of(problem))
        self._solver, self._config, self._device = like.solver, like.config, like.device
        self._inputs, self._gpu, self._has_casualties = list(problem.inputs), _gpu(like, where), casualties.has_any()
        self._label = f"{like.solver.name} on {problem.direction} with a weight of {list(problem.w.shape)}"

    def offer(self, problem: Problem, pixels: int, numbers: Sizes, scope: Scope) -> Offer | None:
        if pixels in self._filed:
            return None
        if (made := evaluated(self._formula, numbers)) is None:
            return None
        if self._has_casualties and casualties.reasons(problem, self._device):
            return None
        if type(made) is InPython or debugging.on:
            return Offer(self._terms, functools.partial(self._load, problem), getattr(made, "sources", ()))
        return Offer(self._terms, functools.partial(Bound, made, self._where, self._label, self._gpu))

    def _load(self, problem: Problem) -> Executable:
        plan = self._solver.plan(problem, self._device, self._config)
        return Executable(plan, self._inputs, problem.outputs, self._where, self._label)


class _Awaited(_Class):
    """Founded while its kernels are made ready, so that nothing is left to plan when they are. Stock stands in."""

    def __init__(self, like: Candidate, terms: Terms, formula: Formula, stand_in: _Class, policy: Policy) -> None:
        super().__init__(like, terms, formula, stand_in._where, stand_in._filed, policy)
        self._waiting: tuple[Check, _Class] | None = Check(like), stand_in
        self._asked_in = state.generation

    def offer(self, problem: Problem, pixels: int, numbers: Sizes, scope: Scope) -> Offer | None:
        if self._waiting is None:
            return super().offer(problem, pixels, numbers, scope)
        check, stand_in = self._waiting
        if check.class_has_passed and not background.uncompiled(check.candidate.sources, self._device.arch):
            self._waiting = None
            return super().offer(problem, pixels, numbers, scope)
        undone = None if check.class_has_passed else check
        may_wait = choosing.may_defer(self._where, scope) and background.is_open(self._where, undone)
        if (undone and undone.is_done) or not may_wait or evaluated(self._formula, numbers) is None:
            return None
        if self._asked_in != state.generation:  # the errand may have been cancelled
            self._asked_in = state.generation
            choosing.is_on_its_way(check.candidate, undone, self._where)
        return stand_in.offer(problem, pixels, numbers, scope)


def _stands_for_others(candidate: Candidate) -> bool:
    if candidate.solver.name == STOCK:
        return pitches_of(candidate.problem) is not None
    return Check(candidate).class_has_passed and not choosing.is_baked(candidate)


def _founded(decision: Decision, where: torch.device, policy: Policy) -> _Class | None:
    candidate, terms, awaited = decision
    if not _stands_for_others(candidate):
        return None
    filed = store.Family(candidate.problem, candidate.device).filed_pixels()
    if pixels_of(candidate.problem) in filed or not (formula := formula_for(candidate, where, policy)):
        return None
    now = _Class(candidate, terms, formula, where, filed, policy)
    if not (awaited and samples.has_class(later := awaited.candidate)) or choosing.is_baked(later):
        return now
    formula, terms = formula_for(later, where, policy), terms._replace(verdict=awaited.verdict, is_pending=False)
    return _Awaited(later, terms, formula, now, policy) if formula else now


def offer(problem: Problem, where: torch.device, scope: Scope, settings: Hashable, calls: int) -> Offer:
    """The choice of the problem's class. If that has none yet, the problem's own, which may then found one."""
    policy, session, tuning = scope.policy, scope.session, scope.policy.tuning
    key = kind_of(problem), where, settings, policy.selections, policy.python_us, tuning and tuning.workspace_limit
    classes = state.classes.get(key, [])
    searches, recurs = choosing.will_search(session, calls), calls >= choosing.RECURRING_CALLS
    if classes and not (searches and tuning and tuning.force):
        pixels, numbers = pixels_of(problem), numbers_of(problem)
        for one in classes:
            if not one.least <= pixels < one.beyond:
                continue
            # What was settled inside `tuning()` holds after it, but not the reverse.
            is_due = (tuning and tuning != one.tuning) or (searches and one.interim) or (recurs and one.is_stopgap)
            if not is_due and (found := one.offer(problem, pixels, numbers, scope)):
                return found
    candidate, terms, _ = decision = choosing.decide(problem, where, scope, calls, is_first(problem))
    is_usual = not (choosing.is_deterministic() or choosing.is_capturing(where))
    may_found = is_usual and not (is_first(problem) or recurs) and len(classes) < _MOST_CLASSES
    if is_usual and terms.verdict.source == "found" and searches and not policy.selections:
        may_vary_soon = problem.rank == 1 or not scope.for_one_size  # a second image size takes seconds to capture
        if may_vary_soon and (lent := choosing.for_other_sizes(problem, where, scope)):
            formula_for(lent, where, policy)
    elif may_found and (founded := _founded(decision, where, policy)):
        state.classes[key] = [*state.classes.get(key, []), founded]
    return Offer(terms, functools.partial(candidate.load, where), candidate.sources * (terms.verdict.solver == STOCK))
