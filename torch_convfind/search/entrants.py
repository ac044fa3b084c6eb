"""Which candidates may compete for a problem, and which of them a record already covers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from ..algorithms import registry
from ..algorithms.registry import Candidate
from ..core.device import Device
from ..core.policy import Policy
from ..core.problem import Problem
from ..records.record import Result


def result_of(candidate: Candidate) -> Result:
    """A result with no measurements yet."""
    name, workspace = candidate.solver.name, candidate.plan.workspace_bytes
    return Result(name, candidate.config, "timed", workspace_bytes=workspace, fingerprint=candidate.fingerprint)


def candidate_of(result: Result, problem: Problem, device: Device) -> Candidate | None:
    """The candidate that a stored result describes, if its solver still offers exactly that.

    The config is the solver's own and not the record's, so nothing that was stored reaches a kernel's source.
    """
    if result.solver in registry.solvers():
        for candidate in registry.candidates(result.solver, problem, device):
            if candidate.config == result.config and candidate.fingerprint == result.fingerprint:
                return candidate
    return None


def entrants(
    problem: Problem, device: Device, policy: Policy, names: Iterable[str] = ()
) -> tuple[list[Candidate], list[Result]]:
    """The candidates that the policy admits, of the named solvers or all, and a reason for each that has none."""
    admitted, declined = [], []
    search = bool(policy.tuning and policy.tuning.search)
    for name in names or registry.solvers():
        allowed = policy.allows(name, problem.direction)
        reason = registry.declines(name, problem, device) if allowed else "using() leaves it out"
        offered = [] if reason else list(registry.candidates(name, problem, device, search, policy.fits))
        if usable := [c for c in offered if not c.unavailable]:
            admitted += usable
        else:
            reason = reason or (offered[0].unavailable if offered else None)
            if not (reason or any(registry.candidates(name, problem, device))):
                reason = "it has no config for this problem"
            declined.append(Result(name, {}, "declined", reason=reason or "it needs more than the workspace limit"))
    return admitted, declined


def is_covered(candidates: Sequence[Candidate], known: Iterable[Result]) -> bool:
    """Whether each has a current result, and none was dropped only for a rival that is not competing now."""
    stored = {(result.key, result.fingerprint): result for result in known}
    wanted = [(result.key, result.fingerprint) for result in map(result_of, candidates)]
    if not all(key in stored for key in wanted):
        return False
    fastest = {
        status: min((stored[key].time_us or 0 for key in wanted if stored[key].status == status), default=math.inf)
        for status in ("timed", "dropped")
    }
    return fastest["dropped"] >= fastest["timed"] / 2
