from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from torch_convfind.algorithms import registry
from torch_convfind.core.device import H100
from torch_convfind.core.problem import DIRECTIONS, Problem

from ..harness import EPILOGUES, HALVES, applies, geometries, seeded, verify

ROWS, PLANES, TOEPLITZ = SOLVERS = ("depthwise_rows", "depthwise_planes", "depthwise_toeplitz")
EACH_DIRECTION = pytest.mark.parametrize("direction", DIRECTIONS)
EACH_LAYOUT = pytest.mark.parametrize("channels_last", [False, True], ids=["nchw", "nhwc"])
DTYPES = st.sampled_from([*HALVES, torch.float32])
PICKS = st.integers(0, 47)


def depthwise(input, taps, multiplier=1, aligned=True, **options):
    weight = (input[1] * multiplier, 1, *taps)
    options = {"device": "cuda", "dtype": torch.bfloat16, "groups": input[1], **options}
    return replace(Problem.create(input, weight, **options), aligned=aligned)


def runs_alone(solver, problem, device=H100):
    """Whether the solver takes the problem with no copy of an operand and no separate pass for the epilogue."""
    candidate = next(registry.candidates(solver, problem, device), None)
    own = (solver, "sum_partials", "finish_statistics")
    return candidate is not None and all(launch.kernel.name.startswith(own) for launch in candidate.plan.launches)


@st.composite
def problems(
    draw,
    direction,
    geometry,
    channels,
    multipliers=(1, 1, 1, 2, 3),
    alignments=(True, True, True, False),
    dtypes=DTYPES,
    **options,
):
    image, taps, keywords = draw(geometry)
    input = (draw(st.integers(1, 5)), draw(st.sampled_from(channels)), *image)
    epilogue = draw(st.sampled_from([(), *EPILOGUES])) if direction != "bwd_weights" else ()
    keywords |= {"direction": direction, "dtype": draw(dtypes), "epilogue": epilogue, **options}
    return depthwise(input, taps, draw(st.sampled_from(multipliers)), draw(st.sampled_from(alignments)), **keywords)


def verify_alone(solver, problem, pick):
    assume(applies(solver, problem) and runs_alone(solver, problem))
    verify(solver, problem, pick)


@EACH_DIRECTION
@pytest.mark.parametrize(
    "limits", [{"stride": 2, "dilation": 1}, {"stride": 1, "dilation": 4}], ids=["strided", "dilated"]
)
@seeded(3, 6)
@given(data=st.data(), pick=PICKS)
def test_rows(direction, limits, data, pick):
    geometry = geometries(taps=7, image=20, **limits)
    verify_alone(ROWS, data.draw(problems(direction, geometry, (8, 3, 10, 24, 72, 132), channels_last=True)), pick)


@EACH_DIRECTION
@pytest.mark.parametrize("limits", [{"taps": 5, "image": 40}, {"taps": 15, "dilation": 2}], ids=["small", "large"])
@seeded(3, 6)
@given(data=st.data(), pick=PICKS)
def test_planes(direction, limits, data, pick):
    verify_alone(PLANES, data.draw(problems(direction, geometries(**limits), (2, 3, 8, 21))), pick)


@EACH_DIRECTION
@seeded(2, 4)
@given(data=st.data(), pick=PICKS)
def test_planes_takes_the_rest_of_channels_last(direction, data, pick):
    verify_alone(PLANES, data.draw(problems(direction, geometries(taps=9), (2, 5, 24), channels_last=True)), pick)


@EACH_DIRECTION
@EACH_LAYOUT
@seeded(2, 5)
@given(data=st.data(), pick=PICKS)
def test_toeplitz(direction, channels_last, data, pick):
    geometry = geometries(taps=17, stride=1, dilation=1, image=24).filter(lambda g: g[1][0] * g[1][1] >= 25)
    options = {"channels": (8, 24), "alignments": (True,)} if channels_last else {"channels": (2, 5)}
    drawn = problems(
        direction, geometry, multipliers=(1,), dtypes=st.sampled_from(HALVES), channels_last=channels_last, **options
    )
    verify_alone(TOEPLITZ, data.draw(drawn), pick)
