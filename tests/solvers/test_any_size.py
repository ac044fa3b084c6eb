"""Configs that take the batch and image size at run time."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_convfind.algorithms import registry
from torch_convfind.algorithms.cuda.any_size import ANY_SIZE
from torch_convfind.core.device import H100
from torch_convfind.core.formulas import traced
from torch_convfind.core.policy import Policy
from torch_convfind.core.problem import DIRECTIONS
from torch_convfind.core.symbols import pinned
from torch_convfind.dispatch.estimating import guesses
from torch_convfind.search.entrants import entrants

from ..harness import assert_compiles_cleanly, half_problem, planned_for, seeded, verify

NCHW, FUSED = {"channels_last": False}, ("bias", "residual", "silu", "statistics")
# The solver, input channels, weight and options
LAYERS = {
    "conv1d": ("depthwise_planes", 6, (6, 1, 15), {"padding": 7, **NCHW}),
    "planes": ("depthwise_planes", 5, (10, 1, 3, 3), {"padding": 1, "stride": 2, **NCHW}),
    "planes_fp32": ("depthwise_planes", 3, (3, 1, 5, 3), {"padding": 4, "dilation": 2, "dtype": torch.float32, **NCHW}),
    "large_filter": ("depthwise_planes", 4, (4, 1, 9, 9), {"padding": 4}),
    "conv1d_nhwc": ("depthwise_rows", 24, (24, 1, 7), {"padding": 3}),
    "rows": ("depthwise_rows", 40, (40, 1, 3, 3), {"padding": 1, "stride": 2}),
    "stem": ("thin", 3, (16, 3, 3, 3), {"padding": 1}),
    "waveform": ("thin", 32, (1, 32, 7), {"padding": 3}),
    "grouped": ("grouped", 32, (32, 8, 3, 3), {"padding": 1, "stride": 2}),
}
EACH_DIRECTION = pytest.mark.parametrize("direction", DIRECTIONS)


def layer(name, direction, sizes, fused=False):
    _, channels, weight, options = LAYERS[name]
    input = (sizes[0], channels, *sizes[1 : len(weight) - 1])
    epilogue = FUSED * (fused and direction == "fwd")
    return half_problem(input, weight, groups=channels // weight[1], direction=direction, epilogue=epilogue, **options)


def general(solver, problem, device=H100):
    return [one for one in registry.candidates(solver, problem, device) if ANY_SIZE in one.config]


def formula(candidate, problem_at, sizes):
    def plan(symbols):
        solver, problem = candidate.solver, problem_at(symbols)
        assert not solver.declines(problem, H100)
        assert candidate.config in solver.configs(problem, H100)
        made = solver.plan(problem, H100, candidate.config)
        pinned([launch.kernel for launch in made.launches])
        return made

    return traced(plan, sizes)


@EACH_DIRECTION
@pytest.mark.parametrize("name", LAYERS)
def test_one_trace_plans_every_size_with_the_same_kernels(name, direction):
    def problem_at(sizes):
        return layer(name, direction, sizes, fused=True)

    candidates = general(LAYERS[name][0], problem_at((3, 401, 333)))
    assert candidates
    for candidate in candidates:
        plan_at = formula(candidate, problem_at, (3, 401, 333))
        for sizes in [(2, 512, 64), (7, 350, 1001), (64, 1237, 23)]:
            plan = plan_at(*sizes)
            assert plan == candidate.solver.plan(problem_at(sizes), H100, candidate.config)
            assert [launch.kernel for launch in plan.launches] == [launch.kernel for launch in candidate.plan.launches]


@pytest.mark.parametrize(
    ("solver", "taps", "options"),
    [("halo_sm90", 3, {}), ("sweep_sm90", 3, {}), ("planar_sm90", 1, NCHW), ("igemm_planar", 1, NCHW)],
)
def test_dense_solvers_serve_a_wide_class_from_one_trace(solver, taps, options):
    def problem_at(sizes):
        return half_problem((sizes[0], 32, *sizes[1:]), (32, 32, taps, taps), padding=taps // 2, **options)

    candidate = next(registry.candidates(solver, problem_at((16, 40, 56)), H100))
    plan_at = formula(candidate, problem_at, (16, 40, 56))
    for sizes in itertools.product((8, 32), (24, 99, 300), (40, 200)):
        assert plan_at(*sizes) == candidate.solver.plan(problem_at(sizes), H100, candidate.config)


@EACH_DIRECTION
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.halved
def test_is_right_from_one_pixel_to_several_tiles(name, direction):
    solver, _, weight, _ = LAYERS[name]
    sizes = [(3, 1123), (1, 2)] if len(weight) == 3 else [(2, 35, 69), (1, 2, 3), (3, 2, 1)]
    config = general(solver, layer(name, direction, sizes[0], fused=True), planned_for())[0].config
    for size in sizes:
        verify(solver, layer(name, direction, size, fused=True), config)


@seeded(2, 60)
@given(
    name=st.sampled_from(list(LAYERS)),
    direction=st.sampled_from(DIRECTIONS),
    sizes=st.tuples(st.integers(1, 4), st.integers(2, 70), st.integers(2, 70)),
    pick=st.integers(0, 3),
)
def test_any_of_them_is_right_at_a_random_size(name, direction, sizes, pick):
    sizes = sizes if len(LAYERS[name][2]) == 4 else (sizes[0], math.prod(sizes[1:]))
    candidates = general(LAYERS[name][0], problem := layer(name, direction, sizes), planned_for())
    verify(LAYERS[name][0], problem, candidates[pick % len(candidates)].config)


@pytest.mark.parametrize("direction", ["fwd", "bwd_weights"])
@pytest.mark.parametrize("name", ["conv1d", "planes"])
def test_compiles_without_spills(name, direction):
    solver, problem = LAYERS[name][0], layer(name, direction, (4, 90, 70))
    place = [ANY_SIZE in one.config for one in registry.candidates(solver, problem, H100)].index(True)
    assert_compiles_cleanly(solver, problem, pick=slice(place, place + 1))


def test_tuning_times_one_and_a_guess_is_followed_by_one():
    problem = half_problem((8, 384, 3000), (384, 1, 7), groups=384, **NCHW)
    timed = entrants(problem, H100, Policy(), ["depthwise_planes"])[0]
    assert [ANY_SIZE in one.config for one in timed] == [False] * (len(timed) - 1) + [True]
    assert [ANY_SIZE in one.config for one in guesses(problem, H100, Policy())][:2] == [False, True]
