"""The steps that `fuse` plans for a model on an H100, found on fake tensors, so that no GPU is needed."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import torch_convfind as cf
from torch_convfind.capture import layouts, upsampling
from torch_convfind.core.device import H100
from torch_convfind.core.plan import Plan
from torch_convfind.graph import batching, hardware, rules
from torch_convfind.graph.schedule import Schedule
from torch_convfind.graph.steps import Convolve

from .other_models import OTHERS
from .real_models import MODELS, Workload


class Planned(NamedTuple):
    problems: list[cf.Problem]
    passes: list[Plan]


class _Traced(Exception):
    """The graph is known, and is not to run."""


def workload(name: str, small: bool = False) -> Workload:
    """One of `MODELS` or `OTHERS`, or a torchvision classifier in training at batch 128."""
    if name in MODELS:
        return MODELS[name](small)
    if name in OTHERS:
        return OTHERS[name]()
    import torchvision

    model, images = torchvision.models.get_model(name), torch.empty((2, 3, 64, 64) if small else (128, 3, 224, 224))
    return Workload(model.to(memory_format=torch.channels_last), (images.to(memory_format=torch.channels_last),))


def _schedules(model: torch.nn.Module, inputs: Sequence[torch.Tensor], call: Any) -> list[Schedule]:
    schedules, schedule = [], Schedule.of

    def noted(*arguments: Any) -> Schedule:
        schedules.append(schedule(*arguments))
        return schedules[-1]

    def backend(graph: torch.fx.GraphModule, examples: list[torch.Tensor]) -> Any:
        with FakeTensorMode(allow_non_fake_inputs=True) as mode, mock.patch.object(Schedule, "of", noted):
            graph(*(mode.from_tensor(example, static_shapes=True) for example in examples))
        raise _Traced

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(hardware, "target", lambda _: H100))
        for module in (layouts, upsampling):
            stack.enter_context(mock.patch.object(module, "pays", lambda *_: True))
        stack.enter_context(torch.autocast("cpu", torch.bfloat16) if model.training else torch.no_grad())
        try:
            torch.compile(call, backend=backend, fullgraph=True, dynamic=False)(cf.fuse(model), *inputs)
        except Exception as error:
            if not isinstance(getattr(error, "inner_exception", error), _Traced):
                raise
    return schedules


def planned(name: str, small: bool = False) -> Planned:
    """Inference is a bf16 model, and training both passes under bf16 autocast, as in `workloads`."""
    model, inputs, call = workload(name, small)
    if not model.training:
        model, inputs = model.bfloat16(), tuple(one.bfloat16() if one.is_floating_point() else one for one in inputs)
    problems: dict[cf.Problem, None] = {}
    passes = []

    def accepts(problem: cf.Problem, _: object) -> bool:
        problems[problem] = None
        return True

    for schedule in _schedules(model, inputs, call):
        for routine in filter(None, (schedule.forward, schedule.backward)):
            steps = rules.fuse(routine.steps, set(filter(None, routine.results)), H100, accepts)
            for work in (step.work for step in batching.batched(steps, set(routine.inputs), H100)):
                problems |= dict.fromkeys(getattr(work, "problems", ()))
                if not isinstance(work, Convolve) and hasattr(work, "plan"):
                    passes.append(work.plan(H100))
    return Planned(list(problems), passes)
