"""Brings a problem's record up to date within the limits of a `tuning()` block, and checks choices made without one."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Sequence

import torch
from tqdm import tqdm

from ..algorithms.registry import Candidate
from ..core.policy import Policy
from ..core.problem import Problem
from ..core.solver import STOCK
from ..records import nearest, store
from ..records.environment import environment
from ..records.record import Record, Result, ranked
from ..runtime import files
from ..runtime.driver import describe_device
from ..search import isolation, limits, rank
from ..search.deadline import OutOfTime, seconds_until
from ..search.entrants import current, entrants, identity, is_covered, offered, result_of
from .scope import Session, state

_GROUP_BUDGET_SECONDS = 120.0


def measure(
    candidates: Sequence[Candidate],
    where: torch.device,
    session: Session | None,
    deadline: float = math.inf,
    timed: bool = True,
) -> list[Result]:
    if session and session.isolate:
        return isolation.measure(candidates, where, deadline, session.timeout, timed)
    return rank.measure(candidates, where, deadline, timed=timed)


def seconds_left(session: Session) -> float:
    budget = session.budget
    if budget is None and torch.distributed.is_available() and torch.distributed.is_initialized():
        budget = _GROUP_BUDGET_SECONDS  # the other ranks wait at their next collective, and would time out
        if session.seconds_spent >= budget:
            files.warn_once("budget", f"tuning stopped after {budget:.0f} s; pass tuning(budget=...) for more")
    return math.inf if budget is None else budget - session.seconds_spent


def search(problem: Problem, where: torch.device, policy: Policy, session: Session) -> list[Result]:
    """Measures what the record lacks. Returns the results that are not stored: who took no part, and why.

    Raises OutOfTime, torch.OutOfMemoryError or WorkerError if it could not finish, and then records nothing.
    """
    device = describe_device(where)
    candidates, declined = entrants(problem, device, policy)
    record = store.load(problem, device)
    forced = session.options.force and hash((problem, where)) not in session.searched
    if not candidates or (record and not forced and is_covered(candidates, record.results)):
        return declined
    began = time.monotonic()
    seconds_until(deadline := began + seconds_left(session))
    _show(session, problem)
    earlier = record.results if record and record.is_local and not forced else ()
    # What was rejected may have hung or crashed, so only `force` runs it again.
    barred = {(r.key, r.fingerprint) for r in earlier if r.status == "rejected" and r.solver != STOCK}
    runners = [c for c in (*candidates, *_tip(candidates, policy)) if identity(c) not in barred]
    try:
        results = measure(runners, where, session, deadline) if runners else []
    finally:
        session.seconds_spent += time.monotonic() - began
    passing = [r for r in results if r.status == "declined" or r.reason == limits.OUT_OF_MEMORY]
    _record(problem, where, [*earlier, *(result for result in results if result not in passing)], record)
    if session.options.force:
        session.searched.add(hash((problem, where)))
    session.bar.update()
    return passing + declined


def _show(session: Session, problem: Problem) -> None:
    if session.bar is None:
        hidden = None if session.progress is None else not session.progress
        session.bar = tqdm(desc="torch_convfind", unit=" problems", disable=hidden)
    session.bar.set_postfix_str(f"{problem.direction} {problem}")


def _tip(candidates: Sequence[Candidate], policy: Policy) -> list[Candidate]:
    """The nearest record's winner, if no shortlist has it: tuning should not do worse than immediate mode."""
    problem, device = candidates[0].problem, candidates[0].device
    for record in nearest.neighbours(store.Family(problem, device)):
        for winner in record.timed[:1]:
            if winner.key in {result_of(candidate).key for candidate in candidates}:
                return []
            if candidate := offered(winner.solver, winner.config, problem, device, policy):
                return [candidate]
    return []


def _record(problem: Problem, where: torch.device, results: Iterable[Result], previous: Record | None) -> None:
    device = describe_device(where)
    latest = {result.key: result for result in results}.values()
    # Results of a plug-in that only another process has are kept for it. Those of changed kernels go.
    kept = [r for r in latest if not offered(r.solver, r.config, problem, device) or current(r, problem, device)]
    record = Record(problem, environment(device), ranked(kept), "found", previous.pinned if previous else None)
    # If stock raised, the user's call must raise too. Whether it still does is for each process to see.
    stock_failed = any(result.solver == STOCK and result.status == "rejected" for result in kept)
    (store.remember if stock_failed else store.save)(record)
    forget_choices_near(problem)


def forget_choices_near(problem: Problem) -> None:
    """Drops the choices that a change to this problem's record may alter."""
    state.forget_choices(
        lambda choice: (
            (choice.problem.direction, choice.problem.w.shape) == (problem.direction, problem.w.shape)
            and (choice.problem.x.shape == problem.x.shape or choice.verdict.source in ("guessed", "stock"))
        )
    )


def search_or_postpone(problem: Problem, where: torch.device, policy: Policy, session: Session) -> bool:
    """`search` on behalf of a model, which nothing here may stop. Returns whether the record is now complete."""
    if reason := limits.too_large(problem, where):
        files.warn_once("too large", f"{problem} is not tuned: {reason}")
        return True
    if (problem, where, policy) in session.postponed:
        return False
    try:
        if all(result.reason != limits.OUT_OF_MEMORY for result in search(problem, where, policy, session)):
            return True
    except OutOfTime:
        return False
    except isolation.WorkerError as error:
        files.warn_once("worker", f"{problem} is not tuned: {error}")
        return False
    except torch.OutOfMemoryError:
        pass
    session.postponed[problem, where, policy] = None
    return False


def retry_postponed(session: Session) -> None:
    """Tunes what ran out of memory while the model's activations were alive."""
    postponed = list(session.postponed)
    session.postponed.clear()
    for problem, where, policy in postponed:
        search_or_postpone(problem, where, policy, session)
    for problem, _, _ in session.postponed:
        files.warn_once("short of memory", f"too little memory is free to try every candidate for {problem}")
