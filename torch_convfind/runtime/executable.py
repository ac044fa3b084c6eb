"""Binds a plan to a device, so that one call into the extension runs it."""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from .. import _C
from ..core.plan import Call, Launch, Plan, Step
from ..core.problem import VECTOR_BYTES, Operand
from ..core.view import View
from . import driver
from .binding import Binding, Buffers, arguments_of, layouts_of

signer, sequence, fingerprint, without_sizes = _C.signer, _C.sequence, _C.fingerprint, _C.without_sizes
release_free_pages = _C.release_free_pages
signature = signer([], None, [])
"""Of tensors and Nones: bytes that are equal exactly when one plan serves both lists, or None if one is unreadable."""


class _Thread(threading.local):
    in_solver = False


this_thread = _Thread()
"""`in_solver` is set while a plan's Python code runs: a convolution that it calls must go to stock PyTorch."""


class _Debugging:
    """While it is on, every plan is run a step at a time, and waits for each."""

    def __init__(self) -> None:
        self.on = False
        self.loaded: weakref.WeakSet[Executable] = weakref.WeakSet()

    def switch(self, on: bool) -> None:
        self.on = on
        for executable in list(self.loaded):
            executable._arrange()


debugging = _Debugging()


def wait_for(device: torch.device) -> None:
    """Returns when the current stream is idle, and raises if a kernel on it failed."""
    if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream(device).synchronize()


@functools.cache
def _allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """`empty_strided(shape, strides, dtype)` as Inductor calls it, which skips argument parsing and the dispatcher."""
    guards: Any = torch._C._dynamo.guards
    if device.type == "cpu":
        return guards._empty_strided_cpu
    if torch.cuda.device_count() == 1:
        return guards._empty_strided_cuda

    def on_device(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if torch._C._cuda_getDevice() == device.index:
            return guards._empty_strided_cuda(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return on_device


@functools.cache
def _raw_allocator(device: torch.device) -> list[Callable[..., Any]]:
    """What `torch.cuda.caching_allocator_alloc` and its `delete` call. They work on the current device."""
    if device.type != "cuda" or torch.cuda.device_count() > 1:
        return []
    return [torch._C._cuda_cudaCachingAllocator_raw_alloc, torch._C._cuda_cudaCachingAllocator_raw_delete]


def allocating(operand: Operand, device: torch.device) -> Callable[[], list[torch.Tensor]]:
    """A step of a `sequence`, as is the next."""
    empty, ((shape, strides), dtype) = _allocator(device), operand
    return lambda: [empty(shape, strides, dtype)]


def narrowing(first: int, channels: int) -> Callable[[torch.Tensor], list[torch.Tensor]]:
    return lambda image: [image.narrow(1, first, channels)]


class _Target(NamedTuple):
    """What the launcher needs of a device."""

    entry_points: Sequence[int]
    context: int
    empty: Callable[..., torch.Tensor]
    queue: Callable[[], int]  # the stream for kernels, the thread count for CPU code
    raw: list[Callable[..., Any]]


@functools.lru_cache(maxsize=64)
def _target(device: torch.device, gpu: driver.Gpu | None) -> _Target:
    points, context, queue = (
        (gpu.entry_points, gpu.context, gpu.current_stream) if gpu else ((), 0, torch.get_num_threads)
    )
    return _Target(points, context, _allocator(device), queue, _raw_allocator(device))


class Bound:
    """What an `Executable` is to a plan, for a `Binding`. It takes microseconds to make, and cannot be debugged."""

    __slots__ = ("_binding", "_device", "_entry", "_gpu", "_label")
    is_native = True

    def __init__(self, binding: Binding, device: torch.device, label: str, gpu: driver.Gpu | None) -> None:
        self._binding, self._device, self._label, self._gpu = binding, device, label, gpu
        self._entry: Callable[..., list[torch.Tensor]] | None = None

    @property
    def entry(self) -> Callable[..., list[torch.Tensor]]:
        if self._entry is None:
            self._entry = _C.bound(self._label, _target(self._device, self._gpu), self._binding)
        return self._entry

    def run(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        return self.entry(*inputs)

    def on_slices(self, is_given_output: bool, shifts: Sequence[int] = ()) -> Bound:
        return Bound(self._binding.on_slices(is_given_output, shifts), self._device, self._label, self._gpu)


class Executable:
    """A loaded plan. `run(*inputs)` allocates the outputs and scratch, and returns the outputs in order.

    Inputs must have the shapes, strides and alignment that the plan was made for. `label` names it in errors.
    A `temporary` one is Find's, and its kernels may be unloaded when Find ends.
    """

    def __init__(
        self,
        plan: Plan,
        inputs: Sequence[str],
        outputs: Mapping[str, Operand],
        device: torch.device,
        label: str,
        gpu: driver.Gpu | None = None,
        temporary: bool = False,
    ) -> None:
        self.plan, self.device, self._label = plan, device, label
        self._names = (*inputs, *outputs)
        self._outputs = dict(outputs)
        self._workspace_bytes, self._offsets = plan.workspace_bytes, plan.scratch_offsets
        self._gpu = gpu or (driver.gpu(device.index) if plan.launches else None)
        self._target = _target(device, self._gpu)
        self._temporary, self._variants = temporary, dict[tuple[int, ...], Executable]()
        self._arrange()
        if not temporary:
            debugging.loaded.add(self)

    def _arrange(self) -> None:
        """Gathers each run of steps that need no Python into one call."""
        stages: list[Any] = []
        buffers, target = Buffers(self._names, self._offsets, self._label), self._target
        for in_python, group in itertools.groupby(self._steps(), lambda step: isinstance(step, Call)):
            steps: list[Any] = list(group)
            if not in_python:
                native = tuple(arguments_of(step, buffers, self._gpu, self._temporary) for step in steps)
                steps = [_C.Program(self._label, target.entry_points, target.context, native)]
            stages += steps
        self._stages, self._native = stages, None
        if len(stages) == 1 and not isinstance(stages[0], Call):
            outputs, layouts = len(self._outputs), layouts_of(self._outputs, self._workspace_bytes)
            self._native = _C.bound(self._label, target, Binding(native, len(self._names) - outputs, layouts, outputs))
        self._lone_call = len(stages) == 1 and [getattr(stages[0], "returns", None)] == list(self._outputs)

    @property
    def entry(self) -> Callable[..., list[torch.Tensor]]:
        """`run`, with no Python in it if the plan has none. It is out of date once `debugging` is switched."""
        return self._native or self.run

    @property
    def is_native(self) -> bool:
        return self._native is not None

    def on_slices(self, is_given_output: bool, shifts: Sequence[int] = ()) -> Executable:
        """The same plan, which may be given the memory of its first output after its inputs, in place of returning it.

        If it `is_native`, each of those buffers may start some bytes into the tensor that is given for it.
        """
        if (key := (is_given_output, *shifts)) not in self._variants:
            given = self._names[: len(self._names) - len(self._outputs) + is_given_output]
            outputs = {name: operand for name, operand in self._outputs.items() if name not in given}
            plan = self.plan.shifted(dict(zip(given, shifts, strict=False)))
            self._variants[key] = Executable(plan, given, outputs, self.device, self._label, self._gpu)
        return self._variants[key]

    def _steps(self) -> Iterator[Step]:
        for number, step in enumerate(self.plan.steps):
            if debugging.on and number == 0 and not isinstance(step, Call):
                yield self._barrier("work that was queued before it")
            yield step
            if debugging.on:
                yield self._barrier(f"kernel {step.kernel.name}" if isinstance(step, Launch) else f"step {number + 1}")

    def _barrier(self, culprit: str) -> Call:
        label, device = self._label, self.device

        def wait(_: object) -> None:
            try:
                wait_for(device)
            except RuntimeError as error:
                raise RuntimeError(f"{label}: {culprit} failed: {error}") from error

        return Call(wait)

    def run(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        if self._native is not None:
            return self._native(*inputs)
        if self._lone_call and not self._workspace_bytes:
            return [self._call(self._stages[0], dict(zip(self._names, inputs, strict=False)))]
        return self.run_into(inputs, [None] * len(self._outputs), self._workspace())

    def _workspace(self) -> torch.Tensor | None:
        return self._target.empty((self._workspace_bytes,), (1,), torch.uint8) if self._workspace_bytes else None

    def run_into(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor | None], workspace: torch.Tensor | None
    ) -> list[torch.Tensor]:
        """Runs on the caller's memory. An output is allocated if it is None, and replaced if a step returns it."""
        tensors: dict[str, Any] = dict(zip(self._names, (*inputs, *outputs), strict=True))
        returned = getattr(self._stages[0], "returns", None)
        for name, (view, dtype) in self._outputs.items():
            if tensors[name] is None and name != returned:
                tensors[name] = inputs[0].new_empty_strided(*view, dtype=dtype)
        if workspace is not None:
            tensors |= {name: workspace[at : at + self.plan.scratch[name]] for name, at in self._offsets.items()}
        for stage in self._stages:
            if isinstance(stage, Call):
                self._call(stage, tensors)
            else:
                stage.run(self._target.queue(), *(tensors[name] for name in self._names), workspace)
        return [tensors[name] for name in self._outputs]

    def _call(self, step: Call, tensors: dict[str, torch.Tensor]) -> Any:
        outer, this_thread.in_solver = this_thread.in_solver, True
        try:
            result = step.function(tensors)
        finally:
            this_thread.in_solver = outer
        if step.returns:
            view, dtype = self._outputs[step.returns]
            if result.shape != view.shape or result.dtype != dtype:
                raise RuntimeError(f"{self._label}: returned {result.dtype} {list(result.shape)}")
            differs = (strides := result.stride()) != view.strides and View(view.shape, strides).layout != view.layout
            if differs or result.data_ptr() % VECTOR_BYTES:
                result = result.new_empty_strided(*view).copy_(result)
            tensors[step.returns] = result
        return result


Loaded: TypeAlias = Executable | Bound
