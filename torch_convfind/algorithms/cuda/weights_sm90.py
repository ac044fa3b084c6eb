"""The part of a backward-weights plan that the Hopper solvers share: cutting the work, and finishing the sums."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ...core.device import Device
from ...core.plan import Address, Constants, Kernel, Launch, Params, Plan, TensorMap, ceil_div
from ...core.problem import DTYPE_NAMES, Problem
from ...core.symbols import least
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
    sizes: tuple[int, int, int] | None = None  # of the result, if it is not the weight as it stands
    unit: int = 0  # channels, if the tiles are turned
    reuse: int = 1
    paired: bool = False

    @property
    def result(self) -> tuple[int, int, int]:
        """Filters, channels and taps."""
        k, c, *taps = self.problem.w.shape
        return self.sizes or (k, c, math.prod(taps))

    @property
    def threads(self) -> int:
        return 128 * (self.grid_m * self.grid_n + 1)

    @property
    def tile_m(self) -> int:
        return 64 * self.grid_m * self.row_blocks

    @property
    def tile_n(self) -> int:
        return self.grid_n * self.columns

    @property
    def column_tiles(self) -> int:
        filters, channels, taps = self.result
        if self.unit:
            return ceil_div(filters, self.tile_n)
        return ceil_div(ceil_div(channels, 64) * taps, self.tile_n // 64)

    @property
    def tiles(self) -> int:
        filters, channels, taps = self.result
        rows = ceil_div(channels, self.unit) * self.unit * taps if self.unit else filters
        return self.column_tiles * ceil_div(rows, self.tile_m)

    @property
    def may_pair(self) -> bool:
        return not (self.stream or self.unit or self.tiles % 2)

    @property
    def rows_first(self) -> bool:
        """Neighbouring blocks should have the larger operand in common, and a pair must have one."""
        filters, channels, taps = self.result
        if self.paired and (self.column_tiles % 2 or self.tiles // self.column_tiles % 2):
            return self.column_tiles % 2 == 1
        return taps == 1 and channels > filters and not self.unit

    @property
    def blocks(self) -> int:
        processors = self.device.processors
        return least(
            self.tiles * self.steps, processors if self.stream else self.tiles * max(1, processors // self.tiles)
        )

    @property
    def is_split(self) -> bool:
        return self.tiles % self.blocks != 0

    def estimate_us(self, stage_bytes: float) -> float:
        in_step = self.blocks % self.tiles == 0  # otherwise blocks read different pixels, and L2 serves each alone
        steps = self.tiles * self.steps / self.blocks * ceil_div(self.blocks, self.device.processors)
        step_us = hopper.step_us(self.tile_m, self.tile_n, stage_bytes * (1 if in_step else 1.5))
        partial_bytes = 4 * self.tile_m * self.tile_n * (self.blocks + (0 if in_step else self.tiles))
        finish = self.is_split * (3 + 1.3 * partial_bytes / hopper.MEMORY_BYTES_PER_US)
        x, w, y = self.problem.views.values()
        read = least(x.numel, y.numel // y.shape[1] * math.prod(w.shape[1:]))  # a stride may skip pixels
        memory_us = self.problem.dtype.itemsize * (read + w.numel + y.numel) / hopper.MEMORY_BYTES_PER_US
        # A thread stores a whole tile's values a few bytes at a time, which takes longer than a short sum.
        stored = 0 if self.is_split else ceil_div(self.tiles, self.device.processors) * self.row_blocks * self.columns
        return hopper.overlapped(steps * step_us, memory_us, stored / 50) + finish

    @property
    def constants(self) -> Constants:
        return {
            "OutT": self.problem.outputs["w"].dtype,
            "GRID_M": self.grid_m,
            "GRID_N": self.grid_n,
            "ROW_BLOCKS": self.row_blocks,
            "COLUMNS": self.columns,
            "UNIT": self.unit,
            "REUSE": self.reuse,
            "PAIRED": self.paired,
            "ROWS_FIRST": self.rows_first,
        }

    @property
    def params(self) -> Params:
        return {
            "values": Address("w"),
            "partials": Address(reduce.PARTIALS) if self.is_split else None,
            **dict(zip(("filters", "channels", "taps"), self.result, strict=True)),
            "column_tiles": self.column_tiles,
            "steps": self.steps,
            "total_steps": self.tiles * self.steps,
            "blocks": self.blocks,
        }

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
        stages = hopper.stages_that_fit(self.device.shared_bytes - slack, stage_bytes)
        shared = stages * (stage_bytes + hopper.STAGE_BARRIER_BYTES)
        constants = {"T": problem.dtype, **self.constants, **constants, "STAGES": stages, "SHARED_BYTES": shared}
        name = f"{solver}_bwd_weights_{DTYPE_NAMES[problem.dtype]}_{self.tile_m}x{self.tile_n}"
        cluster = 1 + self.paired
        kernel = Kernel(name, f"conv/{solver}_weights.cuh", template, constants, self.threads, cluster=cluster)
        params: Params = {"x": x, "y": y, "tiles": self.params, "steps": steps}
        return Plan((Launch(kernel, (self.blocks,), params, shared + slack, True),)) + self.finish()

    def finish(self) -> Plan:
        """Adds up the tiles that several blocks shared, if there are any."""
        if not self.is_split:
            return Plan(())
        slices = reduce.slices_for(ceil_div(self.blocks, self.tiles))
        lanes, quads = reduce.THREADS // slices, self.tile_m * self.tile_n // 4
        # It has no use for the order of the blocks, and so is compiled once for all orders.
        constants = self.constants | {"PAIRED": False, "ROWS_FIRST": False, "LANES": lanes, "SLICES": slices}
        kernel = Kernel("finish_weights_sm90", "conv/weights_sm90.cuh", "FinishWeightsSm90", constants, reduce.THREADS)
        launch = Launch(
            kernel, (self.tiles * quads // lanes,), {"tiles": self.params}, 16 * reduce.THREADS, dependent=True
        )
        return Plan((launch,), {reduce.PARTIALS: (self.blocks + self.tiles - 1) * quads * 16})
