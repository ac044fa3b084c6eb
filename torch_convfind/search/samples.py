"""The sizes at which a candidate is checked for its whole class: all those that it serves with the same kernels."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

import torch

from ..algorithms import registry
from ..algorithms.registry import Candidate
from ..core.plan import Launch, NativeCall
from ..core.sizes import pitches_of, resized, sizes_of
from ..core.symbols import Trace, Untraceable
from ..runtime import source
from . import limits, rank
from .contest import Watch
from .entrants import result_of

Task: TypeAlias = Literal["time", "check", "check class"]
_MOST_FLOPS = {"cpu": 1e9, "cuda": 1e11}  # of the sample that is nearest to the size that was met
_MOST_ELEMENTS = 1 << 25
_LEAST_SIDES = {0: 0, 1: 256, 2: 16, 3: 8}  # by the number of axes: an output of several tiles
_MOST_DOUBLINGS = 8
_STEP = 16  # sizes this far apart are divisible by the same vectors


def has_class(candidate: Candidate) -> bool:
    """A plug-in promises nothing about other sizes, so each is checked."""
    return candidate.solver.name in registry.BUILT_IN and pitches_of(candidate.problem) is not None


def kernels(candidate: Candidate) -> list[str]:
    """What it runs, whatever the numbers."""
    texts = iter(candidate.sources)
    return [
        source.digest(next(texts)) if isinstance(step, Launch) else step.kernel if isinstance(step, NativeCall) else ""
        for step in candidate.plan.steps
    ]


def _alike(candidate: Candidate, tried: Iterable[Sequence[int]]) -> Iterator[Candidate]:
    """At each of these sizes that it serves with the same kernels."""
    solver, device, pitches = candidate.solver, candidate.device, pitches_of(candidate.problem)
    if pitches is None:
        return
    for sizes in tried:
        with contextlib.suppress(ValueError):
            problem = resized(candidate.problem, pitches, sizes)
            if not solver.declines(problem, device) and solver.offers(problem, device, candidate.config):
                other = replace(candidate, problem=problem)
                if kernels(other) == kernels(candidate):
                    yield other


def _nearby(candidate: Candidate) -> Iterator[Sequence[int]]:
    (batch, *image), strides = sizes_of(candidate.problem), candidate.problem.geometry.stride
    for steps in (1, -1, 2, 4):
        yield batch, *(n + steps * _STEP * stride * (n > 1) for n, stride in zip(image, strides, strict=True))


def is_baked(candidate: Candidate) -> bool:
    """Whether its kernels are compiled for one image size. A solver offers no such config for symbolic sizes."""
    if not (candidate.sources and (pitches := pitches_of(candidate.problem))):
        return False
    with Trace(sizes_of(candidate.problem)) as sizes, contextlib.suppress(Untraceable):
        problem = resized(candidate.problem, pitches, [1 if size == 1 else size for size in sizes])
        if not candidate.solver.offers(problem, candidate.device, candidate.config):
            return True
    return not any(_alike(candidate, _nearby(candidate)))


def _halved(candidate: Candidate) -> Iterator[Sequence[int]]:
    """Ever smaller sizes, with the same remainders, until the check is cheap."""
    problem, sizes = candidate.problem, list(sizes_of(candidate.problem))
    excess = max(problem.flops / _MOST_FLOPS[problem.device], (problem.x.numel + problem.y.numel) / _MOST_ELEMENTS)
    while excess > 1 and (sizes[0] > 2 or max(sizes[1:]) >= 4 * _STEP):
        axis = 0 if sizes[0] > 2 else sizes.index(max(sizes[1:]), 1)
        half = sizes[axis] - (sizes[axis] // (2 * _STEP) * _STEP if axis else sizes[0] // 2)
        excess, sizes[axis] = excess * half / sizes[axis], half
        yield tuple(sizes)


def _ladder(candidate: Candidate, batch: int, least: int, extras: Sequence[int]) -> Iterator[Sequence[int]]:
    """Sizes whose smaller image has sides of `least`, or its doubles, plus `extras`. Axes of size one stay."""
    problem, g, (met, *image) = candidate.problem, candidate.problem.geometry, sizes_of(candidate.problem)
    for side in (least << doubling for doubling in range(_MOST_DOUBLINGS)):
        axes = zip(image, extras, problem.w.shape[2:], g.stride, g.padding, g.dilation, strict=False)
        found = []
        for size, extra, taps, stride, pad, dilation in axes:
            reaching = (side + extra - 1) * stride + (taps - 1) * dilation + 1 - 2 * pad + extra % stride
            found.append(1 if size == 1 else max(2, side + extra if g.transposed else reaching))
        if side > least and math.prod(found) > 2 * met * math.prod(image):
            return
        yield from ((samples, *found) for samples in dict.fromkeys((batch, min(met, 4))))


def samples(candidate: Candidate) -> list[Candidate]:
    """Near the size that was met, the smallest, one that ends with a whole tile, and a ragged one just past that."""
    least = _LEAST_SIDES[sum(size > 1 for size in sizes_of(candidate.problem)[1:])]
    ladders = [(1, 1, (0, 0, 0)), (2, least, (0, 0, 0)), (3, least, (1, 3, 5))]
    found = [
        next(_alike(candidate, reversed(list(_halved(candidate)))), candidate),
        *(one for ladder in ladders for one in itertools.islice(_alike(candidate, _ladder(candidate, *ladder)), 1)),
    ]
    return list({one.problem: one for one in found}.values())


def _check_class(candidate: Candidate, where: torch.device, watch: Watch) -> rank.Findings:
    for sample in samples(candidate):
        (result,) = rank.measure([sample], where, watch=watch, timed=False).results
        if result.status != "timed":
            reason = result.reason
            if sample is not candidate and reason != limits.OUT_OF_MEMORY:
                reason = f"on an input of {list(sample.problem.x.shape)}, {reason}"
            return rank.Findings([replace(result_of(candidate), status=result.status, reason=reason)])
    return rank.Findings([result_of(candidate)])


def perform(
    task: Task, candidates: Sequence[Candidate], where: torch.device, watch: Watch, deadline: float = math.inf
) -> rank.Findings:
    """As `rank.measure`. A class is checked for one candidate at a time."""
    if task == "check class":
        return _check_class(candidates[0], where, watch)
    return rank.measure(candidates, where, deadline, watch, timed=task == "time")
