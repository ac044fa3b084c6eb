"""Notes which plans a function runs on which tensors, and runs them again with less Python."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .executable import Executable, joined

Replay = Callable[..., Sequence[Any]]


class InPython(NamedTuple):
    """Takes a plan's place on a tape."""

    run: Replay
    launcher: None = None


class _Run(NamedTuple):
    executable: Any
    inputs: list[int]
    outputs: list[int]


class Tape:
    """Numbers each tensor: 0 stands for None, the inputs follow, and then whatever a plan writes."""

    def __init__(self, inputs: Sequence[Tensor | None]) -> None:
        self._values = [None, *inputs]  # kept alive, so that no id is used twice
        self._numbers = {id(value): number for number, value in enumerate(self._values)} | {id(None): 0}
        self._input_count = len(inputs)
        self._runs: list[_Run] = []
        self._is_whole = True
        self.choices: list[Any] = []
        """The dispatcher's choices whose plans these are."""

    def note(self, executable: Executable | InPython, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        read, first = self._numbered(inputs), len(self._values)
        self._values += outputs
        self._numbers |= {id(output): number for number, output in enumerate(outputs, first) if output is not None}
        self._runs.append(_Run(executable, read, list(range(first, len(self._values)))))

    def _numbered(self, values: Sequence[Any]) -> list[int]:
        self._is_whole &= all(id(value) in self._numbers for value in values)
        return [self._numbers.get(id(value), 0) for value in values]

    def replay(self, results: Sequence[Any]) -> Replay | None:
        """A function from like inputs to these results, or None if anything but a plan made one of the tensors.

        Plans that follow each other and need no Python become one call, and what passes between them becomes scratch.
        """
        returned = self._numbered(results)
        if not self._is_whole:
            return None
        groups = [list(runs) for _, runs in itertools.groupby(self._runs, lambda run: run.executable.launcher or run)]
        live, stages = list(range(1 + self._input_count)), []
        if len(groups) == 1 and groups[0][0].executable.launcher:
            return joined(groups[0], live[1:], returned)
        for place, runs in enumerate(groups):
            if len(runs) == 1:
                plan, inputs, outputs = runs[0]
                function = plan.run
            else:
                needed = {*returned, *(n for later in groups[place + 1 :] for run in later for n in run.inputs)}
                inputs = sorted({number for run in runs for number in run.inputs}.intersection(live))
                outputs = [number for run in runs for number in run.outputs if number in needed]
                function = joined(runs, inputs, outputs)
            stages.append((function, _picker([live.index(number) for number in inputs])))
            live += outputs
        pick_results = _picker([live.index(number) for number in returned])

        def replay(*inputs: Any) -> Sequence[Any]:
            values = [None, *inputs]
            for function, pick in stages:
                values += function(*pick(values))
            return pick_results(values)

        return replay


def _picker(places: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
