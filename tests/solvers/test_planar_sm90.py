from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from torch_convfind.algorithms import registry
from torch_convfind.core.device import H100
from torch_convfind.core.problem import DIRECTIONS
from torch_convfind.core.view import View

from ..harness import HALVES, HAS_GPU, applies, assert_compiles_cleanly, geometries, seeded, verify
from .test_igemm_planar import EACH_DIRECTION, epilogues, planar

NAME = "planar_sm90"
CHANNELS = st.integers(1, 35 if HAS_GPU else 10).map(lambda eighths: 8 * eighths)


@EACH_DIRECTION
@seeded(3, 10)
@given(data=st.data())
def test_tf32_on_any_geometry(direction, data):
    image, taps, options = data.draw(geometries(taps=3, stride=1 if direction == "bwd_data" else 3, image=9))
    n, c, k = data.draw(st.integers(1, 3)), data.draw(CHANNELS), data.draw(CHANNELS)
    problem = planar(
        (n, c, *image), (k, c, *taps), direction=direction, epilogue=data.draw(epilogues(direction)), **options
    )
    problem = replace(problem, w=View.dense(problem.w.shape, data.draw(st.booleans())))
    assume(applies(NAME, problem))
    verify(NAME, problem, data.draw(st.integers(0, 99)))


@EACH_DIRECTION
@seeded(4, 14)
@given(data=st.data())
def test_one_tap_on_any_plane(direction, data):
    n, c, k = data.draw(st.integers(1, 4)), data.draw(CHANNELS), data.draw(CHANNELS)
    image = data.draw(st.sampled_from([(7, 7), (5, 10), (6, 6), (8, 15)]))
    dtype, stride = data.draw(st.sampled_from([*HALVES, torch.float32])), data.draw(st.sampled_from([1, 1, 2, (3, 2)]))
    epilogue = data.draw(epilogues(direction))
    problem = planar((n, c, *image), (k, c, 1, 1), dtype, stride=stride, direction=direction, epilogue=epilogue)
    verify(NAME, problem, data.draw(st.integers(0, 99)))


@EACH_DIRECTION
@pytest.mark.parametrize(("dtype", "taps"), [(torch.float32, 2), (torch.bfloat16, 1)])
def test_many_tiles_and_steps(direction, dtype, taps):
    problem = planar(
        (240 if HAS_GPU else 3, 136, 14, 14), (200 if HAS_GPU else 72, 136, taps, 1), dtype, direction=direction
    )
    verify(NAME, problem, None if HAS_GPU else 0)


@pytest.mark.parametrize("direction", DIRECTIONS[::2])
@pytest.mark.parametrize(("dtype", "taps"), [(torch.float32, 3), (torch.bfloat16, 1)])
def test_compiles_without_spills(direction, dtype, taps):
    assert_compiles_cleanly(NAME, planar((128, 256, 14, 14), (256, 256, taps, taps), dtype, direction=direction))


def test_only_pixels_that_cannot_be_copied_in_place_are_packed():
    def packed(size, stride):
        problem = planar((8, 64, size, size), (64, 64, 1, 1), torch.bfloat16, stride=stride)
        return next(registry.candidates(NAME, problem, H100)).plan.scratch.get("packed_x")

    assert [packed(14, 1), packed(7, 1), packed(14, 2)] == [None, 2 * 64 * 448, 2 * 64 * 448]
