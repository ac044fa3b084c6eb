"""Implicit GEMM on Hopper: TMA's im2col mode feeds wgmma in persistent blocks."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from ...core.device import Device
from ...core.epilogue import ACTIVATIONS, find_op, norm_activation
from ...core.plan import Address, Constants, Im2col, Int64, Kernel, Launch, Params, Plan, TensorMap, ceil_div
from ...core.problem import DIRECTIONS, DTYPE_NAMES, Frames, Problem
from ...core.solver import Config, Solver
from ...core.symbols import best_first, computed, least
from ...core.view import View
from .. import epilogue, fp8, per_sample, pixelwise, prologue, relay
from ..passes import reduce
from ..passes.transpose import transpose
from . import hopper, igemm_sm90_weights
from .hopper import ROW_BYTES, as_volume
from .phases import Phase

_MOST_PHASES, _MOST_TAPS, _MOST_STRIDE = 64, 128, 8
_MOST_SHARES, _MOST_PIXELS = 16, 1 << 30
_PIECE_BYTES = 16 * ROW_BYTES
_ROW_US, _STEP_US, _LATENCY_US = 1.05e-3, 0.07, 0.6
_TURNED = "turned_filter"
# The tensor cores truncate a sum of FP8 products. Up to this many, that costs about a tenth of E4M3's own error.
_MOST_FP8_TERMS, _PARTIAL_FP8_TERMS = 16384, 4096
# tile_m, tile_n, consumers, pingpong
_TILES = (
    *((m, n, 2, 1) for m, n in ((128, 128), (128, 64), (64, 128), (64, 256), (64, 64), (256, 64), (192, 128))),
    *((m, n, 2, 1) for m, n in ((128, 32), (256, 32), (128, 96), (192, 96), (256, 96), (128, 160), (128, 192))),
    *((m, n, 2, 0) for m, n in ((128, 256), (256, 128), (128, 192), (128, 128), (256, 64), (128, 64))),
    *((m, n, 2, 0) for m, n in ((512, 32), (256, 96), (128, 160))),
    *((192, n, 3, 0) for n in (256, 192, 160, 128, 96, 64)),
)
_SPLIT_TILES = ((64, 64, 1, 0), (128, 128, 2, 0), (128, 160, 2, 0))
_KEYS = ("tile_m", "tile_n", "consumers", "pingpong", "resident", "split")
_OPTIONS = ("reuse", "narrow", "spread")  # which a config names only if they are on


@dataclass(frozen=True)
class _Tiling:
    """One config of forward or backward-data, laid over a problem."""

    given: Problem
    device: Device
    tile_m: int
    tile_n: int
    consumers: int
    pingpong: int
    resident: int = 0
    split: int = 0
    reuse: int = 0
    narrow: int = 0
    spread: int = 0

    @functools.cached_property
    def problem(self) -> Problem:
        """As it is loaded."""
        return fp8.in_pairs(self.given)

    @property
    def config(self) -> Config:
        return {name: getattr(self, name) for name in _KEYS} | {name: 1 for name in _OPTIONS if getattr(self, name)}

    @functools.cached_property
    def walk(self) -> hopper.Walk:
        walk = hopper.walk_of(self.problem)
        return (self.reuse and walk.joined) or walk

    @property
    def taps_a_step(self) -> int:
        return self.problem.w.shape[-1] if self.reuse else 1

    @property
    def row_bytes(self) -> int:
        return ROW_BYTES >> self.narrow

    @property
    def source_rows(self) -> int:
        return self.tile_m + self.reuse * 8 * ceil_div(self.walk.reach[-1], 8)

    @property
    def row_blocks(self) -> int:
        return self.tile_m // 64 // (1 if self.pingpong else self.consumers)

    @property
    def samples(self) -> int:
        """How many have blocks of their own. With `frames`, each plane of the output counts as one."""
        samples = self.problem.x.shape[0]
        return samples * self.walk.grid[0] if self.problem.frames else samples if self.problem.is_per_sample else 1

    @functools.cached_property
    def pixels(self) -> int:
        if self.problem.frames:
            return math.prod(self.walk.grid[1:])
        return self.problem.x.shape[0] // self.samples * math.prod(self.walk.grid)

    @functools.cached_property
    def column_tiles(self) -> int:
        return ceil_div(self.problem.output_view.shape[1], self.tile_n)

    @functools.cached_property
    def tiles(self) -> int:
        return self.column_tiles * ceil_div(self.pixels, self.tile_m)

    @functools.cached_property
    def source_bytes(self) -> int:
        """Of one pixel."""
        return self.problem.views[self.walk.source].shape[1] * self.problem.dtype.itemsize

    @functools.cached_property
    def chunks(self) -> int:
        return ceil_div(self.source_bytes, self.row_bytes)

    @functools.cached_property
    def steps(self) -> int:
        return self.chunks * sum(len(phase.taps) for phase in self.walk.phases) // self.taps_a_step

    @property
    def partial_steps(self) -> int:
        """After how many a sum of FP8 products moves to registers of its own, if it is too long to stay."""
        terms = self.given.views[self.walk.source].shape[1] * max(len(phase.taps) for phase in self.walk.phases)
        is_long = self.given.fp8 and terms > _MOST_FP8_TERMS * (self.shares if self.split else 1)
        return max(1, _PARTIAL_FP8_TERMS // (self.taps_a_step * self.row_bytes)) if is_long else 0

    @property
    def quantizes(self) -> bool:
        return self.problem.has("quantize")

    @property
    def only_fp8(self) -> bool:
        """Whether its epilogue is that of igemm_sm90_fp8_output.cuh."""
        is_regular = len(self.walk.phases) == 1 or not self.problem.has("residual")
        is_regular &= not self.problem.has("residual_stride")
        return self.quantizes and self.problem.quantized == self.problem.output and is_regular

    @functools.cached_property
    def shares(self) -> int:
        """How many blocks share each tile: its sum, or its phases."""
        if self.spread:
            return len(self.walk.phases)
        return min(_MOST_SHARES, self.steps // 2, self.device.processors // self.tiles) if self.split else 1

    @property
    def has_affine(self) -> bool:
        return self.given.fp8 or self.problem.has("bias") or self.problem.has("batch_norm")

    @functools.cached_property
    def blocks(self) -> int:
        if self.samples > 1:
            runs = self.samples * self.column_tiles
            return self.column_tiles * computed(_teams, runs, self.tiles // self.column_tiles, self.device.processors)
        has_tables = self.has_affine or self.only_fp8 or self.problem.is_pixelwise
        keeps_columns = self.resident or has_tables or epilogue.sums_channels(self.problem)
        unit = self.column_tiles if keeps_columns else 1
        return least(self.tiles, unit * max(1, self.device.processors // unit))

    @property
    def pieces(self) -> int:
        """Across a tile. The last may be half empty."""
        return ceil_div(self.tile_n, hopper.run_of(self.problem))

    @property
    def scatters(self) -> bool:
        overlaps = self.tile_n % hopper.run_of(self.problem) and self.column_tiles > 1
        spans_samples = (self.problem.is_per_sample or self.problem.frames) and self.pixels % 16
        return bool(len(self.walk.phases) > 1 or self.reuse or overlaps or spans_samples)

    @property
    def skips_planes(self) -> bool:
        walk = self.walk
        reads_padding = walk.lower[0] < 0 or walk.upper[0] + walk.reach[0] > 0
        return self.problem.rank == 3 and walk.reach[0] > 0 and reads_padding and not (self.resident or self.split)

    @property
    def filter_bytes(self) -> int:
        """Of one step."""
        return self.taps_a_step * self.tile_n * self.row_bytes

    @functools.cached_property
    def stage_bytes(self) -> int:
        return ceil_div(self.source_rows * self.row_bytes, 1024) * 1024 + (0 if self.resident else self.filter_bytes)

    def _fixed_bytes(self, buffers: int) -> int:
        filters = self.resident * self.steps * self.filter_bytes
        warps = 4 * self.consumers
        if self.only_fp8:
            chunks, item = 1 + (self.tile_n > 128), 1 if self.problem.has("residual_scale") else 2
            residual = self.problem.has("residual") * self.row_blocks * (self.tile_n * item + 16 * chunks)
            return filters + 16 * warps * (self.tile_n // chunks + 16 + residual) + 16 * self.tile_n
        a_column = 8 * self.has_affine + 12 * (self.problem.has("norm_gradient") or self.problem.has("sample_sums"))
        a_column += 8 * warps * epilogue.sums_channels(self.problem) + pixelwise.column_bytes(self.problem)
        return filters + warps * buffers * _PIECE_BYTES + self.pieces * hopper.run_of(self.problem) * a_column

    def _stages_with(self, buffers: int) -> int:
        free = self.device.shared_bytes - self._fixed_bytes(buffers)
        return hopper.stages_that_fit(free, self.stage_bytes, hopper.MOST_STAGES << self.narrow)

    @functools.cached_property
    def buffers(self) -> int:
        """For each warp's output. A second lets it stage one piece while the last is stored, but not at any price."""
        if self.problem.has("residual") or self.problem.has("activation_gradient"):
            return self.row_blocks * self.pieces
        return 2 if self._stages_with(2) >= min(4, self._stages_with(1)) else 1

    @functools.cached_property
    def stages(self) -> int:
        return self._stages_with(self.buffers)

    @property
    def shared_bytes(self) -> int:
        return self._fixed_bytes(self.buffers) + self.stages * (self.stage_bytes + hopper.STAGE_BARRIER_BYTES)

    @property
    def is_worthwhile(self) -> bool:
        problem, phases = self.problem, self.walk.phases
        finishes_here = epilogue.sums_channels(problem) or problem.is_relay
        if self.split and (self.shares < 2 or len(phases) > 1 or finishes_here or problem.frames):
            return False
        if self.spread and (epilogue.sums_channels(problem) or not all(phase.taps for phase in phases)):
            return False
        if (self.split or self.spread) and (self.quantizes or problem.has_odd_residual):
            return False
        if (self.split and problem.is_pixelwise) or (self.column_tiles > 1 and pixelwise.normalises(problem)):
            return False
        if self.partial_steps and self.resident:
            return False
        # The epilogue's registers must fit beside the accumulators.
        needed = 48 if problem.is_relay or problem.has("sample_sums") or (finishes_here and self.scatters) else 16
        needed = max(needed, pixelwise.registers(problem))
        accumulators = self.row_blocks * self.tile_n // (1 if self.partial_steps else 2)
        if needed + 24 * self.quantizes + accumulators > (160 if self.consumers == 3 else 232 - 40 * finishes_here):
            return False
        if self.walk.is_pointwise and self.tile_m > 256:  # a tiled box has at most 256 rows
            return False
        return self.stages >= 3

    @property
    def estimate_us(self) -> float:
        """Fitted to an H100's times. TMA's cost goes by the row, and a short row is hardly cheaper."""
        problem, row_us = self.problem, _ROW_US * (0.8 if self.narrow else 1)
        is_k_major = problem.direction == "fwd" or problem.tf32 or self.given.fp8
        filter_row = self.row_bytes if is_k_major else 2 * math.gcd(64, self.tile_n)
        filter_us = self.filter_bytes / filter_row * row_us
        terms = self.taps_a_step * self.source_bytes / self.chunks
        products_us = hopper.products_us(self.tile_m, self.tile_n) * terms / ROW_BYTES
        step = hopper.overlapped(products_us, self.source_rows * row_us + (0 if self.resident else filter_us))
        multiply = self.steps / self.shares * max(step, _STEP_US + _LATENCY_US / (self.stages - 1))
        stored_bytes = self.tile_m * self.tile_n * len(self.walk.phases) * problem.dtype.itemsize
        store = stored_bytes / (20e3 if problem.epilogue else 45e3)
        if problem.is_pixelwise:  # a warpgroup's arithmetic sets the pace, and a half-empty piece costs nearly a whole
            store = 0.3 + self.row_blocks * (self.tile_n + 64 * self.pieces) * pixelwise.column_us(problem)
            if "pixel_residual" in problem.inputs and not self.pingpong:  # they wait for memory, and all at once
                store *= self.consumers
        rounds = ceil_div(self.blocks * self.shares * self.samples, self.device.processors)
        tiles = ceil_div(self.tiles, self.blocks)
        block = tiles * max(multiply, (multiply + store) / 2) + store if self.pingpong else tiles * (multiply + store)
        return rounds * (self.resident * self.steps * filter_us / 2 + block) + 1.5 * self.split


@functools.lru_cache(maxsize=256)
def _teams(runs: int, tiles: int, processors: int) -> int:
    """How many blocks should share each of some runs of tiles. Starting a block costs about half a tile."""
    counts = range(1, min(tiles, processors) + 1)
    return min(counts, key=lambda teams: ceil_div(runs * teams, processors) * (ceil_div(tiles, teams) + 0.5))


def _tilings(problem: Problem, device: Device) -> Iterator[_Tiling]:
    walk, channels = hopper.walk_of(problem), problem.output_view.shape[1]
    may_narrow = problem.dtype.itemsize == 2 and not problem.prologue
    for tile in (tile for tile in _TILES if hopper.fits(tile[1], channels)):
        for resident, reuse in itertools.product((0, 1), range(1 + bool(walk.joined and tile[0] >= 128))):
            wide, narrow = (_Tiling(problem, device, *tile, resident, 0, reuse, narrow) for narrow in (0, 1))
            is_ragged = may_narrow and 0 < wide.source_bytes % ROW_BYTES <= 64
            if reuse:
                yield narrow if is_ragged or (may_narrow and wide.stages < 3) else wide
            else:
                yield from (wide, narrow) if is_ragged else (wide,)
    for tile in (tile for tile in _SPLIT_TILES if hopper.fits(tile[1], channels)):
        yield _Tiling(problem, device, *tile, split=1)
        if len(walk.phases) > 1:
            yield _Tiling(problem, device, *tile, spread=1)


def _packed(rows: Iterable[tuple[int, ...]], length: int) -> tuple[int, ...]:
    """An array of structs of four bytes."""
    words = [int.from_bytes(bytes(row), "little", signed=True) for row in rows]
    return (*words, *[0] * (length - len(words)))


def _filter(tiling: _Tiling) -> tuple[TensorMap, Plan]:
    """Its map, and what must run first. wgmma cannot transpose TF32, so backward-data reads [tap][channel][filter]."""
    problem, (k, c, *taps) = tiling.problem, tiling.problem.w.shape
    if problem.direction == "fwd":
        return hopper.filter_map(problem, tiling.tile_n, tiling.row_bytes), Plan(())
    if tiling.given.fp8:
        sizes, box = (k, math.prod(taps), c), (1, tiling.tile_n)
        return hopper.dense_map(problem, "w", sizes, box, row_bytes=tiling.row_bytes), Plan(())
    if not problem.tf32:
        return hopper.filter_map(problem, tiling.row_bytes // 2, 2 * math.gcd(tiling.tile_n, 64)), Plan(())
    turn = transpose(problem.dtype, "w", View.dense((1, k, math.prod(taps) * c)), _TURNED, to_dense=True)
    scratch = Plan((), {_TURNED: problem.w.numel * problem.dtype.itemsize})
    return hopper.dense_map(problem, _TURNED, (k, c, math.prod(taps)), (tiling.tile_n, 1)), turn + scratch


def _sources(tiling: _Tiling) -> tuple[TensorMap, ...]:
    """With `frames` the kernel works out each load's plane itself, and plane -1 of those maps is the one of zeros."""
    problem, walk, rows = tiling.problem, tiling.walk, tiling.source_rows
    if not problem.frames:
        return (walk.map(problem, rows, tiling.row_bytes),)
    im2col = Im2col((*walk.lower[:0:-1], -1), (*walk.upper[:0:-1], 0), (*walk.step[:0:-1], 1), rows)
    shapes = {name: operand.view.shape for name, operand in problem.inputs.items() if name in ("x", "earlier")}
    return tuple(
        hopper.dense_map(problem, name, (c, *space[::-1], n), (), im2col, row_bytes=tiling.row_bytes)
        for name, (n, c, *space) in shapes.items()
    )


def _sums(problem: Problem) -> tuple[Constants, Params]:
    """Those of `relay`. To the epilogue, the sums of one sample are those of a whole batch."""
    is_apart = problem.is_per_sample or bool(problem.frames)
    constants, params = relay.constants(problem) | {"PER_SAMPLE": is_apart}, relay.params(problem)
    if problem.has("sample_statistics"):
        constants["HAS_STATISTICS"] = True
    if op := find_op(problem.epilogue, "sample_sums"):
        constants |= {"HAS_NORM_GRADIENT": True, "NORM_ACTIVATION": list(ACTIVATIONS).index(norm_activation(op).kind)}
        params |= {"a": float(op.args[1]), "b": float(op.args[2])}
    return constants, params


def _output_params(tiling: _Tiling, empty: list[Phase]) -> Params:
    problem, view = tiling.problem, tiling.problem.output_view
    strides = as_volume(problem.geometry.stride, 1) if problem.direction == "bwd_data" else (1, 1, 1)
    bits = sum(1 << (d * strides[1] + h) * strides[2] + w for d, h, w in (as_volume(p.start, 0) for p in empty))
    first = hopper.pixels_map(problem, problem.output, 16)
    return {
        "maps": (first, replace(first, address=Address("finished"))) if pixelwise.stages_twice(problem) else (first,),
        "values": Address(problem.output),
        "partials": Address(reduce.PARTIALS) if tiling.split else None,
        "empty_phases": Int64(struct.unpack("q", struct.pack("Q", bits))[0]),
        "grid": (tiling.pixels, tiling.column_tiles, tiling.tiles),
        "walk": tiling.walk.params,
        "sizes": (view.shape[1], view.pitch, view.numel // view.shape[1], *as_volume(view.shape[2:], 1)),
        "strides": strides,
        "epilogue": epilogue.params(problem),
        "relay": _sums(problem)[1],
        "pixelwise": pixelwise.params(problem),
    }


def _launch(tiling: _Tiling) -> Launch:
    problem, walk, reuse = tiling.problem, tiling.walk, tiling.taps_a_step
    empty = [phase for phase in walk.phases if not phase.taps]
    # With an epilogue, a phase without taps is not all zeros, and goes through the consumers like any other.
    listed = [phase for phase in walk.phases if phase.taps or problem.epilogue]
    taps = [tap for phase in listed for tap in phase.taps[::reuse]]
    ends = itertools.accumulate(len(phase.taps) // reuse for phase in listed)
    constants = epilogue.constants(problem) | _sums(problem)[0] | prologue.constants(problem.prologue)
    constants |= pixelwise.constants(problem) | {
        "DIRECTION": DIRECTIONS.index(problem.direction),
        "VOLUME": problem.rank == 3,
        "WIDE_INDICES": problem.output_view.span >= 1 << 31,
        "CONSUMERS": tiling.consumers,
        "PINGPONG": bool(tiling.pingpong),
        "ROW_BLOCKS": tiling.row_blocks,
        "TILE_N": tiling.tile_n,
        "ROW": tiling.row_bytes,
        "LAST_SLICES": ceil_div(tiling.source_bytes - (tiling.chunks - 1) * tiling.row_bytes, 32),
        "SOURCE_ROWS": tiling.source_rows,
        "REUSE": reuse,
        "SPACING": tiling.reuse * problem.geometry.dilation[-1],
        "STAGES": tiling.stages,
        "BUFFERS": tiling.buffers,
        "RESIDENT_STEPS": tiling.resident * tiling.steps,
        "SHARED_BYTES": tiling.shared_bytes,
        "SPLIT": bool(tiling.split),
        "SPREAD": bool(tiling.spread),
        "POINTWISE": walk.is_pointwise and not problem.frames,
        "JOINS": bool(problem.frames),
        "SOURCES": 1 + ("earlier" in problem.inputs),
        "SKIPS_PLANES": tiling.skips_planes,
        "PHASED": len(walk.phases) > 1,
        "SCATTER": tiling.scatters,
        "ZERO_FILL": bool(empty and not problem.epilogue),
        "EMPTY_PHASES": bool(empty and problem.epilogue),
        "FP8": tiling.given.fp8,
        "PARTIAL_STEPS": tiling.partial_steps,
        "FP8_RESIDUAL": problem.has("residual_scale"),
        "ONLY_FP8": tiling.only_fp8,
        "QUANTIZES": tiling.quantizes,
        "KEEPS": problem.quantized != problem.output,
    }
    strided = find_op(problem.epilogue, "residual_stride")
    constants["RESIDUAL_STEP_H"], constants["RESIDUAL_STEP_W"] = map(int, strided.args if strided else (1, 1))
    offsets = (as_volume(tuple(map(operator.sub, tap.offsets, walk.lower)), 0) for tap in taps)
    params: Params = {
        "sources": _sources(tiling),
        "filter": _filter(tiling)[0],
        "output": _output_params(tiling, empty),
        "prologue": prologue.params(problem.prologue, problem.x.shape[1]),
        "chunks": tiling.chunks,
        "source_depth": as_volume(problem.inputs[walk.source].view.shape[2:], 1)[0],
        "zero_frames": (frames := problem.frames or Frames()).zeros,
        "frames_before": frames.earlier + frames.before,
        "phase_count": len(listed),
        "phases": _packed(((*as_volume(p.start, 0), end) for p, end in zip(listed, ends, strict=True)), _MOST_PHASES),
        "taps": _packed(((*at, tap.number) for at, tap in zip(offsets, taps, strict=True)), _MOST_TAPS),
    }
    name = f"igemm_sm90_{problem.direction}_{DTYPE_NAMES[problem.dtype]}_{tiling.tile_m}x{tiling.tile_n}"
    kernel = Kernel(name, "conv/igemm_sm90.cuh", "IgemmSm90", constants, 128 * (tiling.consumers + 1))
    return Launch(kernel, (tiling.blocks, tiling.shares, tiling.samples), params, tiling.shared_bytes, dependent=True)


def _launches(tiling: _Tiling) -> Plan:
    launch, is_fp8, quantizes = _launch(tiling), tiling.given.fp8, tiling.quantizes
    residual_scale = Address("residual_scale") if tiling.problem.has("residual_scale") else None
    if not (is_fp8 or quantizes or residual_scale):
        return Plan((launch,))
    name = launch.kernel.name + "_from_fp8" * is_fp8 + "_to_fp8" * quantizes
    kernel, values = replace(launch.kernel, name=name, template="IgemmSm90Fp8"), tiling.problem.quantized
    steps = []
    for is_second in (False, True)[: 1 + quantizes]:
        out = fp8.quantize_params(values if quantizes else None, tiling.blocks, is_second)
        own: Params = {"scales": fp8.scales_params(is_fp8), "residual_scale": residual_scale, "out": out}
        steps.append(replace(launch, kernel=kernel, params={"product": launch.params, "fp8": own}))
    return Plan(tuple(steps), {fp8.PEAKS: 4 * tiling.blocks} if quantizes else {})


def _plan(tiling: _Tiling) -> Plan:
    problem, first = tiling.problem, _filter(tiling)[1]
    if tiling.split:
        sums = _launches(replace(tiling, given=replace(tiling.given, epilogue=())))
        return first + sums + reduce.finish_image(tiling.given, tiling.shares)
    parts = tiling.blocks // tiling.column_tiles
    if problem.frames:
        parts *= problem.y.shape[2] if problem.is_per_sample else tiling.samples
    finish = reduce.finish_statistics(problem, parts) + relay.finish(problem, tiling.device, parts)
    finish += per_sample.finish(problem, parts) + pixelwise.finish(problem, tiling.device, parts)
    return first + prologue.from_raw(_launches(tiling), problem.prologue) + finish


class IgemmSm90(Solver):
    name = "igemm_sm90"
    adaptable = relays = per_sample = pixelwise = joins = slices = fp8 = quantizes = odd_residuals = True
    shortlist = 5

    def declines(self, problem: Problem, device: Device) -> str | None:
        if reason := fp8.declines(problem, device):
            return reason
        problem = fp8.in_pairs(problem)
        also = {
            "or_tf32": problem.direction != "bwd_weights"
            and not (problem.has("quantize") or problem.has("residual_scale")),
            "or_huge": "raw" not in problem.inputs and not problem.is_relay,
        }
        if reason := hopper.unless_dense_on_hopper(problem, device, or_slices=True, or_volumes=True, **also):
            return reason
        if problem.direction != "bwd_data" and max(problem.geometry.stride) > _MOST_STRIDE:
            return f"it takes strides up to {_MOST_STRIDE}"
        if problem.direction == "bwd_data" and math.prod(problem.geometry.stride) > _MOST_PHASES:
            return f"its backward-data takes strides whose product is up to {_MOST_PHASES}"
        if math.prod(problem.w.shape[2:]) > _MOST_TAPS:
            return f"it takes up to {_MOST_TAPS} taps"
        walk = hopper.walk_of(problem)
        if not walk.is_in_range:
            return "the padding or dilation is beyond the range of TMA's im2col mode"
        pixels = (view.numel // view.shape[1] for view in (problem.x, problem.y))
        if max(*pixels, problem.x.shape[0] * math.prod((walk.joined or walk).grid), problem.w.numel) > _MOST_PIXELS:
            return "it takes up to 2^30 pixels and weights"
        if not any(phase.taps for phase in walk.phases):
            return "no tap reaches the input"
        if (problem.has("mask") or problem.has("gate")) and problem.output_view.shape[1] % 32:
            return "it moves a mask 32 channels at a time"
        if problem.has("sample_sums") and (problem.has("bias") or problem.has("batch_norm")):
            return "it takes no sample_sums after a bias or BatchNorm"
        if problem.frames and problem.y.shape[0] * problem.y.shape[2] >= 1 << 16:
            return "it reads frames where they lie for under 65,536 planes"
        if problem.prologue and not walk.is_pointwise:
            return "it would repeat a prologue for every tap"
        return None

    def configs(self, problem: Problem, device: Device) -> Iterable[Config]:
        if problem.direction == "bwd_weights":
            return igemm_sm90_weights.configs(problem, device)
        worthwhile = (tiling for tiling in _tilings(problem, device) if tiling.is_worthwhile)
        return [tiling.config for tiling in best_first(worthwhile, lambda tiling: tiling.estimate_us)]

    def offers(self, problem: Problem, device: Device, config: Config) -> bool:
        if problem.direction == "bwd_weights":
            return config in igemm_sm90_weights.space(problem, device)
        return any(tiling.config == config and tiling.is_worthwhile for tiling in _tilings(problem, device))

    def plan(self, problem: Problem, device: Device, config: Config) -> Plan:
        if problem.direction == "bwd_weights":
            return igemm_sm90_weights.plan(problem, device, config)
        return _plan(_Tiling(problem, device, **config))
