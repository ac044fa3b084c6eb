"""What happens when no class of sizes has a choice: Find inside `tuning()`, then the best candidate that is ready."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..algorithms import registry
from ..algorithms.cuda.any_size import ANY_SIZE
from ..algorithms.registry import Candidate
from ..core.bounded import BoundedDict
from ..core.device import Device
from ..core.policy import Policy
from ..core.problem import Problem
from ..core.sizes import kind_of
from ..core.solver import STOCK, NoSolverError
from ..records import casualties
from ..records.record import key_of
from ..runtime import compiler, driver, files
from ..runtime.driver import describe_device
from ..search import limits, samples
from ..search.entrants import entrants
from ..search.supervisor import WorkerError
from . import background, deterministic, searching
from .checking import Check
from .proposing import Proposal, borrowed, proposals
from .scope import Scope, Session
from .usage import Verdict

RECURRING_CALLS = 32
"""A size that has been met this often is worth kernels, or a Find, of its own."""
_CAPTURING = "it cannot be checked during graph capture: run the model once before capturing"
_baked: BoundedDict[object, bool] = BoundedDict(4096)


class Terms(NamedTuple):
    """How long a choice holds."""

    verdict: Verdict
    interim: bool = False  # Find was wanted, and has not happened or not finished
    is_pending: bool = False  # a better choice is being made ready in the background
    is_stopgap: bool = False  # there is a better one to be had if this size recurs


class Decision(NamedTuple):
    candidate: Candidate
    terms: Terms
    awaited: Proposal | None = None  # what it stands in for


def is_capturing(where: torch.device) -> bool:
    return where.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_deterministic() -> bool:
    return torch._C._get_deterministic_algorithms() or torch._C._get_cudnn_deterministic()


def may_defer(where: torch.device, scope: Scope) -> bool:
    """Whether stock may stand in for what is not ready. Inside a block, the user has asked for more than that."""
    is_asked = scope.session or scope.policy.selections or is_deterministic()
    return not (is_asked or is_capturing(where)) and background.is_open(where)


def waits_for_capture(where: torch.device) -> bool:
    """A CUDA graph would keep a stand-in for good. The caller must not hold the dispatcher's lock."""
    return is_capturing(where) and background.wait()


def is_baked(candidate: Candidate) -> bool:
    if (key := (kind_of(candidate.problem), key_of(candidate.solver.name, candidate.config))) not in _baked:
        _baked[key] = samples.has_class(candidate) and samples.is_baked(candidate)
    return _baked[key]


def why_wrong(
    check: Check, where: torch.device, session: Session | None, has_run_here: bool = False, for_class: bool = False
) -> str | None:
    """Checks a candidate, once, without timing it. Raises torch.OutOfMemoryError if there is no room to."""
    if check.fault or (check.class_has_passed if for_class else check.is_done):
        return check.fault
    if is_capturing(where):
        return _CAPTURING
    task = check.task(for_class)
    (result,) = searching.measure([check.candidate], where, session, task, has_run_here)
    check.note(task, result)
    return result.reason


def is_on_its_way(candidate: Candidate, undone: Check | None, where: torch.device) -> bool:
    """Has the background check a candidate, or just compile it. False if that is not needed, or cannot be."""
    if undone:
        return background.check_soon(undone, where)
    if sources := background.uncompiled(candidate.sources, candidate.device.arch):
        background.compile_soon(sources, candidate.device.arch)
    return bool(sources)


@dataclass
class _Picking:
    """One walk through the proposals for a problem."""

    problem: Problem
    where: torch.device
    policy: Policy
    session: Session | None
    defers: bool = False
    is_special: bool = True  # its size is worth kernels and checks that serve no other
    for_class: bool = False
    awaited: Proposal | None = None  # it is being made ready in the background
    is_stopgap: bool = False

    def first_ready(self, proposed: Iterable[Proposal]) -> tuple[Candidate, Verdict] | None:
        for proposal in proposed:
            try:
                if self._takes(proposal):
                    self.is_stopgap |= proposal.is_stopgap
                    return proposal.candidate, proposal.verdict
            except (torch.OutOfMemoryError, WorkerError):
                break
            if self.awaited:
                self.is_stopgap |= proposal.is_stopgap
                break
        return None

    def _is_barred(self, candidate: Candidate) -> bool:
        problem, where = self.problem, self.where
        if limits.too_large(problem, where) or searching.tag(candidate) in searching.failures(
            problem, candidate.device
        ):
            return True
        sources = candidate.sources if where.type == "cuda" else []
        return bool(sources) and not driver.gpu(where.index).has_room_for(sources)

    def _takes(self, proposal: Proposal) -> bool:
        candidate, verdict, is_checked, has_run_here, _ = proposal
        if verdict.solver == STOCK:
            return True
        if not is_checked and self._is_barred(candidate):
            return False
        check = None if is_checked else Check(candidate)
        undone = check if check and (self.for_class or not check.is_done) else None
        defers = self.defers and verdict.source != "forced" and background.is_open(self.where, undone)
        is_frugal = verdict.source == "guessed" and not self.is_special
        if is_frugal and undone and (is_baked(candidate) if undone.has_class else defers or self.for_class):
            self.is_stopgap = True
            return False
        if defers and not (check and check.fault) and is_on_its_way(candidate, undone, self.where):
            self.awaited = proposal
            return False
        reason = check and why_wrong(check, self.where, self.session, has_run_here, self.for_class)
        if reason and reason != _CAPTURING:
            name, problem = verdict.solver, self.problem
            files.warn_once(f"wrong {name}", f"{name} is not used on {problem.direction} of {problem}: {reason}")
        return not reason


def _untimed(
    problem: Problem, where: torch.device, policy: Policy, session: Session | None, for_any_size: bool = False
) -> tuple[Candidate, Verdict]:
    """The first right candidate in a fixed order: stock first, or under deterministic flags those preferred to it."""
    device, is_fixed = describe_device(where), is_deterministic()
    first = [*deterministic.preferred(problem), STOCK, *(solver.name for solver in registry.TUNED)] if is_fixed else []
    reasons: dict[str, str] = {}
    for name in dict.fromkeys([*first, *registry.solvers()]):
        candidates, declined = entrants(problem, device, policy, [name])
        reasons |= {result.solver: result.reason or "" for result in declined}
        for candidate in sorted(candidates, key=lambda one: for_any_size and ANY_SIZE not in one.config):
            if name == STOCK:
                return candidate, Verdict(name, candidate.config, "stock")
            # Under deterministic flags the check decides, and not a record. Only what cannot be checked is spared it.
            failed = casualties.reasons(problem, device) if is_fixed else searching.failures(problem, device)
            known = failed.get(searching.tag(candidate))
            if not (reason := known or why_wrong(Check(candidate), where, session)):
                return candidate, Verdict(name, candidate.config, "forced")
            reasons[name] = reason
    raise NoSolverError.because(problem, reasons)


def settle(problem: Problem, where: torch.device, policy: Policy, session: Session | None) -> tuple[Candidate, Verdict]:
    """The choice that the records and the policy make, once it is ready. Nothing is timed."""
    found = _Picking(problem, where, policy, session).first_ready(proposals(problem, describe_device(where), policy))
    return found or _untimed(problem, where, policy, session)


def for_other_sizes(problem: Problem, where: torch.device, scope: Scope) -> Candidate | None:
    """What a problem that has just been tuned lends to the sizes round it, checked for them."""
    picking = _Picking(problem, where, scope.policy, scope.session, is_special=False, for_class=True)
    found = picking.first_ready(borrowed(problem, describe_device(where), scope.policy, is_passing=True))
    return found[0] if found else None


def _warn_if_unavailable(device: Device) -> None:
    if device.type == "cuda" and (reason := compiler.unavailable(device)):
        files.warn_once("no kernels", f"stock PyTorch will do the work, because {reason}")


def will_search(session: Session | None, calls: int) -> bool:
    """Whether a problem that has been met this often is due for Find."""
    return session is not None and calls >= session.min_calls and searching.seconds_left(session) > 0


def decide(problem: Problem, where: torch.device, scope: Scope, calls: int, is_first: bool) -> Decision:
    """`is_first` says that the layer has been met at no other size."""
    policy, session, device = scope.policy, scope.session, describe_device(where)
    _warn_if_unavailable(device)
    if is_deterministic():
        candidate, verdict = _untimed(problem, where, policy, session)
        return Decision(candidate, Terms(verdict))
    interim, recurs = session is not None, calls >= RECURRING_CALLS
    picking = _Picking(problem, where, policy, session, may_defer(where, scope), is_first or recurs)
    if session and will_search(session, calls) and not is_capturing(where):
        picking.is_stopgap = not (recurs or session.options.force) and searching.is_tuned_alike(problem, device, policy)
        interim = not (picking.is_stopgap or searching.search_or_postpone(problem, where, policy, session))
    found = picking.first_ready(proposals(problem, device, policy, not picking.is_special))
    candidate, verdict = found or _untimed(problem, where, policy, session, not picking.is_special)
    picking.is_stopgap |= not (found or picking.is_special) and ANY_SIZE in candidate.config
    return Decision(candidate, Terms(verdict, interim, bool(picking.awaited), picking.is_stopgap), picking.awaited)
