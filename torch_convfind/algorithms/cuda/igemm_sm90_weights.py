"""The backward-weights configs and plan of `igemm_sm90`."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...core.device import Device
from ...core.plan import Constants, Params, Plan, ceil_div
from ...core.problem import Problem
from ...core.solver import Config
from ...core.symbols import best_first
from . import hopper
from .weights_sm90 import WeightTiles

# tile_m, tile_n: consumers along each
_GRIDS = {
    (128, 256): (2, 1),
    (256, 128): (2, 1),
    (128, 192): (2, 1),
    (128, 128): (2, 1),
    (256, 64): (2, 1),
    (128, 64): (2, 1),
    (64, 256): (1, 2),
    (64, 192): (1, 1),
    (64, 128): (1, 1),
    (64, 64): (1, 1),
}
# Turned tiles, as tile_m, tile_n: consumers
_TURNED = {(256, n): 2 for n in (32, 64, 96)} | {(384, n): 3 for n in (32, 64, 96)}
_TURNED |= {(192, n): 3 for n in (128, 160, 192)} | {(576, 64): 3}


def _walk(problem: Problem, config: Config) -> hopper.Walk:
    walk = hopper.walk_of(problem)
    return (config.get("reuse") and walk.joined) or walk


def _tiles(problem: Problem, device: Device, config: Config) -> WeightTiles:
    tile_m, tile_n, unit = config["tile_m"], config["tile_n"], config.get("unit", 0)
    grid_m, grid_n = (_TURNED[tile_m, tile_n], 1) if unit else _GRIDS[tile_m, tile_n]
    steps = ceil_div(problem.y.shape[0] * math.prod(_walk(problem, config).grid), 64)
    cut = grid_m, grid_n, tile_m // 64 // grid_m, tile_n // grid_n
    reuse = grid_m if "reuse" in config else 1
    return WeightTiles(problem, device, *cut, steps, bool(config["stream"]), None, unit, reuse, "pair" in config)


def _source_rows(problem: Problem, config: Config) -> int:
    return 64 + config.get("reuse", 0) * 8 * ceil_div(hopper.walk_of(problem).reach[-1], 8)


def _stage_bytes(tiles: WeightTiles, config: Config) -> int:
    return 2 * (tiles.tile_m // tiles.reuse * _source_rows(tiles.problem, config) + tiles.tile_n * 64)


def _shapes(problem: Problem) -> Iterator[Config]:
    (k, c, *taps), walk = problem.w.shape, hopper.walk_of(problem)
    for m, n in _GRIDS:
        if m < k + 64 and n <= 64 * ceil_div(c, 64) * math.prod(taps):
            yield {"tile_m": m, "tile_n": n}
    unit = 32 if -c % 64 >= 32 else 64
    rows, reuses = unit * ceil_div(c, unit) * math.prod(taps), walk.joined and taps[-1] == 3 and walk.reach[-1] < 16
    for (m, n), consumers in _TURNED.items():
        if not hopper.fits(n, k) or m >= rows + 192:
            continue
        if reuses and consumers == 3:
            yield {"tile_m": m, "tile_n": n, "unit": unit, "reuse": 1}
        elif not reuses and m < 576 and (unit == 32 or k % 128):  # upright tiles fit the others
            yield {"tile_m": m, "tile_n": n, "unit": unit}


def _estimate_us(tiles: WeightTiles, config: Config) -> float:
    """A row of 64 bytes costs TMA nearly as much as one of 128."""
    problem, stage, y_bytes = tiles.problem, _stage_bytes(tiles, config), tiles.tile_n * hopper.ROW_BYTES
    loaded = (stage - y_bytes) * (1.6 if tiles.unit == 32 else 1) + y_bytes * (1.6 if tiles.tile_n % 64 else 1)
    estimate = tiles.estimate_us(loaded) * (1.04 if tiles.unit and tiles.tile_n < 96 else 1)
    k, c, *taps = problem.w.shape
    if math.prod(taps) == 1:  # of two like tiles, the faster reads the larger operand fewer times
        estimate *= (0.99 if tiles.paired else 1) * (0.995 if (tiles.tile_m - tiles.tile_n) * (c - k) > 0 else 1)
    is_large = 2 * (problem.x.numel + problem.y.numel) > 1.5 * tiles.device.l2_bytes
    if tiles.unit and is_large and tiles.blocks % tiles.tiles:
        # Blocks that read different pixels fetch most of them from memory again.
        return hopper.overlapped(estimate, 0.6 * tiles.tiles * tiles.steps * stage / hopper.MEMORY_BYTES_PER_US)
    return estimate


def space(problem: Problem, device: Device) -> list[Config]:
    offered: list[Config] = []
    for shape in _shapes(problem):
        even, streamed = ({**shape, "stream": stream} for stream in (0, 1))
        is_same = "unit" in shape and _tiles(problem, device, even).blocks == _tiles(problem, device, streamed).blocks
        offered += [even] if is_same else [even, streamed]
        if math.prod(problem.w.shape[2:]) == 1 and _tiles(problem, device, even).may_pair:  # others wait for products
            offered.append(even | {"pair": 1})
    return offered


def configs(problem: Problem, device: Device) -> list[Config]:
    return best_first(space(problem, device), lambda config: _estimate_us(_tiles(problem, device, config), config))


def plan(problem: Problem, device: Device, config: Config) -> Plan:
    tiles, walk, rows = _tiles(problem, device, config), _walk(problem, config), _source_rows(problem, config)
    constants: Constants = {
        "VOLUME": problem.rank == 3,
        "POINTWISE": walk.is_pointwise,
        "SOURCE_ROWS": rows,
        "SPACING": config.get("reuse", 0) * problem.geometry.dilation[-1],
    }
    steps: Params = {
        "walk": walk.params,
        "shape": problem.w.shape[-2:] + hopper.as_volume(problem.geometry.dilation, 1),
    }
    over_y = walk.over("y", problem.y.shape[2:])
    x, y = walk.map(problem, rows, 2 * (tiles.unit or 64)), over_y.map(problem, 64, 2 * math.gcd(tiles.tile_n, 64))
    constants["PADS_Y"] = not over_y.is_pointwise
    return tiles.plan("igemm_sm90", "IgemmSm90Weights", constants, _stage_bytes(tiles, config), x, y, steps)
