"""Offers a solver each form of a problem, cheapest first."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from ...core.device import Device
from ...core.plan import Plan
from ...core.problem import Problem
from ...core.solver import Config, Solver
from ...core.symbols import remembered
from . import depth, layout, pieces, rank, transposed, unfused
from .form import Form

Adapters = tuple[Callable[[Problem, Device], Iterator[Form]], ...]
# Outermost first. Each yields the forms of a problem that it can make, starting with the cheapest.
_ADAPTERS: Adapters = (
    unfused.forms,
    rank.forms,
    transposed.forms,
    depth.folded,
    layout.forms,
    depth.flattened,
    pieces.forms,
)


@remembered(64)
def _forms(adapters: Adapters, problem: Problem, device: Device) -> list[Form]:
    forms = [Form(problem)]
    for adapter in adapters:
        forms = [inner.inside(outer) for outer in forms for inner in adapter(outer.problem, device)]
    return forms


class Adapted(Solver):
    """A solver that, by default, sees problems only in 2-D or 3-D and never transposed, and may decline layouts."""

    def __init__(self, solver: Solver, adapters: Adapters = _ADAPTERS) -> None:
        self.solver, self._adapters = solver, adapters
        self.name, self.version, self.shortlist = solver.name, solver.version, solver.shortlist
        self.slices, self.fp8, self.odd_residuals = solver.slices, solver.fp8, solver.odd_residuals

    def declines(self, problem: Problem, device: Device) -> str | None:
        reason: str | None = "output_padding is not smaller than the stride"
        for form in _forms(self._adapters, problem, device):
            if not (reason := self.solver.declines(form.problem, device)):
                break
        return reason

    def _form(self, problem: Problem, device: Device) -> Form:
        return next(
            form for form in _forms(self._adapters, problem, device) if not self.solver.declines(form.problem, device)
        )

    def configs(self, problem: Problem, device: Device) -> Iterable[Config]:
        return self.solver.configs(self._form(problem, device).problem, device)

    def offers(self, problem: Problem, device: Device, config: Config) -> bool:
        return self.solver.offers(self._form(problem, device).problem, device, config)

    def least_time_us(self, problem: Problem, device: Device) -> float:
        return self.solver.least_time_us(self._form(problem, device).problem, device)

    def plan(self, problem: Problem, device: Device, config: Config) -> Plan:
        form = self._form(problem, device)
        return form.wrap(self.solver.plan(form.problem, device, config))
