"""`pixelwise`, `activation_gradient` and `frames`: in `igemm_sm90`, and as passes round any other solver."""

from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import torch_convfind as cf
from torch_convfind.algorithms import registry
from torch_convfind.core.epilogue import Op, Pixelwise, Stream, activation_gradient
from torch_convfind.core.problem import Frames
from torch_convfind.records.description import describe_problem, parse_problem
from torch_convfind.search.samples import samples

from ..harness import (
    HALVES,
    HAS_GPU,
    assert_check_rejects,
    assert_compiles_cleanly,
    geometries,
    half_problem,
    planned_for,
    seeded,
    verify,
)

GELU, SILU = Op("gelu"), Op("silu")
KEPT = (Pixelwise(GELU, tables=("bias",), keeps=True).op,)
UNIT = ("bias", Pixelwise(SILU, "normalize", 1e-12, 9.8, ("gamma",)).op)
LAYER = ("residual", Pixelwise(Op("identity"), "layer_norm", 1e-6, 1, ("bias", "gamma", "beta"), True, True).op)
RMS = ("bias", "residual", Pixelwise(Op("leaky_relu", (0.1,)), "rms_norm", 1e-5).op)
WIDE = (Pixelwise(scale=1.25, tables=("bias", "gamma"), fp32=True, keeps=True, stream=Stream(*[True] * 4)).op,)
SCALED = ("bias", Pixelwise(tables=("gamma",), stream=Stream()).op)
SLOPE = (activation_gradient(GELU, sums=True),)
SLOPES = [(activation_gradient(op, op == SILU),) for op in (SILU, Op("gelu_tanh"), Op("leaky_relu", (0.2,)))]
CACHED, STARTING, REPLICATED = Frames(earlier=2), Frames(zeros=1, earlier=1), Frames(before=2, after=1)
BATCH = 70 if HAS_GPU else 3


def layer(input, weight, epilogue=(), **options):
    direction = "bwd_data" if epilogue in (SLOPE, *SLOPES) else "fwd"
    return half_problem(input, weight, direction=direction, epilogue=epilogue, **options)


def in_one_kernel(problem):
    """The configs that need no pass, but for the one that adds up a bias's gradient."""
    offered = registry.candidates("igemm_sm90", problem, planned_for())
    return [one.config for one in offered if len(one.plan.steps) == 1 + ("grad_beta" in problem.outputs)]


@seeded(1, 24)
@given(data=st.data())
def test_any_shape(data):
    image, taps, options = data.draw(geometries(taps=3 if HAS_GPU else 2, image=40 if HAS_GPU else 9))
    n, c, k = data.draw(st.integers(1, 3)), *(8 * data.draw(st.integers(1, 32 if HAS_GPU else 12)) for _ in "ck")
    epilogue, dtype = (
        data.draw(st.sampled_from([KEPT, UNIT, LAYER, RMS, WIDE, SCALED, SLOPE, *SLOPES])),
        st.sampled_from(HALVES),
    )
    transposed = not any(options["padding"]) and data.draw(st.booleans())
    weight = (c, k, *taps) if transposed else (k, c, *taps)
    problem = layer((n, c, *image), weight, epilogue, dtype=data.draw(dtype), transposed=transposed, **options)
    assume(offered := in_one_kernel(problem))
    verify("igemm_sm90", problem, data.draw(st.sampled_from(offered)))


@pytest.mark.parametrize(
    ("epilogue", "channels"),
    [
        pytest.param(KEPT, 200, id="kept"),
        pytest.param(SLOPE, 200, id="slope"),
        pytest.param(WIDE, 200, id="wide"),
        pytest.param(LAYER, 72, id="layer", marks=pytest.mark.gpu),
        pytest.param(SCALED, 72, id="scaled", marks=pytest.mark.gpu),
    ],
)
def test_over_many_tiles(epilogue, channels):
    c, k = (channels, 24) if epilogue == SLOPE else (24, channels)
    problem = layer((BATCH, c, 13, 11), (k, c, 1, 1), epilogue)
    offered = [one for one in in_one_kernel(problem) if HAS_GPU or (one["tile_m"], one["tile_n"]) == (128, 128)]
    for config in offered[:: 4 if HAS_GPU else len(offered)]:
        verify("igemm_sm90", problem, config)


@pytest.mark.parametrize(
    ("frames", "epilogue", "options"),
    [
        (CACHED, UNIT, {"padding": (0, 1, 1)}),
        (STARTING, ("bias", "statistics"), {"stride": (2, 1, 2)}),
        (REPLICATED, ("residual", "sample_statistics"), {"dilation": (2, 1, 1), "padding": (0, 0, 1)}),
    ],
    ids=["cached", "starting", "replicated"],
)
def test_frames_are_read_where_they_lie(frames, epilogue, options):
    shapes = ((2, 96, 6, 41, 34), (96, 96, 3, 3, 3)) if HAS_GPU else ((2, 8, 6, 5, 9), (24, 8, 3, 1, 3))
    problem = layer(*shapes, epilogue, frames=frames, **options)
    offered = list(registry.candidates("igemm_sm90", problem, planned_for()))
    for candidate in offered[:: 7 if HAS_GPU else len(offered)]:
        assert candidate.plan.launches[0].kernel.constants["JOINS"]
        verify("igemm_sm90", problem, candidate.config)


@pytest.mark.parametrize("epilogue", [KEPT, UNIT, LAYER, WIDE, SLOPE], ids=["kept", "unit", "layer", "wide", "slope"])
def test_a_pass_completes_any_other_solver(epilogue):
    verify("aten", layer((2, 24, 7, 5), (24, 24, 1, 1), epilogue))


@pytest.mark.parametrize("frames", [STARTING, REPLICATED], ids=str)
def test_frames_are_copied_for_any_other_solver(frames):
    problem = layer((1, 8, 5, 3, 4), (8, 8, 3, 1, 1), ("bias",), frames=frames)
    for solver in ("aten", "direct") if HAS_GPU else ("aten",):
        verify(solver, problem)


@pytest.mark.parametrize(
    ("epilogue", "name"),
    [(KEPT, "finished"), (LAYER, "finished"), (UNIT, "y"), (WIDE, "narrow"), (SLOPE, "grad_beta")],
    ids=str,
)
def test_the_check_sees_one_wrong_value(epilogue, name):
    def spoil(tensors):
        values = tensors[name].as_strided((tensors[name].numel(),), (1,))
        values[-1] += 4 if name == "grad_beta" else 0.25

    problem = layer((2, 24, 7, 5), (24, 24, 1, 1), epilogue)
    assert_check_rejects(problem, spoil)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"dtype": torch.float32}, "16-bit"),
        ({"epilogue": (Op("bias"), *SLOPE)}, "no other operation"),
        ({"epilogue": (Pixelwise(GELU).op,)}, "needs a norm or a stream"),
        ({"epilogue": (activation_gradient(Op("tanh"), False),)}, "must number one of"),
        ({"frames": Frames(earlier=1, after=1)}, "either zeros and earlier ones, or copies"),
        ({"frames": Frames(earlier=4)}, "leave none for the image"),
        ({"epilogue": (), "direction": "bwd_data"}, "3-D forward"),
    ],
)
def test_other_uses_are_refused(change, cause):
    with pytest.raises(ValueError, match=cause):
        replace(layer((2, 8, 4, 5, 5), (8, 8, 3, 1, 1), KEPT, frames=CACHED), **change)


@pytest.mark.gpu
@pytest.mark.parametrize("epilogue", [KEPT, UNIT, WIDE, SLOPE], ids=["kept", "unit", "wide", "slope"])
def test_find_accepts_every_way_and_the_winner_serves_other_sizes(fresh, epilogue):
    frames, taps = (CACHED, (3, 3, 3)) if epilogue == UNIT else (None, (1, 1, 1))
    problem = layer((2, 96, 6, 40, 52), (96, 96, *taps), epilogue, frames=frames, dtype=torch.float16)
    with cf.using("aten", "sweep_sm90", "igemm_sm90"):
        results = cf.find(problem)
    assert {result.status for result in results} <= {"timed", "dropped", "declined"}, results
    for sample in samples(next(registry.candidates("igemm_sm90", problem, planned_for()))):
        verify("igemm_sm90", sample.problem, sample.config)


def test_a_record_names_them():
    problem = layer((1, 8, 4, 5, 5), (8, 8, 3, 1, 1), UNIT, frames=STARTING)
    assert parse_problem(describe_problem(problem)) == problem
    assert str(problem).endswith("pad(1),cat(1)> +bias +then(normalize,silu)")
    assert "frames" not in describe_problem(replace(problem, frames=None))


@pytest.mark.parametrize(
    "problem",
    [
        layer((128, 1536, 14, 14), (384, 1536, 1, 1), SLOPE),
        layer((1, 96, 6, 480, 832), (96, 96, 3, 3, 3), UNIT, padding=(0, 1, 1), frames=CACHED),
    ],
    ids=["slope", "video"],
)
def test_compiles_without_spills(problem):
    assert_compiles_cleanly("igemm_sm90", problem)
