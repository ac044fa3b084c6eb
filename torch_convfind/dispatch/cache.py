"""The path that every call takes: one dictionary lookup from tensors to a loaded plan."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..core.epilogue import Ops
from ..core.problem import VECTOR_BYTES, Direction, Geometry, Problem
from ..core.solver import STOCK
from ..runtime.executable import Executable
from . import choosing, reporting
from .describe import describe, tf32_allowed
from .reporting import Usage, Verdict
from .scope import Scope, state

_MOST_CHOICES = 4096
_cudnn_enabled, _mkldnn_enabled = torch._C._get_cudnn_enabled, torch._C._get_mkldnn_enabled


class Choice:
    """The solver for one kind of call."""

    __slots__ = ("_run", "_usage", "is_stock", "problem", "verdict")

    def __init__(self, problem: Problem, executable: Executable, verdict: Verdict) -> None:
        self.problem, self.verdict, self.is_stock = problem, verdict, verdict.solver == STOCK
        self._run, self._usage = executable.run, reporting.usages.setdefault(problem, Usage())

    def count(self) -> None:
        usage = self._usage
        usage.calls += 1
        usage.last = self.verdict

    def run(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        """The outputs, in the order of `Problem.outputs`."""
        self.count()
        return self._run(*inputs)


def choose(
    direction: Direction,
    geometry: Geometry,
    epilogue: Ops,
    inputs: Sequence[torch.Tensor],
    like: torch.Tensor | None,
    scope: Scope,
) -> Choice | None:
    """None means that the call is stock PyTorch's to run or to refuse. See `describe` for the arguments."""
    try:
        key = (
            direction,
            geometry,
            epilogue,
            None if like is None else (like.shape, like.stride()),
            inputs[0].dtype is torch.float32 and tf32_allowed(),
            choosing.is_deterministic(),
            _cudnn_enabled(),
            _mkldnn_enabled(),
            *[(t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % VECTOR_BYTES, t.is_neg()) for t in inputs],
        )
    except RuntimeError:  # sparse, nested, batched and opaque tensors have no strides or address
        return None
    if (choice := scope.choices.get(key)) is not None:
        return choice

    if (problem := describe(direction, geometry, epilogue, inputs, like)) is None:
        return None
    where = inputs[0].device
    with state.lock:
        candidate, verdict = choosing.decide(problem, where, scope)
        choice = Choice(problem, candidate.load(where), verdict)
    if not choosing.is_capturing(where):  # a choice made then may be a stopgap
        if len(scope.choices) >= _MOST_CHOICES:
            scope.choices.clear()
        scope.choices[key] = choice
    return choice
