"""Immediate mode: the records from which a problem without one may borrow a winner."""

from __future__ import annotations

import math
from collections.abc import Iterator

from .record import Record
from .store import Family

GUESS_MARGIN = 1.15
"""A winner is borrowed only if it was this many times as fast as stock."""
SUBSTITUTE_MARGIN = 1.5
"""If it was this many, and its solver lacks that config at the new size, the most similar one stands in."""
_MOST_PIXEL_RATIO = 4
_MOST_NEIGHBOURS = 16


def neighbours(family: Family) -> Iterator[Record]:
    """Records that differ only in batch and image size, within four times the pixels either way, nearest first."""
    pixels = family.exact[0].pixels
    near = [p for p in family.places() if max(p.pixels, pixels) <= _MOST_PIXEL_RATIO * min(p.pixels, pixels)]
    near.sort(key=lambda place: (place not in family.exact, abs(math.log(place.pixels / pixels)), place))
    for place in near[:_MOST_NEIGHBOURS]:
        yield from family.records(place)
