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
    pressure: float  # registers needed, over those that the launch bounds leave


class Rates(NamedTuple):
    """Cycles for each unit of `Work`, and a few pure factors: a least-squares fit to times on an H100."""

    mma: float = 8.25
    matrix: float = 0.95
    copy_shared: float = 2.49
    output: float = 7.55
    store: float = 11.3
    copy: float = 6.16
    repack: float = 31.5
    strip: float = 20.2
    turn: float = 102.0
    serial: float = 0.676
    barrier: float = 122.0
    byte: float = 0.0786
    loaded_byte: float = 0.0351
    read_run: float = 3.29
    write_run: float = 0.979
    latency: float = 1490.0
    filter_byte: float = 0.0441
    sum_byte: float = 0.0377
    part: float = 0.738
    fill: float = 0.568
    launch: float = 6340.0
    sum_launch: float = 1250.0
    overlap: float = 3.03  # this and the next are powers of norms
    streaming: float = 6.06
    blocked_byte: float = 0.0105
    split_sector: float = 0.324
    serial_mma: float = 2.88
    loader: float = 3.15
    spill: float = 0.0154
    lockstep: float = 0.577
    neighbour: float = 0.0175
    first_byte: float = 0.0205


_FITTED = Rates()


def _loading(box: Box, channels: int) -> tuple[float, float, float]:
    """The copies, repacked chunks and bytes of a box."""
    chunks = box.images * box.rows * box.cols * box.chunks
    if box.piece:
        return chunks * 8 / box.piece / 32, box.stage_bytes / 2048, box.stage_bytes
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
    ragged, whole_rows = 0, gather.size[1] <= tiling.shape.cols
    if gather.source_piece:
        read_run = min(1024, 2 * tiling.source.cols * (tiling.source.rows if whole_rows else 1))
    elif read_run < 1024 and (read_run % 32 or gather.source_channels % 16):
        ragged += problem.x.numel // 4
    if gather.target_piece:
        write_run = 1024 if whole_rows else 2 * tiling.shape.cols
    elif write_run < min(pixel, 1024) and (write_run % 32 or pixel % 32):
        ragged += written
    blocks = ceil_div(tiling.walkers * team.channel_blocks, device.processors)
    registers = min(256, 512 // ceil_div(tiling.blocks_per_processor * tiling.threads, 128))
    elements = problem.x.numel + problem.y.numel
    return Work(
        turns=turns,
        blocks=blocks,
        warps=tiling.workers,
        loaders=schedule.loaders,
        stages=schedule.stages,
        strips=ceil_div(tiling.shape.strips, schedule.teams),
        mmas=mmas,
        matrices=matrices,
        outputs=outputs,
        stores=stores,
        copies=copies,
        repacks=repacks,
        loaded=loaded,
        memory=2 * elements / device.processors,
        read_run=read_run,
        write_run=write_run,
        split_sectors=ragged / elements,
        filters=filters,
        parts=tiling.walkers if tiling.target else 0,
        pressure=tiling.registers / registers,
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
    turn += alone * (w.loaded * r.blocked_byte + r.lockstep * feeding / 4)
    turn *= 1 + r.spill * w.pressure**8

    scatter = r.read_run / w.read_run + r.write_run / w.write_run + r.split_sector * w.split_sectors
    memory, loading = w.memory * r.byte * (1 + scatter), w.blocks * w.loaded * r.loaded_byte
    waiting = (r.latency + loading) / (w.stages - 1)
    steady = _norm(r.streaming, w.turns * turn, memory, w.turns * loading, w.turns * waiting)
    steady *= 1 + r.neighbour * (w.blocks > 1)

    # Filling and draining the ring, and reading the filters or adding up their gradient
    ends = r.fill / (1 / turn + w.turns / memory) + alone * w.blocks * w.loaded * (w.stages - 2) * r.first_byte
    if_weights = r.sum_launch + r.part * w.parts + w.blocks * w.filters * r.sum_byte
    return r.launch + steady + ends + (w.parts > 0) * if_weights + (w.parts == 0) * w.blocks * w.filters * r.filter_byte


def _norm(power: float, *times: float) -> float:
    return sum(time**power for time in times) ** (1 / power)
