"""How a budget stops a Find. A deadline is a time of `time.monotonic()`, or infinity."""

from __future__ import annotations

import math
import time


class OutOfTime(Exception):
    """The budget ran out before a Find ended."""


def seconds_until(deadline: float) -> float | None:
    """None if there is no deadline. Raises OutOfTime once it has passed."""
    if (left := deadline - time.monotonic()) <= 0:
        raise OutOfTime
    return left if math.isfinite(left) else None
