"""Winograd on the CPU: one fused kernel, which works in fp32 for 16-bit types too."""

from __future__ import annotations

from collections.abc import Iterator

from ...core.device import Device
from ...core.plan import Plan
from ...core.problem import Problem
from ...core.solver import Config
from . import blocked
from .blocked import Shape, evenly

_MOST_STORED_BYTES = 4 << 20  # beyond it, transforming filters again beats reading them back


def declines(problem: Problem, device: Device) -> str | None:
    if Shape(problem).lanewise:
        return "with one channel a group, its transforms cost more than they save"
    return blocked.declines(problem, device)


def configs(problem: Problem) -> Iterator[Config]:
    """The most `tiles`, `sources` and `targets` that are staged at a time; and if transformed filters are `stored`."""
    small = 4 * problem.w.numel * Shape(problem).item <= _MOST_STORED_BYTES and problem.direction != "bwd_weights"
    if problem.geometry.groups > 1:
        sizes = [(4, 48, 64, 64), (4, 32, 128, 128), (4, 96, 32, 32)]
    elif problem.direction == "bwd_weights":
        sizes = [(4, 48, 128, 64), (4, 48, 64, 128), (4, 96, 64, 64)]
    else:
        sizes = [(4, 48, 64, 128), (4, 24, 128, 128) if small else (4, 96, 32, 128), (4, 48, 64, 256)]
    sizes.insert(2, (2, 96, *sizes[0][2:]))
    for stored in (1, 0) if small else (0,):
        for size in sizes:
            yield dict(zip(("tile", "tiles", "sources", "targets", "stored"), (*size, stored), strict=True))


def least_time_us(problem: Problem, device: Device) -> float:
    return blocked.least_time_us(problem, device, saving=4)


def plan(problem: Problem, device: Device, config: Config) -> Plan:
    shape, tile = blocked.widest(problem, device), config["tile"]
    box = shape.box(config["tiles"] * tile**2, (tile, tile), least_rows=2 * tile)
    targets = shape.targets(box, config["targets"], device.processors)
    sources = evenly(shape.sources_of(targets), config["sources"], shape.lanes)
    parts = shape.parts(box, sources, targets, least_pixels=2048)
    stored = (tile + 2) ** 2 * (shape.reach + 2) * config["stored"]
    return blocked.plan(f"blocked_winograd{tile}", shape, box, sources, targets, parts, stored)
