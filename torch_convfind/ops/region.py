"""Runs a graph of operators as one autograd node, with one call into the launcher each way.

The first call of each kind is planned, and the first at a new size binds numbers. Others cost a dictionary lookup.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Hashable, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from ..core.bounded import BoundedDict
from ..core.formulas import Formulas, Sizes
from ..dispatch.choosing import may_defer, waits_for_capture
from ..dispatch.scope import Scope, state
from ..graph import hardware
from ..graph.forward import Context
from ..graph.inputs import Image, numbers, values
from ..graph.loading import NotReady
from ..graph.lowering import Lowering
from ..graph.operators import Convolver, Graph
from ..graph.planning import Planning
from ..graph.program import Program
from ..graph.schedule import Apart, Schedule, plan
from ..graph.steps import Value
from .directions import bare_apply
from .eligibility import autocast_dtype, is_ordinary, is_plain_backward, is_readable, saving_hooks, whole_call
from .functional import by_stock, convolve
from .tracers import only_inlined

_PYTHON_US = 10
"""What a solver with Python in it is charged on a GPU, where a fused training step is bound by the host."""


class Runner:
    """The programs of one routine at one size."""

    __slots__ = ("_sizes", "latest", "lowering", "programs")

    def __init__(self, lowering: Lowering, sizes: Sizes) -> None:
        self.lowering, self._sizes = lowering, sizes
        self.programs: BoundedDict[tuple[bytes | None, int], Program] = BoundedDict(8)
        self.latest: Program | None = None

    def _scope(self, outer: Scope) -> Scope:
        if self.lowering.device.type != "cuda":
            return outer
        return Scope(outer.policy.selections, outer.session, _PYTHON_US, for_one_size=not self.lowering.will_vary)

    def renewed(self, scope: Scope, kind: bytes | None = None) -> Program | None:
        """Counted, and so to be run once, as is the next."""
        program = self.programs.get((kind, id(scope.choices)))
        if program is None or not program.renew():
            return None
        self.latest = program
        return program

    def made(
        self, scope: Scope, kind: bytes | None = None, tensors: Sequence[Tensor] = (), defers: bool = False
    ) -> Program:
        """`tensors`, whose signature is `kind`, may be in other layouts. Raises NotReady only if it `defers`."""
        program = Program(self.lowering, self._sizes, self._scope(scope), tensors, defers)
        self.latest = self.programs[kind, id(scope.choices)] = program
        return program.count()

    def program(self, scope: Scope, kind: bytes | None, tensors: Sequence[Tensor]) -> Program:
        return self.renewed(scope, kind) or self.made(scope, kind, tensors)

    def prepare(self, scope: Scope, defers: bool, soon: bool) -> bool:
        """Starts on its kernels. Returns False if it `defers`, and would have to wait for one."""
        if not defers:
            self.lowering.compile_ahead(self._sizes, self._scope(scope), soon)
            return True
        try:
            return bool(Program(self.lowering, self._sizes, self._scope(scope), defers=True))
        except NotReady:
            return False


class Fused:
    """A graph with its plan for one size."""

    def __init__(self, planning: Planning, sizes: Sizes) -> None:
        self.planning, self.graph, self._sizes = planning, planning.graph, sizes
        self.forward = Runner(planning.forward, sizes)
        self.backward = Runner(planning.backward, sizes) if planning.backward else None
        self.waiting_since: int | None = None  # the generation in which its kernels were not compiled

    @functools.cached_property
    def schedule(self) -> Schedule:
        return self.planning.schedule(self._sizes)

    def run(self, inputs: Sequence[Tensor]) -> Tensor:
        if (program := self.forward.renewed(scope := state.scope) or self._start(scope)) is None:
            return self._by_stock(inputs)
        if not self.backward:
            return program.run(list(inputs))[0]
        places = self.planning.kept
        kept = _keep(_ANCHOR, *[inputs[place] for place in places]) if places else None
        return _apply(_Call(self, program, scope, kept), *inputs)

    def _start(self, scope: Scope) -> Program | None:
        """None while kernels are being compiled. A checkpoint's two runs, and all ranks, must take the same path."""
        if self.waiting_since is not None:
            waits_for_capture(self.planning.context.device)
        planning, generation = self.planning, state.generation
        defers = may_defer(planning.context.device, scope) and saving_hooks(False) is None and not planning.communicates
        if defers and self.waiting_since == generation:
            return None
        self.waiting_since = None
        if self.backward and not planning.has_started:
            passes = [self.forward.prepare(scope, defers, soon=True), self.backward.prepare(scope, defers, soon=False)]
            planning.has_started = all(passes)
        with contextlib.suppress(NotReady):
            if planning.has_started or not self.backward:
                return self.forward.made(scope, defers=defers)
        self.waiting_since = generation
        return None

    def _by_stock(self, inputs: Sequence[Tensor]) -> Tensor:
        """In the planned layout, so that the regions after it ask for the kernels that they will go on using."""
        output, view = self.graph.reference(inputs, by_stock), self.schedule.output.view
        return output if output.stride() == view.strides else output.new_empty_strided(*view).copy_(output)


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
        ctx.held = list(compress(inputs, call.fused.planning.held))
        ctx.versions = list(map(_version, compress(inputs, call.fused.planning.watched)))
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
    planning: Planning = ctx.fused.planning
    given = {place: saved[at] for place, at in planning.saved_at.items()}
    given |= zip(planning.kept, ctx.kept.grad_fn.saved_tensors if planning.kept else (), strict=True)
    given |= zip(compress(range(len(planning.held)), planning.held), ctx.held, strict=True)
    inputs = [given[place] for place in range(len(given))]
    if list(map(_version, compress(inputs, planning.watched))) != ctx.versions:
        raise RuntimeError("a parameter needed for gradient computation has been modified by an inplace operation")
    create_graph, learns, context = torch.is_grad_enabled(), ctx.needs_input_grad[1:], planning.context
    with torch.enable_grad(), torch.autocast(context.device.type, context.autocast, context.autocast is not None):
        # Fresh views, because one input may have been computed from another.
        inputs = [one.view_as(one) if wanted else one for one, wanted in zip(inputs, learns, strict=True)]
        output = planning.graph.reference(inputs, functools.partial(convolve, scope=scope), again=True)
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
        self._families: BoundedDict[Hashable, tuple[list[Value | Image], Formulas[Planning | Split]]] = BoundedDict(64)
        self._images = {number for node in graph.nodes for number in node.images}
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
        learns, fixed, images, sizes = torch.is_grad_enabled(), [], {}, list[int]()
        for place, (number, tensor) in enumerate(zip(self.graph.inputs, inputs, strict=True)):
            if number in self._images and tensor.dim() > 2:
                images[place] = Image.of(tensor, learns and tensor.requires_grad)
                sizes += numbers(tensor)
            else:
                fixed.append(tensor)
        if (family := self._families.get(key := (whole_call(*fixed), *images.items()))) is None:
            given = [images.get(at) or Value.of(one, learns and one.requires_grad) for at, one in enumerate(inputs)]
            family = self._families[key] = given, Formulas()
        given, formulas = family
        planned = formulas(self._for_class, tuple(sizes), given, device, autocast_dtype(inputs[0]))
        return planned if isinstance(planned, Split) else Fused(planned, tuple(sizes))

    def _for_class(
        self, sizes: Sizes, given: Sequence[Value | Image], device: torch.device, autocast: torch.dtype | None
    ) -> Planning | Split:
        context = Context(device, hardware.target(device), autocast, channels_last=self.channels_last)
        planned = plan(self.graph, values(given, sizes), context)
        if isinstance(planned, Schedule):
            return Planning(self.graph, context, functools.partial(values, given), planned)
        return Split(self, planned)

    def ran(self) -> Iterator[Planned]:
        """What its latest call ran, in order."""
        waiting: list[Region | Planned | None] = [self]
        while waiting:
            if isinstance(part := waiting.pop(), Region):
                waiting.append(part.latest)
            elif isinstance(part, Split):
                waiting += part.parts[::-1]
            elif isinstance(part, Fused) and part.waiting_since is not None:
                yield Apart(part.graph, "its kernels are still being compiled")
            elif part:
                yield part
