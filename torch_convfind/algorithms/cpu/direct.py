"""The register-blocked CPU solvers. They differ mostly in how they cut a problem up."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable

from ...core.device import Device
from ...core.plan import Plan
from ...core.problem import Problem
from ...core.solver import Config, Solver
from . import blocked
from .blocked import Box, Shape, evenly


class _Blocked(Solver):
    """A config gives the most `pixels` and target `channels` in a task, and the `depth` of one product."""

    adaptable = True
    shortlist = 2

    @abstractmethod
    def mismatch(self, shape: Shape) -> str | None:
        """Why the problem is another of these solvers', if it is."""

    def declines(self, problem: Problem, device: Device) -> str | None:
        if reason := blocked.declines(problem, device) or self.mismatch(Shape(problem)):
            return reason
        shape = blocked.widest(blocked.simplified(problem), device)
        if shape.staged_pixels(self.box(shape, 64)) * shape.lanes * shape.item > blocked.MOST_STAGED_BYTES:
            return "its filter covers more of the image than a cache holds"
        if problem.direction == "bwd_data" and problem.geometry.stride[0] * problem.geometry.stride[1] > 4096:
            return "its strides leave more than 4096 phases"
        return None

    def least_time_us(self, problem: Problem, device: Device) -> float:
        return blocked.least_time_us(problem, device)

    @staticmethod
    def box(shape: Shape, pixels: int) -> Box:
        problem = shape.problem
        if problem.direction != "bwd_data":
            return shape.box(pixels, least_rows=min(8, 2 * problem.w.shape[2] - 2))
        return shape.box(pixels, problem.geometry.stride, min(8, 2 * problem.w.shape[2] - 2))

    def plan(self, problem: Problem, device: Device, config: Config) -> Plan:
        shape, pixels = blocked.widest(blocked.simplified(problem), device), config["pixels"]
        most_pixels = blocked.MOST_STAGED_BYTES // (shape.lanes * shape.item)
        while shape.staged_pixels(box := self.box(shape, pixels)) > most_pixels:
            pixels = max(64, pixels // 2)
        affordable = blocked.MOST_STAGED_BYTES // (shape.staged_pixels(box) * shape.item)
        if shape.lanewise:
            sources = targets = evenly(shape.target.shape[1], min(config["channels"], affordable), shape.lanes)
        else:
            targets = shape.targets(box, config["channels"], device.processors)
            most = config["depth"] // shape.taps if problem.geometry.groups == 1 else config["channels"]
            sources = evenly(shape.sources_of(targets), min(most, affordable), shape.lanes)
            sources = min(sources, shape.source.shape[1])
        parts = shape.parts(box, sources, targets, least_pixels=256)
        kernel, in_place = "blocked_depthwise" if shape.lanewise else "blocked_direct", bool(config.get("in_place"))
        return blocked.plan(kernel, shape, box, sources, targets, parts, shape.reach * shape.taps, in_place)


class CpuDense(_Blocked):
    name = "cpu_dense"

    def mismatch(self, shape: Shape) -> str | None:
        return "it takes no groups" if shape.problem.geometry.groups > 1 or shape.lanewise else None

    def configs(self, problem: Problem, device: Device) -> Iterable[Config]:
        sizes = [(256, 128, 288), (96, 256, 288), (512, 64, 288), (256, 256, 144), (256, 64, 576)]
        if problem.w.shape[2:] == (1, 1) and not Shape(problem).planar:  # no halo, and whole pixels stream best
            sizes[:2] = sizes[1::-1]
        return [{"pixels": pixels, "channels": channels, "depth": depth} for pixels, channels, depth in sizes]


class CpuGrouped(_Blocked):
    name = "cpu_grouped"

    def mismatch(self, shape: Shape) -> str | None:
        if shape.problem.geometry.groups == 1 or shape.lanewise:
            return "it takes only groups of several channels"
        return None

    def configs(self, problem: Problem, device: Device) -> Iterable[Config]:
        sizes = [(1024, 32), (256, 64)] if Shape(problem).planar else [(128, 256), (256, 64)]
        return [{"pixels": pixels, "channels": channels} for pixels, channels in [*sizes, (256, 128)]]


class CpuDepthwise(_Blocked):
    name = "cpu_depthwise"

    def mismatch(self, shape: Shape) -> str | None:
        return None if shape.lanewise else "it takes only groups of one channel"

    def configs(self, problem: Problem, device: Device) -> Iterable[Config]:
        """With `in_place`, channels-last images are not staged."""
        if Shape(problem).planar:
            sizes = [(4096, 8, 0), (1024, 32, 0), (512, 16, 0)]
        else:
            sizes = [(2048, 2048, 1), (1024, 32, 0), (512, 2048, 1), (256, 64, 0), (128, 512, 0)]
        return [dict(zip(("pixels", "channels", "in_place"), size, strict=True)) for size in sizes]
