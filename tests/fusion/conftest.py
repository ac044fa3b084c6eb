import functools
import types
from dataclasses import replace

import pytest

from torch_convfind.algorithms import registry
from torch_convfind.dispatch.cache import choose_for
from torch_convfind.graph import hardware, program
from torch_convfind.runtime.executable import Executable

from ..emulator import EmulatedGpu
from ..harness import HAS_GPU
from ..support import forget_plans


def _emulated_choice(gpu, problem, where, scope):
    """The CPU's solvers take the problems that they can, and Hopper's first configs take the others."""
    is_hoppers = problem.is_relay or problem.is_per_sample or problem.is_pixelwise or problem.frames
    if not (is_hoppers or problem.fp8 or problem.has("quantize") or problem.has_odd_residual):
        return choose_for(replace(problem, device="cpu", tf32=False, benchmark=False), where, scope)
    names = ("igemm_sm90",) if problem.is_pixelwise or problem.frames else ("halo_sm90", "igemm_sm90")
    offered = (one for name in names for one in registry.candidates(name, problem, gpu.device))
    first = next(one for one in offered if one.config.get("rows", 8) == 8 and one.config.get("tile_m", 64) == 64)
    return types.SimpleNamespace(
        executable=Executable(first.plan, list(problem.inputs), problem.outputs, where, "test", gpu),
        verdict=types.SimpleNamespace(solver=first.solver.name),
        usage=None,
        count=lambda: None,
        interim=True,
        is_pending=False,
        expires=True,
        sources=(),
        is_stock=False,
    )


@pytest.fixture
def kernels(monkeypatch):
    """The device on which tensors meet the GPU's kernels."""
    if not HAS_GPU:
        gpu = EmulatedGpu()
        monkeypatch.setattr(hardware, "target", lambda device: gpu.device)
        monkeypatch.setattr(hardware, "launcher", lambda device: gpu)
        monkeypatch.setattr(program, "choose_for", functools.partial(_emulated_choice, gpu))
    forget_plans()
    yield "cuda" if HAS_GPU else "cpu"
    forget_plans()
