"""Find: compiles a problem's candidates, drops the hopeless, checks and times the rest."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..algorithms.registry import Candidate
from ..core.solver import STOCK
from ..records.record import Result, Status
from ..runtime import compiler, files
from ..runtime.executable import Executable
from .check import Trial, WrongResult, seeded_inputs, trials
from .entrants import result_of
from .timing import Stopwatch, rough_us

# One run includes host time and noise, so only a candidate this far behind the best is dropped after it.
_HOPELESS_FACTOR, _HOPELESS_EXTRA_US = 4, 200
_FINALISTS = 3


@contextlib.contextmanager
def _apart_from_the_program(where: torch.device) -> Iterator[None]:
    """Hides the work inside from autograd, autocast and modes, and gives back the memory that it took."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        for guard in (torch.no_grad, torch._C._DisableAutocast, torch._C.DisableTorchFunction, _disable_current_modes):
            stack.enter_context(guard())
        if where.type == "cuda":
            stack.enter_context(torch.cuda.device(where))
            stack.callback(torch.cuda.empty_cache)
        yield


class _Entry:
    """A candidate on its way through Find. It is still in the running while its status is `timed`."""

    def __init__(self, candidate: Candidate, where: torch.device) -> None:
        self.candidate, self.where = candidate, where
        self.result = result_of(candidate)

    @functools.cached_property
    def executable(self) -> Executable:
        return self.candidate.load(self.where)

    @property
    def time_us(self) -> float:
        return self.result.time_us or math.inf

    def note(self, **facts: Any) -> None:
        self.result = replace(self.result, **facts)

    def leave(self, status: Status, reason: str, time_us: float | None = None) -> None:
        self.note(status=status, reason=reason, time_us=time_us, error=None)


def _running(entries: Iterable[_Entry]) -> list[_Entry]:
    return [entry for entry in entries if entry.result.status == "timed"]


def _stage(entries: Iterable[_Entry], work: Callable[[_Entry], None]) -> None:
    """Does some work on each entry still in the running, and rejects those on which it raises."""
    for entry in _running(entries):
        try:
            work(entry)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            if entry.where.type == "cuda":
                torch.cuda.synchronize()  # raises if the context is lost, which is no verdict on any candidate
            entry.leave(
                "rejected", str(error) if isinstance(error, WrongResult) else f"{type(error).__name__}: {error}"
            )


def _probe(entries: Sequence[_Entry]) -> None:
    """Gives each entry a rough time, unless its solver's own bound says that it has already lost."""
    problem, device = entries[0].candidate.problem, entries[0].candidate.device
    operands = list(seeded_inputs(problem, entries[0].where).values())

    def bound(entry: _Entry) -> float:
        return entry.candidate.solver.least_time_us(problem, device)

    def probe(entry: _Entry) -> None:
        if bound(entry) > min(other.time_us for other in entries):
            entry.leave("dropped", "it cannot be fast enough", bound(entry))
        else:
            entry.note(time_us=min(rough_us(entry.executable.run, operands) for _ in range(2)))

    _stage(sorted(entries, key=bound), probe)


def _check(entries: Sequence[_Entry]) -> None:
    def judge(trial: Trial, entry: _Entry) -> None:
        try:
            entry.note(error=max(trial.check(entry.executable), entry.result.error or 0.0))
        except WrongResult as wrong:
            if entry.result.solver != STOCK:
                raise
            files.warn_once("inexact stock", f"stock PyTorch is inexact on {trial.problem}: {wrong}")

    for trial in trials(entries[0].candidate.problem, entries[0].where):
        _stage(entries, functools.partial(judge, trial))
        del trial  # its memory is free before the next is made


def _check_the_promising(entries: Sequence[_Entry]) -> None:
    """Checks the entries near the best, and drops the rest once a right one that fast is known."""
    waiting, best = _running(entries), math.inf
    while waiting:
        limit = _HOPELESS_FACTOR * min(best, *(entry.time_us for entry in waiting)) + _HOPELESS_EXTRA_US
        near = [entry for entry in waiting if entry.time_us <= limit or entry.result.solver == STOCK]
        if not near:
            break
        _check(near)
        best = min([best, *(entry.time_us for entry in _running(near))])
        waiting = [entry for entry in waiting if entry not in near]
    for entry in waiting:
        entry.leave("dropped", "it was far slower than the best in a first run", entry.time_us)


def _time(entries: Sequence[_Entry]) -> None:
    problem, where = entries[0].candidate.problem, entries[0].where
    output_bytes = problem.output_view.numel * problem.dtype.itemsize
    stopwatch = Stopwatch(lambda: list(seeded_inputs(problem, where).values()), output_bytes)
    _stage(entries, lambda entry: entry.note(time_us=stopwatch.compare([entry.executable.run], samples=2)[0]))
    fastest = sorted(_running(entries), key=lambda entry: entry.time_us)
    finalists = [entry for place, entry in enumerate(fastest) if place < _FINALISTS or entry.result.solver == STOCK]
    times = stopwatch.compare([entry.executable.run for entry in finalists], samples=7)
    for entry, time_us in zip(finalists, times, strict=True):
        entry.note(time_us=time_us)


def measure(candidates: Sequence[Candidate], where: torch.device) -> list[Result]:
    """A result for each candidate of one problem. Running out of memory raises, and is nobody's loss."""
    entries = [_Entry(candidate, where) for candidate in candidates]
    compiler.compile_all((text for candidate in candidates for text in candidate.sources), candidates[0].device.arch)
    with _apart_from_the_program(where):
        _probe(entries)
        _check_the_promising(entries)
        if running := _running(entries):
            _time(running)
    return [entry.result for entry in entries]


def why_wrong(candidate: Candidate, where: torch.device) -> str | None:
    """Checks one candidate without timing it."""
    entry = _Entry(candidate, where)
    with _apart_from_the_program(where):
        _check([entry])
    return entry.result.reason
