"""Brings a problem's record up to date within the limits of a `tuning()` block, and checks choices made without one."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from tqdm import tqdm

from ..algorithms.registry import Candidate
from ..core.bounded import BoundedDict
from ..core.device import Device
from ..core.policy import Policy
from ..core.problem import Problem
from ..core.solver import STOCK
from ..records import casualties, nearest, store
from ..records.environment import environment
from ..records.record import Record, Result, ranked
from ..runtime import files
from ..runtime.driver import describe_device
from ..search import isolation, limits
from ..search.deadline import OutOfTime, seconds_until
from ..search.entrants import current, entrants, is_covered, lent, offered, result_of
from ..search.rank import SHORT_OF_MEMORY, Findings
from ..search.samples import Task
from ..search.supervisor import WorkerError
from . import background, foresight
from .scope import Session, state

_GROUP_BUDGET_SECONDS = 120.0
# By a hash of each convolution that stock may have run in this process: whether `cudnn.benchmark` was on at first.
_first_benchmark: BoundedDict[int, bool] = BoundedDict(16384)


def meet(problem: Problem) -> bool:
    """Returns whether `cudnn.benchmark` is as it was when this process first met the convolution."""
    if problem.device != "cuda":
        return True
    key = hash((problem.direction, problem.dtype, problem.x.shape, problem.w.shape, problem.geometry, problem.tf32))
    return _first_benchmark.setdefault(key, problem.benchmark) == problem.benchmark


def _findings(
    candidates: Sequence[Candidate],
    where: torch.device,
    session: Session | None,
    needs_worker: bool,
    deadline: float = math.inf,
    task: Task = "time",
) -> Findings:
    isolate, timeout = (session.isolate, session.timeout) if session else (None, isolation.DEFAULT_TIMEOUT)
    return isolation.measure(
        candidates, where, False if isolate is None and not needs_worker else isolate, deadline, timeout, task
    )


def measure(
    candidates: Sequence[Candidate],
    where: torch.device,
    session: Session | None,
    task: Task = "time",
    have_run_here: bool = False,
) -> list[Result]:
    """Results that go into no record."""
    is_safe = have_run_here or all(candidate.is_proved for candidate in candidates)
    return _findings(candidates, where, session, not is_safe, task=task).results


def failures(problem: Problem, device: Device, imported: bool = True) -> dict[str, str]:
    """Why candidates have failed on a problem, by `casualties.tag`. They may have hung or crashed."""
    records = (record for record in store.Family(problem, device).related() if imported or record.is_local)
    results = (r for record in records for r in record.results if r.status == "rejected" and r.solver != STOCK)
    return casualties.reasons(problem, device) | {casualties.tag(result): result.reason or "" for result in results}


def tag(candidate: Candidate) -> str:
    return casualties.tag(result_of(candidate))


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
    foresight.meet(problem, session)
    candidates, declined = entrants(problem, device, policy)
    record, failed = store.load(problem, device, doubtful=False), failures(problem, device, imported=False)
    forced = session.options.force and hash((problem, where)) not in session.searched
    # What has failed may have hung or crashed, so only `force` runs it again.
    barred = {} if forced else failed
    unstored = [replace(result_of(c), status="rejected", reason=barred[tag(c)]) for c in candidates if tag(c) in barred]
    if any(result.reason == casualties.DIED for result in unstored):
        names = ", ".join(result.solver for result in unstored if result.reason == casualties.DIED)
        files.warn_once("died", f"a process died while running {names} on {problem}; tuning(force=True) tries it again")
    candidates = [candidate for candidate in candidates if tag(candidate) not in barred]
    if not candidates or (record and not forced and is_covered(candidates, record.results)):
        return unstored + declined
    began = time.monotonic()
    seconds_until(deadline := began + seconds_left(session))
    _show(session, problem)
    background.cancel()  # it would disturb the timing
    runners = [*candidates, *(tip for tip in _tip(candidates, policy) if tag(tip) not in barred)]
    is_safe = not session.options.search and all(c.is_proved and tag(c) not in failed for c in runners)
    # Torch keeps the cuDNN plan that it first chose, so under new conditions only a new process shows stock.
    is_fair = meet(problem) and not (where.type == "cuda" and _doubt(problem, where) == SHORT_OF_MEMORY)
    try:
        results, doubt = _findings(runners, where, session, not (is_safe and is_fair), deadline)
    finally:
        session.seconds_spent += time.monotonic() - began
    passing = [r for r in results if r.status == "declined" or r.reason == limits.OUT_OF_MEMORY]
    earlier = record.results if record and record.is_local and not forced else ()
    _record(problem, where, [*earlier, *(result for result in results if result not in passing)], doubt)
    if forced:
        casualties.pardon(problem, device, {casualties.tag(r) for r in results if r.status in ("timed", "dropped")})
        if not doubt:
            session.searched.add(hash((problem, where)))
    session.bar.update()
    return passing + unstored + declined


def _show(session: Session, problem: Problem) -> None:
    if session.bar is None:
        hidden = None if session.progress is None else not session.progress
        session.bar = tqdm(desc="torch_convfind", unit=" problems", disable=hidden)
    left = foresight.finds_left(problem, session)
    session.bar.total = session.bar.n + 1 + left
    session.bar.set_postfix_str(f"{left} more, after {problem.direction} {problem}")


def _tip(candidates: Sequence[Candidate], policy: Policy) -> list[Candidate]:
    """The nearest record's winner, if no shortlist has it: tuning should not do worse than immediate mode."""
    problem, device = candidates[0].problem, candidates[0].device
    for record, _ in nearest.neighbours(store.Family(problem, device), nearest.NEAR):
        for winner in record.timed[:1]:
            if winner.key in {result_of(candidate).key for candidate in candidates}:
                return []
            if candidate := lent(winner.solver, winner.config, problem, device, policy):
                return [candidate]
    return []


def is_tuned_alike(problem: Problem, device: Device, policy: Policy) -> bool:
    """Whether it has no record, and Find has nothing left to measure on another size of its class."""
    for record, _ in nearest.neighbours(store.Family(problem, device), nearest.ALIKE):
        if record.is_local and record.problem.x.shape == problem.x.shape:
            return False
        is_sound = record.is_local and not record.doubt
        if is_sound and is_covered(entrants(record.problem, device, policy)[0], record.results):
            return True
    return False


def _record(problem: Problem, where: torch.device, results: Iterable[Result], doubt: str | None) -> None:
    device = describe_device(where)
    latest = {result.key: result for result in results}.values()
    # Results of a plug-in that only another process has are kept for it. Those of changed kernels go.
    kept = [r for r in latest if not offered(r.solver, r.config, problem, device) or current(r, problem, device)]
    record = Record(problem, environment(device), ranked(kept), "found", doubt=doubt)
    # If stock raised, the user's call must raise too. Whether it still does is for each process to see.
    stock_failed = any(result.solver == STOCK and result.status == "rejected" for result in kept)
    (store.remember if doubt or stock_failed else store.save)(record)
    forget_choices_near(problem)


def forget_choices_near(problem: Problem) -> None:
    """Drops the choices that a change to this problem's record may alter."""
    state.forget_choices(
        lambda choice: (
            (choice.problem.direction, choice.problem.w.shape) == (problem.direction, problem.w.shape)
            and (choice.problem.x.shape == problem.x.shape or choice.verdict.source not in ("found", "recorded"))
        )
    )


def _doubt(problem: Problem, where: torch.device) -> str | None:
    record = store.load(problem, describe_device(where))
    return record.doubt if record else None


def warn_if_doubtful(problem: Problem, where: torch.device) -> bool:
    if doubt := _doubt(problem, where):
        files.warn_once(doubt, f"what was found for {problem} serves this process only, because {doubt}")
    return bool(doubt)


def search_or_postpone(problem: Problem, where: torch.device, policy: Policy, session: Session) -> bool:
    """`search` on behalf of a model, which nothing here may stop. Returns whether the record is now complete."""
    if reason := limits.too_large(problem, where):
        files.warn_once("too large", f"{problem} is not tuned: {reason}")
        return True
    if (problem, where, policy) in session.postponed:
        return False
    try:
        search(problem, where, policy, session)
        if not _doubt(problem, where):
            return True
    except OutOfTime:
        return False
    except WorkerError as error:
        files.warn_once("worker", f"{problem} is not tuned: {error}")
        return False
    except torch.OutOfMemoryError:
        pass
    session.postponed[problem, where, policy] = None
    return False


def retry_postponed(session: Session) -> None:
    """Tunes again what was disturbed, or ran out of memory while the model's activations were alive."""
    postponed = list(session.postponed)
    session.postponed.clear()
    for problem, where, policy in postponed:
        search_or_postpone(problem, where, policy, session)
    for problem, where, _ in session.postponed:
        if not warn_if_doubtful(problem, where):
            files.warn_once("short of memory", f"too little memory is free to tune {problem}")
