"""The list of solvers, and the candidates that they offer for a problem."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata

import torch

from ..core.device import Device
from ..core.plan import Plan
from ..core.problem import Problem
from ..core.solver import Config, Solver
from ..core.symbols import remembered
from ..runtime import compiler, files, source
from ..runtime.executable import Executable
from .adapters import unfused
from .adapters.adapted import Adapted
from .adapters.relayed import for_problem
from .aten import Aten
from .aten_fused import AtenCudnn, AtenPointwise
from .cpu.direct import CpuDense, CpuDepthwise, CpuGrouped
from .cuda.depthwise_planes import DepthwisePlanes
from .cuda.depthwise_rows import DepthwiseRows
from .cuda.depthwise_toeplitz import DepthwiseToeplitz
from .cuda.depthwise_volume import DepthwiseVolume
from .cuda.halo_sm90 import HaloSm90
from .cuda.igemm_planar import IgemmPlanar
from .cuda.igemm_sm80 import IgemmSm80
from .cuda.igemm_sm90 import IgemmSm90
from .cuda.planar_sm90 import PlanarSm90
from .cuda.sweep_sm90 import SweepSm90
from .cuda.thin import Grouped, Thin
from .direct import Direct
from .im2col_gemm import Im2colGemm
from .winograd import Winograd

# Most specialised first: with torch's deterministic flags on, the first that applies and suits the shape is used.
TUNED: tuple[Solver, ...] = (
    DepthwiseVolume(),
    DepthwiseToeplitz(),
    DepthwisePlanes(),
    DepthwiseRows(),
    Thin(),
    Grouped(),
    PlanarSm90(),
    IgemmPlanar(),
    SweepSm90(),
    HaloSm90(),
    IgemmSm90(),
    IgemmSm80(),
    CpuDepthwise(),
    CpuGrouped(),
    CpuDense(),
)

_WITH_ANY_SIZE, _FIRST_FEW = ("depthwise", "thin", "grouped"), 3

ENTRY_POINT_GROUP = "torch_convfind.solvers"

_solvers: dict[str, Solver] = {}
_plugin_failures: dict[str, str] | None = None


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
    plugin_failures()
    return list(_solvers)


def get_solver(name: str) -> Solver:
    """A registered solver, for a plug-in that wraps it."""
    if name not in solvers():
        raise ValueError(f"no solver is named {name!r}; there are {', '.join(solvers())}")
    return _solvers[name]


def plugin_failures() -> dict[str, str]:
    """Why each broken entry point did not load. The first call loads them all, so that importing stays quick."""
    global _plugin_failures
    if _plugin_failures is None:
        _plugin_failures = {}  # first, because a plug-in may call back as it is imported
        for entry in metadata.entry_points(group=ENTRY_POINT_GROUP):
            try:
                before, solver = set(_solvers), entry.load()
                if set(_solvers) == before and not _is_registered(solver):  # a module may register its own
                    add(solver)
            except Exception as error:
                reason = _plugin_failures[entry.name] = f"{type(error).__name__}: {error}"
                files.warn_once(f"plug-in {entry.name}", f"the plug-in {entry.value} did not load: {reason}")
    return _plugin_failures


def _as_given(name: str) -> Solver | None:
    known = _solvers.get(name)
    return known.solver if isinstance(known, Adapted) else known


def _is_registered(solver: object) -> bool:
    known = _as_given(getattr(solver, "name", ""))
    return known is not None and (known is solver or type(known) is solver)


def declines(name: str, problem: Problem, device: Device) -> str | None:
    if problem.fp8 and not _solvers[name].fp8:
        return "it takes no FP8 operands"
    if problem.has_odd_residual and not _solvers[name].odd_residuals:
        return "it takes only a residual that is stored as the output is"
    return for_problem(_solvers[name], problem).declines(problem, device)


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

    @functools.cached_property
    def least_time_us(self) -> float:
        return float(self.solver.least_time_us(self.problem, self.device))

    @property
    def unavailable(self) -> str | None:
        """Why it cannot be built on this machine, if it cannot."""
        return compiler.unavailable(self.device) if self.plan.launches else None

    @property
    def is_proved(self) -> bool:
        """Whether it is known not to hang or crash on this hardware."""
        if self.solver.name in BUILT_IN:
            return self.device.is_measured or not self.plan.launches
        return bool(getattr(_as_given(self.solver.name), "proved", False))

    def load(self, where: torch.device, temporary: bool = False) -> Executable:
        problem = self.problem
        label = f"{self.solver.name} on {problem.direction} of {problem}"
        return Executable(self.plan, list(problem.inputs), problem.outputs, where, label, temporary=temporary)


@remembered(256)
def _listed(solver: Solver, problem: Problem, device: Device, count: int | None) -> tuple[Config, ...]:
    """Ordering them takes milliseconds, and one Find asks a dozen times."""
    return tuple(itertools.islice(for_problem(solver, problem).configs(problem, device), count))


def _tuned_configs(solver: Solver, problem: Problem, device: Device) -> Iterator[Config]:
    """Those for any size take far longer to find, and are never among the first few."""
    first = _listed(solver, problem, device, _FIRST_FEW) if solver.name.startswith(_WITH_ANY_SIZE) else ()
    yield from first
    yield from _listed(solver, problem, device, None)[len(first) :]


def candidate(name: str, config: Config, problem: Problem, device: Device) -> Candidate | None:
    """The one with this config if the solver `offers` it, found without putting the others in order."""
    solver = for_problem(_solvers[name], problem)
    if declines(name, problem, device) is None and solver.offers(problem, device, config):
        return Candidate(solver, {key: int(number) for key, number in config.items()}, problem, device)
    return None


def candidates(name: str, problem: Problem, device: Device, everything: bool = True) -> Iterator[Candidate]:
    """A solver's candidates, best guess first: none if it declines, and its shortlist unless `everything`."""
    if declines(name, problem, device) is None:
        solver = for_problem(_solvers[name], problem)
        is_tuned = _as_given(name) in TUNED
        configs = _tuned_configs(_solvers[name], problem, device) if is_tuned else solver.configs(problem, device)
        for config in itertools.islice(configs, None if everything else solver.shortlist):
            yield Candidate(solver, dict(config), problem, device)


for _solver in (
    Aten(),
    AtenPointwise(),
    AtenCudnn(),
    *TUNED,
    Adapted(Direct(), (unfused.forms,)),
    Winograd(),
    Im2colGemm(),
):
    add(_solver)
BUILT_IN = frozenset(_solvers)
