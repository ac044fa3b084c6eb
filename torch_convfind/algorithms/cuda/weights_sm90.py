"""The part of a backward-weights plan that both Hopper solvers share: cutting the work, and finishing the sums."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ...core.device import Device
from ...core.plan import Address, Constants, Kernel, Launch, Params, Plan, TensorMap, ceil_div
from ...core.problem import DTYPE_NAMES, Problem
from ..passes import reduce
from . import hopper


@dataclass(frozen=True)
class WeightTiles:
    """`WeightTiles` of weights_sm90.cuh.

    With `stream`, every processor gets an equal share of all steps. Otherwise each tile is split the same number of
    ways, which may leave processors idle but has all tiles read the same pixels at the same time.
    """

    problem: Problem
    device: Device
    grid_m: int
    grid_n: int
    row_blocks: int
    columns: int
    steps: int
    stream: bool

    @property
    def tile_m(self) -> int:
        return 64 * self.grid_m * self.row_blocks

    @property
    def tile_n(self) -> int:
        return self.grid_n * self.columns

    @property
    def column_tiles(self) -> int:
        _, c, r, s = self.problem.w.shape
        return ceil_div(ceil_div(c, 64) * r * s, self.tile_n // 64)

    @property
    def tiles(self) -> int:
        return self.column_tiles * ceil_div(self.problem.w.shape[0], self.tile_m)

    @property
    def blocks(self) -> int:
        processors = self.device.processors
        return min(
            self.tiles * self.steps, processors if self.stream else self.tiles * max(1, processors // self.tiles)
        )

    @property
    def is_split(self) -> bool:
        return self.tiles % self.blocks != 0

    def plan(
        self,
        solver: str,
        template: str,
        constants: Constants,
        stage_bytes: int,
        x: TensorMap,
        y: TensorMap,
        steps: Params,
        slack: int = 0,
    ) -> Plan:
        """`constants`, `stage_bytes` and `steps` describe the kernel's `Steps`. `slack` is unused shared memory."""
        problem = self.problem
        k, c, *taps = problem.w.shape
        layout: Constants = {
            "OutT": problem.outputs["w"].dtype,
            "GRID_M": self.grid_m,
            "GRID_N": self.grid_n,
            "ROW_BLOCKS": self.row_blocks,
            "COLUMNS": self.columns,
        }
        tiles: Params = {
            "values": Address("w"),
            "partials": Address(reduce.PARTIALS) if self.is_split else None,
            "filters": k,
            "channels": c,
            "taps": math.prod(taps),
            "column_tiles": self.column_tiles,
            "steps": self.steps,
            "total_steps": self.tiles * self.steps,
            "blocks": self.blocks,
        }
        stages = hopper.stages_that_fit(self.device.shared_bytes - slack, stage_bytes)
        shared = stages * (stage_bytes + hopper.STAGE_BARRIER_BYTES)
        constants = {"T": problem.dtype, **layout, **constants, "STAGES": stages, "SHARED_BYTES": shared}
        name = f"{solver}_bwd_weights_{DTYPE_NAMES[problem.dtype]}_{self.tile_m}x{self.tile_n}"
        kernel = Kernel(name, f"conv/{solver}_weights.cuh", template, constants, 128 * (self.grid_m * self.grid_n + 1))
        main = Plan(
            (Launch(kernel, (self.blocks,), {"x": x, "y": y, "tiles": tiles, "steps": steps}, shared + slack, True),)
        )
        return main + self._finish(layout, tiles) if self.is_split else main

    def _finish(self, layout: Constants, tiles: Params) -> Plan:
        slices = reduce.slices_for(ceil_div(self.blocks, self.tiles))
        lanes, quads = reduce.THREADS // slices, self.tile_m * self.tile_n // 4
        constants = layout | {"LANES": lanes, "SLICES": slices}
        kernel = Kernel("finish_weights_sm90", "conv/weights_sm90.cuh", "FinishWeightsSm90", constants, reduce.THREADS)
        launch = Launch(kernel, (self.tiles * quads // lanes,), {"tiles": tiles}, 16 * reduce.THREADS, dependent=True)
        return Plan((launch,), {reduce.PARTIALS: (self.blocks + self.tiles - 1) * quads * 16})
