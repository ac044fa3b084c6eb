"""Large depthwise filters on tensor cores, each filter row as a banded Toeplitz matrix."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ...core.device import Device
from ...core.plan import Constants, ceil_div
from ...core.solver import Config
from .depthwise import Depthwise, Design, Layer, Work, balanced, grid_of, resident_blocks, round_up, share_out

_SPARE_BYTES = 256
_MMA_CYCLES = 1.55  # of a whole processor, for one m16n8k16
_MOST_UNROLLED_MMAS = 600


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
    plane = images * image + 2
    plane += (4 - plane) % 8
    run = layer.run(width) if layer.contiguous else 8
    per_row = 8 * units // run
    row_slots = max(1, 32 // per_row)
    turns = ceil_div(per_row, 32) * ceil_div(rows, row_slots) * ceil_div(images, max(1, row_slots // rows))
    return _Lines(rows, units, run, 16 * plane, turns, turns * ceil_div(run, 2))


class DepthwiseToeplitz(Depthwise):
    name = "depthwise_toeplitz"
    template = "DepthwiseToeplitz"

    def declines_layer(self, layer: Layer, device: Device) -> str | None:
        if layer.item != 2:
            return "it takes only bf16 and fp16"
        if any(axis.stride > 1 or axis.dilation > 1 for axis in (layer.rows, layer.columns)) or layer.multiplier > 1:
            return "it takes no stride, dilation or channel multiplier"
        if layer.taps < 25:
            return "it takes no filter of fewer than 25 taps"
        if not layer.contiguous and layer.run(layer.channels) < 8:
            return "in channels-last it needs aligned operands and a multiple of 8 channels"
        return None

    def space(self, layer: Layer) -> Iterable[Config]:
        choices = {"images": (1, 2, 4, 8), "depth": (2, 4, 8), "units": (2, 4, 8)}
        warps = (4,) if layer.contiguous else (8, 16)
        if layer.weights:
            return grid_of(**choices, warps=warps, accumulators=(64, 96, 160), prefetch=(0, 1))
        return grid_of(**choices, warps=warps, resident=(0, 1))

    def design(self, layer: Layer, device: Device, config: Config) -> Design | None:
        images, warps = config["images"], config["warps"]
        (in_height, out_height), (in_width, out_width) = map(layer.extents, (layer.rows, layer.columns))
        r, s = layer.rows.taps, layer.columns.taps
        pad_h, pad_w = (
            axis.taps - 1 - axis.pad if layer.backward else axis.pad for axis in (layer.rows, layer.columns)
        )

        # A tile that spans an axis stages the image alone; a smaller one stages its halo too, padding and all.
        out_rows = balanced(out_height, config["depth"] * 8 // images)
        depth, out_units = ceil_div(out_rows, 8 // images), balanced(ceil_div(out_width, 8), config["units"])
        in_rows, top = (in_height, 0) if out_rows == out_height else (out_rows + r - 1, -pad_h)
        in_units, left = ceil_div(in_width, 8), 0
        if 8 * out_units < out_width:
            left = -round_up(pad_w, layer.run(in_width) if layer.contiguous else 1)
            in_units = out_units + ceil_div(s - 1 - pad_w - left, 8)
        shift = left + pad_w
        nearest, farthest = -shift // 8, (s + 6 - shift) // 8
        band = farthest - nearest + 1
        source = _lines(layer, config, depth, in_rows, in_units, in_width)
        other = _lines(layer, config, depth, out_rows, out_units, out_width)

        shared = _SPARE_BYTES + warps * (source.plane_bytes + other.plane_bytes)
        starts, moves = range(0, out_units, 2), source.turns + other.turns
        constants: Constants
        if layer.weights:
            pairs = balanced(ceil_div(r, 2), max(1, config["accumulators"] // (4 * band)))
            passes, ahead = ceil_div(r, 2 * pairs), config["prefetch"]
            products = sum(-1 <= unit + nearest + d < in_units for unit in starts for d in range(band))
            mmas, fragments = products * pairs * (depth + 1), products * (depth + 2 * pairs - 1) + len(starts) * depth
            held = source.registers + other.registers if ahead else 28
            registers, lookups = 4 * pairs * band + 4 * depth + held + 48, 0
            shared = max(shared, warps * 256 * band)
            constants = {"PAIRS": pairs, "PREFETCH": bool(ahead)}
        else:
            passes, ahead, resident_band = 1, 1, config["resident"]
            spans = (
                min(min(unit + 1, out_units - 1) + farthest, in_units - 1) - max(0, unit + nearest) for unit in starts
            )
            products = sum(max(0, span // 2 + 1) for span in spans)
            mmas, fragments = products * r * depth, products * (depth + r - 1) + len(starts) * depth
            lookups = 0 if resident_band else 3 * r * products
            registers = 6 * depth + source.registers + resident_band * r * band + 56
            registers += 4 * len(layer.problem.epilogue) + 28 * layer.problem.has("residual")
            if resident_band and (mmas > _MOST_UNROLLED_MMAS or r * band > 64):
                return None
            shared += warps * 4 * r * (s + 2)
            constants = {"RESIDENT": bool(resident_band)}
        resident = resident_blocks(device, 32 * warps, registers, shared)
        if not resident:
            return None

        tiles = ceil_div(out_height, out_rows) * ceil_div(out_width, 8 * out_units)
        blocks, batches = ceil_div(layer.channels, warps) * tiles, ceil_div(layer.images, images)
        share = share_out(batches, blocks * passes, device, resident, config["waves"])
        slices = ceil_div(batches, share)
        constants |= {
            "CHANNELS_LAST": not layer.contiguous,
            "C": layer.channels,
            "R": r,
            "S": s,
            "WARPS": warps,
            "IMAGES": images,
            "DEPTH": depth,
            "TOP": top + pad_h,
            "SHIFT": shift,
            "TILE_TOP": top,
            "TILE_LEFT": left,
        }
        for side, height, width, lines in (("IN", in_height, in_width, source), ("OUT", out_height, out_width, other)):
            sizes = {"HEIGHT": height, "WIDTH": width, "ROWS": lines.rows, "UNITS": lines.units, "RUN": lines.run}
            constants |= {f"{side}_{name}": size for name, size in sizes.items()}

        dram = 2 * (layer.problem.x.numel + layer.problem.y.numel) / (blocks * passes * slices * share)
        staged = warps * images * 16 * (in_rows * in_units + out_rows * out_units)
        each_move = 2 + source.run if layer.contiguous else 4 + 256 / warps
        work = Work(
            turns=share,
            instructions=mmas + 2.5 * fragments + lookups + 7 * moves + 8 * depth * len(starts) + 40,
            shared_cycles=warps * (2 * fragments + lookups + each_move * moves),
            tensor_cycles=warps * mmas * _MMA_CYCLES,
            dram_bytes=dram,
            cache_bytes=max(0, staged * (1 if layer.contiguous else 1 + 16 / warps) - dram),
            ahead=1 if ahead else 0.4,
            setup_instructions=200 + (30 * r / passes if layer.weights else r * s),
        )
        return Design(
            constants,
            {"images": layer.images},
            32 * warps,
            shared,
            resident,
            (blocks, slices * passes),
            tiles * slices,
            work,
        )
