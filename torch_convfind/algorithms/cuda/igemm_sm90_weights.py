"""The backward-weights configs and plan of `igemm_sm90`."""

from __future__ import annotations

from ...core.device import Device
from ...core.plan import Params, Plan, ceil_div
from ...core.problem import Problem
from ...core.solver import Config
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


def _tiles(problem: Problem, device: Device, config: Config) -> WeightTiles:
    grid_m, grid_n = _GRIDS[config["tile_m"], config["tile_n"]]
    steps = ceil_div(problem.y.numel // problem.y.shape[1], 64)
    row_blocks, columns = config["tile_m"] // 64 // grid_m, config["tile_n"] // grid_n
    return WeightTiles(problem, device, grid_m, grid_n, row_blocks, columns, steps, bool(config["stream"]))


def _stage_bytes(config: Config) -> int:
    return (config["tile_m"] + config["tile_n"]) * hopper.ROW_BYTES


def configs(problem: Problem, device: Device) -> list[Config]:
    k, c, r, s = problem.w.shape
    offered: list[Config] = [
        {"tile_m": m, "tile_n": n, "stream": stream}
        for m, n in _GRIDS
        for stream in (0, 1)
        if m < k + 64 and n <= 64 * ceil_div(c, 64) * r * s
    ]
    return sorted(offered, key=lambda config: _tiles(problem, device, config).estimate_us(_stage_bytes(config)))


def plan(problem: Problem, device: Device, config: Config) -> Plan:
    tiles, walk = _tiles(problem, device, config), hopper.walk_of(problem)
    steps: Params = {
        "height": walk.height,
        "width": walk.width,
        "filter_width": problem.w.shape[3],
        "lower": walk.lower,
        "stride": walk.step,
        "dilation": problem.geometry.dilation,
    }
    x, y = walk.map(problem, 64), hopper.pixels_map(problem, "y", 64)
    return tiles.plan(
        "igemm_sm90", "IgemmSm90Weights", {"POINTWISE": walk.is_pointwise}, _stage_bytes(config), x, y, steps
    )
