"""Depth to space as one pass on the GPU: the last factors of a channels-last image's channels join its sides."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from ..algorithms.passes.walk import THREADS
from ..core.device import Device
from ..core.plan import Address, Constants, Int64, Kernel, Launch, Params, Plan, ceil_div
from ..core.problem import VECTOR_BYTES, Operand
from ..core.view import View

MOST_PIXELS = 16
"""Of a block, which one thread holds in its registers."""


@dataclass(frozen=True)
class Shuffle:
    deep: Operand
    factors: tuple[int, ...]
    inputs: ClassVar = ("deep",)

    @property
    def _wide(self) -> View:
        samples, channels, *sides = self.deep.view.shape
        larger = (side * factor for side, factor in zip(sides, self.factors, strict=True))
        return View.dense((samples, channels // math.prod(self.factors), *larger), channels_last=True)

    def outputs(self, target: Device) -> Mapping[str, Operand]:
        return {"wide": Operand(self._wide, self.deep.dtype)}

    def plan(self, target: Device) -> Plan:
        (view, dtype), lanes = self.deep, VECTOR_BYTES // self.deep.dtype.itemsize
        count, (*_, height, width) = view.numel // (lanes * math.prod(self.factors)), view.with_rank(3).shape
        constants: Constants = {"ELEMENT_BYTES": dtype.itemsize}
        constants |= dict(zip(("DEPTH", "HEIGHT", "WIDTH"), (1, 1, *self.factors)[-3:], strict=True))
        params: Params = {"deep": Address("deep"), "wide": Address("wide"), "count": Int64(count)}
        params |= {"vectors": self._wide.shape[1] // lanes, "height": height, "width": width}
        kernel = Kernel("convfind_shuffle", "passes/shuffle.cuh", "Shuffle", constants, THREADS)
        return Plan((Launch(kernel, (ceil_div(count, THREADS),), params, dependent=True),))

    def in_torch(self, deep: Tensor) -> list[Tensor]:
        rank = len(self.factors)
        pairs = (axis for place in range(rank) for axis in (2 + rank + place, 2 + place))
        pixels = deep.unflatten(1, (-1, *self.factors)).permute(0, *pairs, 1)
        samples, channels, *sides = self._wide.shape
        return [pixels.reshape(samples, *sides, channels).movedim(-1, 1)]

    def __str__(self) -> str:
        return "pass depth to space"
