"""What happens on a miss: Find inside `tuning()`, then the best candidate that the policy allows."""

from __future__ import annotations

import functools

import torch
from tqdm import tqdm

from ..algorithms import registry
from ..algorithms.registry import Candidate
from ..core.device import Device
from ..core.policy import Policy
from ..core.problem import Problem
from ..core.solver import STOCK, NoSolverError
from ..records import store
from ..records.record import Result
from ..runtime import compiler, files
from ..runtime.driver import describe_device
from ..search import rank
from ..search.entrants import candidate_of, entrants, is_covered
from .reporting import Source, Verdict
from .scope import Scope, Session, tables

# Why each candidate that was checked without being timed is wrong, or None if it is right.
_checked: dict[tuple[Problem, torch.device, str, str, str], str | None] = {}


def is_capturing(where: torch.device) -> bool:
    return where.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_deterministic() -> bool:
    return torch._C._get_deterministic_algorithms() or torch._C._get_cudnn_deterministic()


def search(problem: Problem, where: torch.device, policy: Policy, session: Session) -> list[Result]:
    """Brings the problem's record up to date for this policy. Returns why the solvers that took no part did not."""
    device = describe_device(where)
    candidates, declined = entrants(problem, device, policy)
    forced = session.options.force and (problem, where) not in session.searched
    known = () if forced else store.load(problem, device).results
    if is_covered(candidates, known):
        return declined
    if session.bar is None:
        hidden = None if session.progress is None else not session.progress
        session.bar = tqdm(desc="torch_convfind", unit=" problems", disable=hidden)
    session.bar.set_postfix_str(f"{problem.direction} {problem}")
    results = rank.measure(candidates, where)
    store.save(problem, device, {result.key: result for result in (*known, *results)}.values())
    session.searched.add((problem, where))
    session.bar.update()
    for choices in tables:
        for key in [key for key, choice in list(choices.items()) if choice.problem == problem]:
            choices.pop(key, None)
    return declined


def _recorded(problem: Problem, device: Device, policy: Policy) -> tuple[Candidate, Verdict] | None:
    record = store.load(problem, device)
    timed = [result for result in record.results if result.status == "timed"]
    stock_us = next((result.time_us for result in timed if result.solver == STOCK), None)
    for result in timed:
        candidate = candidate_of(result, problem, device) if policy.allows(result.solver, problem.direction) else None
        if candidate and policy.fits(candidate.plan.workspace_bytes) and not candidate.unavailable:
            source: Source = "found" if record.found_here else "recorded"
            return candidate, Verdict(result.solver, candidate.config, source, result.time_us, stock_us)
    return None


def _why_wrong(candidate: Candidate, where: torch.device) -> str | None:
    key = (candidate.problem, where, candidate.solver.name, repr(candidate.config), candidate.fingerprint)
    if key not in _checked:
        if is_capturing(where):
            return "it cannot be checked during graph capture: run the model once before capturing"
        _checked[key] = rank.why_wrong(candidate, where)
    return _checked[key]


def _untimed(problem: Problem, where: torch.device, policy: Policy) -> tuple[Candidate, Verdict]:
    """The first right candidate in a fixed order: stock, or under deterministic flags our tuned solvers, first."""
    device = describe_device(where)
    first = [solver.name for solver in registry.TUNED] if is_deterministic() else []
    reasons: dict[str, str] = {}
    for name in dict.fromkeys([*first, *registry.solvers()]):
        candidates, declined = entrants(problem, device, policy, [name])
        reasons |= {result.solver: result.reason or "" for result in declined}
        for candidate in candidates:
            if name == STOCK:
                return candidate, Verdict(name, candidate.config, "stock")
            if not (reason := _why_wrong(candidate, where)):
                return candidate, Verdict(name, candidate.config, "forced")
            reasons[name] = reason
    raise NoSolverError.because(problem, reasons)


@functools.cache
def _warn_if_unavailable(device: Device) -> None:
    if device.type == "cuda" and (reason := compiler.unavailable(device)):
        files.warn_once("no kernels", f"stock PyTorch will do the work, because {reason}")


def decide(problem: Problem, where: torch.device, scope: Scope) -> tuple[Candidate, Verdict]:
    device = describe_device(where)
    _warn_if_unavailable(device)
    if is_deterministic():
        return _untimed(problem, where, scope.policy)
    if scope.session and not is_capturing(where):
        try:
            search(problem, where, scope.policy, scope.session)
        except torch.OutOfMemoryError:
            scope.session.short_of_memory.append((problem, where, scope.policy))
    return _recorded(problem, device, scope.policy) or _untimed(problem, where, scope.policy)
