"""Finds the set of layers that gains most within a limit on the noise."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

_RESOLUTION = 1.002  # of harms: a hundredth of a decibel
_CAUTION = 0.97


class Residual(NamedTuple):
    """A layer's residual that is stored only in FP8, as it is for the layers that read it. All of them run in FP8."""

    adder: str
    readers: tuple[str, ...]


Item: TypeAlias = str | Residual
"""What can be chosen: a layer's name, or a residual."""


def layers_of(items: Iterable[Item]) -> set[str]:
    return {name for item in items for name in ((item,) if isinstance(item, str) else (item.adder, *item.readers))}


class Option(NamedTuple):
    """Errors from different layers are nearly independent, so a set's harm is taken to be the sum of theirs."""

    harm: float
    gain: float
    names: tuple[Item, ...]


def frontier(harms: Mapping[Item, float], gains: Mapping[Item, float]) -> list[Option]:
    """The sets that gain more than any with less harm, from the empty one to the whole."""
    options = [Option(0, 0, ())]
    for name, harm in harms.items():
        larger = [Option(one.harm + harm, one.gain + gains[name], (*one.names, name)) for one in options]
        merged, options, start = sorted(options + larger, key=lambda one: (one.harm, -one.gain)), [], 0.0
        for option in merged:
            if options and option.gain <= options[-1].gain:
                continue
            if option.harm < start * _RESOLUTION:
                options[-1] = option
            else:
                options.append(option)
                start = option.harm
    return options


def within(options: Sequence[Option], noise: Callable[[Sequence[Item]], float], limit: float) -> Sequence[Option]:
    """The first of a frontier, up to the last whose measured noise is within the limit."""
    if noise(options[-1].names) <= limit:
        return options
    return options[: bisect.bisect(options, limit, 1, len(options) - 1, key=lambda option: noise(option.names))]


def verified(options: Sequence[Option], noise: Callable[[Sequence[Item]], float], limit: float) -> tuple[Option, float]:
    """The last option that keeps the limit, with its noise. Measuring is dear, so a miss says how far to go back."""
    while len(options) > 1:
        if (found := noise(options[-1].names)) <= limit:
            return options[-1], found
        most = options[-1].harm * max(0.5, _CAUTION * limit / found)
        options = [option for option in options if option.harm < most or not option.names]
    return options[0], 0.0
