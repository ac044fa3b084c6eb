"""Drops hopeless candidates at the least cost: on their solver's word, after a reduced run, or after one run."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from ..algorithms import registry
from ..algorithms.registry import Candidate
from ..core.view import View
from .check import seeded_inputs
from .contest import Contest, Entry, running
from .timing import rough_us

# One run includes host time and noise, so only a candidate this far behind the best is dropped after it.
_HOPELESS_FACTOR, _HOPELESS_EXTRA_US = 4, 200
_LONG_CPU_US, _HOPELESS_LONG_CPU_FACTOR = 2000, 1.5  # such a run is steadier, and far dearer to check
_HOPELESS_PLUGIN_EXTRA_US = 10e3  # its author wants to know whether it is right, even if it loses
# A first run may also pay for things that happen once. Python code may even compile.
_FIRST_RUN_EXTRA_US, _FIRST_PYTHON_RUN_EXTRA_US = 250e3, 5e6
_MOST_RUNS, _CHEAP_US = 4, 10e3
_LEAD_US = 300
_REDUCED_ABOVE_US, _REDUCTION = 5e3, 8


def probe(contest: Contest, entries: Sequence[Entry], best_us: float) -> None:
    """Drops those that are far behind the best of them, or behind a rival that took `best_us`."""
    inputs = seeded_inputs(contest.problem, contest.where)
    for entry in sorted(entries, key=lambda entry: (not entry.is_stock, entry.candidate.least_time_us)):
        if entry.rough_us is None:
            contest.attempt(entry, _probe, entry, inputs, best_us)
        if running([entry]):
            entry.note(time_us=entry.rough_us)
            best_us = min(best_us, entry.time_us)
    for entry in running(entries):
        if not entry.is_stock and best_us < (rival_us := _hopeless_below_us(entry, entry.time_us)):
            _drop(entry, "it was far slower than the best in a first run", entry.time_us, rival_us)


def _drop(entry: Entry, reason: str, time_us: float, hopeless_below_us: float) -> None:
    entry.leave("dropped", reason, time_us)
    entry.hopeless_below_us = hopeless_below_us


def _probe(entry: Entry, inputs: Mapping[str, torch.Tensor], best_us: float) -> None:
    if best_us < (bound := entry.candidate.least_time_us):
        return _drop(entry, "it cannot be fast enough", bound, bound)
    if _REDUCED_ABOVE_US < best_us < math.inf and (small := _reduced(entry.candidate)):
        operands = [inputs[name][: view.shape[0]] for name, (view, _) in small.problem.inputs.items()]
        run = small.load(entry.where, temporary=True).run
        # Twice the best's time is a margin for noise, and the second run is one for first-run costs.
        if (time_us := rough_us(run, operands)) > 2 * best_us and (time_us := rough_us(run, operands)) > 2 * best_us:
            return _drop(entry, "it took longer on part of the batch than the best on all of it", time_us, time_us / 2)
    operands, run = list(inputs.values()), entry.executable.run
    times = [rough_us(run, operands)]

    def looks_hopeless() -> bool:
        return best_us < _hopeless_below_us(entry, min(times))

    # A GPU that waits for our launch may serve another process meanwhile, so a run that decides a drop gets a lead.
    once_us = _FIRST_PYTHON_RUN_EXTRA_US if entry.candidate.plan.has_python else _FIRST_RUN_EXTRA_US
    if times[0] - once_us <= _HOPELESS_FACTOR * best_us:
        times.append(rough_us(run, operands, _LEAD_US * looks_hopeless()))
    while len(times) < _MOST_RUNS and min(times) < _CHEAP_US and looks_hopeless():
        times.append(rough_us(run, operands, _LEAD_US))  # another thread may have held up the last ones
    entry.rough_us = min(times)


def _hopeless_below_us(entry: Entry, time_us: float) -> float:
    if entry.where.type == "cpu" and entry.result.solver in registry.BUILT_IN and time_us > _LONG_CPU_US:
        return time_us / _HOPELESS_LONG_CPU_FACTOR
    extra_us = _HOPELESS_EXTRA_US if entry.result.solver in registry.BUILT_IN else _HOPELESS_PLUGIN_EXTRA_US
    return (time_us - extra_us) / _HOPELESS_FACTOR


def _reduced(candidate: Candidate) -> Candidate | None:
    """The same candidate on a part of the batch, if that needs no other kernel."""
    problem = candidate.problem
    if not (batch := problem.x.shape[0] // _REDUCTION):
        return None
    x, y = (View((batch, *view.shape[1:]), view.strides) for view in (problem.x, problem.y))
    solver, small = candidate.solver, replace(candidate, problem=replace(problem, x=x, y=y))
    if solver.declines(small.problem, small.device) or not solver.offers(small.problem, small.device, small.config):
        return None
    return small if set(small.sources) <= set(candidate.sources) else None
