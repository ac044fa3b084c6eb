"""Applies the rules to a routine, and lists what it then needs: once for a class of sizes, and then by formula."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..core.formulas import Formulas, Sizes
from ..core.policy import Policy
from ..core.problem import VECTOR_BYTES, Operand, Problem, cudnn_benchmarks, tf32_allowed
from ..core.symbols import is_tracing, mapped, outline, untraced, value_of
from ..dispatch import choosing, foresight
from ..dispatch.scope import Scope
from ..runtime import compiler, source
from . import batching, fp8, hardware, rules
from .inputs import view_of
from .loading import Loader, loader_for, plan_of
from .schedule import Routine
from .steps import Convolve, Cut, Join, Steps, Value
from .wiring import Wiring

Accepts: TypeAlias = Callable[[Problem, rules.Needs], bool]
Writer: TypeAlias = Callable[[Sizes, Accepts], Routine]


class Lowered(NamedTuple):
    """Steps that are alike share their problem or their pass."""

    asked: tuple[tuple[Problem, rules.Needs, bool], ...]  # it holds as long as these answers do
    problems: tuple[Problem, ...]
    passes: tuple[tuple[Loader, Sizes], ...]
    allocations: tuple[Operand, ...]
    inputs: tuple[tuple[Operand, bool], ...]  # each with whether it must be aligned
    steps: tuple[tuple[int | None, tuple[int, ...]], ...]  # the number of a pass, unless it convolves, and of problems
    wiring: Wiring


def as_it_runs(problem: Problem) -> Problem:
    """With torch's flags as they are now, which may differ between forward and backward."""
    if problem.device != "cuda":
        return problem
    tf32, benchmark = problem.dtype is torch.float32 and tf32_allowed(), cudnn_benchmarks()
    is_same = (tf32, benchmark) == (problem.tf32, problem.benchmark)
    return problem if is_same else replace(problem, tf32=tf32, benchmark=benchmark)


class _Distinct(list[Any]):
    """Things that may hold symbols, each once."""

    def __init__(self) -> None:
        self._places: dict[Hashable, int] = {}

    def place(self, thing: Any) -> int:
        outlined, symbols = _outline(thing)
        place = self._places.setdefault((outlined, *(symbol.name for symbol in symbols)), len(self))
        if place == len(self):
            self.append(thing)
        return place


def _outline(thing: Any) -> tuple[Any, list[Any]]:
    return outline(thing) if is_tracing() else (thing, [])


class Lowering:
    """Of the routine that `write` gives for some sizes. If those `will_vary`, even the first are traced."""

    def __init__(self, write: Writer, device: torch.device, will_vary: bool = False) -> None:
        self._write, self.device, self.will_vary = write, device, will_vary
        self._formulas: dict[Hashable, Formulas[Lowered]] = {}  # by torch's flags
        self._variants: dict[Hashable, Lowering] = {}

    def routine(self, sizes: Sizes, accepts: Accepts) -> Routine:
        """With the steps that run."""
        routine, target = self._write(sizes, accepts), hardware.target(self.device)
        results = {value for value in routine.results if value}
        steps = rules.fuse(routine.steps, results, target, accepts)
        steps = fp8.lowered(routine.steps, steps, results, self.device, accepts)
        steps = steps if hardware.lacks_passes(self.device) else batching.batched(steps, set(routine.inputs), target)
        return replace(routine, steps=[step for step in steps if not isinstance(step.work, Cut | Join)])

    def _lower(self, sizes: Sizes, accepts: Accepts) -> Lowered:
        asked, problems, works, allocations = [], _Distinct(), _Distinct(), list[Operand]()

        def ask(problem: Problem, needs: rules.Needs) -> bool:
            problem = as_it_runs(problem)
            asked.append((problem, needs, untraced(accepts, mapped(problem, value_of), needs)))
            return asked[-1][-1]

        routine, steps = self.routine(sizes, ask), []
        for work in (step.work for step in routine.steps):
            served = tuple(problems.place(as_it_runs(one)) for one in getattr(work, "problems", ()))
            steps.append((None if isinstance(work, Convolve) else works.place(work), served))
        passes = tuple((loader_for(outlined, self.device), tuple(own)) for outlined, own in map(_outline, works))
        wiring = Wiring(routine, hardware.target(self.device), allocations)
        inputs = tuple((value.operand, value.aligned) for value in routine.inputs)
        return Lowered(tuple(asked), tuple(problems), passes, tuple(allocations), inputs, tuple(steps), wiring)

    def lowered(self, sizes: Sizes, accepts: Accepts, waiting: Scope | None, will_vary: bool = False) -> Lowered:
        """A caller that will wait for its kernels gives its scope."""
        flags = self.device.type == "cuda" and (tf32_allowed(), cudnn_benchmarks())
        formulas = self._formulas.get(flags) or self._formulas.setdefault(flags, Formulas())
        for lowered in formulas.known(sizes):
            if all(accepts(problem, needs) == answer for problem, needs, answer in lowered.asked):
                return lowered
        if waiting:
            self.compile_ahead(sizes, waiting, soon=True)
        return formulas.planned(self._lower, sizes, accepts, will_vary=will_vary or self.will_vary)

    def compile_ahead(self, sizes: Sizes, scope: Scope, soon: bool) -> None:
        """For a caller that will wait: starts on the kernels that it will probably want, on idle cores."""
        device, searches = self.device, choosing.will_search(scope.session, 1)
        if (device.type != "cuda" and not searches) or choosing.is_deterministic():
            return
        target, policy = hardware.target(device), scope.policy if searches else Policy(scope.policy.selections)
        for work in (step.work for step in self.routine(sizes, lambda *_: True).steps):
            if isinstance(work, Convolve):
                foresight.plan_for(as_it_runs(work.problem), target, policy, scope.session, soon)
            elif device.type == "cuda":
                compiler.compile_ahead(_sources(work, device), target.arch, soon)  # type: ignore[arg-type]

    def adapted(self, sizes: Sizes, lowered: Lowered, tensors: Sequence[Tensor]) -> tuple[Lowering, Sizes]:
        """For tensors that may be in other layouts: gradients are, and so is what saving hooks hand back."""
        pairs = enumerate(zip(tensors, lowered.inputs, strict=True))
        odd = [(place, tensor) for place, (tensor, wanted) in pairs if not _is_fit(tensor, *wanted, self.device)]
        if not odd:
            return self, sizes
        key = tuple((place, Value.of(tensor).aligned) for place, tensor in odd)
        if key not in self._variants:
            write = functools.partial(_with_copies, self._write, self.device, len(sizes), key)
            self._variants[key] = Lowering(write, self.device, self.will_vary)
        return self._variants[key], (*sizes, *(stride for _, tensor in odd for stride in tensor.stride()))


def _is_fit(tensor: Tensor, operand: Operand, aligned: bool, device: torch.device) -> bool:
    (shape, strides), dtype = operand
    if (tensor.dtype, tensor.shape, tensor.device) != (expected := (dtype, shape, device)):
        found = tensor.dtype, tuple(tensor.shape), tensor.device
        raise RuntimeError(f"backward expected a tensor of the type, shape and device {expected}, and got {found}")
    if tensor.is_neg() or (aligned and tensor.data_ptr() % VECTOR_BYTES):
        return False
    return tensor.stride() == strides or Value.of(tensor).is_like(*operand)


def _with_copies(
    write: Writer, device: torch.device, count: int, odd: Sequence[tuple[int, bool]], sizes: Sizes, accepts: Accepts
) -> Routine:
    """After the routine's own `count` sizes come the strides of the inputs at the `odd` places."""
    routine, strides = write(sizes[:count], accepts), iter(sizes[count:])
    copies, inputs = Steps(hardware.target(device)), list(routine.inputs)
    for place, aligned in odd:
        wanted = inputs[place]
        view = view_of(wanted.view.shape, [next(strides) for _ in wanted.view.shape])
        inputs[place] = Value(view, wanted.dtype, aligned=aligned)
        copies.copy(inputs[place], *wanted.operand)
        copies.written[-1].outputs["result"] = wanted
    return Routine(inputs, [*copies.written, *routine.steps], routine.results)


@functools.lru_cache(maxsize=1024)
def _sources(work: Hashable, device: torch.device) -> list[str]:
    return [source.translation_unit(launch) for launch in plan_of(work, device).launches]
