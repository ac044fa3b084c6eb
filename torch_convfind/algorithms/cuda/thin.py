"""Layers whose filters fit in shared memory: `thin` takes those with few input or output channels, `grouped` narrow
groups. Both run conv/thin.cuh and conv/thin_weights.cuh."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable

from ...core.device import Device
from ...core.plan import Address, Constants, Kernel, Launch, Params, Plan, ceil_div
from ...core.problem import DTYPE_NAMES, Problem
from ...core.solver import Config, Solver
from .. import epilogue
from ..passes import reduce
from . import any_size, thin_cost
from .requirements import unless_half_channels_last
from .thin_gather import Gather
from .thin_tiling import (
    ALWAYS_FOLDED_CHANNELS,
    Schedule,
    Split,
    Team,
    Tiling,
    any_size_tilings,
    sum_registers,
    tile,
    tilings,
    with_each_ring,
)

_MOST_THIN_CHANNELS = 48
_MOST_PLANAR_CHANNELS = 64  # in NCHW it competes with kernels that need layout copies
_MOST_GROUP_CHANNELS = 64
_MOST_TAPS = 16
_MOST_CONFIGS = 48
_SETBACK = 0.002
_PROMISING_AT_ANY_SIZE = 8
_ANY_SIZE_SLICES = 32  # threads that share a sum of partial filters, however many there are


@functools.lru_cache(maxsize=256)
def _fits(problem: Problem, device: Device) -> bool:
    return any(tilings(Gather.of(problem), device))


def _predicted(gather: Gather, device: Device, tiling: Tiling) -> float:
    return thin_cost.cycles(thin_cost.work(gather, device, tiling))


def _tiling(gather: Gather, device: Device, config: Config) -> Tiling:
    split = Split._make(config[field] for field in Split._fields)
    schedule = Schedule(*(config[field] for field in Schedule._fields if field in config))
    tiling = tile(gather, device, Team.of(gather, split), schedule)
    assert tiling is not None, "the config is not one of this problem's"
    return tiling


@functools.lru_cache(maxsize=1024)
def _best_for_any_size(gather: Gather, device: Device) -> Tiling | None:
    predicted = functools.partial(_predicted, gather, device)
    promising = sorted(any_size_tilings(gather, device), key=predicted)[:_PROMISING_AT_ANY_SIZE]
    return min(
        (other for one in promising for other in with_each_ring(gather, device, one)), key=predicted, default=None
    )


def _for_any_size(problem: Problem, device: Device) -> list[Config]:
    best = (_best_for_any_size(Gather.of(problem).resized(typical), device) for typical in any_size.typical(problem))
    return list({(one.team, one.schedule): one.config for one in best if one}.values())


@functools.lru_cache(maxsize=256)
def _ranked(problem: Problem, device: Device) -> tuple[Config, ...]:
    """By predicted time. The prediction errs alike on like configs, so each is set back by those before it."""
    gather = Gather.of(problem)
    predicted = functools.partial(_predicted, gather, device)
    promising = sorted(tilings(gather, device), key=predicted)[:_MOST_CONFIGS]
    times = {other: predicted(other) for tiling in promising for other in with_each_ring(gather, device, tiling)}
    distinct: dict[object, Tiling] = {}
    earlier: Counter[object] = Counter()
    for tiling in sorted(times, key=times.__getitem__):
        split, schedule = tiling.team.split, tiling.schedule
        if distinct.setdefault((split, tiling.shape, schedule._replace(strips=0)), tiling) is tiling:
            families = (split, (split, schedule.rows), (split, tiling.shape, schedule.loaders > 0))
            times[tiling] *= 1 + _SETBACK * sum(earlier[family] for family in families)
            earlier.update(families)
    return tuple(tiling.config for tiling in sorted(distinct.values(), key=times.__getitem__)[:_MOST_CONFIGS])


@functools.lru_cache(maxsize=256)
def _ranked_for_any_size(problem: Problem, device: Device) -> list[Config]:
    gather = Gather.of(problem)
    return sorted(
        _for_any_size(problem, device), key=lambda one: _predicted(gather, device, _tiling(gather, device, one))
    )


def _images(problem: Problem, name: str) -> Params:
    count, _, height, width = problem.views[name].shape
    return {"data": Address(name), "count": count, "height": height, "width": width}


def _walk(gather: Gather, tiling: Tiling) -> Params:
    """The first window's corner, and `TileWalk::Params`."""
    images, rows, cols = gather.tile_counts(tiling.shape)
    lines, col = divmod(tiling.walkers, cols)
    walk = {"count": (images, rows, cols), "step": (*divmod(lines, rows), col)}
    return {"top": gather.down.origin, "left": gather.across.origin, "walk": walk}


def _constants(gather: Gather, tiling: Tiling) -> Constants:
    split, schedule = tiling.team.split, tiling.schedule
    return {
        **gather.constants(tiling.shape, split.fold, split.passes),
        **tiling.source.constants("SOURCE"),
        **{"WORKERS": 32 * tiling.workers, "LOADERS": 32 * schedule.loaders},
        **{"TEAMS": schedule.teams, "STAGES": schedule.stages},
        **{"RANGES": split.ranges, "BLOCK_GROUPS": split.block_groups, "SHARED_BYTES": tiling.shared_bytes},
    }


def _data_plan(name: str, gather: Gather, tiling: Tiling) -> Plan:
    problem, team = gather.problem, tiling.team
    constants = _constants(gather, tiling) | epilogue.constants(problem)
    constants |= {"WARP_GROUPS": team.split.warp_groups, "WARP_TILES": team.split.tiles, "SPLIT": team.y_split}
    constants |= {"STORE_VECTOR": gather.store_vector, "PLANAR": gather.target_piece > 0}
    kernel = Kernel(name, "conv/thin.cuh", "Thin", constants, tiling.threads, tiling.blocks_per_processor)
    params: Params = {
        "source": _images(problem, "x" if problem.direction == "fwd" else "y"),
        "target": _images(problem, problem.output),
        "w": Address("w"),
        **_walk(gather, tiling),
        "epilogue": epilogue.params(problem),
    }
    launch = Launch(kernel, (team.channel_blocks, tiling.walkers), params, tiling.shared_bytes, dependent=True)
    return Plan((launch,)) + reduce.finish_statistics(problem, tiling.walkers)


def _weights_plan(name: str, gather: Gather, tiling: Tiling) -> Plan:
    problem, team, partials = gather.problem, tiling.team, Address(reduce.PARTIALS)
    assert tiling.target is not None
    constants = _constants(gather, tiling) | tiling.target.constants("TARGET") | {"BLOCK_TILES": team.block_tiles}
    constants |= {"X_CHUNKS": team.split.chunks, "Y_CHUNKS": team.split.tiles}
    constants |= {"X_SPLIT": team.x_split, "Y_SPLIT": team.y_split}
    header = "conv/thin_weights.cuh"
    kernel = Kernel(name, header, "ThinWeights", constants, tiling.threads, tiling.blocks_per_processor)
    params: Params = {"source": _images(problem, "x"), "target": _images(problem, "y"), "partials": partials}
    multiply = Launch(
        kernel,
        (team.channel_blocks, tiling.walkers),
        params | _walk(gather, tiling),
        tiling.shared_bytes,
        dependent=True,
    )

    quads = team.channel_blocks * team.warps * sum_registers(gather, team.split, 1) * 8
    slices = _ANY_SIZE_SLICES if tiling.schedule.cols else reduce.slices_for(tiling.walkers, most=64)
    lanes = reduce.THREADS // slices
    constants = constants | {"SUM_LANES": lanes, "SUM_SLICES": slices}
    kernel = Kernel(f"{name}_sum", header, "ThinWeightsSum", constants, reduce.THREADS)
    params = {"partials": partials, "w": Address("w"), "quads": quads, "parts": tiling.walkers}
    add = Launch(kernel, (ceil_div(quads, lanes),), params, reduce.THREADS * 16, dependent=True)
    return Plan((multiply, add), {reduce.PARTIALS: tiling.walkers * quads * 16})


class _ResidentFilters(Solver):
    adaptable = True
    shortlist = 6

    def declines(self, problem: Problem, device: Device) -> str | None:
        if reason := unless_half_channels_last(problem, device, or_planes=True):
            return reason
        gather = Gather.of(problem)
        if 1 in (gather.source_piece, gather.target_piece):
            return "it takes NCHW images only of even width"
        if gather.source_piece and gather.source_channels <= ALWAYS_FOLDED_CHANNELS:
            return "so few channels must be channels-last, to be folded"
        if gather.target_piece and (gather.across.phases > 1 or problem.has("residual")):
            return "a residual or strided backward-data needs a channels-last output"
        if max(problem.w.shape[2:]) > _MOST_TAPS or max(problem.geometry.stride) > _MOST_TAPS:
            return f"it takes no filter or stride above {_MOST_TAPS}"
        if max(problem.geometry.padding) >= 1 << 15:
            return "it takes no padding of 2^15 or more"
        if any(axis.phases > 1 and axis.dilation > 1 for axis in (gather.down, gather.across)):
            return "its backward-data takes a stride or a dilation, but not both"
        if problem.has("statistics") and gather.across.phases > 1:
            return "it computes no statistics in strided backward-data"
        # Symbolic sizes cannot be told that nothing fits: `_fits` raises for them.
        if not ((any_size.is_traced(problem) and _for_any_size(problem, device)) or _fits(problem, device)):
            return "the filters and one tile do not fit on a processor"
        return None

    def configs(self, problem: Problem, device: Device) -> Iterable[Config]:
        if any_size.is_traced(problem):
            return _for_any_size(problem, device)
        return any_size.merged(_ranked(problem, device), lambda: _ranked_for_any_size(problem, device), self.shortlist)

    def offers(self, problem: Problem, device: Device, config: Config) -> bool:
        if any_size.ANY_SIZE in config:  # which spares ranking the others
            return config in _for_any_size(problem, device)
        return super().offers(problem, device, config)

    def plan(self, problem: Problem, device: Device, config: Config) -> Plan:
        gather = Gather.of(problem)
        tiling = _tiling(gather, device, config)
        build = _weights_plan if problem.direction == "bwd_weights" else _data_plan
        return build(f"{self.name}_{problem.direction}_{DTYPE_NAMES[problem.dtype]}", gather, tiling)


class Thin(_ResidentFilters):
    name = "thin"

    def declines(self, problem: Problem, device: Device) -> str | None:
        if problem.geometry.groups > 1:
            return "it takes no groups"
        planar = not (problem.x.is_channels_last or problem.y.is_channels_last) and max(problem.w.shape[2:]) > 1
        if min(problem.w.shape[:2]) > (most := _MOST_PLANAR_CHANNELS if planar else _MOST_THIN_CHANNELS):
            return f"it needs at most {most} input or output channels"
        return super().declines(problem, device)


class Grouped(_ResidentFilters):
    name = "grouped"

    def declines(self, problem: Problem, device: Device) -> str | None:
        groups, (k, c, *_) = problem.geometry.groups, problem.w.shape
        if groups == 1 or c == 1 or max(c, k // groups) > _MOST_GROUP_CHANNELS:
            return f"it takes only groups of 2 to {_MOST_GROUP_CHANNELS} channels"
        return super().declines(problem, device)
