"""How users steer Find: `tuning`, `using` and `find`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

import torch

from ..algorithms import registry
from ..core.policy import Policy, Selection, Tuning
from ..core.problem import DIRECTIONS, Problem
from ..core.solver import Solver
from ..records import store
from ..records.record import Result
from ..runtime import files
from ..runtime.driver import describe_device
from ..search.entrants import candidate_of
from . import choosing
from .reporting import table
from .scope import Session, state

_SolverT = TypeVar("_SolverT", bound=Solver | type[Solver])


class tuning:
    """While this is open, each problem with no record is checked, timed and recorded.

    `search` tries every config of each solver and not just its shortlist. `force` ignores and replaces records, once a
    problem. `workspace_limit` leaves out candidates that need more bytes of scratch. `progress` shows or hides the
    progress bar; by default it shows on a terminal. Callbacks can use `start()` and `stop()` in place of `with`.
    """

    def __init__(
        self,
        *,
        search: bool = False,
        force: bool = False,
        workspace_limit: int | None = None,
        progress: bool | None = None,
    ) -> None:
        if workspace_limit is not None and not isinstance(workspace_limit, int | float):
            raise TypeError(f"workspace_limit is a number of bytes, not {workspace_limit!r}")
        if workspace_limit is not None and not workspace_limit >= 0:
            raise ValueError(f"workspace_limit must be zero or more bytes, not {workspace_limit}")
        self._options, self._progress = Tuning(bool(search), bool(force), workspace_limit), progress
        self._session: Session | None = None

    def start(self) -> tuning:
        if self._session:
            raise RuntimeError("this tuning block is already open")
        self._session = Session(self._options, self._progress)
        state.open(self._session)
        if self._options.force:
            state.forget_choices()
        return self

    def stop(self) -> None:
        if not (session := self._session):
            raise RuntimeError("this tuning block is not open")
        self._session = None
        state.close(session)
        try:
            _retry(session)
        finally:
            if session.bar is not None:
                session.bar.close()
            session.progress, session.bar = False, None

    def __enter__(self) -> tuning:
        return self.start()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind and self._session:
            self._session.short_of_memory.clear()
        self.stop()


def _retry(session: Session) -> None:
    """Tunes what ran out of memory while the model's activations were alive."""
    with state.lock:
        for problem, where, policy in session.short_of_memory:
            try:
                choosing.search(problem, where, policy, session)
            except torch.OutOfMemoryError:
                files.warn_once("short of memory", f"too little memory is free to tune {problem}")
                state.forget_choices()  # so that a later block tries again
        session.short_of_memory.clear()


class using:
    """While this is open, only the named solvers run, and never those in `exclude`.

    `"direct:bwd_weights"` names a solver for one direction and leaves the others alone. Nested blocks all apply.
    """

    def __init__(self, *names: str, exclude: str | Iterable[str] = ()) -> None:
        self._selection = Selection(names, (exclude,) if isinstance(exclude, str) else tuple(exclude))
        for name in (*self._selection.names, *self._selection.exclude):
            if not isinstance(name, str):
                raise TypeError(f"using() takes solver names, not {name!r}")
            solver, colon, direction = name.partition(":")
            if solver not in registry.solvers():
                raise ValueError(f"no solver is named {solver!r}; there are {', '.join(registry.solvers())}")
            if colon and direction not in DIRECTIONS:
                raise ValueError(f"no direction is named {direction!r}; there are {', '.join(DIRECTIONS)}")

    def __enter__(self) -> None:
        state.open(self._selection)

    def __exit__(self, *_: object) -> None:
        state.close(self._selection)


class Ranking(list[Result]):
    def __str__(self) -> str:
        lines = [
            (
                r.solver,
                " ".join(f"{name}={value}" for name, value in r.config.items()),
                r.status,
                r.time_us,
                r.workspace_bytes,
                None if r.error is None else f"{r.error:.2g}",
                r.reason or "",
            )
            for r in self
        ]
        return table(("solver", "config", "status", "time_us", "workspace_bytes", "error", "reason"), lines)

    __repr__ = __str__


def find(problem: Problem) -> Ranking:
    """Every candidate for a problem, best first, then the solvers that decline it. It prints as a table.

    It measures what the problem's record lacks, obeying any open `tuning()` and `using()` blocks.
    """
    if not isinstance(problem, Problem):
        raise TypeError(f"find() takes a Problem, such as Problem.create(input_shape, weight_shape), not {problem!r}")
    if problem.device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("the problem is for a CUDA device, and this machine has none")
    where = torch.device("cuda", torch.cuda.current_device()) if problem.device == "cuda" else torch.device("cpu")
    if choosing.is_capturing(where):
        raise RuntimeError("find() cannot time anything during CUDA graph capture")
    scope, device = state.scope, describe_device(where)
    session = scope.session or Session(Tuning())
    policy = Policy(scope.policy.selections, session.options)
    with state.lock:
        declined = choosing.search(problem, where, policy, session)
    current = [
        result
        for result in store.load(problem, device).results
        if policy.allows(result.solver, problem.direction)
        and policy.fits(result.workspace_bytes)
        and candidate_of(result, problem, device)
    ]
    return Ranking([*current, *declined])


def register_solver(solver: _SolverT) -> _SolverT:
    """Lets a solver compete in Find. Takes an instance or a class, and returns it, so it works as a decorator."""
    registry.add(solver)
    state.forget_choices()
    return solver
