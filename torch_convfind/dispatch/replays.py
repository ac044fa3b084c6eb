"""Runs a fused operator's plans again for as long as the dispatcher would choose them again."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from ..core.bounded import BoundedDict
from ..runtime.executable import debugging, this_thread
from ..runtime.tape import Replay, Tape
from .cache import Choice, call_signature
from .choosing import is_capturing
from .scope import Scope, state

_MOST_KINDS = 8
FUSED_PYTHON_US = 10
"""A fused training step is bound by the host, where a stock call takes about ten times this and splits a replay."""


class Replays:
    """Stands in for `function(scope, options, *tensors)`, which returns a sequence of tensors and Nones.

    The function may look at its tensors' signatures but not their values, and must change none except through a plan.
    If it calls one of torch's operators outside `run_together`, it is simply called every time. Its scope has this
    `python_us`. `are_alike` promises that every call's tensors have one `call_signature`.
    """

    def __init__(self, function: Callable[..., Sequence[Any]], python_us: float = 0, are_alike: bool = False) -> None:
        self._function, self._python_us, self._are_alike = function, python_us, are_alike
        self._known: BoundedDict[Hashable, tuple[Replay | None, list[Choice]]] = BoundedDict(_MOST_KINDS)

    def run(self, scope: Scope, options: Hashable, *tensors: Any) -> Sequence[Any]:
        kinds = self._are_alike or call_signature(*tensors)
        key = kinds and (kinds, options, id(scope.choices), state.generation, debugging.on)
        if (known := self._known.get(key)) is None:
            if key is not None and not is_capturing(tensors[0].device):  # a choice made then may be a stopgap
                return self._record(key, scope, options, tensors)
        elif replay := known[0]:
            for choice in known[1]:
                choice.count()
            return replay(*tensors)
        return self._call(scope, options, tensors)

    def _call(self, scope: Scope, options: Hashable, tensors: Sequence[Any]) -> Sequence[Any]:
        if self._python_us and tensors[0].is_cuda:
            scope = Scope(scope.policy.selections, scope.session, self._python_us)
        return self._function(scope, options, *tensors)

    def _record(self, key: Hashable, scope: Scope, options: Hashable, tensors: Sequence[Any]) -> Sequence[Any]:
        # A tensor that is given twice now may be two tensors next time.
        distinct = [one.detach() if _is_among(one, tensors[:place]) else one for place, one in enumerate(tensors)]
        tape, outer = Tape(distinct), this_thread.tape
        this_thread.tape = tape
        try:
            results = self._call(scope, options, distinct)
        finally:
            this_thread.tape = outer
        if not any(choice.interim for choice in tape.choices):
            self._known[key] = tape.replay(results), tape.choices
        originals = {id(alias): original for alias, original in zip(distinct, tensors, strict=True)}
        return [originals.get(id(result), result) for result in results]


def _is_among(tensor: Tensor | None, others: Sequence[Any]) -> bool:
    return tensor is not None and any(tensor is other for other in others)
