"""The path that every call takes: one dictionary lookup from tensors to a loaded plan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..core.epilogue import Ops
from ..core.policy import Policy
from ..core.problem import Direction, Geometry, Problem
from ..core.solver import STOCK
from ..runtime.driver import describe_device
from ..runtime.executable import signer, this_thread
from ..runtime.tape import InPython
from . import choosing, foresight, reporting
from .describe import describe
from .reporting import Usage
from .scope import Scope, state

_MOST_CHOICES = 8192


class Choice:
    """The solver for one kind of call."""

    __slots__ = ("_run", "_usage", "backward", "interim", "is_stock", "narrowing", "problem", "shortcut", "verdict")

    def __init__(self, decision: choosing.Decision, where: torch.device, usage: Usage) -> None:
        candidate, self.verdict, self.interim = decision
        self.problem, self.is_stock = candidate.problem, self.verdict.solver == STOCK
        self._run, self._usage = candidate.load(where).run, usage
        # What ops/ keeps for a forward choice: a `Shortcut`, a `Narrowing`, and the `Replays` of its gradients.
        self.shortcut: Any = None
        self.narrowing: Any = None
        self.backward: Any = None

    def count(self) -> None:
        usage = self._usage
        usage.calls += 1
        usage.last = self.verdict

    def run(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        """The outputs, in the order of `Problem.outputs`."""
        self.count()
        if this_thread.tape is not None and not this_thread.in_solver:
            this_thread.tape.choices.append(self)
        return self._run(*inputs)


def run_together(choices: Sequence[Choice], function: Callable[..., Sequence[Any]], *inputs: Any) -> Sequence[Any]:
    """Calls a function that does the work of these choices' plans. Some of its outputs may be None."""
    for choice in choices:
        choice.count()
    outputs = function(*inputs)
    if this_thread.tape is not None and not this_thread.in_solver:
        this_thread.tape.choices += choices
        this_thread.tape.note(InPython(function), inputs, outputs)
    return outputs


class _Waiting(Choice):
    """Serves a problem until its next call is the one that `min_calls` waits for, and then makes that a miss."""

    def __init__(
        self, decision: choosing.Decision, where: torch.device, usage: Usage, due: int, expire: Callable[[], object]
    ) -> None:
        super().__init__(decision, where, usage)
        self._due, self._expire = due, expire

    def count(self) -> None:
        super().count()
        if self._usage.calls + 1 >= self._due:
            self._expire()


SETTINGS: list[tuple[Any, tuple[Any, ...], int]] = [
    (torch._C._get_deterministic_algorithms, (), 0),
    (torch._C._get_cudnn_deterministic, (), 0),
    (torch._C._get_cudnn_enabled, (), 0),
    (torch._C._get_cudnn_benchmark, (), 0),
    (torch._C._get_mkldnn_enabled, (), 0),
]
PRECISION = functools.partial(torch._C._get_fp32_precision_getter, "cuda", "conv")
call_signature = signer(SETTINGS, PRECISION, [])
"""The tensors' `signature`, and those of torch's settings on which a choice can depend."""


def choose(
    direction: Direction,
    geometry: Geometry,
    epilogue: Ops,
    inputs: Sequence[torch.Tensor],
    like: torch.Tensor | None,
    scope: Scope,
    prologue: Ops = (),
) -> Choice | None:
    """None means that the call is stock PyTorch's to run or to refuse. See `describe` for the arguments."""
    tensors = call_signature(like, *inputs)
    key = (direction, geometry, epilogue, prologue, tensors)
    if (choice := scope.choices.get(key)) is not None:
        return choice
    if tensors is None:  # sparse, nested, batched and opaque tensors have no strides or address
        return None
    problem = describe(direction, geometry, epilogue, inputs, like, prologue)
    return _miss(problem, inputs, scope, key) if problem else None


def choose_narrowed(geometry: Geometry, epilogue: Ops, inputs: Sequence[torch.Tensor], scope: Scope) -> Choice | None:
    """The forward choice for these inputs once the others have been cast to the type of the first."""
    tensors = call_signature(*inputs)
    key = (geometry, tensors)
    if (choice := scope.choices.get(key)) is not None or tensors is None:
        return choice
    x, *parameters = inputs
    inputs = (x, *(torch.empty_like(one, dtype=x.dtype).requires_grad_(one.requires_grad) for one in parameters))
    problem = describe("fwd", geometry, epilogue, inputs, None)
    return _miss(problem, inputs, scope, key) if problem else None


def _miss(problem: Problem, inputs: Sequence[torch.Tensor], scope: Scope, key: object) -> Choice:
    where, session = inputs[0].device, scope.session
    with state.lock:
        usage = reporting.usage_of(problem)
        search = choosing.will_search(session, usage.calls + 1)
        if not choosing.is_deterministic():
            policy = scope.policy if search else Policy(scope.policy.selections)
            foresight.look_ahead(problem, inputs, describe_device(where), policy)
        decision = choosing.decide(problem, where, scope, search)
        if session and usage.calls + 1 < session.min_calls:
            choice: Choice = _Waiting(decision, where, usage, session.min_calls, lambda: scope.choices.pop(key, None))
        else:
            choice = Choice(decision, where, usage)
    remember(choice, scope, key, where)
    return choice


def remember(choice: Choice, scope: Scope, key: object, where: torch.device) -> None:
    if not choosing.is_capturing(where):  # a choice made then may be a stopgap
        if len(scope.choices) >= _MOST_CHOICES:
            scope.choices.clear()
            state.generation += 1
        scope.choices[key] = choice
