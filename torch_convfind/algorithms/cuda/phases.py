"""Forward and backward-data of a 2-D problem, as lists of taps that read a source image at fixed offsets."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from ...core.problem import Problem


class Tap(NamedTuple):
    number: int  # r * S + s
    dh: int
    dw: int


class Phase(NamedTuple):
    """The output pixels that share one list of taps.

    Forward has one phase, whose pixel (i, j) is y[i, j] and reads x[i * stride_h + dh, j * stride_w + dw].
    Backward-data has one for each remainder of the stride: its pixel (i, j) is x[h + i * stride_h, w + j * stride_w]
    and reads y[i + dh, j + dw]. A phase with no taps is all zeros.
    """

    h: int
    w: int
    taps: tuple[Tap, ...]


def _axis(problem: Problem, axis: int) -> list[list[tuple[int, int]]]:
    """For each phase along one axis, its taps and their offsets."""
    g = problem.geometry
    shifts = [(tap, tap * g.dilation[axis] - g.padding[axis]) for tap in range(problem.w.shape[2 + axis])]
    if problem.direction != "bwd_data":
        return [shifts]
    stride = g.stride[axis]
    starts = range(min(stride, problem.x.shape[2 + axis]))
    return [
        [(tap, (start - shift) // stride) for tap, shift in shifts if (start - shift) % stride == 0] for start in starts
    ]


def phases(problem: Problem) -> list[Phase]:
    """Backward-weights reads `x` as forward does, and gets forward's phase."""
    width = problem.w.shape[3]
    return [
        Phase(h, w, tuple(Tap(r * width + s, dh, dw) for r, dh in rows for s, dw in columns))
        for (h, rows), (w, columns) in itertools.product(enumerate(_axis(problem, 0)), enumerate(_axis(problem, 1)))
    ]
