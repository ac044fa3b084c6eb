"""The solvers that exist for fused problems, and the adapter that gives any solver an epilogue."""

import pytest
import torch

from torch_convfind.algorithms import registry
from torch_convfind.algorithms.adapters.adapted import Adapted
from torch_convfind.algorithms.direct import Direct
from torch_convfind.core.device import H100
from torch_convfind.core.policy import Selection
from torch_convfind.core.problem import Problem

from ..harness import EPILOGUES, applies, half_problem, verify


class Bare(Direct):
    """A solver with no epilogue at all."""

    name = "bare"

    def declines(self, problem, device):
        return "it has no epilogue" if problem.epilogue else None


@pytest.fixture
def bare(monkeypatch):
    monkeypatch.setitem(registry._solvers, "bare", Adapted(Bare()))


def small(device, epilogue, **options):
    options = {"dtype": torch.bfloat16 if device == "cuda" else torch.float32, "channels_last": True, **options}
    return Problem.create((2, 8, 9, 7), (16, 8, 3, 3), padding=1, device=device, epilogue=epilogue, **options)


@pytest.mark.parametrize("epilogue", EPILOGUES, ids=str)
@pytest.mark.parametrize("channels_last", [True, False])
def test_passes_complete_a_solver_without_an_epilogue(bare, device, epilogue, channels_last):
    verify("bare", small(device, epilogue, channels_last=channels_last))


def test_the_gpu_pass_applies_a_whole_epilogue_in_place(bare):
    verify("bare", small("cuda", EPILOGUES[3]))


@pytest.mark.parametrize("epilogue", EPILOGUES, ids=str)
@pytest.mark.parametrize("direction", ["fwd", "bwd_data"])
def test_stock_convolution_then_our_pass(device, epilogue, direction):
    verify("aten" if epilogue == ("statistics",) else "aten_pointwise", small(device, epilogue, direction=direction))


def test_they_leave_plain_problems_to_aten():
    assert not applies("aten_pointwise", small("cpu", ()))
    assert not applies("aten_cudnn", small("cpu", ("bias", "relu")))
    assert "ReLU" in registry.declines("aten_cudnn", small("cuda", ("bias", "silu")), H100)


@pytest.mark.gpu
@pytest.mark.parametrize("epilogue", [("relu",), ("bias", "relu"), ("bias", "residual", "relu")], ids=str)
def test_cudnn_fused_call(epilogue):
    verify("aten_cudnn", half_problem((4, 64, 14, 14), (64, 64, 3, 3), padding=1, epilogue=epilogue))


@pytest.mark.parametrize("solver", ["aten_pointwise", "aten_cudnn"])
def test_excluding_aten_excludes_them(solver):
    assert not Selection(exclude=("aten",)).allows(solver, "fwd")
    assert not Selection(exclude=("aten:fwd",)).allows(solver, "fwd")
    assert Selection(exclude=("aten:bwd_data",)).allows(solver, "fwd")
    assert Selection(exclude=(solver,)).allows("aten", "fwd")
