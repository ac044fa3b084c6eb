"""What Find learned about one problem, and its JSON form."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from ..core.problem import Problem
from ..core.solver import STOCK
from .description import describe_problem, parse_problem
from .environment import Environment, parse_environment

FORMAT = 1
STOCK_MARGIN = 1.03
"""Stock wins unless another candidate is this many times as fast."""

Status = Literal["timed", "dropped", "rejected", "declined"]
_STATUSES: tuple[Status, ...] = ("timed", "dropped", "rejected", "declined")
Origin = Literal["found", "recorded", "pinned", "imported", "shipped"]
Key: TypeAlias = tuple[str, tuple[tuple[str, int], ...]]


def key_of(solver: str, config: Mapping[str, int]) -> Key:
    return solver, tuple(sorted(config.items()))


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
    def key(self) -> Key:
        return key_of(self.solver, self.config)


def ranked(results: Iterable[Result]) -> tuple[Result, ...]:
    """Best first."""

    def order(result: Result) -> tuple[int, float]:
        return _STATUSES.index(result.status), (result.time_us or 0) / (STOCK_MARGIN if result.solver == STOCK else 1)

    return tuple(sorted(results, key=order))


@dataclass(frozen=True)
class Record:
    """A problem's ranked results. `origin` is `found` in this process, `recorded` by another, or from elsewhere.

    One whose origin is `pinned` holds only a pin. One with a `doubt` may not hold at another time, and is never stored.
    """

    problem: Problem
    environment: Environment
    results: tuple[Result, ...]
    origin: Origin
    pinned: Key | None = None
    doubt: str | None = None

    @property
    def is_local(self) -> bool:
        """Whether its checks were made in the environment that it is filed under."""
        return self.origin in ("found", "recorded")

    @property
    def timed(self) -> list[Result]:
        return [result for result in self.results if result.status == "timed"]

    @property
    def stock_us(self) -> float | None:
        return next((result.time_us for result in self.timed if result.solver == STOCK), None)

    def faster_than_stock(self, factor: float) -> list[Result]:
        stock_us = self.stock_us or 0
        return [result for result in self.timed if (result.time_us or 0) * factor <= stock_us > 0]


def superseded(older: Record | None, newer: Record) -> Record:
    """The newer results and the newer pin, of those that there are."""
    if older is None:
        return newer
    return dataclasses.replace(newer if newer.results else older, pinned=newer.pinned or older.pinned)


def to_json(record: Record) -> dict[str, Any]:
    """The record without its environment, which a file states once."""

    def brief(result: Result) -> dict[str, Any]:
        return {f.name: value for f in dataclasses.fields(Result) if (value := getattr(result, f.name)) != f.default}

    data = {"problem": describe_problem(record.problem), "results": list(map(brief, record.results))}
    return data | ({"pinned": [record.pinned[0], dict(record.pinned[1])]} if record.pinned else {})


def check_format(data: Any) -> None:
    if not isinstance(data, dict) or type(data.get("format")) is not int:
        raise ValueError("it holds no torch_convfind records")
    if data["format"] != FORMAT:
        raise ValueError(f"it has format {data['format']}, and this version reads format {FORMAT}")


def from_json(data: Any, environment: Any, origin: Origin) -> Record:
    """Raises ValueError, naming the cause, unless `data` is a well-formed record."""
    if not isinstance(data, dict) or not isinstance(data.get("results"), list):
        raise ValueError("a record must be an object with a problem and a list of results")
    problem, results = parse_problem(data.get("problem")), ranked(map(_result, data["results"]))
    pin = data.get("pinned")
    if not (pin is None or (isinstance(pin, list) and len(pin) == 2 and _names_a_candidate(*pin))):
        raise ValueError("a pin must be a solver's name and a config of whole numbers")
    return Record(problem, parse_environment(environment), results, origin, key_of(*pin) if pin else None)


def is_config(config: Any) -> bool:
    return isinstance(config, dict) and all(
        isinstance(name, str) and name.isprintable() and isinstance(value, int) for name, value in config.items()
    )


def _names_a_candidate(solver: Any, config: Any) -> bool:
    return isinstance(solver, str) and solver.isidentifier() and is_config(config)


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e18


def _result(fields: Any) -> Result:
    try:
        result = Result(**fields)
    except TypeError:
        raise ValueError("a result has missing or unknown fields") from None
    sound = {
        "solver or config": _names_a_candidate(result.solver, result.config),
        "status": result.status in _STATUSES[:3],
        "time_us": result.time_us is None if result.status == "rejected" else _is_amount(result.time_us),
        "workspace_bytes": type(result.workspace_bytes) is int and _is_amount(result.workspace_bytes),
        "error": result.error is None or _is_amount(result.error),
        "reason": isinstance(result.reason, str | None),
        "fingerprint": isinstance(result.fingerprint, str),
    }
    if wrong := [name for name, holds in sound.items() if not holds]:
        raise ValueError(f"a result has a malformed {wrong[0]}")
    return result
