"""The open `tuning()` and `using()` blocks.

They are process-wide, because on a GPU backward runs on a thread of autograd's own.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..core.bounded import BoundedDict
from ..core.policy import Policy, Selection, Tuning
from ..core.problem import Problem
from ..search.isolation import DEFAULT_TIMEOUT


@dataclass(eq=False)
class Session:
    """The limits of one `tuning()` block, and what it has done so far."""

    options: Tuning
    progress: bool | None = False
    budget: float | None = None
    min_calls: int = 1
    isolate: bool | None = None
    timeout: float = DEFAULT_TIMEOUT
    bar: Any = None
    seconds_spent: float = 0
    searched: set[int] = field(default_factory=set)  # under `force`, a hash of each problem and device that is done
    expected: set[int] = field(default_factory=set)  # a hash of each problem that will probably want a Find
    met: set[int] = field(default_factory=set)  # of each layer and direction that has had one, or needs none
    directions: set[str] = field(default_factory=set)
    postponed: dict[tuple[Problem, torch.device, Policy], None] = field(default_factory=lambda: BoundedDict(1024))


@functools.cache
def _table(policy: Policy) -> dict[Any, Any]:
    tables.append({})
    return tables[-1]


tables: list[dict[Any, Any]] = []
"""For each policy, the choice made for each call that it has seen."""


class Scope:
    """A policy with its table of choices. Forward saves it, so that a backward after the block still obeys it.

    It is `for_one_size` in a fused region that has met no other.
    """

    __slots__ = ("choices", "for_one_size", "policy", "session")

    def __init__(
        self,
        selections: tuple[Selection, ...] = (),
        session: Session | None = None,
        python_us: float = 0,
        for_one_size: bool = False,
    ) -> None:
        self.policy, self.session = Policy(selections, session.options if session else None, python_us), session
        self.choices, self.for_one_size = _table(self.policy), for_one_size

    def resumed(self) -> Scope:
        """The scope for a backward whose forward ran in this one. Blocks that are open now come first."""
        now = state.scope
        if now is self or now is OUTSIDE:
            return self
        return Scope(now.policy.selections or self.policy.selections, now.session or self.session)


OUTSIDE = Scope()


class _State:
    def __init__(self) -> None:
        self.scope = OUTSIDE
        self.generation = 0  # rises whenever a choice is forgotten
        self.classes: BoundedDict[Any, Any] = BoundedDict(4096)  # choices that serve many sizes
        self.is_overridden = False  # by `enable()`
        self.lock = threading.RLock()  # held through a miss, so that two Finds do not time each other
        self._blocks: list[Selection | Session] = []
        self._blocks_lock = threading.Lock()

    def open(self, block: Selection | Session) -> None:
        with self._blocks_lock:
            self._blocks.append(block)
            self._update()

    def close(self, block: Selection | Session) -> None:
        with self._blocks_lock:
            self._blocks.remove(block)
            self._update()

    def forget_choices(self, wanted: Callable[[Any], bool] = lambda choice: True) -> None:
        """`wanted` is also asked about classes of sizes, which have the same attributes."""
        for key, classes in list(self.classes.items()):
            if any(map(wanted, classes)):
                self.classes[key] = [one for one in classes if not wanted(one)]
        for choices in list(tables):
            for key, choice in choices.copy().items():
                if wanted(choice):
                    choices.pop(key, None)
                    self.generation += 1

    def renew_locks(self) -> None:
        """In a forked child, the thread that held one does not exist."""
        self.lock, self._blocks_lock = threading.RLock(), threading.Lock()

    def _update(self) -> None:
        selections = tuple(block for block in self._blocks if isinstance(block, Selection))
        session = next((block for block in reversed(self._blocks) if isinstance(block, Session)), None)
        self.scope = Scope(selections, session) if self._blocks else OUTSIDE


state = _State()
os.register_at_fork(after_in_child=state.renew_locks)
