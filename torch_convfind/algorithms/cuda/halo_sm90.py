"""Small filters at stride 1 on Hopper: a strip of pixels is loaded once with its halo and serves every tap."""

from __future__ import annotations

import math
from collections.abc import Iterable

from ...core.device import Device
from ...core.plan import Constants, Kernel, Launch, Params, Plan, ceil_div
from ...core.problem import DIRECTIONS, DTYPE_NAMES, Problem
from ...core.solver import Config, Solver
from ...core.symbols import best_first, least
from .. import epilogue, prologue, relay
from ..passes import reduce
from . import hopper
from .hopper import BOX_BYTES, ROW_BYTES
from .weights_sm90 import WeightTiles

_WIDTH = 8
_ROWS = (28, 24, 20, 16, 8)
_WEIGHT_ROWS = (28, 16, 14, 8)
_EVEN = 0.85  # of the processors. If an even split of each tile keeps fewer busy, `stream` comes first.
# compute-sanitizer takes a wgmma operand to be contiguous. In backward-weights its taps overlap, so the last operand
# would seem to run past the end of shared memory without this much after the ring.
_SANITIZER_SLACK = 192 * 16 * 2


def _halo(problem: Problem, rows: int) -> tuple[int, int]:
    """The height and width of a strip with its halo."""
    (r, s), (dilation_h, dilation_w) = problem.w.shape[-2:], problem.geometry.dilation[-2:]
    return rows + (r - 1) * dilation_h, _WIDTH + (s - 1) * dilation_w


def _memory(problem: Problem, rows: int) -> tuple[int, int]:
    """The bytes of shared memory that one stage takes, and that everything but the ring does."""
    (height, width), strip = _halo(problem, rows), _WIDTH * rows * ROW_BYTES
    halo = ceil_div(height * width * ROW_BYTES, 1024) * 1024
    if problem.direction == "bwd_weights":
        return halo + strip, _SANITIZER_SLACK
    return halo, problem.w.shape[2] * problem.w.shape[3] * BOX_BYTES + 2 * strip + 16


def _stages(problem: Problem, device: Device, rows: int) -> int:
    stage, fixed = _memory(problem, rows)
    return hopper.stages_that_fit(device.shared_bytes - fixed, stage)


def _strips(problem: Problem, rows: int) -> tuple[int, int, int]:
    """Images or planes, bands in each and strips a band."""
    n, _, *depth, height, width = (problem.x if problem.direction == "bwd_data" else problem.y).shape
    return n * math.prod(depth), ceil_div(height, rows), ceil_div(width, _WIDTH)


def _constants(problem: Problem, rows: int) -> Constants:
    dilation_h, dilation_w = problem.geometry.dilation[-2:]
    return {"ROWS": rows, "DILATION_H": dilation_h, "DILATION_W": dilation_w}


def _weights_plan(problem: Problem, device: Device, rows: int, stream: int) -> Plan:
    n, bands, strips = _strips(problem, rows)
    tiles = WeightTiles(problem, device, 1, 3, 1, 192, n * bands * strips, bool(stream))
    plane, volume = (1,) * (problem.rank - 2), problem.with_rank(3)
    x = hopper.patch_map(problem, "x", *plane, *_halo(problem, rows))
    y = hopper.patch_map(problem, "y", *plane, rows, _WIDTH)
    steps: Params = {
        "counts": (volume.y.shape[2], bands, strips),
        "padding": volume.geometry.padding,
        "stride_d": volume.geometry.stride[0],
        "dilation_d": volume.geometry.dilation[0],
    }
    constants = _constants(problem, rows) | {"VOLUME": problem.rank == 3, "DEPTH_TAPS": volume.w.shape[2]}
    stage, slack = _memory(problem, rows)
    return tiles.plan("halo_sm90", "HaloSm90Weights", constants, stage, x, y, steps, slack)


def _plan(problem: Problem, device: Device, rows: int) -> Plan:
    walk, (n, bands, strips) = hopper.walk_of(problem), _strips(problem, rows)
    _, channels, height, width = problem.output_view.shape
    (stage, fixed), stages = _memory(problem, rows), _stages(problem, device, rows)
    shared = fixed + stages * (stage + hopper.STAGE_BARRIER_BYTES)
    channel_blocks, tiles = ceil_div(channels, 64), n * bands * strips
    teams = least(tiles, max(1, device.processors // channel_blocks))
    constants = epilogue.constants(problem) | relay.constants(problem) | _constants(problem, rows)
    constants |= prologue.constants(problem.prologue)
    constants |= {
        "DIRECTION": DIRECTIONS.index(problem.direction),
        "R": problem.w.shape[2],
        "S": problem.w.shape[3],
        "SLICES": ceil_div(problem.views[walk.source].shape[1], 16),
        "STAGES": stages,
        "SHARED_BYTES": shared,
    }
    beside = next((name for name in ("residual", "raw") if name in problem.inputs), problem.output)
    params: Params = {
        "source": hopper.patch_map(problem, walk.source, *_halo(problem, rows)),
        "filter": hopper.filter_map(problem, 64),
        "out": hopper.patch_map(problem, problem.output, rows, _WIDTH),
        "beside": hopper.patch_map(problem, beside, rows, _WIDTH),
        "channels": channels,
        "height": height,
        "width": width,
        "channel_blocks": channel_blocks,
        "bands": bands,
        "strips": strips,
        "tiles": tiles,
        "origin_h": walk.lower[0],
        "origin_w": walk.lower[1],
        "epilogue": epilogue.params(problem),
        "relay": relay.params(problem),
        "prologue": prologue.params(problem.prologue, problem.x.shape[1]),
    }
    name = f"halo_sm90_{problem.direction}_{DTYPE_NAMES[problem.dtype]}_{rows}x{_WIDTH}"
    kernel = Kernel(name, "conv/halo_sm90.cuh", "HaloSm90", constants, 384)
    launch = Launch(kernel, (teams * channel_blocks,), params, shared, dependent=True)
    finish = reduce.finish_statistics(problem, 2 * teams) + relay.finish(problem, device, 2 * teams)
    return prologue.from_raw(Plan((launch,)), problem.prologue) + finish


class HaloSm90(Solver):
    name = "halo_sm90"
    adaptable = relays = slices = True
    shortlist = 3

    def declines(self, problem: Problem, device: Device) -> str | None:
        weights = problem.direction == "bwd_weights"
        if reason := hopper.unless_dense_on_hopper(problem, device, or_slices=True, or_volumes=weights):
            return reason
        k, c, *taps = problem.w.shape
        if problem.geometry.stride[-2:] != (1, 1) or taps == [1, 1]:
            return "it takes only stride 1, and no 1x1 filter"
        if weights and taps[-2:] != [3, 3]:
            return "its backward-weights takes only 3x3 filters"
        if not weights and (c if problem.direction == "fwd" else k) > 64:
            return "it sums over at most 64 channels"
        if problem.prologue and problem.x.shape[2:] != problem.y.shape[2:]:
            return "its prologue needs an output of the input's size"
        if problem.is_relay and not problem.prologue and [op.kind for op in problem.epilogue] != ["norm_gradient"]:
            return "it relays only norm_gradient, and with no residual"
        return None if self.configs(problem, device) else "the filter and its halo do not fit in shared memory"

    def configs(self, problem: Problem, device: Device) -> Iterable[Config]:
        weights = problem.direction == "bwd_weights"
        fitting = [rows for rows in (_WEIGHT_ROWS if weights else _ROWS) if _stages(problem, device, rows) >= 2]
        # Rows past the image are wasted, and each strip costs about two rows more than it computes.
        fitting = best_first(fitting, lambda rows: _strips(problem, rows)[1] * (rows + 2))
        if weights:
            tiles = WeightTiles(problem, device, 1, 3, 1, 192, 1, False).tiles
            blocks = tiles * max(1, device.processors // tiles)
            is_uneven = blocks < _EVEN * device.processors * ceil_div(blocks, device.processors)
            return [{"rows": rows, "stream": stream ^ is_uneven} for stream in (0, 1) for rows in fitting]
        return [{"rows": rows} for rows in fitting]

    def plan(self, problem: Problem, device: Device, config: Config) -> Plan:
        if problem.direction == "bwd_weights":
            return _weights_plan(problem, device, config["rows"], config["stream"])
        return _plan(problem, device, config["rows"])
