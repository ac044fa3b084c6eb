"""Large depthwise filters on tensor cores, each filter row as a banded Toeplitz matrix."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from ...core.device import Device
from ...core.plan import Constants, ceil_div
from ...core.problem import Problem
from ...core.solver import Config
from .depthwise import Costs, Depthwise, Design, Layer, Work, balanced, grid_of, resident_blocks, round_up, share_out

_SPARE_BYTES = 256
_MMA_CYCLES = 1.55  # of a whole processor, for one m16n8k16
_MOST_UNROLLED_MMAS = 600
_COSTS = Costs(0.8, 5.8, 0.068, 1.3, 1.9, 0.22, 0.32, 1800, 10, 1.2, 1500, 0.55, 0.35, 0.1, 1.4)
_WEIGHTS_COSTS = Costs(0.8, 0.72, 0.022, 1.1, 0.8, 0.13, 0.2, 700, 11, 0.41, 460, 1.5, 0.54, 0.2, 2)
_NCHW_COSTS = Costs(1.1, 3.2, 0.018, 1.3, 0.8, 0.27, 1.2, 1400, 27, 0.41, 850, 0.29, 0.4, 0.014, 3.5)
_NCHW_WEIGHTS_COSTS = Costs(1.1, 4.7, 0.019, 0.8, 1.9, 0.11, 1.2, 2000, 18, 1.1, 1600, 0.29, 0.51, 0.0086, 3)
_IN_GLOBAL, _IN_REGISTERS, _IN_SHARED = range(3)  # `enum Waiting`


class _Columns(NamedTuple):
    """The columns of a tile: where each operand's start, from the tile's corner, and how many units of 8 they fill."""

    products: int  # pairs of units, one of each operand, that are multiplied
    band: int
    in_units: int
    out_units: int
    in_left: int
    out_left: int


@functools.lru_cache(maxsize=256)
def _columns(
    weights: bool, widths: tuple[int, int], runs: tuple[int, int], taps: int, pad: int, most_units: int
) -> _Columns:
    """Of the ways to lay both operands' columns into units, the one with the fewest products."""

    def laid(in_units: int, out_units: int, in_left: int, out_left: int) -> _Columns:
        shift = in_left - out_left + pad
        nearest, farthest = -shift // 8, (taps + 6 - shift) // 8
        products = 0
        for unit in range(0, out_units, 2):
            if weights:
                products += len(range(max(-1, unit + nearest), min(in_units, unit + farthest + 1)))
            else:
                products += len(range(max(0, unit + nearest), min(in_units, min(unit + 2, out_units) + farthest), 2))
        return _Columns(products, farthest - nearest + 1, in_units, out_units, in_left, out_left)

    in_width, out_width = widths
    if out_width > 8 * most_units:
        units, left = round_up(balanced(ceil_div(out_width, 8), most_units), 2), -round_up(pad, runs[0])
        return laid(units + ceil_div(taps - 1 - pad - left, 8), units, left, 0)
    shifts = itertools.product(*(range(0, -8, -run) for run in runs))
    options = (laid(ceil_div(in_width - a, 8), ceil_div(out_width - b, 8), a, b) for a, b in shifts)
    return min(options, key=lambda c: (c.products + c.in_units + c.out_units, c.band))


class _Lines(NamedTuple):
    """One operand's tile, as `Lines` lays it out and moves it."""

    rows: int
    units: int
    run: int
    plane_bytes: int
    turns: int
    registers: int


def _lines(layer: Layer, config: Config, depth: int, rows: int, units: int, width: int) -> _Lines:
    images, pitch, skew = config["images"], units | depth % 2, 1 - depth % 2
    image = rows * pitch + rows // depth * skew
    image += (8 // images * (depth * pitch + skew) - image) % 8
    plane = images * image + 3
    plane += (4 - plane) % 8
    run = layer.run(width) if layer.contiguous else 8
    per_row, slots = 8 * units // run, 32 * config["warps"] // config["channels"]
    row_slots = max(1, slots // per_row)
    turns = ceil_div(per_row, slots) * ceil_div(rows, row_slots) * ceil_div(images, max(1, row_slots // rows))
    return _Lines(rows, units, run, 16 * plane, turns, turns * ceil_div(run, 2))


class DepthwiseToeplitz(Depthwise):
    name = "depthwise_toeplitz"
    template = "DepthwiseToeplitz"

    def costs(self, layer: Layer) -> Costs:
        if layer.contiguous:
            return _NCHW_WEIGHTS_COSTS if layer.weights else _NCHW_COSTS
        return _WEIGHTS_COSTS if layer.weights else _COSTS

    def declines_layer(self, layer: Layer, device: Device) -> str | None:
        if layer.item != 2:
            return "it takes only bf16 and fp16"
        if any(axis.stride > 1 or axis.dilation > 1 for axis in (layer.rows, layer.columns)) or layer.multiplier > 1:
            return "it takes no stride, dilation or channel multiplier"
        if layer.taps < (fewest := 25 if layer.contiguous else 36):
            return f"FMAs are faster for filters of fewer than {fewest} taps"
        if not layer.contiguous and layer.run(layer.channels) < 8:
            return "in channels-last it needs aligned operands and a multiple of 8 channels"
        return None

    def least_time_us(self, problem: Problem, device: Device) -> float:
        return 0.0  # the bound for FMAs does not hold

    def space(self, layer: Layer) -> Iterable[Config]:
        tiles = {"images": (1, 2, 4, 8), "depth": (2, 4, 8), "units": (2, 4, 8)}
        own = {"accumulators": (64, 96, 160)} if layer.weights else {"resident": (0, 1)}
        waiting = (
            [_IN_REGISTERS] + [_IN_SHARED] * (not layer.contiguous) + [_IN_GLOBAL] * (layer.contiguous or layer.weights)
        )
        for channels, warps in [(4, 4)] if layer.contiguous else [(8, 8), (16, 8), (16, 16), (32, 16), (32, 32)]:
            yield from grid_of(**tiles, channels=[channels], warps=[warps], **own, waiting=waiting)

    def design(self, layer: Layer, device: Device, config: Config) -> Design | None:
        images, channels, warps, waiting = (config[name] for name in ("images", "channels", "warps", "waiting"))
        (in_height, out_height), (in_width, out_width) = map(layer.extents, (layer.rows, layer.columns))
        r, s, planes = layer.rows.taps, layer.columns.taps, channels // warps
        pad_h, pad_w = (
            axis.taps - 1 - axis.pad if layer.backward else axis.pad for axis in (layer.rows, layer.columns)
        )

        # A tile that spans an axis stages the image alone; a smaller one stages its halo too, padding and all.
        out_rows = balanced(out_height, config["depth"] * 8 // images)
        depth = ceil_div(out_rows, 8 // images)
        in_rows, top = (in_height, 0) if out_rows == out_height else (out_rows + r - 1, -pad_h)
        runs = (layer.run(in_width), layer.run(out_width)) if layer.contiguous else (1, 1)
        columns = _columns(layer.weights, (in_width, out_width), runs, s, pad_w, config["units"])
        source = _lines(layer, config, depth, in_rows, columns.in_units, in_width)
        other = _lines(layer, config, depth, out_rows, columns.out_units, out_width)

        # Registers and shared memory
        fetched = (source, other) if layer.weights else (source,)
        shared = _SPARE_BYTES + channels * (source.plane_bytes + other.plane_bytes)
        shared += (waiting == _IN_SHARED) * 512 * warps * sum(lines.turns for lines in fetched)
        held = sum(lines.registers for lines in fetched)
        registers = held if waiting == _IN_REGISTERS else min(held, 12) * (waiting == _IN_GLOBAL)
        if device.arch < 90 and not layer.contiguous:
            registers += source.turns + other.turns + 32  # for the shuffles that stand in for stmatrix
        products, band, unit_pairs = columns.products, columns.band, ceil_div(columns.out_units, 2)
        constants: Constants
        if layer.weights:
            pairs = balanced(ceil_div(r, 2), max(1, config["accumulators"] // (4 * band)))
            passes, lookups, mmas = ceil_div(r, 2 * pairs), 0, products * pairs * (depth + 1)
            fragments = products * (depth + 2 * pairs - 1) + 2 * unit_pairs * (depth + 1)
            registers += 4 * planes * pairs * band + 4 * depth + (52 if layer.contiguous else 40)
            shared = max(shared, warps * 256 * band)
            constants = {"PAIRS": pairs}
        else:
            resident_band, passes, mmas = config["resident"], 1, products * r * depth
            fragments, lookups = products * (depth + r - 1) + unit_pairs * depth, 3 * r * products * (not resident_band)
            registers += 6 * depth + (planes * r * (band + 2) + 42 if resident_band else 40 + min(r, 20) - 7)
            registers += 4 * planes * len(layer.problem.epilogue) + 28 * layer.problem.has("residual")
            if resident_band and (planes * mmas > _MOST_UNROLLED_MMAS or r * band > 64):
                return None
            shared += channels * 4 * r * (s + 2)
            constants = {"RESIDENT": bool(resident_band)}
        if not (resident := resident_blocks(device, 32 * warps, registers, shared)):
            return None

        tiles = ceil_div(out_height, out_rows) * ceil_div(out_width, 8 * columns.out_units)
        blocks, batches = ceil_div(layer.channels, channels) * tiles, ceil_div(layer.images, images)
        share = share_out(batches, blocks * passes, device, resident, config["waves"])
        slices = ceil_div(batches, share)
        constants |= {
            "CHANNELS_LAST": not layer.contiguous,
            "C": layer.channels,
            "R": r,
            "S": s,
            "BLOCK_CHANNELS": channels,
            "WARP_CHANNELS": planes,
            "IMAGES": images,
            "DEPTH": depth,
            "WAITING": waiting,
            "TOP": top + pad_h,
            "SHIFT": columns.in_left - columns.out_left + pad_w,
            "TILE_TOP": top,
            "IN_LEFT": columns.in_left,
            "OUT_LEFT": columns.out_left,
        }
        for side, height, width, lines in (("IN", in_height, in_width, source), ("OUT", out_height, out_width, other)):
            sizes = {"HEIGHT": height, "WIDTH": width, "ROWS": lines.rows, "UNITS": lines.units, "RUN": lines.run}
            constants |= {f"{side}_{name}": size for name, size in sizes.items()}

        moves = source.turns + other.turns
        dram = 2 * (layer.problem.x.numel + layer.problem.y.numel) / (blocks * passes * slices * share)
        pixels = images * (
            min(in_rows, in_height) * min(8 * source.units, in_width) + out_rows * min(8 * other.units, out_width)
        )
        work = Work(
            turns=share,
            instructions=planes * (mmas + 2.5 * fragments + 2 * lookups + 8 * depth * unit_pairs) + 7 * moves + 40,
            shared_cycles=channels * (2 * fragments + lookups) + warps * moves * (2 + source.run),
            tensor_cycles=channels * mmas * _MMA_CYCLES,
            dram_bytes=dram,
            cache_bytes=max(0, 2 * channels * pixels - dram),
            ahead=0.4 if waiting == _IN_GLOBAL else 1,
            loop_instructions=3 * planes * mmas / (1 if config.get("resident") else max(1, products)),
            setup_instructions=200 + planes * (30 * r / passes if layer.weights else r * s),
            half_sectors=pixels * (channels == 8),
        )
        grid = (blocks, slices * passes)
        return Design(constants, {"images": layer.images}, 32 * warps, shared, resident, grid, tiles * slices, work)
