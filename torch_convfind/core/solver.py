"""The interface of an algorithm, built in or plugged in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from .device import Device
from .plan import Plan
from .problem import Problem

Config: TypeAlias = Mapping[str, int]
STOCK = "aten"


class Solver(ABC):
    """Describes how to solve problems. It holds no state, and leaves compiling, checking and timing to Find."""

    name: str
    """Stable, because records and `using()` refer to it: letters, digits and underscores."""

    version: int = 1
    """Raise it when Python code that a plan calls changes. Changes to launches and kernels are noticed anyway."""

    shortlist: int = 4
    """How many of `configs` are tried without `search=True`."""

    adaptable: bool = False
    """If set, 1-D problems arrive as 2-D and transposed ones as plain, and a declined layout is copied for it."""

    relays: bool = False
    """If set, it is also offered prologues, `mask`, `gate` and `norm_gradient`. Otherwise a pass does those."""

    per_sample: bool = False
    """If set, it is also offered `sample_statistics` and `sample_sums`. Otherwise a pass does those."""

    pixelwise: bool = False
    """If set, it is also offered `pixelwise` and `activation_gradient`. Otherwise a pass does those."""

    joins: bool = False
    """If set, it is also offered an input that is given as `frames`. Otherwise those are first copied into one."""

    fp8: bool = False
    """If set, it is also offered problems with `fp8` operands. No other solver sees them."""

    quantizes: bool = False
    """If set, it is also offered `quantize`. Otherwise a pass does that."""

    odd_residuals: bool = False
    """If set, it is also offered `residual_scale` and `residual_stride`. No other solver sees them."""

    slices: bool = False
    """If set, its output may be some channels of a wider image (`View.is_slice`). Otherwise a copy puts them there."""

    proved: bool = False
    """If set, it is trusted not to hang or crash, and Find runs it in the user's process as it does a built-in one."""

    @abstractmethod
    def declines(self, problem: Problem, device: Device) -> str | None:
        """Why this solver cannot take the problem, or None if every config solves it correctly."""

    def configs(self, problem: Problem, device: Device) -> Iterable[Config]:
        """The parameter space, best guess first. Keep batch and image size out of it, so that choices carry over."""
        return [{}]

    def offers(self, problem: Problem, device: Device, config: Config) -> bool:
        """Whether `config` is among `configs`, or left out of them only as too slow. Override it to say so sooner."""
        return config in self.configs(problem, device)

    def least_time_us(self, problem: Problem, device: Device) -> float:
        """A time that no config can beat. Find does not run a solver that has already lost by this measure."""
        return 0.0

    @abstractmethod
    def plan(self, problem: Problem, device: Device, config: Config) -> Plan:
        """Steps that read `problem.inputs` and write every element of `problem.outputs`."""


class NoSolverError(RuntimeError):
    """`using()` left no solver that applies."""

    @classmethod
    def because(cls, problem: Problem, reasons: Mapping[str, str]) -> NoSolverError:
        lines = "".join(f"\n  {name}: {reason}" for name, reason in reasons.items())
        return cls(f"no solver for {problem.direction} of {problem}:{lines}")
