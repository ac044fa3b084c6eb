"""The open `tuning()` and `using()` blocks.

They are process-wide, because on a GPU backward runs on a thread of autograd's own.
"""

from __future__ import annotations

import functools
import threading
from dataclasses import dataclass, field
from typing import Any

import torch

from ..core.policy import Policy, Selection, Tuning
from ..core.problem import Problem


@dataclass(eq=False)
class Session:
    """What one `tuning()` block has done so far."""

    options: Tuning
    progress: bool | None = False
    bar: Any = None
    searched: set[tuple[Problem, torch.device]] = field(default_factory=set)
    short_of_memory: list[tuple[Problem, torch.device, Policy]] = field(default_factory=list)


@functools.cache
def _table(policy: Policy) -> dict[Any, Any]:
    tables.append({})
    return tables[-1]


tables: list[dict[Any, Any]] = []
"""For each policy, the choice made for each call that it has seen."""


class Scope:
    """A policy with its table of choices. Forward saves it, so that a backward after the block still obeys it."""

    __slots__ = ("choices", "policy", "session")

    def __init__(self, selections: tuple[Selection, ...] = (), session: Session | None = None) -> None:
        self.policy, self.session = Policy(selections, session and session.options), session
        self.choices = _table(self.policy)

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

    def forget_choices(self) -> None:
        for choices in tables:
            choices.clear()

    def _update(self) -> None:
        selections = tuple(block for block in self._blocks if isinstance(block, Selection))
        session = next((block for block in reversed(self._blocks) if isinstance(block, Session)), None)
        self.scope = Scope(selections, session) if self._blocks else OUTSIDE


state = _State()
