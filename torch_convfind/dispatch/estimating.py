"""Choices for a layer that has no record: the cost model, corrected by the shipped record of the most similar layer.

`python -m benchmarks.guesses` holds the choices against the stored measurements.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..algorithms import registry
from ..algorithms.registry import Candidate
from ..core.device import Device
from ..core.epilogue import PER_SAMPLE, PIXELWISE, RELAYS
from ..core.policy import Policy
from ..core.problem import Problem
from ..core.solver import Config
from ..records import shipped
from ..records.record import STOCK_MARGIN, Record, from_json
from ..search.costs import LATENCY_US, RATES, Layer, convolution_us, passes_us, rated
from ..search.entrants import leading
from . import deterministic

MARGIN = 1.05
"""A guess must be expected to be this many times as fast as stock."""
_PRODUCT_GAIN = 0.85
_ASTRAY = 1.4  # how much slower a solver is on the shapes for which deterministic mode avoids it
# In doublings of sizes: how far a record vouches for its solver, says anything of its config, and of its gain.
_NEAR, _FARTHEST_TIP, _FARTHEST = 2.0, 4.0, 6.0
_LEAST_DEPTHWISE_FLOPS, _LEAST_WINOGRAD_FLOPS = 2e6, 5e7  # for each CPU thread
_SUMS = {"statistics", *RELAYS, *PER_SAMPLE, *PIXELWISE}


class _Neighbour(NamedTuple):
    place: tuple[float, ...]
    record: Record
    gain: float
    config: Config


@functools.cache
def _known() -> dict[tuple[object, ...], list[_Neighbour]]:
    """The shipped records, by a solver that beat stock and the kind of layer."""
    known: dict[tuple[object, ...], list[_Neighbour]] = {}
    for family in shipped.families("H100").values():
        for entry in family.values():
            record = from_json(*entry, "shipped")
            layer = Layer.of(record.problem)
            for name, result in {
                result.solver: result for result in record.faster_than_stock(STOCK_MARGIN)[::-1]
            }.items():
                gain = (record.stock_us or 0) / (result.time_us or math.inf)
                known.setdefault((name, *layer.kind), []).append(_Neighbour(layer.place, record, gain, result.config))
    return known


def _nearest(name: str, layer: Layer) -> tuple[float, _Neighbour | None]:
    place = layer.place
    distances = ((math.dist(place, one.place), one) for one in _known().get((name, *layer.kind), ()))
    return min(distances, key=lambda pair: pair[0], default=(math.inf, None))


def _stock_passes_us(layer: Layer) -> tuple[float, float]:
    """Of the passes that follow a stock convolution: with stock's epilogue, and with ours."""
    problem, output = layer.problem, layer.problem.output
    values = sum(op.kind not in _SUMS and op.kind != "blend" for op in problem.epilogue)
    rest = (problem.is_relay + problem.is_per_sample + problem.has("statistics")) * layer.pass_us(output)
    each = layer.pass_us(output, output)
    rest += each * (problem.output_view.is_slice + problem.is_pixelwise) + bool(problem.frames) * layer.pass_us(
        "x", "x"
    )
    return values * each + rest, min(1, values) * each + rest


def _gain(name: str, layer: Layer) -> float:
    """Stock's time over the solver's, on the plain convolution."""
    if layer.is_a_product:
        return _PRODUCT_GAIN
    distance, neighbour = _nearest(name, layer)
    if neighbour is None or distance > _FARTHEST or neighbour.record.problem.epilogue:
        return RATES[name].gain
    # Only wins are looked at, so a record counts for less the farther it is.
    trust = 1 - distance / _FARTHEST
    return float(neighbour.gain**trust * RATES[name].gain ** (1 - trust))


def _tip(name: str, layer: Layer) -> Config | None:
    """The config that won on a like layer. Those of the other solvers are compiled for one size."""
    distance, neighbour = _nearest(name, layer)
    return neighbour.config if neighbour and distance <= _FARTHEST_TIP and name.endswith("_sm90") else None


def _on_hopper(problem: Problem, device: Device, policy: Policy) -> Iterator[Candidate]:
    layer = Layer.of(problem)
    names = rated(problem, device, registry.solvers())
    preferred = {*deterministic.preferred(problem), *(name for name in names if _nearest(name, layer)[0] <= _NEAR)}
    plain_us = {name: convolution_us(name, layer, device) * (1 if name in preferred else _ASTRAY) for name in names}
    stock_passes_us, our_passes_us = _stock_passes_us(layer)
    if best := min(plain_us, key=plain_us.__getitem__, default=None):
        is_known = best in preferred and (plain_us[best] >= LATENCY_US or layer.is_dear_for_stock)
        stock_us = convolution_us(best, layer, device) * (_gain(best, layer) if is_known else 1)
        stock_us += our_passes_us + policy.python_us
        times = {name: time_us + passes_us(name, layer) for name, time_us in plain_us.items()}
        for name in sorted(times, key=times.__getitem__):
            if times[name] * MARGIN <= stock_us:
                yield from leading(name, problem, device, policy, _tip(name, layer))
    if our_passes_us < stock_passes_us:
        yield from leading("aten_pointwise", problem, device, policy)


def _on_cpu(problem: Problem, device: Device) -> str | None:
    """Only where less arithmetic or better staging wins, since dense products depend on who made the processor."""
    layer, work = Layer.of(problem), problem.flops / device.processors
    if problem.dtype != torch.float32 or problem.rank > 2 or max(problem.geometry.dilation) > 1:
        return None
    if layer.c == layer.k == 1:
        is_stocks_best = layer.direction == "fwd" and not layer.is_planar and layer.strides == 1 and layer.taps <= 9
        return "cpu_depthwise" if work >= _LEAST_DEPTHWISE_FLOPS and not is_stocks_best else None
    is_wide = min(layer.c, layer.k) >= 16 and min(problem.y.shape[2:]) >= 7
    return "winograd" if is_wide and work >= _LEAST_WINOGRAD_FLOPS else None


def guesses(problem: Problem, device: Device, policy: Policy) -> Iterator[Candidate]:
    """Candidates that are expected to beat stock on a plain or fused problem, best first. None means stock.

    A config that is compiled for one size is followed by its solver's best for any size, if it has one.
    Sizes must be numbers, not symbols. Each candidate is admitted by the policy and has a plan, but is unchecked.
    Nothing is compiled, timed or read from the cache, so the answer depends on the arguments alone. Each takes some
    milliseconds, and is worked out only when asked for. A GPU on which nothing was measured gets none.
    """
    if problem.fp8:  # which stock only simulates
        yield from (one for name in ("igemm_sm90", "igemm_sm80") for one in leading(name, problem, device, policy))
    elif device.type == "cpu":
        if name := _on_cpu(problem, device):
            yield from leading(name, problem, device, policy)
    elif device.is_measured:
        yield from _on_hopper(problem, device, policy)
