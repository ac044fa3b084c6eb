"""The path that every call takes: one dictionary lookup from tensors to a loaded plan."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ..core.epilogue import Ops
from ..core.policy import Policy
from ..core.problem import Direction, Geometry, Problem
from ..core.solver import STOCK
from ..runtime.driver import describe_device
from ..runtime.executable import Loaded, signer
from . import choosing, classes, foresight, searching
from .describe import describe
from .scope import Scope, state
from .usage import Usage, usage_of

_MOST_CHOICES = 8192


class Choice:
    """The solver for one kind of call. Its kernels are loaded when it is first run."""

    __slots__ = ("_loaded", "_offer", "interim", "is_pending", "is_stock", "problem", "usage", "verdict")
    expires = False

    def __init__(self, problem: Problem, offer: classes.Offer, usage: Usage) -> None:
        self.verdict, self.interim, self.is_pending, _ = offer.terms
        self.problem, self.usage, self.is_stock = problem, usage, self.verdict.solver == STOCK
        self._offer: classes.Offer | None = offer
        self._loaded: Loaded

    @property
    def executable(self) -> Loaded:
        if offer := self._offer:
            self._loaded, self._offer = offer.load(), None
        return self._loaded

    @property
    def sources(self) -> Sequence[str]:
        """Of the kernels that loading it may have to compile."""
        return offer.sources if (offer := self._offer) else ()

    def count(self) -> None:
        usage = self.usage
        usage.calls += 1
        usage.last = self.verdict

    def run(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        """The outputs, in the order of `Problem.outputs`."""
        self.count()
        return self.executable.run(*inputs)


class _Waiting(Choice):
    """Serves a problem until its next call is the one that is `due`, and then makes that a miss."""

    __slots__ = ("_due", "_key", "_table")
    expires = True

    def __init__(
        self, problem: Problem, offer: classes.Offer, usage: Usage, due: int, scope: Scope, key: object
    ) -> None:
        super().__init__(problem, offer, usage)
        self._due, self._table, self._key = due, scope.choices, key

    def count(self) -> None:
        super().count()
        if self.usage.calls + 1 >= self._due:
            self._table.pop(self._key, None)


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
    choice = scope.choices.get(key)
    if choice is not None and not (choice.is_pending and choosing.waits_for_capture(inputs[0].device)):
        return choice
    if tensors is None:  # sparse, nested, batched and opaque tensors have no strides or address
        return None
    problem = describe(direction, geometry, epilogue, inputs, like, prologue)
    if problem is None:
        return None
    learns = [tensor.requires_grad and not torch.is_inference_mode_enabled() for tensor in inputs[:2]]
    if classes.is_first(problem):
        foresee(problem, learns, inputs[0].device, scope)
    return _miss(problem, inputs[0].device, scope, key, call_signature())


def key_of(problem: Problem, where: torch.device) -> tuple[Problem, torch.device, Hashable]:
    """Where `choose_for` keeps its choice in `Scope.choices`."""
    return problem, where, call_signature()


def choose_for(problem: Problem, where: torch.device, scope: Scope) -> Choice:
    """The choice for a problem that was planned ahead of its tensors."""
    key = key_of(problem, where)
    return scope.choices.get(key) or _miss(problem, where, scope, key, key[-1])


def foresee(problem: Problem, learns: Sequence[bool], where: torch.device, scope: Scope) -> None:
    """Starts compiling for what will follow a forward problem. `learns` says which of x and w want a gradient."""
    if where.type == "cuda" and problem.direction == "fwd" and not choosing.is_deterministic():
        with state.lock:
            search = choosing.will_search(scope.session, usage_of(problem).calls + 1)
            policy = scope.policy if search else Policy(scope.policy.selections)
            foresight.look_ahead(problem, learns, describe_device(where), policy)


def _miss(problem: Problem, where: torch.device, scope: Scope, key: object, settings: Hashable) -> Choice:
    with state.lock:
        calls = (usage := usage_of(problem)).calls + 1
        offer = classes.offer(problem, where, scope, settings, calls)
        searching.meet(problem)
        dues = (scope.session.min_calls if scope.session else 0, choosing.RECURRING_CALLS * offer.terms.is_stopgap)
        if max(dues) > calls:
            choice: Choice = _Waiting(problem, offer, usage, min(due for due in dues if due > calls), scope, key)
        else:
            choice = Choice(problem, offer, usage)
        if not choosing.is_capturing(where):  # a choice made then may have passed over an unchecked one
            if len(scope.choices) >= _MOST_CHOICES:
                scope.choices.clear()
                state.generation += 1
            scope.choices[key] = choice
    return choice
