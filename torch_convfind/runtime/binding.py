"""A plan as the plain numbers that the launcher takes. They may be symbols, so that a formula can make them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import torch

from ..core.plan import Call, Launch, NativeCall, Plan, TensorMap
from ..core.problem import Operand
from ..core.symbols import is_tracing, mapped, pinned, value_of
from . import driver
from .params import pack

Arguments: TypeAlias = tuple[Any, ...]
"""Of the launcher's `add_call`, or of its `add_launch` with a `Function` for its handle. The last are the patches."""
Layout: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]


class Function:
    """A kernel that is loaded when it is first wanted, so that a plan can be bound while that is being compiled."""

    def __init__(self, load: Callable[[Launch], int], launch: Launch) -> None:
        self._load, self._launch = load, mapped(launch, value_of) if is_tracing() else launch

    @functools.cached_property
    def handle(self) -> int:
        return self._load(self._launch)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Function) and self._launch.kernel == other._launch.kernel


class Buffers(NamedTuple):
    """What a plan's addresses refer to."""

    operands: Sequence[str]
    scratch: Mapping[str, int]  # offsets into the workspace, which comes after the operands
    label: str

    def find(self, name: str) -> tuple[int, int]:
        if name in self.scratch:
            return len(self.operands), self.scratch[name]
        if name not in self.operands:
            raise ValueError(f"{self.label}: the plan uses {name!r}, which is no operand or scratch")
        return self.operands.index(name), 0


def arguments_of(step: Launch | NativeCall, buffers: Buffers, gpu: driver.Gpu | None, temporary: bool) -> Arguments:
    """A patch is a hole's place, a buffer's number, an offset, and whether the hole is a tensor map."""
    packed, patches = pack(step.params), []
    for place, target in packed.holes:
        address = target.address if isinstance(target, TensorMap) else target
        slot, start = buffers.find(address.buffer)
        patches.append((place, slot, start + address.offset, isinstance(target, TensorMap)))
    if isinstance(step, NativeCall):
        return step.kernel, packed.data(), tuple(patches)
    assert gpu is not None
    function = Function(gpu.borrow if temporary else gpu.function, step)
    shape = (*step.grid, 1, 1)[:3], step.kernel.threads, step.shared_bytes, step.dependent and gpu.device.arch >= 90
    return step.kernel.name, function, *shape, packed.data(gpu.encode), tuple(patches)


def with_fixed_kernels(plan: Plan) -> Plan:
    """In a trace, this ends the class of sizes where another kernel would be needed."""
    steps = (replace(step, kernel=pinned(step.kernel)) if isinstance(step, Launch) else step for step in plan.steps)
    return replace(plan, steps=tuple(steps))


def layouts_of(outputs: Mapping[str, Operand], workspace_bytes: int) -> tuple[Layout, ...]:
    workspace: list[Layout] = [((workspace_bytes,), (1,), torch.uint8)] if workspace_bytes else []
    return *((tuple(shape), tuple(strides), dtype) for (shape, strides), dtype in outputs.values()), *workspace


class Binding(NamedTuple):
    """A plan without Python in it. Its buffers are its `inputs`, and then a new tensor for each layout."""

    steps: tuple[Arguments, ...]
    inputs: int
    layouts: tuple[Layout, ...]
    outputs: int

    @classmethod
    def of(cls, plan: Plan, inputs: Sequence[str], outputs: Mapping[str, Operand], gpu: driver.Gpu | None) -> Binding:
        buffers = Buffers((*inputs, *outputs), plan.scratch_offsets, "a step")
        steps = [arguments_of(step, buffers, gpu, False) for step in plan.steps if not isinstance(step, Call)]
        return cls(tuple(steps), len(inputs), layouts_of(outputs, plan.workspace_bytes), len(outputs))

    def on_slices(self, is_given_output: bool, shifts: Sequence[int]) -> Binding:
        """As `Executable.on_slices`."""
        steps, given = self.steps, int(is_given_output)
        if any(shifts):
            moved = dict(enumerate(shifts))
            steps = tuple(
                (
                    *step,
                    tuple((place, slot, start + moved.get(slot, 0), is_map) for place, slot, start, is_map in holes),
                )
                for *step, holes in steps
            )
        return Binding(steps, self.inputs + given, self.layouts[given:], self.outputs - given)
