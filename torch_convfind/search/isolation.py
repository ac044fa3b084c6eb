"""Where Find runs: in a worker, where a candidate that hangs or crashes costs only itself, or in this process."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing import Pipe
from typing import Any

import torch

from ..algorithms import registry
from ..algorithms.registry import Candidate
from ..core.solver import STOCK
from ..records import casualties
from ..records.record import Result
from ..runtime import compiler, files
from ..runtime.executable import wait_for
from . import limits, rank
from .contest import BrokenContext
from .deadline import seconds_until
from .entrants import result_of
from .rank import Findings
from .worker import IDLE_SECONDS, Job, Settings

DEFAULT_TIMEOUT = 10.0
_NOT_LOADED = re.compile("(Attribute|Import|Key|ModuleNotFound|Name|NotImplemented)Error: ")
_STOCK_MULTIPLE = 20  # on a large problem, a candidate may take this many times stock's longest turn on top
_LONGEST_OTHER_SECONDS = 1800  # for stock, and for starting, compiling and the reference
# `multiprocessing` would run the user's script again, and `-m` would put the working folder first on the path.
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; from torch_convfind.search import worker; worker.serve(int(sys.argv[1]))"
)


class WorkerError(RuntimeError):
    """The worker failed while no candidate was running."""


class _NoWorker(WorkerError):
    """It failed before it had run anything, as on a GPU that admits only one process."""


class _Casualty(Exception):
    def __init__(self, number: int, reason: str) -> None:
        self.number, self.reason = number, reason


class _Worker:
    def __init__(self, benchmark: bool) -> None:
        self.benchmark, self._has_run = benchmark, False
        self._connection, theirs = Pipe()
        with theirs:
            # It prints to our stderr. In a session of its own, Ctrl-C reaches only us, and its children die with it.
            command = [sys.executable, "-c", _START, str(theirs.fileno()), *map(str, sys.path)]
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=2, pass_fds=[theirs.fileno()], start_new_session=True
            )
        self._owner, self._last_used = os.getpid(), time.monotonic()

    @property
    def is_ready(self) -> bool:
        is_awake = time.monotonic() - self._last_used < IDLE_SECONDS - 10
        return self._owner == os.getpid() and is_awake and self._process.poll() is None

    def stop(self) -> None:
        self._connection.close()
        if self._owner == os.getpid() and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(5)

    def _receive(self, patience: float, deadline: float) -> tuple[str, Any]:
        if not self._connection.poll(min(patience, _LONGEST_OTHER_SECONDS, seconds_until(deadline) or math.inf)):
            seconds_until(deadline)
            return "failed", f"it did not finish within {patience:.0f} s"
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
        if (status := self._process.returncode or 0) == -signal.SIGKILL:  # which is how Linux takes memory back
            return "failed", limits.OUT_OF_MEMORY
        return "failed", f"it crashed: {signal.strsignal(-status) if status < 0 else f'exit status {status}'}"

    def run(self, job: Job, timeout: float, deadline: float) -> Findings:
        with contextlib.suppress(OSError):  # it has died, and the first reply will say how
            self._connection.send(job)
        number, stock_seconds = None, 0.0
        while True:
            began, is_stock = time.monotonic(), number is not None and job.candidates[number][0] == STOCK
            patience = timeout + _STOCK_MULTIPLE * stock_seconds
            kind, value = self._receive(_LONGEST_OTHER_SECONDS if number is None or is_stock else patience, deadline)
            self._last_used = time.monotonic()
            if is_stock:
                stock_seconds = max(stock_seconds, self._last_used - began)
            if kind == "done":
                return value
            if kind == "running":
                number, self._has_run = value, True
            elif kind == "out of memory" or (value == limits.OUT_OF_MEMORY and (number is None or is_stock)):
                raise torch.OutOfMemoryError(value)
            elif number is not None:
                raise _Casualty(number, value)
            elif limits.is_out_of_memory(RuntimeError(value)):
                raise torch.OutOfMemoryError(value)
            elif not self._has_run:
                raise _NoWorker(f"no worker process could start: {value}")
            else:
                raise WorkerError(f"the worker process failed outside any candidate: {value}")


_workers: list[_Worker] = []  # at most one, used under the dispatcher's lock
_without_workers: set[torch.device] = set()


@atexit.register
def stop_worker() -> None:
    while _workers:
        _workers.pop().stop()


def _run(job: Job, timeout: float, deadline: float) -> Findings:
    # Torch keeps the cuDNN plan that it first chose for a shape, whatever `cudnn.benchmark` says later.
    if not (_workers and _workers[0].is_ready and _workers[0].benchmark == job.problem.benchmark):
        stop_worker()
        try:
            _workers.append(_Worker(job.problem.benchmark))
        except OSError as error:
            raise _NoWorker(f"no worker process could start: {error}") from error
    try:
        return _workers[0].run(job, timeout, deadline)
    except BaseException:
        stop_worker()
        raise


def _pickled_plugins(candidates: Sequence[Candidate]) -> tuple[dict[str, bytes], dict[str, str]]:
    """The solvers that a worker lacks, and why the rest of them cannot be sent."""
    import cloudpickle  # unlike pickle, it also carries classes from the user's script or notebook

    plugins, faults = {}, {}
    for name, solver in {c.solver.name: c.solver for c in candidates if c.solver.name not in registry.BUILT_IN}.items():
        try:
            plugins[name] = cloudpickle.dumps(solver)
        except Exception as error:
            faults[name] = f"it cannot be sent to a worker: {error!r}"
    return plugins, faults


def _in_worker(
    candidates: Sequence[Candidate], where: torch.device, deadline: float, timeout: float, timed: bool
) -> Findings:
    """After a hang or a crash, the others start again in a new worker. What a worker cannot load is `declined`."""
    problem, device = candidates[0].problem, candidates[0].device
    compiler.compile_all((text for c in candidates for text in c.sources), device.arch, seconds_until(deadline))
    if where.type == "cuda" and torch.cuda.is_initialized():
        wait_for(where)
        torch.cuda.empty_cache()  # the worker cannot use what our allocator holds
    plugins, faults = _pickled_plugins(candidates)
    blank, doubt = list(map(result_of, candidates)), None
    results = [replace(r, status="declined", reason=faults[r.solver]) for r in blank if r.solver in faults]
    left = [result for result in blank if result.solver not in faults]
    while left:
        job = Job(problem, where, [(r.solver, r.config) for r in left], plugins, timed, Settings.current())
        try:
            found = _run(job, timeout, deadline)
            if found.doubt == rank.SHORT_OF_MEMORY and where.type == "cuda":
                stop_worker()  # it would keep the cuDNN plan that it made do with
            return Findings(results + found.results, doubt or found.doubt)
        except _Casualty as casualty:
            results.append(lost := replace(left.pop(casualty.number), status="rejected", reason=casualty.reason))
            if lost.reason == limits.OUT_OF_MEMORY:
                doubt = rank.SHORT_OF_MEMORY
            elif lost.solver != STOCK:
                casualties.add(problem, device, lost)
    return Findings(results, doubt)


def _in_process(candidates: Sequence[Candidate], where: torch.device, deadline: float, timed: bool) -> Findings:
    """If a candidate takes the process or its GPU with it, a note tells the next process."""
    tags = ["" if c.solver.name == STOCK else casualties.tag(result_of(c)) for c in candidates]
    note, is_broken = casualties.Note(candidates[0].problem, candidates[0].device), False

    def watch(number: int | None) -> None:
        note.write("" if number is None else tags[number])

    try:
        return rank.measure(candidates, where, deadline, watch=watch, timed=timed)
    except BrokenContext:
        is_broken = True
        raise
    finally:
        note.close(keep=is_broken)


def _excused(result: Result) -> Result:
    """A plug-in may rely on what only the user's program has loaded, such as an operator of its own."""
    if result.solver not in registry.BUILT_IN and _NOT_LOADED.match(result.reason or ""):
        return replace(result, status="declined", reason=f"in a worker it raised {result.reason}")
    return result


def measure(
    candidates: Sequence[Candidate],
    where: torch.device,
    isolate: bool | None,
    deadline: float = math.inf,
    timeout: float = DEFAULT_TIMEOUT,
    timed: bool = True,
) -> Findings:
    """As `rank.measure`: in a worker, here, or if `isolate` is None in a worker as far as that is possible."""
    if isolate is False or (isolate is None and where in _without_workers):
        return _in_process(candidates, where, deadline, timed)
    try:
        found = _in_worker(candidates, where, deadline, timeout, timed)
    except _NoWorker as error:
        if isolate:
            raise
        _without_workers.add(where)
        files.warn_once("no worker", f"candidates run in this process, because {error}")
        return _in_process(candidates, where, deadline, timed)
    if isolate is None:
        found = found._replace(results=list(map(_excused, found.results)))
    strays = [result for result in found.results if result.status == "declined"]
    for result in strays:
        fate = "is left out" if isolate else "runs in this process"
        files.warn_once(f"not isolated {result.solver}", f"{result.solver} {fate}, because {result.reason}")
    if isolate or not strays:
        return found
    # They are timed beside the candidates that the worker has shown to be safe.
    safe = {result.key for result in found.results if result.status in ("timed", "declined")}
    again = _in_process([c for c in candidates if result_of(c).key in safe], where, deadline, timed)
    return Findings([r for r in found.results if r.key not in safe] + again.results, found.doubt or again.doubt)
