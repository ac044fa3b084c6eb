"""Winograd on the GPU. test_cpu.py covers it on the CPU."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torch_convfind.algorithms import registry
from torch_convfind.core.device import H100
from torch_convfind.core.problem import DIRECTIONS, Problem
from torch_convfind.core.view import View

from ..harness import EPILOGUES, HALVES, HAS_GPU, assert_compiles_cleanly, seeded, verify

EACH_DIRECTION = pytest.mark.parametrize("direction", DIRECTIONS)
LAYOUTS = pytest.mark.parametrize("channels_last", [False, True], ids=["nchw", "nhwc"])


@st.composite
def problems(draw, channels=20, **fixed):
    padding = [draw(st.integers(0, 3)) for _ in range(2)]
    image = [max(1, 3 - 2 * pad) + draw(st.integers(0, 9)) for pad in padding]
    n, c, k = (draw(st.integers(1, most)) for most in (3, channels, channels))
    problem = Problem.create((n, c, *image), (k, c, 3, 3), padding=padding, **fixed)
    name = draw(st.sampled_from(list(problem.inputs)[:2]))
    view = problem.views[name]
    strides = tuple(stride * draw(st.sampled_from([1, 1, 1, 2, 0])) for stride in view.strides)
    return replace(problem, **{name: View(view.shape, strides)}, aligned=draw(st.booleans()))


@LAYOUTS
@EACH_DIRECTION
@pytest.mark.parametrize("tile", [2, 4])
@seeded(4, 8)
@given(data=st.data())
def test_any_size_and_strides(channels_last, direction, tile, data):
    problem = data.draw(problems(device="cuda", direction=direction, channels_last=channels_last))
    offered = registry.candidates("winograd", problem, H100)
    verify("winograd", problem, next(i for i, one in enumerate(offered) if one.config["tile"] == tile))


@pytest.mark.parametrize("index", range(len(EPILOGUES)))
def test_epilogue(index):
    options = {"padding": 1, "channels_last": index % 2 == 1, "transposed": index == 3, "epilogue": EPILOGUES[index]}
    verify("winograd", Problem.create((2, 9, 6, 8), (9, 9, 3, 3), device="cuda", **options), 0)


@LAYOUTS
@EACH_DIRECTION
def test_blocks_and_chunks(channels_last, direction):
    options = {"padding": 1, "direction": direction, "device": "cuda", "channels_last": channels_last}
    problem = Problem.create((2, 130, 15, 18), (70, 130, 3, 3), **options)
    verify("winograd", problem, None if HAS_GPU else {"tile": 2, "scratch_mib": 1})


@pytest.mark.gpu
@LAYOUTS
@EACH_DIRECTION
def test_long_sums(channels_last, direction):
    options = {"padding": 1, "direction": direction, "device": "cuda", "channels_last": channels_last}
    verify("winograd", Problem.create((16, 64, 56, 56), (64, 64, 3, 3), **options), {"tile": 4, "columns": 128})


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_declines_16_bits(dtype):
    problem = Problem.create((1, 8, 8, 8), (8, 8, 3, 3), device="cuda", dtype=dtype)
    assert "not accurate enough" in registry.declines("winograd", problem, H100)


@LAYOUTS
@EACH_DIRECTION
def test_compiles(channels_last, direction):
    options = {"padding": 1, "direction": direction, "device": "cuda", "channels_last": channels_last}
    assert_compiles_cleanly("winograd", Problem.create((8, 128, 28, 28), (128, 128, 3, 3), **options))
