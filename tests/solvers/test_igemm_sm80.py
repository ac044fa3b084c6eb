from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torch_convfind.core.device import H100
from torch_convfind.core.problem import DIRECTIONS

from ..harness import EPILOGUES, HALVES, assert_compiles_cleanly, geometries, half_problem, seeded, verify

EACH_DIRECTION = pytest.mark.parametrize("direction", DIRECTIONS)


@st.composite
def problems(draw, direction):
    image, taps, options = draw(geometries(taps=4, stride=4, dilation=4, image=9))
    groups = draw(st.sampled_from([1, 1, 2, 3]))
    c, k = (draw(st.sampled_from([1, 3, 6, 12, 16, 21, 54, 72])) for _ in range(2))
    options |= {"groups": groups, "direction": direction, "dtype": draw(st.sampled_from(HALVES))}
    if direction != "bwd_weights":
        options["epilogue"] = draw(st.sampled_from([(), *EPILOGUES]))
    return half_problem((draw(st.integers(1, 3)), c * groups, *image), (k * groups, c, *taps), **options)


@EACH_DIRECTION
@seeded(2, 14)
@given(data=st.data())
def test_any_geometry_config_and_epilogue(direction, data):
    verify("igemm_sm80", data.draw(problems(direction)), pick=data.draw(st.integers(0, 17)))


@EACH_DIRECTION
def test_several_tiles_each_way(direction):
    problem = half_problem((3, 54, 13, 11), (72, 54, 2, 1), padding=(1, 0), direction=direction)
    verify("igemm_sm80", problem, pick={"rows": 32, "cols": 32, "depth": 32})


@EACH_DIRECTION
def test_patches(direction):
    verify("igemm_sm80", half_problem((2, 3, 17, 24), (40, 3, 8, 8), stride=8, direction=direction), pick=0)


def test_phases_that_no_tap_reaches():
    options = {"stride": (4, 3), "dilation": 2, "padding": (1, 2), "epilogue": ("bias", "residual")}
    verify("igemm_sm80", half_problem((2, 6, 11, 9), (10, 6, 3, 2), direction="bwd_data", **options), pick=0)


@pytest.mark.parametrize(("direction", "arch"), [("fwd", 80), ("bwd_data", 90), ("bwd_weights", 120)])
def test_compiles(direction, arch):
    device = replace(H100, arch=arch, shared_bytes=99 << 10)
    assert_compiles_cleanly("igemm_sm80", half_problem((64, 54, 28, 28), (216, 54, 3, 3), direction=direction), device)
