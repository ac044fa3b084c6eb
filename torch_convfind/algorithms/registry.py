"""The list of solvers, and the candidates that they offer for a problem."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from ..core.device import Device
from ..core.plan import Plan
from ..core.problem import Problem
from ..core.solver import Config, Solver
from ..runtime import compiler, source
from ..runtime.executable import Executable
from .adapters.adapted import Adapted
from .aten import Aten
from .aten_fused import AtenCudnn, AtenPointwise
from .cuda.depthwise_planes import DepthwisePlanes
from .cuda.depthwise_rows import DepthwiseRows
from .cuda.depthwise_toeplitz import DepthwiseToeplitz
from .cuda.halo_sm90 import HaloSm90
from .cuda.igemm_sm80 import IgemmSm80
from .cuda.igemm_sm90 import IgemmSm90
from .cuda.thin import Grouped, Thin
from .direct import Direct
from .im2col_gemm import Im2colGemm
from .winograd import Winograd

# Most specialised first: with torch's deterministic flags on, the first that applies is used.
TUNED: tuple[Solver, ...] = (
    Thin(),
    Grouped(),
    HaloSm90(),
    IgemmSm90(),
    IgemmSm80(),
    DepthwiseToeplitz(),
    DepthwisePlanes(),
    DepthwiseRows(),
)

_solvers: dict[str, Solver] = {}


def add(solver: Solver | type[Solver]) -> None:
    instance = solver() if isinstance(solver, type) and issubclass(solver, Solver) else solver
    if not isinstance(instance, Solver):
        raise TypeError(f"register_solver takes a Solver, not {solver!r}")
    name = getattr(instance, "name", None)
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise ValueError(f"a solver's name must be letters, digits and underscores, not {name!r}")
    if name in _solvers:
        raise ValueError(f"a solver named {name!r} is already registered")
    _solvers[name] = Adapted(instance) if instance.adaptable else instance


def solvers() -> list[str]:
    """The name of every solver, whether or not it applies on this machine."""
    return list(_solvers)


def declines(name: str, problem: Problem, device: Device) -> str | None:
    if problem.prologue:
        return "no solver applies a prologue yet"
    return _solvers[name].declines(problem, device)


@dataclass(frozen=True)
class Candidate:
    """One solver with one config, on one problem."""

    solver: Solver
    config: Config
    problem: Problem
    device: Device

    @functools.cached_property
    def plan(self) -> Plan:
        return self.solver.plan(self.problem, self.device, self.config)

    @functools.cached_property
    def sources(self) -> list[str]:
        return [source.translation_unit(launch) for launch in self.plan.launches]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with the solver's version, its plan or its kernels' text, and so outdates what was recorded."""
        facts = (self.solver.version, self.plan, [source.digest(text) for text in self.sources])
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]

    @property
    def unavailable(self) -> str | None:
        """Why it cannot be built on this machine, if it cannot."""
        return compiler.unavailable(self.device) if self.plan.launches else None

    def load(self, where: torch.device) -> Executable:
        problem = self.problem
        label = f"{self.solver.name} on {problem.direction} of {problem}"
        return Executable(self.plan, list(problem.inputs), problem.outputs, where, label)


def candidates(
    name: str,
    problem: Problem,
    device: Device,
    everything: bool = True,
    fits: Callable[[int], bool] | None = None,
) -> Iterator[Candidate]:
    """A solver's candidates, best guess first: none if it declines, and its shortlist unless `everything`.

    The shortlist is drawn from those whose workspace `fits`.
    """
    if declines(name, problem, device) is None:
        solver = _solvers[name]
        offered = (Candidate(solver, dict(config), problem, device) for config in solver.configs(problem, device))
        fitting = (candidate for candidate in offered if fits is None or fits(candidate.plan.workspace_bytes))
        yield from itertools.islice(fitting, None if everything else solver.shortlist)


for _solver in (Aten(), AtenPointwise(), AtenCudnn(), *TUNED, Direct(), Winograd(), Im2colGemm()):
    add(_solver)
