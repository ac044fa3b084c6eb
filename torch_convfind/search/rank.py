"""Find: compiles a problem's candidates, drops the hopeless, checks and times the rest."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..algorithms.registry import Candidate
from ..core.problem import tf32_forbidden
from ..records.record import Result
from ..runtime import compiler, driver, files
from . import limits
from .check import Trial, WrongResult, seeded_inputs, trials
from .contest import Contest, Entry, Watch, apart_from_the_program, running
from .deadline import seconds_until
from .probe import probe
from .timing import Sampler, Stopwatch, in_turn, is_shared

_FINALISTS = 3
_HEAT_SAMPLES, _FINAL_SAMPLES = 2, 7
_SLOW_SAMPLES = 3  # for long calls on a CPU, where the probe's times also stand in for the heats
_LONG_US, _LOST_FACTOR = 2000, 1.5  # a slow finalist that is this far behind is not sampled to the end

DISTURBED = "other work disturbed its timing"
SHORT_OF_MEMORY = "too little memory was free to try every candidate"


class Findings(NamedTuple):
    """A result for each candidate, and if their ranking may not hold at another time, why."""

    results: list[Result]
    doubt: str | None = None


def _check(contest: Contest, entries: Sequence[Entry]) -> None:
    def judge(trial: Trial, entry: Entry) -> None:
        try:
            entry.note(error=max(trial.check(entry.executable), entry.result.error or 0.0))
        except WrongResult as wrong:
            if not entry.is_stock:
                raise
            entry.note(reason=f"it is inexact: {wrong}")
            files.warn_once("inexact stock", f"stock PyTorch is inexact on {trial.problem}: {wrong}")

    for trial in trials(contest.problem, contest.where, deadline=contest.deadline) if entries else ():
        for entry in entries:
            contest.attempt(entry, judge, trial, entry)
        del trial  # its memory is free before the next is made
        if not running(entries):
            break


def _qualify(contest: Contest) -> None:
    """Checks the promising entries. One that was dropped for a rival that proves wrong gets another chance."""
    pending, best_us = contest.entries, math.inf
    while pending:
        probe(contest, pending, best_us)
        _check(contest, running(pending))
        best_us = min((entry.time_us for entry in running(contest.entries)), default=math.inf)
        pending = [e for e in contest.entries if e.result.status == "dropped" and best_us >= e.hopeless_below_us]
        for entry in pending:
            entry.note(status="timed", reason=None, time_us=None)


def _race(contest: Contest, stopwatch: Stopwatch, runners: Sequence[Entry], samples: int, brief: bool) -> list[Sampler]:
    """Times the runners in turns, and returns the samplers of those that finish."""
    made = ((entry, contest.attempt(entry, stopwatch.sampler, entry.executable.run, brief)) for entry in runners)
    samplers = {entry: sampler for entry, sampler in made if sampler}
    for lap in range(samples):
        fastest = {entry: min(samplers[entry].times, default=math.inf) for entry in running(samplers)}
        for entry in in_turn(list(fastest), lap):
            if lap < _HEAT_SAMPLES or fastest[entry] <= max(_LONG_US, _LOST_FACTOR * min(fastest.values())):
                contest.attempt(entry, samplers[entry].take)
    for entry in running(samplers):
        entry.note(time_us=samplers[entry].time_us)
    return [samplers[entry] for entry in running(samplers)]


def _time(contest: Contest) -> bool:
    """Returns whether the times are sound. Disturbed ones are taken once more, in briefer samples."""
    problem, where = contest.problem, contest.where
    output_bytes = problem.output_view.numel * problem.dtype.itemsize
    stopwatch = Stopwatch(lambda: list(seeded_inputs(problem, where).values()), output_bytes)
    is_slow = where.type == "cpu" and min(entry.time_us for entry in running(contest.entries)) > _LONG_US
    for brief in (False, True):
        entries = running(contest.entries)
        for entry in entries if len(entries) > _FINALISTS and not is_slow else ():
            _race(contest, stopwatch, [entry], _HEAT_SAMPLES, brief)
        fastest = sorted(running(entries), key=lambda entry: entry.time_us)
        finalists = [entry for place, entry in enumerate(fastest) if place < _FINALISTS or entry.is_stock]
        samplers = _race(contest, stopwatch, finalists, _SLOW_SAMPLES if is_slow else _FINAL_SAMPLES, brief)
        shared = functools.cache(functools.partial(is_shared, where))
        if all(sampler.is_sound(shared) for sampler in samplers):
            return True
    return False


def _rank(contest: Contest, refusals: int) -> str | None:
    """Returns the doubt, if there is one. `refusals` were the `failed_allocations` before it began."""
    _qualify(contest)
    is_sound = not running(contest.entries) or _time(contest)
    is_short = any(entry.result.reason == limits.OUT_OF_MEMORY for entry in contest.entries)
    if is_short or limits.failed_allocations(contest.where) > refusals:
        return SHORT_OF_MEMORY
    if contest.problem.tf32 and tf32_forbidden():
        return "NVIDIA_TF32_OVERRIDE keeps stock from the TF32 that the problem allows"
    return None if is_sound else DISTURBED


def measure(
    candidates: Sequence[Candidate],
    where: torch.device,
    deadline: float = math.inf,
    watch: Watch | None = None,
    timed: bool = True,
) -> Findings:
    """Ranks the candidates of one problem. Unless `timed`, they are only checked.

    Raises OutOfTime after `deadline`, and torch.OutOfMemoryError if there is no room for Find itself or for stock.
    """
    problem, arch = candidates[0].problem, candidates[0].device.arch
    limits.require_memory(limits.bytes_to_check(problem), where)
    contest = Contest(candidates, where, deadline, watch)
    sources = [text for candidate in candidates for text in candidate.sources]
    doubt, refusals = None, limits.failed_allocations(where)
    with apart_from_the_program(problem, where):
        try:
            if timed and sources and (stock := [entry for entry in contest.entries if entry.is_stock]):
                compiler.compile_ahead(sources, arch, True)
                probe(contest, stock, math.inf)  # cuDNN searches while ours are compiled
            compiler.compile_all(sources, arch, seconds_until(deadline))
            if timed:
                doubt = _rank(contest, refusals)
            else:
                _check(contest, contest.entries)
        finally:
            if timed and where.type == "cuda":
                with contextlib.suppress(RuntimeError):  # a lost context must not hide whose fault it was
                    torch.cuda.empty_cache()  # nothing else can use the memory of the stream that was timed
    if sources and where.type == "cuda":
        driver.gpu(where.index).trim()
    return Findings([entry.result for entry in contest.entries], doubt)
