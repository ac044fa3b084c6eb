"""What Find learned about one problem, and its JSON form."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from ..core.problem import DTYPE_NAMES, Problem
from ..core.solver import STOCK

FORMAT = 1
STOCK_MARGIN = 1.03
"""Stock wins unless another candidate is this many times as fast."""

Status = Literal["timed", "dropped", "rejected", "declined"]
_STATUSES: tuple[Status, ...] = ("timed", "dropped", "rejected", "declined")


@dataclass(frozen=True)
class Result:
    """How one candidate fared.

    `timed`: it passed the check with `error`, as a fraction of what is allowed, and took `time_us`.
    `dropped`: it was too slow to deserve either, and `time_us` is a rough figure or a lower bound.
    `rejected`: it failed for `reason`. `declined`: it does not apply, for `reason`; these are never stored.
    """

    solver: str
    config: Mapping[str, int]
    status: Status
    time_us: float | None = None
    workspace_bytes: int = 0
    error: float | None = None
    reason: str | None = None
    fingerprint: str = ""

    @property
    def key(self) -> tuple[str, tuple[tuple[str, int], ...]]:
        return self.solver, tuple(sorted(self.config.items()))


def ranked(results: Iterable[Result]) -> tuple[Result, ...]:
    """Best first."""

    def order(result: Result) -> tuple[int, float]:
        return _STATUSES.index(result.status), (result.time_us or 0) / (STOCK_MARGIN if result.solver == STOCK else 1)

    return tuple(sorted(results, key=order))


def describe_problem(problem: Problem) -> dict[str, Any]:
    """Everything that a record depends on, as JSON values."""
    return {
        "direction": problem.direction,
        "device": problem.device,
        "dtype": DTYPE_NAMES[problem.dtype],
        **{name: [list(view.shape), list(view.significant_strides)] for name, view in problem.views.items()},
        **{name: list(v) if isinstance(v, tuple) else v for name, v in problem.geometry._asdict().items()},
        "prologue": [[op.kind, *map(float, op.args)] for op in problem.prologue],
        "epilogue": [[op.kind, *map(float, op.args)] for op in problem.epilogue],
        "aligned": problem.aligned,
        "tf32": problem.tf32,
    }


def to_json(problem: Problem, results: Iterable[Result]) -> dict[str, Any]:
    return {"format": FORMAT, "problem": describe_problem(problem), "results": [asdict(r) for r in results]}


def from_json(data: Any, problem: Problem) -> tuple[Result, ...]:
    """Raises ValueError, naming the cause, unless `data` is a well-formed record of this problem."""
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError(f"it is not a record of format {FORMAT}")
    if data.get("problem") != describe_problem(problem):
        raise ValueError("it describes another problem")
    try:
        results = [Result(**fields) for fields in data["results"]]
    except (KeyError, TypeError):
        raise ValueError("its results are malformed") from None
    if not all(map(_well_formed, results)):
        raise ValueError("its results are malformed")
    return ranked(results)


def _well_formed(result: Result) -> bool:
    measured = isinstance(result.time_us, float) and math.isfinite(result.time_us) and result.time_us >= 0
    return (
        isinstance(result.solver, str)
        and isinstance(result.fingerprint, str)
        and isinstance(result.config, dict)
        and all(isinstance(value, int) for value in (*result.config.values(), result.workspace_bytes))
        and isinstance(result.error, float | None)
        and isinstance(result.reason, str | None)
        and (result.time_us is None if result.status == "rejected" else result.status in _STATUSES[:2] and measured)
    )
