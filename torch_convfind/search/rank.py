"""Find: compiles a problem's candidates, drops the hopeless, checks and times the rest."""

from __future__ import annotations

import contextlib
import math
import statistics
from collections.abc import Callable, Sequence

import torch

from ..algorithms.registry import Candidate
from ..records.record import Result
from ..runtime import compiler, driver, files
from . import limits
from .check import Trial, WrongResult, seeded_inputs, trials
from .contest import Contest, Entry, Watch, apart_from_the_program, is_capturable, running
from .deadline import seconds_until
from .probe import probe
from .timing import Stopwatch, in_turn

_FINALISTS = 3
_HEAT_SAMPLES, _FINAL_SAMPLES = 2, 7
_SLOW_SAMPLES = 3  # for long calls on a CPU, where the probe's times also stand in for the heats
_LONG_US, _LOST_FACTOR = 2000, 1.5  # a slow finalist that is this far behind is not sampled to the end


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


def _time(contest: Contest) -> None:
    problem, entries = contest.problem, running(contest.entries)
    output_bytes = problem.output_view.numel * problem.dtype.itemsize
    stopwatch = Stopwatch(lambda: list(seeded_inputs(problem, contest.where).values()), output_bytes)
    graphs = all(is_capturable(entry.candidate) for entry in entries)
    # Other programs share a CPU, and only ever add time.
    typical: Callable[[list[float]], float] = min if contest.where.type == "cpu" else statistics.median

    def race(runners: Sequence[Entry], samples: int) -> None:
        make, samplers = stopwatch.sampler_maker(graphs), {}
        for entry in runners:
            if sampler := contest.attempt(entry, make, entry.executable.run):
                samplers[entry] = sampler
            else:
                make = stopwatch.sampler_maker(graphs)  # torch cannot reuse a memory pool whose only graph is gone
        times: dict[Entry, list[float]] = {entry: [] for entry in runners}
        for lap in range(samples + 1):
            best_us = min((min(times[entry], default=math.inf) for entry in running(runners)), default=math.inf)
            for entry, sample in in_turn(list(samplers.items()), lap):
                has_lost = lap > _HEAT_SAMPLES and min(times[entry], default=0) > max(_LONG_US, _LOST_FACTOR * best_us)
                if not has_lost and (time_us := contest.attempt(entry, sample)) is not None:
                    times[entry].append(time_us)
        for entry in running(runners):
            entry.note(time_us=typical(times[entry][1:]))

    is_slow = contest.where.type == "cpu" and min(entry.time_us for entry in entries) > _LONG_US
    for entry in entries if len(entries) > _FINALISTS and not is_slow else ():
        race([entry], _HEAT_SAMPLES)
    fastest = sorted(running(entries), key=lambda entry: entry.time_us)
    finalists = [entry for place, entry in enumerate(fastest) if place < _FINALISTS or entry.is_stock]
    race(finalists, _SLOW_SAMPLES if is_slow else _FINAL_SAMPLES)


def measure(
    candidates: Sequence[Candidate],
    where: torch.device,
    deadline: float = math.inf,
    watch: Watch | None = None,
    timed: bool = True,
) -> list[Result]:
    """A result for each candidate of one problem. Unless `timed`, they are only checked.

    Raises OutOfTime after `deadline`, and torch.OutOfMemoryError if there is no room for Find itself or for stock.
    """
    problem, arch = candidates[0].problem, candidates[0].device.arch
    limits.require_memory(limits.bytes_to_check(problem), where)
    contest = Contest(candidates, where, deadline, watch)
    sources = [text for candidate in candidates for text in candidate.sources]
    compiler.compile_all(sources, arch, seconds_until(deadline))
    with apart_from_the_program(problem, where):
        try:
            if not timed:
                _check(contest, contest.entries)
            else:
                _qualify(contest)
                if running(contest.entries):
                    _time(contest)
        finally:
            if timed and where.type == "cuda":
                with contextlib.suppress(RuntimeError):  # a lost context must not hide whose fault it was
                    torch.cuda.empty_cache()  # nothing else can use the memory of the graphs that were timed
    if sources and where.type == "cuda":
        driver.gpu(where.index).trim()
    return [entry.result for entry in contest.entries]
