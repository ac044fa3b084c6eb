"""TF32 is used only where stock may use it, and torch's precision flags are left as they were."""

import itertools
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import torch_convfind as cf
from torch_convfind.algorithms import registry
from torch_convfind.algorithms.im2col_gemm import Im2colGemm
from torch_convfind.runtime import precision
from torch_convfind.search.contest import apart_from_the_program

from .common import convolve, problem

pytestmark = pytest.mark.oldest
GLOBAL, CUDA, CONV, MATMUL = ("generic", "all"), ("cuda", "all"), ("cuda", "conv"), ("cuda", "matmul")
CPU_MATMUL = ("mkldnn", "matmul")
write = torch._C._set_fp32_precision_setter


@pytest.fixture
def flags():
    """Puts back what a test may write. The convolution's initial value cannot be written, so "tf32" stands for it."""
    yield
    for flag in (GLOBAL, CUDA, MATMUL, CPU_MATMUL):
        write(*flag, "none")
    if precision.in_force(CONV) != "tf32":
        write(*CONV, "tf32")


def behaviour(above):
    """What each flag reads now, and after each later switch of a flag above it. `above` is what those hold."""
    seen = []
    for parent, value in [(GLOBAL, above[GLOBAL]), *itertools.product(above, ("ieee", "tf32", "none"))]:
        write(*parent, value)
        seen.append([precision.in_force(flag) for flag in (CUDA, CONV, MATMUL, CPU_MATMUL)])
        write(*parent, above[parent])
    return seen


@pytest.mark.parametrize("flag", [CONV, MATMUL, CPU_MATMUL], ids=str)
def test_an_override_leaves_no_trace(flags, flag):
    values = ("none", "ieee", "tf32")
    for own, top, middle, value in itertools.product((None, *values), values, values, values[1:]):
        above = {GLOBAL: top, CUDA: middle}
        for written, setting in (above | ({flag: own} if own else {})).items():
            write(*written, setting)
        before = behaviour(above)
        with precision.overridden(flag, value):
            assert precision.in_force(flag) == value
        assert behaviour(above) == before


def test_a_switch_to_ieee_still_works_after_im2col_gemm(flags, device):
    registry.add(Im2colGemm())
    write(*GLOBAL, "tf32")
    with precision.overridden(CONV, "ieee"), cf.using("im2col_gemm"):
        convolve(device=device)
    write(*GLOBAL, "ieee")
    assert (precision.in_force(MATMUL), precision.in_force(CPU_MATMUL)) == ("ieee", "ieee")


@pytest.mark.parametrize("name", ["tf32", "benchmark"])
def test_find_runs_stock_as_the_problem_says(monkeypatch, name):
    monkeypatch.setattr(torch.cuda, "device", lambda _: torch.no_grad())
    usual, above = problem(device="cuda"), {GLOBAL: "none", CUDA: "none"}
    other, before = replace(usual, **{name: not getattr(usual, name)}), behaviour(above)
    with apart_from_the_program(other, torch.device("cuda", 0)):
        assert problem(device="cuda") == other
    assert (problem(device="cuda"), behaviour(above)) == (usual, before)


def test_tf32_follows_both_of_torchs_flags_and_nvidias_switch(monkeypatch):
    assert problem(device="cuda").tf32
    with precision.overridden(CONV, "ieee"):
        assert not problem(device="cuda").tf32
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert not problem(device="cuda").tf32
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert not problem(device="cuda").tf32


@pytest.mark.gpu
def test_with_nvidias_switch_no_choice_rounds_to_tf32():
    script = """
import contextlib, torch, torch_convfind as cf
x, w = (torch.randn(*shape, device="cuda") for shape in ((8, 64, 28, 28), (64, 64, 3, 3)))
exact = torch.conv2d(x.double(), w.double(), padding=1)
for block in (contextlib.nullcontext(), cf.tuning(), cf.using(exclude="aten")):
    with block:
        assert (cf.conv2d(x, w, padding=1) - exact).abs().max() < 1e-3
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"NVIDIA_TF32_OVERRIDE": "0"}, check=True)
