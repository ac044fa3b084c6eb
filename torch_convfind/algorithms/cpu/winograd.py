"""Winograd on the CPU: one fused kernel, which works in fp32 for 16-bit types too."""

from __future__ import annotations

from collections.abc import Iterator

from ...core.device import Device
from ...core.plan import Plan
from ...core.problem import Problem
from ...core.solver import Config
from . import blocked
from .blocked import LANES, Shape, evenly


def declines(problem: Problem, device: Device) -> str | None:
    if Shape(problem).lanewise:
        return "with one channel a group, its transforms cost more than they save"
    return blocked.declines(problem, device)


def configs(problem: Problem) -> Iterator[Config]:
    """The most `tiles`, `sources` and `targets` that are staged at a time; and if transformed filters are `stored`."""
    for tile in (4, 2):
        for stored in (1, 0):
            yield {"tile": tile, "tiles": 48, "sources": 64, "targets": 128, "stored": stored}


def least_time_us(problem: Problem, device: Device) -> float:
    return blocked.least_time_us(problem, device, saving=4)


def plan(problem: Problem, device: Device, config: Config) -> Plan:
    shape, tile = Shape(problem), config["tile"]
    box = shape.box(config["tiles"] * tile**2, (tile, tile), least_rows=2 * tile)
    targets = evenly(shape.target.shape[1], config["targets"], 2 * LANES)
    sources = evenly(shape.sources_of(targets), config["sources"], LANES)
    parts = shape.parts(box, sources, targets, least_pixels=2048)
    stored = (tile + 2) ** 2 * (shape.reach + 2) * config["stored"]
    return blocked.plan(f"blocked_winograd{tile}", shape, box, sources, targets, parts, stored)
