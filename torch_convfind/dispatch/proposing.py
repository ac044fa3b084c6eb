"""What pins, records and the cost model suggest for a problem. Nothing here compiles or runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..algorithms.registry import Candidate
from ..core.device import Device
from ..core.policy import Policy
from ..core.problem import Problem
from ..core.solver import STOCK
from ..records import nearest, store
from ..records.record import STOCK_MARGIN, Key, Record, Result
from ..search.entrants import identity, leading, lent, offered
from . import estimating
from .usage import Source, Verdict

_SETUP_US = 60
"""cuDNN takes about 2 ms to meet a size. This is that, spread over the calls after which it counts as recurring."""


class Proposal(NamedTuple):
    candidate: Candidate
    verdict: Verdict
    is_checked: bool
    has_run_here: bool = False  # at another size
    is_stopgap: bool = False  # stock will be faster if this size recurs


def _pinned(records: Sequence[Record], problem: Problem, device: Device, policy: Policy) -> Iterator[Proposal]:
    """`records` are the problem's `related` ones."""
    for pin in dict.fromkeys(record.pinned for record in records if record.pinned):
        if candidate := offered(pin[0], dict(pin[1]), problem, device, policy):
            verdict, is_checked = Verdict(pin[0], candidate.config, "forced"), False
            for record in sorted(records, key=lambda record: record.problem.benchmark != problem.benchmark):
                if result := next((r for r in record.timed if (r.key, r.fingerprint) == identity(candidate)), None):
                    verdict = replace(verdict, time_us=result.time_us, stock_time_us=record.stock_us)
                    is_checked = record.is_local
                    break
            yield Proposal(candidate, verdict, is_checked)


def _ranked(record: Record, problem: Problem, device: Device, policy: Policy) -> Iterator[tuple[Result, Candidate]]:
    """A record's timed results that are still offered, best first by time and host time. Each is planned in turn."""
    charge_us = policy.python_us if device.type == "cuda" else 0
    in_python: list[tuple[Result, Candidate]] = []
    for result in sorted(record.timed, key=_time_us) if charge_us else record.timed:
        while in_python and _time_us(in_python[0][0]) + charge_us <= _time_us(result):
            yield in_python.pop(0)
        if candidate := offered(result.solver, result.config, problem, device, policy):
            if charge_us and candidate.plan.has_python:
                in_python.append((result, candidate))
            else:
                yield result, candidate
    yield from in_python


def _time_us(result: Result) -> float:
    return result.time_us or 0


def _recorded(record: Record, problem: Problem, device: Device, policy: Policy) -> Iterator[Proposal]:
    if record.stock_us is None and policy.allows(STOCK, problem.direction):
        return  # stock took no part, so nothing is known to beat it
    source: Source = "found" if record.origin == "found" else "recorded"
    for result, candidate in _ranked(record, problem, device, policy):
        if record.is_local and candidate.fingerprint != result.fingerprint:
            return  # the kernel has changed since, so the record is good for a guess at most
        verdict = Verdict(result.solver, candidate.config, source, result.time_us, record.stock_us)
        yield Proposal(candidate, verdict, record.is_local or result.solver == STOCK)


def _guess(candidate: Candidate, has_run_here: bool = False) -> Proposal:
    return Proposal(candidate, Verdict(candidate.solver.name, candidate.config, "guessed"), False, has_run_here)


def _winners(problem: Problem, device: Device, policy: Policy) -> Iterator[Proposal]:
    """Winners at other sizes, nearest first, and then the cost model's. Stock's win nearby ends the list early."""
    has_stock, is_stock_near, rejected = policy.allows(STOCK, problem.direction), False, set[Key]()
    for record, ratio in nearest.neighbours(store.Family(problem, device)):
        rejected |= {result.key for result in record.results if result.status == "rejected"}
        if ratio > nearest.NEAR and is_stock_near:
            return
        is_alike = ratio <= nearest.ALIKE and record.is_local and record.stock_us is not None
        winners = record.faster_than_stock(STOCK_MARGIN if is_alike else nearest.GUESS_MARGIN)
        winners = winners if has_stock else record.timed
        if is_alike and not winners:
            return
        is_stock_near |= ratio <= nearest.NEAR and record.stock_us is not None and not winners
        by_far = record.faster_than_stock(nearest.SUBSTITUTE_MARGIN)
        for result in winners:
            if ratio > nearest.NEAR:
                found: Iterable[Candidate] = leading(result.solver, problem, device, policy)
            else:
                same = lent(result.solver, result.config, problem, device, policy, or_similar=result in by_far)
                found = [same] if same else []
            yield from (_guess(one, record.is_local) for one in found if identity(one)[0] not in rejected)
    if has_stock and not is_stock_near:
        guesses = estimating.guesses(problem, device, policy)
        yield from (_guess(candidate) for candidate in guesses if identity(candidate)[0] not in rejected)


def _close_behind(problem: Problem, device: Device, policy: Policy) -> Iterator[Proposal]:
    """What is expected to lose to stock by less than `_SETUP_US`."""
    near = (record for record, _ in nearest.neighbours(store.Family(problem, device), nearest.NEAR) if record.stock_us)
    if record := next(near, None):
        close = (result for result in record.timed if _time_us(result) <= (record.stock_us or 0) + _SETUP_US)
        offers = (lent(result.solver, result.config, problem, device, policy) for result in close)
        yield from (_guess(candidate, record.is_local) for candidate in offers if candidate)
    else:
        charged = replace(policy, python_us=policy.python_us + _SETUP_US)
        yield from map(_guess, estimating.guesses(problem, device, charged))


def borrowed(problem: Problem, device: Device, policy: Policy, is_passing: bool = False) -> Iterator[Proposal]:
    """At a size that `is_passing`, and so may never come again, whatever calls cuDNN comes last."""
    if not (is_passing and device.type == "cuda"):
        yield from _winners(problem, device, policy)
        return
    by_stock = []
    for proposal in _winners(problem, device, policy):
        if proposal.verdict.solver.startswith(STOCK):
            by_stock.append(proposal)
        else:
            yield proposal._replace(is_stopgap=bool(by_stock))
    behind = _close_behind(problem, device, policy)
    yield from (one._replace(is_stopgap=True) for one in behind if not one.verdict.solver.startswith(STOCK))
    yield from by_stock


def proposals(problem: Problem, device: Device, policy: Policy, is_passing: bool = False) -> Iterator[Proposal]:
    """Best first: a pin, the problem's own winners, and then what is `borrowed`."""
    family = store.Family(problem, device)
    yield from _pinned(list(family.related()), problem, device, policy)
    records = []
    for record in family.records():
        records.append(record)
        yield from _recorded(record, problem, device, policy)
    if not any(r.solver == STOCK and r.status == "rejected" for record in records for r in record.results):
        yield from borrowed(problem, device, policy, is_passing)
