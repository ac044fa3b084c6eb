"""A 1-D convolution is a 2-D one on images of one row."""

from __future__ import annotations

from collections.abc import Iterator

from ...core.device import Device
from ...core.problem import Problem
from .form import Form


def forms(problem: Problem, device: Device) -> Iterator[Form]:
    yield Form(problem.with_rank(max(2, problem.rank)))
