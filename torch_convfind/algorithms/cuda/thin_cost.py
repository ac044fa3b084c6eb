"""Predicts the time of a thin tiling, so that Find tries the best ones first."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...core.device import Device
from ...core.plan import ceil_div
from .thin_gather import Box, Gather
from .thin_tiling import Tiling, filter_bytes, sum_registers


class Work(NamedTuple):
    """What the busiest processor does. Instructions count once for a warp."""

    turns: int  # stages that a block goes through
    blocks: int
    warps: int  # of a block
    stages: int
    strips: float  # for a warp in a turn
    mmas: float  # in a strip, as are the next three
    matrices: float  # 8 x 8 matrices moved between shared memory and registers
    outputs: float  # m16n8 tiles finished
    stores: float
    copies: float  # cp.async for a block in a turn, as are the next two
    repacks: float
    loaded: float  # bytes
    memory: float  # bytes of the tensors that fall to it
    read_run: float  # contiguous bytes of a pixel that a block reads
    write_run: float  # contiguous bytes that a warp writes
    filters: float  # bytes of filters that a block reads, or of sums that it writes
    parts: int


class Rates(NamedTuple):
    """Cycles for each unit of work, fitted to times on an H100."""

    mma: float = 6.5
    matrix: float = 1.0
    copy_shared: float = 5.0
    output: float = 6.0
    store: float = 6.0
    copy: float = 10.0
    repack: float = 12.0
    strip: float = 60.0
    turn: float = 60.0
    serial: float = 2.5
    barrier: float = 300.0
    byte: float = 0.08
    loaded_byte: float = 0.025
    read_run: float = 8.0
    write_run: float = 8.0
    latency: float = 1500.0
    filter_byte: float = 0.04
    sum_byte: float = 0.1
    part: float = 3.0
    fill: float = 0.7
    launch: float = 3500.0
    sum_launch: float = 3000.0
    overlap: float = 3.0


def _loading(box: Box, channels: int) -> tuple[float, float, float]:
    """The copies, repacked chunks and bytes of a box."""
    chunks = box.images * box.rows * box.cols * box.chunks
    if box.raw_pitch:
        return 3 * box.stage_bytes / 512, (chunks + 2 * chunks / box.chunks) / 32, box.stage_bytes
    return chunks * 8 / math.gcd(channels, 8) / 32, 0, 16 * chunks


def work(gather: Gather, device: Device, tiling: Tiling) -> Work:
    team, schedule, problem = tiling.team, tiling.schedule, gather.problem
    split, rows, taps = team.split, schedule.rows, gather.down.taps
    copies, repacks, loaded = _loading(tiling.source, gather.source_channels)
    turns, source_rows = ceil_div(tiling.tile_count, tiling.walkers), min(gather.down.span(rows), rows * taps)
    read_run = 16 * tiling.source.chunks if split.passes > 1 or split.block_groups < gather.groups else 1024
    write_run, outputs, stores = 1024, 0.0, 0.0
    if tiling.target:
        more = _loading(tiling.target, gather.target_channels)
        copies, repacks, loaded = copies + more[0], repacks + more[1], loaded + more[2]
        mmas = rows * taps * split.chunks * split.tiles / 2
        matrices = 2.0 * (source_rows * split.chunks + rows * split.tiles)
        filters = team.warps * sum_registers(gather, split, rows) * 128
    else:
        tiles, turns = split.warp_groups * split.tiles, turns * split.passes
        mmas = rows * taps * tiles * (split.chunks // 2 + split.chunks % 2 * 0.67)
        outputs = rows * gather.down.phases * tiles / split.passes
        stores = outputs * 4 / gather.store_vector * min(1, gather.across.phases * gather.target_width / 8)
        matrices = split.chunks * (2 * source_rows * split.warp_groups + taps * tiles) + 2 * outputs + 4 * stores
        filters = filter_bytes(gather, team) * (1 if problem.w.shape[1] % 8 == 0 else 3)
        if team.warps * team.channel_blocks > 1:
            write_run = 16 * tiles // gather.across.phases if gather.groups > 1 else 16 * tiles
    blocks = ceil_div(tiling.walkers * team.channel_blocks, device.processors)
    return Work(
        *(turns, blocks, tiling.threads // 32, schedule.stages, ceil_div(tiling.shape.strips, schedule.teams)),
        *(mmas, matrices, outputs, stores, copies, repacks, loaded),
        2 * (problem.x.numel + problem.y.numel) / device.processors,
        *(read_run, write_run, filters, tiling.walkers if tiling.target else 0),
    )


def cycles(w: Work, r: Rates = Rates()) -> float:
    """The units of a processor work side by side, imperfectly: a norm of their times stands for the longest."""
    per_scheduler, p = -(-w.blocks * w.warps // 4), r.overlap
    strip = w.mmas + w.matrices / 3 + r.output * w.outputs + r.store * w.stores + r.strip
    instructions = w.strips * strip + (r.copy * w.copies + r.repack * w.repacks) / w.warps + r.turn
    tensor = per_scheduler * w.strips * w.mmas * r.mma
    shared = w.blocks * (w.warps * w.strips * w.matrices * r.matrix + r.copy_shared * (w.copies + w.repacks))
    serial = r.serial * instructions + w.strips * w.mmas * r.mma + r.barrier
    turn = (tensor**p + shared**p + (per_scheduler * instructions) ** p + serial**p) ** (1 / p)
    memory = w.memory * r.byte * (1 + r.read_run / w.read_run + r.write_run / w.write_run)
    loading = w.blocks * w.loaded * r.loaded_byte
    waiting = (r.latency + loading) / (w.stages - 1)
    steady = ((w.turns * turn) ** p + memory**p + (w.turns * loading) ** p + (w.turns * waiting) ** p) ** (1 / p)
    summing = (w.parts > 0) * (r.sum_launch + r.part * w.parts + w.blocks * w.filters * (r.sum_byte - r.filter_byte))
    ends = r.fill / (1 / turn + w.turns / memory) + w.blocks * w.filters * r.filter_byte
    return r.launch + steady + ends + summing
