"""Planning that is done once for a class of sizes, and then only repeated as arithmetic."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

from .symbols import Formula, Trace, untraced

_T = TypeVar("_T")
Sizes: TypeAlias = tuple[int, ...]
MOST_TRACES = 48
"""Of one function. Sizes outside those classes are planned one by one."""


def traced(function: Callable[..., Any], sizes: Sizes, *context: Any) -> Formula:
    """The formula of `function(sizes, *context)`, whose result must not be None."""
    with (trace := Trace(sizes)) as symbols:
        return trace.formula(function(tuple(symbols), *context))


def evaluated(formula: Formula, sizes: Sequence[int]) -> Any:
    """None for sizes outside its class. Those for which it raises are left to the planning code and its messages."""
    try:
        return formula(*sizes)
    except Exception:
        return None


class Formulas(Generic[_T]):
    """A function of sizes. It runs as it is while those stay the same, and is traced once they vary.

    If `is_verified`, a formula is kept only if it gives what the function does.
    """

    __slots__ = ("_first", "_formulas", "_is_verified", "_traces")

    def __init__(self, is_verified: bool = False) -> None:
        self._formulas: tuple[Formula, ...] = ()  # the latest to apply comes first
        self._first: Sizes | None = None
        self._traces, self._is_verified = 0, is_verified

    def known(self, sizes: Sizes) -> Iterator[_T]:
        """The result of each formula that takes these sizes."""
        for place, formula in enumerate(formulas := self._formulas):
            if (result := evaluated(formula, sizes)) is not None:
                if place:
                    self._formulas = (formula, *formulas[:place], *formulas[place + 1 :])
                yield result

    def planned(self, function: Callable[..., _T], sizes: Sizes, *context: Any, will_vary: bool = False) -> _T:
        """`function(sizes, *context)`, for sizes that are not `known`."""
        self._first = sizes if self._first is None else self._first
        if self._traces >= MOST_TRACES or (sizes == self._first and not will_vary):
            return untraced(function, sizes, *context)
        expected = untraced(function, sizes, *context) if self._is_verified else None
        with contextlib.suppress(Exception):  # what is wrong with the sizes themselves shows below
            result = (formula := traced(function, sizes, *context))(*sizes)
            if result is not None and (expected is None or result == expected):
                self._formulas, self._traces = (formula, *self._formulas), self._traces + 1
                return result
        result = untraced(function, sizes, *context) if expected is None else expected
        self._traces += 1
        return result

    def __call__(self, function: Callable[..., _T], sizes: Sizes, *context: Any, will_vary: bool = False) -> _T:
        for result in self.known(sizes):
            return result
        return self.planned(function, sizes, *context, will_vary=will_vary)
