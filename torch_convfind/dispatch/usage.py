"""How often each problem was met, and what served it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ..core.problem import Problem
from ..core.solver import Config
from ..runtime.executable import release_free_pages
from .scope import state

Source = Literal["found", "recorded", "guessed", "forced", "stock"]


@dataclass(frozen=True)
class Verdict:
    solver: str
    config: Config
    source: Source
    time_us: float | None = None
    stock_time_us: float | None = None


@dataclass(slots=True)
class Usage:
    calls: int = 0
    last: Verdict | None = None


usages: dict[Problem, Usage] = {}
_MOST_PROBLEMS = 4096


def usage_of(problem: Problem) -> Usage:
    """When there are too many problems, the half that was met least often is forgotten, with its choices."""
    if len(usages) >= _MOST_PROBLEMS and problem not in usages:
        rare = sorted(usages.items(), key=lambda item: item[1].calls)[: _MOST_PROBLEMS // 2]
        dropped = {id(usage) for _, usage in rare}
        state.forget_choices(lambda choice: id(choice.usage) in dropped)
        for known, _ in rare:
            del usages[known]
        release_free_pages()
    return usages.setdefault(problem, Usage())


def met() -> dict[Problem, Usage]:
    """Of every problem that has run, in the order in which they were first met."""
    return {problem: usage for problem, usage in list(usages.items()) if usage.last}
