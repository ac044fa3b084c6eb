"""Normalisation in a convolution's prologue: in the Hopper kernels, and as a pass before any other."""

from dataclasses import replace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from torch_convfind.algorithms import registry
from torch_convfind.core.device import H100
from torch_convfind.core.epilogue import MASK, RELU, SCALE_SHIFT, Op
from torch_convfind.core.plan import Call, Plan
from torch_convfind.records.description import describe_problem, parse_problem
from torch_convfind.search.check import Trial, WrongResult

from ..harness import EPILOGUES, HALVES, HAS_GPU, assert_compiles_cleanly, half_problem, load, seeded, verify
from .test_relay import BATCH, in_kernel

INNER, CLAMPED, LINEAR = ("scale_shift", "relu"), ("scale_shift", Op("clamp", (0.0, 1.0))), ("scale_shift",)


def with_statistics(input, weight, prologue, **options):
    return half_problem(input, weight, prologue=prologue, epilogue=["statistics"], **options)


@pytest.mark.parametrize("solver", ["igemm_sm90", "halo_sm90"])
@seeded(3, 20)
@given(data=st.data())
def test_any_shape(solver, data):
    def up_to(emulated, on_gpu):
        return data.draw(st.integers(1, on_gpu if HAS_GPU else emulated))

    is_halo = solver == "halo_sm90"
    c, k, dilation = 8 * (up_to(8, 8) if is_halo else up_to(12, 40)), 8 * up_to(10, 40), up_to(2, 2)
    taps = data.draw(st.sampled_from([(3, 3), (1, 3), (5, 1)])) if is_halo else (1, 1)
    problem = half_problem(
        (up_to(2, 3), c, up_to(10, 60), up_to(10, 60)),
        (k, c, *taps),
        padding=[size // 2 * dilation for size in taps],
        dilation=dilation,
        dtype=data.draw(st.sampled_from(HALVES)),
        prologue=data.draw(st.sampled_from([INNER, CLAMPED, LINEAR])),
        epilogue=data.draw(st.sampled_from([(), *EPILOGUES])),
    )
    assume(offered := in_kernel(solver, problem))
    verify(solver, problem, data.draw(st.sampled_from(offered)).config)


@pytest.mark.parametrize(
    ("solver", "c", "taps", "prologue", "config"),
    [
        ("igemm_sm90", 136, 1, INNER, {"tile_m": 128, "tile_n": 64, "pingpong": 1, "resident": 0}),
        ("igemm_sm90", 72, 1, CLAMPED, {"tile_m": 192, "tile_n": 64, "resident": 1}),
        ("halo_sm90", 24, 3, INNER, {"rows": 8}),
    ],
)
def test_over_many_tiles(solver, c, taps, prologue, config):
    problem = with_statistics((BATCH, c, 13, 11), (72, c, taps, taps), prologue, padding=taps // 2)
    verify(solver, problem, {"relay": 1} if HAS_GPU else {"relay": 1, **config})


@pytest.mark.parametrize("prologue", [INNER, LINEAR], ids=str)
def test_a_pass_goes_before_any_other_solver(prologue):
    problem = with_statistics((2, 24, 7, 5), (10, 24, 3, 3), prologue, stride=2)
    assert not in_kernel("igemm_sm90", problem)
    verify("direct", problem)
    verify("aten", problem)


def test_the_check_sees_one_wrong_value_in_x():
    def spoil(tensors):
        tensors["x"][-1, -1, -1, -1] += 1

    problem = with_statistics((2, 24, 7, 5), (24, 24, 1, 1), INNER)
    plan = next(registry.candidates("aten", problem, H100)).plan + Plan((Call(spoil),))
    executable, where = load(plan, problem.inputs, problem.outputs)
    with pytest.raises(WrongResult, match="prologue made a wrong x"):
        Trial(problem, where, exact=False).check(executable)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"device": "cpu"}, "on a GPU"),
        ({"direction": "bwd_data"}, "goes with a forward"),
        ({"prologue": (RELU,)}, "a prologue is scale_shift"),
        ({"prologue": (SCALE_SHIFT, Op("gelu"))}, "a prologue is scale_shift"),
        ({"prologue": (SCALE_SHIFT, MASK)}, "a prologue is scale_shift"),
        ({"epilogue": (SCALE_SHIFT,)}, "belongs in the prologue"),
    ],
)
def test_other_uses_are_refused(change, cause):
    with pytest.raises(ValueError, match=cause):
        replace(with_statistics((2, 8, 5, 5), (8, 8, 1, 1), INNER), **change)


def test_a_record_names_it():
    problem = with_statistics((2, 8, 5, 5), (8, 8, 1, 1), INNER)
    assert parse_problem(describe_problem(problem)) == problem
    assert str(problem).endswith("scale_shift> relu> +statistics")


@pytest.mark.parametrize(
    ("solver", "problem"),
    [
        ("igemm_sm90", with_statistics((128, 1024, 14, 14), (256, 1024, 1, 1), INNER)),
        ("halo_sm90", with_statistics((128, 64, 56, 56), (64, 64, 3, 3), INNER, padding=1)),
    ],
    ids=str,
)
def test_compiles_without_spills(solver, problem):
    assert_compiles_cleanly(solver, problem, pick=slice(0, 6, 2))
