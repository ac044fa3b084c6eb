"""Plans for an H100 that launches nothing, and holds every formula's result to that of the planning code."""

import ctypes
import sys
from collections import Counter
from dataclasses import replace

import torch

from torch_convfind.algorithms import aten
from torch_convfind.capture import layouts, upsampling
from torch_convfind.core.device import H100
from torch_convfind.dispatch import classes, searching
from torch_convfind.dispatch.describe import describe
from torch_convfind.graph import hardware, loading, lowering
from torch_convfind.ops import lone
from torch_convfind.runtime import compiler, driver
from torch_convfind.runtime.binding import Binding
from torch_convfind.runtime.source import translation_unit
from torch_convfind.search.entrants import result_of


class IdleGpu:
    """A function stands for its source, and a tensor map for its description."""

    device, context = H100, 0
    entry_points = (ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value,) * 5  # which returns success

    def current_stream(self):
        return 0

    def function(self, launch):
        return hash(translation_unit(launch)) % (1 << 63)

    def encode(self, tensor):
        return str(hash(tensor)).encode().ljust(128)


def described_for_a_gpu(*arguments):
    return replace(describe(*arguments), device="cuda")


def pretend_h100(monkeypatch):
    gpu, real = IdleGpu(), driver.describe_device
    for name, module in list(sys.modules.items()):
        if name.startswith("torch_convfind") and getattr(module, "describe_device", None) is real:
            monkeypatch.setattr(module, "describe_device", lambda _: H100)
    for module in (layouts, upsampling):
        monkeypatch.setattr(module, "pays", lambda *_: True)
    monkeypatch.setattr(lone, "describe", described_for_a_gpu)
    monkeypatch.setattr(driver, "gpu", lambda _: gpu)
    monkeypatch.setattr(hardware, "launcher", lambda _: gpu)
    monkeypatch.setattr(compiler, "compile_ahead", lambda *_: None)
    monkeypatch.setattr(searching, "measure", lambda candidates, *_: [result_of(candidates[0])])
    monkeypatch.setattr(aten, "convolve", lambda p, _: torch.empty_strided(*p.output_view, dtype=p.dtype))


def _spelled_out(lowered):
    """Steps that are alike may share an entry at one size, and not at another."""
    steps = [
        (None if own is None else _without_function(lowered.passes[own]), [lowered.problems[n] for n in served])
        for own, served in lowered.steps
    ]
    calls, count, results = lowered.wiring._arrange([True] * len(steps))
    wires = [(step, tensor and tensor.allocation, slices, slots) for step, tensor, slices, slots in calls]
    return lowered.asked, steps, lowered.allocations, lowered.inputs, wires, count, results


def _without_function(sized):
    loader, sizes = sized
    work = loader.work(sizes)
    return type(work), {name: value for name, value in vars(work).items() if name != "function"}


def audit(monkeypatch):
    """Returns the count of results that were compared, by kind."""
    compared = Counter()
    lower, load, offer = lowering.Lowering.lowered, loading.Loader.load, classes._Class.offer

    def lowered(self, sizes, accepts, *rest):
        found = lower(self, sizes, accepts, *rest)
        assert _spelled_out(found) == _spelled_out(self._lower(sizes, accepts))
        compared["routines"] += any(one._formulas for one in self._formulas.values())
        return found

    def loaded(self, sizes=(), defers=False):
        for found in self._formulas.known(sizes):
            assert found == self._bound(sizes, False), self.work(sizes)
            compared["passes"] += 1
        return load(self, sizes, defers)

    def offered(self, problem, pixels, numbers, scope):
        found = offer(self, problem, pixels, numbers, scope)
        if found and isinstance(binding := self._formula(*numbers), Binding):
            assert not self._solver.declines(problem, self._device)
            assert self._config in self._solver.configs(problem, self._device)
            plan = self._solver.plan(problem, self._device, self._config)
            assert binding == Binding.of(plan, list(problem.inputs), problem.outputs, self._gpu), problem
            compared["convolutions"] += 1
        return found

    monkeypatch.setattr(lowering.Lowering, "lowered", lowered)
    monkeypatch.setattr(loading.Loader, "load", loaded)
    monkeypatch.setattr(classes._Class, "offer", offered)
    return compared
