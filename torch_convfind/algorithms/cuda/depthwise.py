"""What the depthwise solvers share: the layer as plain numbers, and a cost model that orders their configs."""

from __future__ import annotations

import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...core.device import Device
from ...core.plan import Address, Constants, Kernel, Launch, Params, Plan, ceil_div
from ...core.problem import DIRECTIONS, DTYPE_NAMES, Problem
from ...core.solver import Config, Solver
from ...core.symbols import Untraceable, most
from .. import epilogue
from ..passes import reduce
from . import any_size
from .any_size import ANY_SIZE

MOST_ELEMENTS = (1 << 31) - (1 << 24)
MOST_TAPS = 31
MOST_CONFIGS = 48
_MOST_REGISTERS = 255
_RESERVED_SHARED_BYTES = 1024  # by the driver, for each block
_MOST_WARPS = 48
_ANY_SIZE_SLICES = 16  # threads that share a sum of partial filters, however many there are


class Axis(NamedTuple):
    """One spatial axis: the sizes of x and y along it, and the filter's geometry."""

    x: int
    y: int
    taps: int
    stride: int
    pad: int
    dilation: int

    @property
    def real_products(self) -> int:
        """The number of pairs of an output and a tap that do not fall on padding."""
        shifts = (tap * self.dilation - self.pad for tap in range(self.taps))
        return sum(
            max(0, min(self.y, ceil_div(self.x - at, self.stride)) - max(0, ceil_div(-at, self.stride)))
            for at in shifts
        )


class Layer:
    """A depthwise problem. Its `source` is the image that a filter slides over: dy in backward-data, else x."""

    def __init__(self, problem: Problem) -> None:
        g = problem.geometry
        self.problem, self.item = problem, problem.dtype.itemsize
        self.images, self.channels = problem.x.shape[:2]
        self.multiplier = problem.y.shape[1] // self.channels
        sizes = (view.shape[2:] for view in (problem.x, problem.y, problem.w))
        self.rows, self.columns = map(Axis._make, zip(*sizes, g.stride, g.padding, g.dilation, strict=True))
        self.taps = self.rows.taps * self.columns.taps
        self.backward, self.weights = problem.direction == "bwd_data", problem.direction == "bwd_weights"
        self.contiguous = problem.x.is_contiguous and problem.y.is_contiguous
        self.channels_last = problem.x.is_channels_last and problem.y.is_channels_last
        self.is_traced = any_size.is_traced(problem)

    def extents(self, axis: Axis) -> tuple[int, int]:
        """The sizes of the source and of the other image."""
        return (axis.y, axis.x) if self.backward else (axis.x, axis.y)

    def run(self, *counts: int) -> int:
        """The most values, up to 16 bytes of them, that move at once if addresses are multiples of each count."""
        return math.gcd(16 // self.item, *counts) if self.problem.aligned else 1


class Work(NamedTuple):
    """What one block does in each of its `turns`, and once. Cycles are those of one scheduler or pipe."""

    turns: float
    instructions: float  # of each warp
    shared_cycles: float
    tensor_cycles: float
    dram_bytes: float
    cache_bytes: float  # what L2 serves besides
    ahead: float  # how many turns' loads are in flight
    setup_instructions: float
    loop_instructions: float  # the length of the innermost long loop
    half_sectors: float = 0  # accesses to only 16 bytes of a sector, during which the block computes little


@dataclass(frozen=True)
class Design:
    """A config worked out for one layer. `parts` is the number of partial filters or statistics.

    Symbolic sizes get no `work`, whose comparisons would narrow their class.
    """

    constants: Constants
    params: Params
    threads: int
    shared_bytes: int
    resident: int
    grid: tuple[int, int]
    parts: int
    work: Work | None


class Costs(NamedTuple):
    """The cost model's coefficients, in cycles. Each solver's are fitted to its times on an H100."""

    issue: float  # an instruction, when a scheduler has warps to choose from
    alone: float  # and for a warp on its own
    long_loop: float  # what each 1000 instructions in a loop add to both
    shared: float  # a cycle of shared memory
    tensor: float  # a cycle of the tensor cores
    cache: float  # a byte from L2, relative to one from DRAM
    half_sector: float
    latency: float  # of global memory
    turn: float  # instructions that every turn needs
    setup: float  # an instruction outside the loop
    start: float  # a block's wait for its first data
    fill: float  # the share of a block's first and last turn that nothing overlaps
    partial: float  # a byte of partial sums, relative to one from DRAM
    drift: float  # how much DRAM slows as the blocks of one wave spread over more addresses
    sharpness: float  # how completely the limits overlap


_BYTES_PER_CYCLE = 12.8  # a processor's share of DRAM bandwidth
_COMPACT_BYTES = 4 << 20


def estimate_cycles(design: Design, layer: Layer, device: Device, costs: Costs) -> float:
    """Blocks run in waves, and a turn takes a smooth maximum of what each part of the processor needs for it."""
    work, blocks, capacity = design.work, math.prod(design.grid), device.processors * design.resident
    assert work is not None
    instructions = (work.instructions + costs.turn) * (1 + costs.long_loop * work.loop_instructions / 1000)
    memory = (work.dram_bytes + costs.cache * work.cache_bytes) / device.processors / _BYTES_PER_CYCLE

    def wave(count: int) -> float:
        together = ceil_div(count, device.processors)
        warps = ceil_div(together * design.threads, 128)  # on the busiest scheduler
        requests = costs.half_sector * work.half_sectors
        start = costs.setup * work.setup_instructions * warps + costs.start
        arithmetic = (
            costs.issue * instructions * warps,
            costs.alone * instructions + requests,
            (costs.shared * work.shared_cycles + requests) * together,
            costs.tensor * work.tensor_cycles * together + requests,
        )
        fill = costs.fill * min(max(arithmetic), memory * count)
        limits = [work.turns * turn + start + fill for turn in (*arithmetic, costs.latency / work.ahead)]
        limits.append(work.turns * memory * count)
        return float(sum(limit**costs.sharpness for limit in limits) ** (1 / costs.sharpness))

    full, rest = divmod(blocks, capacity)
    footprint = work.turns * work.dram_bytes * min(blocks, capacity)
    drift = costs.drift * work.turns * memory * blocks * math.log1p(footprint / _COMPACT_BYTES)
    partial_bytes = 8 * design.parts * layer.problem.w.numel * layer.weights
    finish = costs.partial * partial_bytes / device.processors / _BYTES_PER_CYCLE
    return full * wave(capacity) + (wave(rest) if rest else 0) + drift + finish


def resident_blocks(device: Device, threads: int, registers: float, shared_bytes: int) -> int:
    """How many blocks fit on a processor."""
    if registers > _MOST_REGISTERS or threads > 1024:
        return 0
    warps = min(_MOST_WARPS, 4 * (64 // math.ceil(registers / 8)))
    by_memory = (device.shared_bytes + _RESERVED_SHARED_BYTES) // (shared_bytes + _RESERVED_SHARED_BYTES)
    return min(warps * 32 // threads, by_memory, 16)


def share_out(items: int, columns: int, device: Device, resident: int, waves: int) -> int:
    """The items for each block, so that `columns` times as many blocks as shares fill the GPU `waves` times."""
    return ceil_div(items, most(1, device.processors * resident * waves // columns))


def balanced(total: int, largest: int) -> int:
    """The size of equal pieces, as few as pieces of `largest` would be."""
    return ceil_div(total, ceil_div(total, largest))


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def member_sums_bytes(layer: Layer, threads: int, sums: int, outputs: int) -> int:
    """The shared memory in which a block adds up its threads' filter sums, or the moments of their output channels."""
    if layer.weights:
        return 4 * (threads | 1) * sums
    return threads * reduce.welford_bytes(torch.float32, outputs) * layer.problem.has("statistics")


def grid_of(**choices: Sequence[int]) -> Iterator[Config]:
    return (dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values()))


class Depthwise(Solver):
    """A solver whose one kernel, `conv/{name}.cuh`, serves the three directions."""

    adaptable = True
    shortlist = 6
    template: str

    @abstractmethod
    def costs(self, layer: Layer) -> Costs: ...

    @abstractmethod
    def declines_layer(self, layer: Layer, device: Device) -> str | None: ...

    @abstractmethod
    def space(self, layer: Layer) -> Iterable[Config]:
        """Configs to consider, each without `waves`."""

    def any_size_space(self, layer: Layer) -> Iterable[Config]:
        """Those whose constants, and whether they fit, depend on no size. Each lacks `waves` and `ANY_SIZE`."""
        return ()

    @abstractmethod
    def design(self, layer: Layer, device: Device, config: Config) -> Design | None:
        """None if the config does not fit the layer or the device."""

    def declines(self, problem: Problem, device: Device) -> str | None:
        if device.type != "cuda" or device.arch < 80:
            return "it needs a GPU of compute capability 8.0 or later"
        if problem.w.shape[1] != 1 or problem.geometry.groups == 1 < problem.w.shape[0]:
            return "it takes only depthwise convolutions"
        if problem.rank != 2:
            return "it takes no 3-D convolutions"
        if problem.dtype == torch.float64:
            return "it takes no fp64"
        if max(problem.w.shape[2:]) > MOST_TAPS:
            return f"it takes no filter of more than {MOST_TAPS} rows or columns"
        if any(view.numel >= MOST_ELEMENTS for view in problem.views.values()):
            return "it takes no tensor of about 2^31 elements or more"
        if max(*problem.geometry.padding, *problem.geometry.dilation, *problem.geometry.stride) > 1024:
            return "it takes no stride, padding or dilation above 1024"
        layer = Layer(problem)
        if not (problem.w.is_contiguous and (layer.contiguous or layer.channels_last)):
            return "it takes only dense operands, all in the same layout"
        if reason := self.declines_layer(layer, device):
            return reason
        spaces = itertools.chain(_any_size_space(self, layer), () if layer.is_traced else self.space(layer))
        if not any(self.design(layer, device, {**config, "waves": 1}) for config in spaces):
            if layer.is_traced:
                raise Untraceable  # a config for one size may still fit
            return "no tile of this layer fits in registers and shared memory"
        return None

    def configs(self, problem: Problem, device: Device) -> Iterable[Config]:
        if any_size.is_traced(problem):
            return _for_any_size(self, any_size.typical(problem), device)
        general = functools.partial(_ranked_for_any_size, self, problem, device)
        return any_size.merged(_ranked(self, problem, device), general, self.shortlist)

    def offers(self, problem: Problem, device: Device, config: Config) -> bool:
        """Also those for one size that fit, and that `configs` leaves out as too slow."""
        if ANY_SIZE in config or any_size.is_traced(problem):
            return config in _for_any_size(self, any_size.typical(problem), device)
        layer, shape = Layer(problem), {name: value for name, value in config.items() if name != "waves"}
        return config.get("waves") in WAVES and shape in self.space(layer) and bool(self.design(layer, device, config))

    def least_time_us(self, problem: Problem, device: Device) -> float:
        """The time of the FMAs that touch no padding, at 128 a processor and cycle, and 3 GHz."""
        layer = Layer(problem)
        products = layer.images * problem.y.shape[1] * layer.rows.real_products * layer.columns.real_products
        return products / (device.processors * 128 * 3e3)

    def plan(self, problem: Problem, device: Device, config: Config) -> Plan:
        layer = Layer(problem)
        if (design := self.design(layer, device, config)) is None:
            raise ValueError(f"{self.name} cannot run {problem} with {dict(config)}")
        constants = epilogue.constants(problem) | design.constants
        constants |= {"DIRECTION": DIRECTIONS.index(problem.direction), "THREADS": design.threads}
        name = f"{self.name}_{problem.direction}_{DTYPE_NAMES[problem.dtype]}"
        kernel = Kernel(name, f"conv/{self.name}.cuh", self.template, constants, design.threads, design.resident)
        params: Params
        if layer.weights:
            params = {"x": Address("x"), "dy": Address("y"), "partials": Address(reduce.PARTIALS), **design.params}
            slices = _ANY_SIZE_SLICES * (ANY_SIZE in config)
            finish = reduce.sum_partials(problem.dtype, design.parts, [problem.w.numel], [1], slices=slices)
        else:
            params = {"in": Address("y" if layer.backward else "x"), "w": Address("w"), "out": Address(problem.output)}
            params |= {**design.params, "epilogue": epilogue.params(problem)}
            finish = reduce.finish_statistics(problem, design.parts)
        return Plan((Launch(kernel, design.grid, params, design.shared_bytes),)) + finish


WAVES = (1, 2, 4, 8, 16)


def _likeness(a: Config, b: Config) -> float:
    """How much the time of one config says about that of another, as a penalty for trying both."""
    shared = sum(value == b[name] for name, value in a.items()) / len(a)
    return 0.015 * (a["waves"] == b["waves"]) + 0.04 * shared**3


def _any_size_space(solver: Depthwise, layer: Layer) -> Iterator[Config]:
    return ({**shape, ANY_SIZE: 1} for shape in solver.any_size_space(layer))


def _estimated(solver: Depthwise, layer: Layer, device: Device, space: Iterable[Config]) -> list[tuple[float, Config]]:
    """The cycles of each distinct config that fits, least first."""
    costs = solver.costs(layer)
    distinct: dict[tuple[object, ...], tuple[float, Config]] = {}
    for shape in space:
        grid = None
        for waves in WAVES:
            config = {**shape, "waves": waves}
            if (design := solver.design(layer, device, config)) is None or design.grid == grid:
                break
            grid = design.grid
            if (key := (*design.constants.values(), grid)) not in distinct:
                distinct[key] = estimate_cycles(design, layer, device, costs), config
    return sorted(distinct.values(), key=lambda pair: pair[0])


@functools.lru_cache(maxsize=256)
def _for_any_size(solver: Depthwise, typical: tuple[Problem, ...], device: Device) -> tuple[Config, ...]:
    ranked = (_estimated(solver, layer, device, _any_size_space(solver, layer)) for layer in map(Layer, typical))
    return tuple({tuple(config.values()): config for pairs in ranked for _, config in pairs[:1]}.values())


@functools.lru_cache(maxsize=256)
def _ranked(solver: Depthwise, problem: Problem, device: Device) -> tuple[Config, ...]:
    """The configs with the least estimated times. The model errs alike on like configs, so the shortlist is varied."""
    layer = Layer(problem)
    rest = _estimated(solver, layer, device, solver.space(layer))[: 4 * MOST_CONFIGS]
    first: list[Config] = []
    while rest and len(first) < solver.shortlist:
        rest.remove(best := min(rest, key=lambda pair: pair[0] * (1 + sum(_likeness(pair[1], c) for c in first))))
        first.append(best[1])
    return (*first, *(config for _, config in rest))[:MOST_CONFIGS]


@functools.lru_cache(maxsize=256)
def _ranked_for_any_size(solver: Depthwise, problem: Problem, device: Device) -> Sequence[Config]:
    layer = Layer(problem)

    def cycles(config: Config) -> float:
        design = solver.design(layer, device, config)
        assert design is not None, "whether it fits depends on no size"
        return estimate_cycles(design, layer, device, solver.costs(layer))

    return sorted(_for_any_size(solver, any_size.typical(problem), device), key=cycles)
