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
    warps: int  # a block's workers
    loaders: int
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
    split_sectors: float  # of memory, in runs that share a 32-byte sector with another warp's or block's
    filters: float  # bytes of filters that a block reads, or of sums that it writes
    parts: int


class Rates(NamedTuple):
    """Cycles for each unit of work, fitted to times on an H100."""

    mma: float = 7.57
    matrix: float = 0.913
    copy_shared: float = 3.3
    output: float = 18.4
    store: float = 5.36
    copy: float = 3.77
    repack: float = 41.2
    strip: float = 20.1
    turn: float = 118.0
    serial: float = 1.49
    barrier: float = 510.0
    byte: float = 0.0812
    loaded_byte: float = 0.0282
    read_run: float = 3.87
    write_run: float = 0.919
    latency: float = 1710.0
    filter_byte: float = 0.057
    sum_byte: float = 0.0477
    part: float = 2.67
    fill: float = 0.498
    launch: float = 6570.0
    sum_launch: float = 2130.0
    overlap: float = 2.69
    streaming: float = 8.36
    blocked_byte: float = 0.0119
    split_sector: float = 0.387
    serial_mma: float = 2.29
    loader: float = 2.47
    first_byte: float = 0.00937


_FITTED = Rates()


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
    pixel, written = 2 * gather.target_channels, 0 if tiling.target else problem.output_view.numel
    ragged = written * (write_run < min(pixel, 1024) and (write_run % 32 or pixel % 32) > 0)
    ragged += problem.x.numel // 4 * (read_run < 1024 and (read_run % 32 or gather.source_channels % 16) > 0)
    blocks = ceil_div(tiling.walkers * team.channel_blocks, device.processors)
    return Work(
        *(
            turns,
            blocks,
            tiling.workers,
            schedule.loaders,
            schedule.stages,
            ceil_div(tiling.shape.strips, schedule.teams),
        ),
        *(mmas, matrices, outputs, stores, copies, repacks, loaded),
        2 * (problem.x.numel + problem.y.numel) / device.processors,
        *(
            read_run,
            write_run,
            ragged / (problem.x.numel + problem.y.numel),
            filters,
            tiling.walkers if tiling.target else 0,
        ),
    )


def cycles(w: Work, r: Rates = _FITTED) -> float:
    """The units of a processor work side by side, imperfectly: a norm of their times stands for the longest."""
    alone, per_scheduler = w.loaders == 0, -(-w.blocks * w.warps // 4)
    strip = w.mmas + w.matrices / 3 + r.output * w.outputs + r.store * w.stores + r.strip
    working, feeding = w.strips * strip + r.turn, r.copy * w.copies + r.repack * w.repacks

    # One turn of all resident blocks. Without loaders, workers also wait while their copies queue up.
    tensor = per_scheduler * w.strips * w.mmas * r.mma
    shared = w.blocks * (w.warps * w.strips * w.matrices * r.matrix + r.copy_shared * (w.copies + w.repacks))
    issue = per_scheduler * working + w.blocks * feeding / 4
    worker = r.serial * working + w.strips * w.mmas * r.serial_mma + r.barrier
    loader = r.loader * feeding / (w.loaders + alone * w.warps)
    turn = _norm(r.overlap, tensor, shared, issue, worker + alone * loader, (1 - alone) * loader)
    turn += alone * w.loaded * r.blocked_byte

    scatter = r.read_run / w.read_run + r.write_run / w.write_run + r.split_sector * w.split_sectors
    memory, loading = w.memory * r.byte * (1 + scatter), w.blocks * w.loaded * r.loaded_byte
    waiting = (r.latency + loading) / (w.stages - 1)
    steady = _norm(r.streaming, w.turns * turn, memory, w.turns * loading, w.turns * waiting)

    ends = r.fill / (1 / turn + w.turns / memory) + alone * w.blocks * w.loaded * (w.stages - 2) * r.first_byte
    if_weights = r.sum_launch + r.part * w.parts + w.blocks * w.filters * r.sum_byte
    return r.launch + steady + ends + (w.parts > 0) * if_weights + (w.parts == 0) * w.blocks * w.filters * r.filter_byte


def _norm(power: float, *times: float) -> float:
    return sum(time**power for time in times) ** (1 / power)
