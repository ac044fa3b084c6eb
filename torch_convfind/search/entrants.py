"""Which candidates may compete for a problem, and which of them a record already covers.

A plug-in's code runs here too, to list and plan. Whatever it raises costs that solver or config, and nothing else.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from ..algorithms import registry
from ..algorithms.adapters.relayed import for_problem
from ..algorithms.cuda.any_size import ANY_SIZE
from ..algorithms.registry import Candidate
from ..core.device import Device
from ..core.policy import Policy
from ..core.problem import Problem
from ..core.solver import STOCK, Config
from ..records import nearest, store
from ..records.record import Key, Result, is_config, key_of
from . import costs

_MOST_CONFIGS = 4096  # so that an endless generator ends too
_OUTCLASSED = "it is expected to be far slower than another; find() and search=True time it"
_CLOSE_CALLS = 2  # configs after a solver's first
_TIE = 1.03


def result_of(candidate: Candidate) -> Result:
    """A result with no measurements yet."""
    name, workspace = candidate.solver.name, candidate.plan.workspace_bytes
    return Result(name, candidate.config, "timed", workspace_bytes=workspace, fingerprint=candidate.fingerprint)


def identity(candidate: Candidate) -> tuple[Key, str]:
    """What a result must have as its key and fingerprint to be about this candidate."""
    return key_of(candidate.solver.name, candidate.config), candidate.fingerprint


def _fault(candidate: Candidate, policy: Policy) -> str | None:
    """Why a candidate cannot run, if it cannot."""
    if not is_config(candidate.config):
        return f"a config must map names to ints, and {candidate.config!r} does not"
    try:
        workspace_bytes, _ = candidate.plan.workspace_bytes, candidate.least_time_us
        if candidate.solver.name not in registry.BUILT_IN:  # whose kernels' text may be at fault too
            result_of(candidate)
    except Exception as error:
        return f"planning raised {type(error).__name__}: {error}"
    if not candidate.plan.steps:
        return "its plan has no steps"
    return candidate.unavailable or (None if policy.fits(workspace_bytes) else "it needs more than the workspace limit")


def offered(
    solver: str, config: Config, problem: Problem, device: Device, policy: Policy | None = None
) -> Candidate | None:
    """The candidate that a problem's own result names, if its solver offers that config and the policy admits it.

    The config equals one of the solver's own, so nothing else that was stored reaches a kernel's source.
    """
    policy = policy or Policy()
    if solver not in registry.BUILT_IN:  # whose list may be endless
        return lent(solver, config, problem, device, policy)
    if solver in registry.solvers() and policy.allows(solver, problem.direction):
        with contextlib.suppress(Exception):
            if candidate := registry.candidate(solver, config, problem, device):
                return None if _fault(candidate, policy) else candidate
    return None


def lent(
    solver: str, config: Config, problem: Problem, device: Device, policy: Policy, or_similar: bool = False
) -> Candidate | None:
    """As `offered`, for a config from another size, which must be among the solver's best for this one too."""
    others = []
    if solver in registry.solvers() and policy.allows(solver, problem.direction):
        with contextlib.suppress(Exception):
            for candidate in itertools.islice(registry.candidates(solver, problem, device), _MOST_CONFIGS):
                if candidate.config == config:
                    return None if _fault(candidate, policy) else candidate
                others.append(candidate)
            if or_similar and others:
                closest = max(others, key=lambda other: len(other.config.items() & config.items()))
                return None if _fault(closest, policy) else closest
    return None


def leading(
    solver: str, problem: Problem, device: Device, policy: Policy, tip: Config | None = None
) -> Iterator[Candidate]:
    """A built-in solver's best guess, if the policy admits it. A `tip` from a like problem settles a close call.

    If that is compiled for one size, the solver's best for any size comes after it.
    """
    if solver not in registry.solvers() or not policy.allows(solver, problem.direction):
        return
    listed = itertools.islice(registry.candidates(solver, problem, device), _MOST_CONFIGS)
    if not (close := list(itertools.islice(listed, 1 + _CLOSE_CALLS * bool(tip)))):
        return
    wanted = {**(tip or {}), **{key: close[0].config[key] for key in close[0].config.keys() & {"relay"}}}
    best = next((other for other in close if tip and other.config == wanted), close[0])
    if not _fault(best, policy):
        yield best
    general = next((other for other in itertools.chain(close, listed) if ANY_SIZE in other.config), best)
    if general is not best and not _fault(general, policy):
        yield general


def current(result: Result, problem: Problem, device: Device, policy: Policy | None = None) -> Candidate | None:
    """As `offered`, and only if its plan and kernels are still those that were measured."""
    candidate = offered(result.solver, result.config, problem, device, policy)
    return candidate if candidate and candidate.fingerprint == result.fingerprint else None


def _admitted(name: str, problem: Problem, device: Device, policy: Policy) -> tuple[list[Candidate], str]:
    """One solver's first candidates that can run, as many as the policy wants, and the reason if there are none."""
    if not policy.allows(name, problem.direction):
        return [], "using() leaves it out"
    if reason := registry.declines(name, problem, device):
        return [], reason
    solver = for_problem(registry.get_solver(name), problem)
    wanted = math.inf if policy.tuning and policy.tuning.search else solver.shortlist
    admitted, faults = [], []
    for candidate in itertools.islice(registry.candidates(name, problem, device), _MOST_CONFIGS):
        if fault := _fault(candidate, policy):
            faults.append(fault)
        else:
            admitted.append(candidate)
        if len(admitted) >= wanted:
            break
    return admitted, next(iter(faults), "it has no config for this problem")


def _promising(candidates: Sequence[Candidate], count: int, has_tips: bool) -> list[Candidate]:
    """The first few, and the first for any size. Beside relays in the kernel, one fewer leave that to a pass."""
    if not count:
        return []
    relaying = [one for one in candidates if "relay" in one.config][:count]
    others = [one for one in candidates if "relay" not in one.config][: count - (len(relaying) > 1 - has_tips)]
    general = [one for one in candidates if ANY_SIZE in one.config][: count > 1 - has_tips]
    return [one for one in candidates if any(one is kept for kept in (*relaying, *others, *general))]


def _tips(problem: Problem, device: Device, policy: Policy) -> list[Candidate]:
    """The winners of the nearest shipped record. Other records come and go, and what is tried must not."""
    for record, _ in nearest.neighbours(store.Family(problem, device), nearest.NEAR):
        if record.origin == "shipped" and not policy.selections:
            least_us = record.timed[0].time_us or 0
            winners = (one for one in record.faster_than_stock(1) if one.solver != STOCK)
            close = (one for one in winners if (one.time_us or 0) <= _TIE * least_us)
            return [tip for one in close if (tip := lent(one.solver, one.config, problem, device, policy))]
    return []


def _champion(problem: Problem, device: Device, policy: Policy) -> Candidate | None:
    """Stock's best rival in the shipped record of this very problem. It has beaten the other kernels already."""
    shipped = (record for record in store.Family(problem, device).records() if record.origin == "shipped")
    rivals = (one for record in shipped for one in record.timed if one.solver != STOCK)
    return next(filter(None, (offered(one.solver, one.config, problem, device, policy) for one in rivals)), None)


def _thinned(candidates: list[Candidate], policy: Policy) -> tuple[list[Candidate], list[Result]]:
    """Without those that are expected to lose to the others, which would cost most of the compiling."""
    problem, device = candidates[0].problem, candidates[0].device
    own = {name: list(group) for name, group in itertools.groupby(candidates, lambda one: one.solver.name)}
    tips = _tips(problem, device, policy)
    trusts_tips = bool(tips) and not (policy.tuning and policy.tuning.force)
    counts = costs.allowances(problem, device, own, trusts_tips)
    own |= {name: _promising(own[name], count, trusts_tips) for name, count in counts.items()}
    for tip in tips:
        if all(tip.config != one.config for one in own.setdefault(tip.solver.name, [])):
            own[tip.solver.name].append(tip)
    left_out = [Result(name, {}, "declined", reason=_OUTCLASSED) for name, kept in own.items() if not kept]
    return [candidate for kept in own.values() for candidate in kept], left_out


def entrants(
    problem: Problem, device: Device, policy: Policy, names: Iterable[str] = ()
) -> tuple[list[Candidate], list[Result]]:
    """The candidates that the policy admits, of the named solvers or all, and a reason for each that has none.

    A model's tuning gets only the promising ones.
    """
    tuning, admitted, declined = policy.tuning, [], []
    is_brief = tuning and not (names or policy.is_thorough or tuning.search)
    may_trust = is_brief and tuning and not (tuning.force or policy.selections) and costs.knows(device)
    champion = _champion(problem, device, policy) if may_trust else None
    for name in names or registry.solvers():
        try:
            if champion and name in costs.JUDGED:
                candidates, reason = [champion] * (name == champion.solver.name), _OUTCLASSED
            else:
                candidates, reason = _admitted(name, problem, device, policy)
        except Exception as error:
            candidates, reason = [], f"listing its configs raised {type(error).__name__}: {error}"
        admitted += candidates
        if not candidates:
            declined.append(Result(name, {}, "declined", reason=reason))
    if champion or not (admitted and is_brief):
        return admitted, declined
    admitted, left_out = _thinned(admitted, policy)
    return admitted, declined + left_out


def is_covered(candidates: Sequence[Candidate], known: Iterable[Result]) -> bool:
    """Whether each has a current result, and none was dropped only for a rival that is not competing now."""
    stored = {(result.key, result.fingerprint): result for result in known}
    wanted = list(map(identity, candidates))
    if not all(key in stored for key in wanted):
        return False
    fastest = {
        status: min((stored[key].time_us or 0 for key in wanted if stored[key].status == status), default=math.inf)
        for status in ("timed", "dropped")
    }
    return fastest["dropped"] >= fastest["timed"] / 2
