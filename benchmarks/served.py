"""How much of a benchmark's work our kernels did. Without it, a run that fell back to stock would pass for a tie."""

from __future__ import annotations

from collections.abc import Mapping

import torch_convfind as cf


def calls() -> dict[cf.Problem, int]:
    return {row.problem: row.calls for row in cf.report()}


def our_share(before: Mapping[cf.Problem, int]) -> float:
    """Of the convolutions' arithmetic since those counts of calls, what stock did not serve."""
    rows = [(row.solver, (row.calls - before.get(row.problem, 0)) * row.problem.flops) for row in cf.report()]
    ours = sum(flops for solver, flops in rows if not solver.startswith("aten"))
    return round(ours / sum(flops for _, flops in rows), 2) if ours else 0.0
