from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_convfind.algorithms import registry
from torch_convfind.core.device import H100
from torch_convfind.core.problem import DIRECTIONS, Problem
from torch_convfind.core.view import View

from ..harness import EPILOGUES, HALVES, HAS_GPU, assert_compiles_cleanly, geometries, seeded, verify

EACH_DIRECTION = pytest.mark.parametrize("direction", DIRECTIONS)
CHANNELS = st.integers(1, 150 if HAS_GPU else 40)


def planar(input, weight, dtype=torch.float32, **options):
    return Problem.create(input, weight, device="cuda", dtype=dtype, tf32=dtype == torch.float32, **options)


def epilogues(direction):
    return st.sampled_from([()] if direction == "bwd_weights" else [(), *EPILOGUES])


@EACH_DIRECTION
@seeded(5, 12)
@given(data=st.data())
def test_tf32_on_any_geometry(direction, data):
    rank, groups = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 2))
    image, taps, options = data.draw(
        geometries(rank, taps=3 if HAS_GPU or rank < 3 else 2, image=(24 if HAS_GPU else 9) // rank)
    )
    n, c, k = data.draw(st.integers(1, 3)), *(max(data.draw(CHANNELS), 8 * (groups - 1)) for _ in range(2))
    options |= {"groups": groups, "direction": direction, "epilogue": data.draw(epilogues(direction))}
    problem = planar((n, c * groups, *image), (k * groups, c, *taps), **options)
    problem = replace(
        problem, w=View.dense(problem.w.shape, data.draw(st.booleans())), aligned=data.draw(st.booleans())
    )
    verify("igemm_planar", problem, data.draw(st.integers(0, 99)))


@EACH_DIRECTION
@seeded(3, 8)
@given(data=st.data())
def test_pointwise_in_vectors(direction, data):
    n, c, k, plane = (
        data.draw(st.integers(1, 4)),
        data.draw(CHANNELS),
        data.draw(CHANNELS),
        data.draw(st.sampled_from([50, 36, 72])),
    )
    dtype = data.draw(st.sampled_from([*HALVES, torch.float32]))
    problem = planar(
        (n, c, 2, plane // 2), (k, c, 1, 1), dtype, direction=direction, epilogue=data.draw(epilogues(direction))
    )
    verify("igemm_planar", problem, data.draw(st.integers(0, 99)))


@EACH_DIRECTION
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_many_tiles_and_steps(direction, dtype):
    taps, stride = (2, 2) if dtype == torch.float32 else (1, 1)
    problem = planar((40 if HAS_GPU else 3, 72, 13, 14), (136, 72, taps, 1), dtype, stride=stride, direction=direction)
    verify("igemm_planar", problem, None if HAS_GPU else {"rows": 64, "columns": 64})


@EACH_DIRECTION
@pytest.mark.parametrize(("dtype", "taps"), [(torch.float32, 3), (torch.bfloat16, 1)])
def test_compiles_without_spills(direction, dtype, taps):
    assert_compiles_cleanly(
        "igemm_planar", planar((128, 256, 14, 14), (256, 256, taps, taps), dtype, direction=direction), pick=slice(2)
    )


def test_true_fp32_is_declined():
    assert "TF32" in registry.declines("igemm_planar", replace(planar((1, 8, 4, 4), (8, 8, 1, 1)), tf32=False), H100)
