"""Runs a graph of operators as one autograd node, with one call into the launcher each way.

The first call of each kind is planned. Later ones cost a dictionary lookup.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from ..core.bounded import BoundedDict
from ..dispatch.scope import Scope, state
from ..graph import hardware
from ..graph.forward import Context
from ..graph.lowering import Program, adapted, compile_ahead
from ..graph.operators import Convolver, Graph
from ..graph.schedule import Apart, Routine, Schedule, plan
from ..graph.steps import Value
from .directions import bare_apply
from .eligibility import autocast_dtype, is_ordinary, is_plain_backward, is_readable, whole_call
from .functional import convolve
from .tracers import only_inlined

_PYTHON_US = 10
"""What a solver with Python in it is charged on a GPU, where a fused training step is bound by the host."""


class Runner:
    """The programs of one routine."""

    def __init__(self, routine: Routine, device: torch.device) -> None:
        self.routine, self._device = routine, device
        self.programs: BoundedDict[tuple[bytes | None, int], Program] = BoundedDict(8)
        self.latest: Program | None = None

    def scope(self, outer: Scope) -> Scope:
        return Scope(outer.policy.selections, outer.session, _PYTHON_US) if self._device.type == "cuda" else outer

    def program(self, scope: Scope, kind: bytes | None = None, tensors: Sequence[Tensor] = ()) -> Program:
        """Counted, and so to be run once. `tensors`, whose signature is `kind`, may be in other layouts."""
        program = self.programs.get(key := (kind, id(scope.choices)))
        if program is None or not program.renew():
            routine = adapted(self.routine, tensors) if tensors else self.routine
            compile_ahead(routine, self._device, self.scope(scope), soon=True)
            program = self.programs[key] = Program(routine, self._device, self.scope(scope))
        self.latest = program
        return program


class Fused:
    """A graph with its schedule."""

    def __init__(self, graph: Graph, schedule: Schedule, context: Context) -> None:
        self.graph, self.schedule, self.context = graph, schedule, context
        self.forward = Runner(schedule.forward, context.device)
        self.backward = Runner(schedule.backward, context.device) if schedule.backward else None
        # A backward that is itself differentiated needs every input. Saving parameters would cost host time.
        inputs, saved = schedule.forward.inputs, schedule.saved
        images = {number for node in graph.nodes for number in node.images}
        self.saved_at = {place: saved.index(value) for place, value in enumerate(inputs) if value in saved}
        self.kept = [place for place, n in enumerate(graph.inputs) if n in images and place not in self.saved_at]
        self.held = [place not in self.saved_at and place not in self.kept for place in range(len(inputs))]
        self.watched = [is_held and value.learns for is_held, value in zip(self.held, inputs, strict=True)]

    def run(self, inputs: Sequence[Tensor]) -> Tensor:
        scope = state.scope
        if self.backward and not self.forward.programs:
            compile_ahead(self.schedule.forward, self.context.device, self.forward.scope(scope), soon=True)
            compile_ahead(self.backward.routine, self.context.device, self.backward.scope(scope), soon=False)
        program = self.forward.program(scope)
        if not self.backward:
            return program.run(list(inputs))[0]
        kept = _keep(_ANCHOR, *[inputs[place] for place in self.kept]) if self.kept else None
        return _apply(_Call(self, program, scope, kept), *inputs)


class _Call(NamedTuple):
    fused: Fused
    program: Program
    scope: Scope
    kept: Tensor | None  # not its node, which in torch 2.11 drops what it saved when the tensor dies


_version = operator.attrgetter("_version")


class FusedRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Tensor) -> Tensor:
        ctx.fused, program, ctx.scope, ctx.kept = call
        output, *saved = program.run(list(inputs))
        ctx.save_for_backward(*saved)
        ctx.held = list(compress(inputs, call.fused.held))
        ctx.versions = list(map(_version, compress(inputs, call.fused.watched)))
        return output

    @staticmethod
    @only_inlined
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        fused, scope, tensors = ctx.fused, ctx.scope.resumed(), [grad, *ctx.saved_tensors]
        if torch.compiler.is_dynamo_compiling() or not is_plain_backward(grad):
            return None, *_by_references(ctx, scope, grad, tensors[1:])
        if (kind := whole_call(*tensors)) is None:
            if not (is_ordinary(*tensors) and is_readable(*tensors[1:])):
                return None, *_by_references(ctx, scope, grad, tensors[1:])
            tensors[0] = grad.new_zeros(grad.shape).add_(grad)  # a zero tensor has no memory
            kind = whole_call(*tensors)
        program = fused.backward.program(scope, kind, tensors)
        is_node = isinstance(ctx, torch._C._FunctionBase)  # compiled autograd has a stand-in
        if is_node and not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.maybe_clear_saved_tensors()  # so that each is freed after its last use
            ctx.kept = ctx.held = None
        return None, *program.run(tensors)


def _by_references(ctx: Any, scope: Scope, grad: Tensor, saved: Sequence[Tensor]) -> list[Tensor | None]:
    """The same gradients, differentiably, by computing the region again an operator at a time."""
    fused: Fused = ctx.fused
    given = {place: saved[at] for place, at in fused.saved_at.items()}
    given |= zip(fused.kept, ctx.kept.grad_fn.saved_tensors if fused.kept else (), strict=True)
    given |= zip(compress(range(len(fused.held)), fused.held), ctx.held, strict=True)
    inputs = [given[place] for place in range(len(given))]
    if list(map(_version, compress(inputs, fused.watched))) != ctx.versions:
        raise RuntimeError("a parameter needed for gradient computation has been modified by an inplace operation")
    create_graph, learns, context = torch.is_grad_enabled(), ctx.needs_input_grad[1:], fused.context
    with torch.enable_grad(), torch.autocast(context.device.type, context.autocast, context.autocast is not None):
        # Fresh views, because one input may have been computed from another.
        inputs = [one.view_as(one) if wanted else one for one, wanted in zip(inputs, learns, strict=True)]
        output = fused.graph.reference(inputs, functools.partial(convolve, scope=scope), again=True)
    found = iter(torch.autograd.grad(output, list(compress(inputs, learns)), grad, create_graph=create_graph))
    return [next(found) if wanted else None for wanted in learns]


class _Keep(torch.autograd.Function):
    """Saves tensors that stock would not. A node of its own checks their versions only if they are asked for."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return torch.empty_like(anchor)


_apply, _keep = bare_apply(FusedRegion), bare_apply(_Keep)
with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


class Split:
    """A graph that some operator's tensors have broken into parts."""

    def __init__(self, whole: Region, parts: Sequence[Graph | Apart]) -> None:
        self.graph, self._convolve = whole.graph, whole.convolve
        self.parts = [one if isinstance(one, Apart) else type(whole)(one, whole.channels_last) for one in parts]

    def run(self, inputs: Sequence[Tensor]) -> Tensor:
        # Parts break again, as often as there are layers, which is too deep for recursion.
        frames = [(self.graph, self.parts[::-1], dict(zip(self.graph.inputs, inputs, strict=True)))]
        while True:
            graph, waiting, values = frames[-1]
            if not waiting:
                frames.pop()
                if not frames:
                    return values[graph.output]
                frames[-1][-1][graph.output] = values[graph.output]
                continue
            part = waiting.pop()
            operands = [values[number] for number in part.graph.inputs]
            for number in set(part.graph.inputs).difference(*(later.graph.inputs for later in waiting)):
                del values[number]
            planned = part if isinstance(part, Apart) else part.plan_for(operands)
            if isinstance(planned, Split):
                frames.append((part.graph, planned.parts[::-1], dict(zip(part.graph.inputs, operands, strict=True))))
            elif isinstance(planned, Apart):
                values[part.graph.output] = planned.graph.reference(operands, self._convolve)
            else:
                values[part.graph.output] = planned.run(operands)


class Runnable(Protocol):
    @property
    def graph(self) -> Graph: ...

    def run(self, inputs: Sequence[Tensor]) -> Tensor: ...


Planned: TypeAlias = Runnable | Apart


class Region:
    """A function from a graph's inputs to its output."""

    convolve: Convolver = staticmethod(convolve)

    def __init__(self, graph: Graph, channels_last: bool = False) -> None:
        self.graph, self.channels_last = graph, channels_last
        self._plans: BoundedDict[bytes | None, Planned] = BoundedDict(64)
        self.latest: Planned | None = None

    @only_inlined
    def __call__(self, *inputs: Tensor) -> Tensor:
        planned = self.plan_for(inputs)
        return planned.graph.reference(inputs, self.convolve) if isinstance(planned, Apart) else planned.run(inputs)

    def plan_for(self, inputs: Sequence[Tensor]) -> Planned:
        planned = self._plans.get(kind := whole_call(*inputs))
        if planned is None:
            planned = self._plan(inputs)
            if kind:
                self._plans[kind] = planned
        self.latest = planned
        return planned

    def _plan(self, inputs: Sequence[Tensor]) -> Planned:
        if not is_ordinary(*inputs):
            return Apart(self.graph, "an operand is not a plain tensor, or a transform, mode or tracer is active")
        device = inputs[0].device
        if reason := hardware.lacks_passes(device):
            return Apart(self.graph, reason)
        if not is_readable(*inputs) or any(tensor.device != device for tensor in inputs):
            return Apart(self.graph, "an operand is empty or negated, or on another device")
        context = Context(device, hardware.target(device), autocast_dtype(inputs[0]), channels_last=self.channels_last)
        values = [Value.of(tensor, tensor.requires_grad and torch.is_grad_enabled()) for tensor in inputs]
        planned = plan(self.graph, values, context)
        if isinstance(planned, Schedule):
            return Fused(self.graph, planned, context)
        return Split(self, planned)

    def ran(self) -> Iterator[Planned]:
        """What its latest call ran, in order."""
        waiting: list[Region | Planned | None] = [self]
        while waiting:
            if isinstance(part := waiting.pop(), Region):
                waiting.append(part.latest)
            elif isinstance(part, Split):
                waiting += part.parts[::-1]
            elif part:
                yield part
