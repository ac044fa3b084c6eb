from dataclasses import replace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from torch_convfind.algorithms import registry
from torch_convfind.algorithms.cuda.thin import Thin
from torch_convfind.algorithms.cuda.thin_gather import Gather
from torch_convfind.algorithms.cuda.thin_tiling import tilings
from torch_convfind.core.device import H100
from torch_convfind.core.problem import DIRECTIONS

from ..harness import (
    EPILOGUES,
    HALVES,
    HAS_GPU,
    applies,
    assert_compiles_cleanly,
    geometries,
    half_problem,
    seeded,
    verify,
)

EACH_DIRECTION = pytest.mark.parametrize("direction", DIRECTIONS)
# Input, weight, stride and padding. Each stands for a path through the kernels.
LAYERS = {
    "stem": ((2, 3, 21, 37), (24, 3, 7, 7), 2, 3),
    "patches": ((2, 3, 16, 24), (40, 3, 4, 4), 4, 0),
    "to_rgb_in_passes": ((1, 136, 9, 19), (3, 136, 3, 3), 1, 1),
    "even_filter": ((5, 16, 10, 10), (16, 16, 4, 4), 2, 1),
    "four_byte_pixels": ((2, 18, 7, 20), (18, 18, 3, 3), 1, 1),
    "stride_past_the_filter": ((1, 19, 13, 13), (48, 19, 1, 1), 2, 1),
    "ranges_of_outputs": ((3, 6, 2, 3), (270, 6, 1, 1), 1, 0),
    "packed_groups_with_a_tail": ((2, 76, 7, 7), (76, 4, 3, 3), 1, 1),
    "groups_padded_to_eights": ((2, 78, 6, 9), (90, 26, 3, 3), 1, 1),
    "strided_groups": ((2, 72, 9, 11), (72, 24, 3, 3), 2, 1),
}


def solver_of(problem):
    return "grouped" if problem.geometry.groups > 1 else "thin"


def layer(name, **options):
    input, weight, stride, padding = LAYERS[name]
    return half_problem(input, weight, stride=stride, padding=padding, groups=input[1] // weight[1], **options)


@EACH_DIRECTION
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.halved
def test_layer(name, direction):
    problem = layer(name, direction=direction)
    verify(solver_of(problem), problem, pick=0)


# As LAYERS, and then the images that are copied to channels-last in each direction.
PLANES = {
    "wide_pieces": ((2, 24, 9, 40), (20, 24, 3, 3), 1, 1, ("", "", "")),
    "more_channels_than_in_channels_last": ((1, 64, 5, 8), (56, 64, 3, 3), 1, 1, ("", "", "")),
    "tiles_across": ((1, 8, 5, 136), (5, 8, 3, 5), 1, 2, ("", "", "")),
    "several_images_a_tile": ((5, 64, 6, 6), (64, 16, 3, 3), 1, 1, ("", "", "")),
    "packed_groups_with_a_tail": ((2, 76, 7, 12), (76, 4, 3, 3), 1, 1, ("", "", "")),
    "groups_padded_to_eights": ((2, 78, 6, 10), (90, 26, 3, 3), 1, 1, ("", "", "")),
    "odd_channels": ((2, 19, 6, 12), (7, 19, 2, 3), 1, 0, ("", "", "")),
    "passes": ((1, 136, 9, 16), (3, 136, 3, 3), 1, 1, ("", "y", "")),
    "stem": ((2, 3, 21, 40), (24, 3, 7, 7), 2, 3, ("x", "x", "x")),
    "strided_groups": ((2, 48, 9, 28), (48, 24, 3, 3), 2, 1, ("", "x", "")),
    "odd_output": ((2, 16, 6, 10), (16, 16, 4, 4), 1, 1, ("y", "y", "y")),
}


@EACH_DIRECTION
@pytest.mark.parametrize("name", PLANES)
@pytest.mark.halved
def test_nchw_images_are_used_in_place(name, direction):
    input, weight, stride, padding, copied = PLANES[name]
    options = {"stride": stride, "padding": padding, "groups": input[1] // weight[1], "direction": direction}
    problem = half_problem(input, weight, channels_last=False, **options)
    scratch = next(registry.candidates(solver_of(problem), problem, H100)).plan.scratch
    assert (
        "".join(image for image in "xy" if f"{image}_channels_last" in scratch) == copied[DIRECTIONS.index(direction)]
    )
    verify(solver_of(problem), problem, pick=0)


@pytest.mark.parametrize(("stages", "loaders"), [(3, 0), (2, 2), (3, 4)])
@pytest.mark.parametrize(
    ("c", "direction", "passes"), [(3, "fwd", 1), (3, "bwd_weights", 1), (64, "fwd", 2), (8, "bwd_weights", 1)]
)
def test_the_ring_goes_round(c, direction, passes, stages, loaders, monkeypatch):
    problem = half_problem((700 if HAS_GPU else 4, c, 16, 16), (8, c, 3, 3), padding=1, direction=direction)
    wanted = {"rows": 1, "teams": 4, "strips": 1, "passes": passes}
    first = next(tiling for tiling in tilings(Gather.of(problem), H100) if wanted.items() <= tiling.config.items())
    config = first.config | {"stages": stages, "loaders": loaders}
    monkeypatch.setattr(Thin, "configs", lambda *_: [config])
    verify("thin", problem)


@pytest.mark.parametrize(("stages", "loaders"), [(3, 0), (2, 8)])
@pytest.mark.parametrize(("direction", "epilogue"), [("fwd", ("bias", "statistics")), ("bwd_weights", ())])
def test_the_ring_goes_round_on_planes(direction, epilogue, stages, loaders, monkeypatch):
    options = {"padding": 1, "direction": direction, "epilogue": epilogue, "channels_last": False}
    problem = half_problem((700 if HAS_GPU else 4, 8, 16, 16), (8, 8, 3, 3), **options)
    wanted = {"rows": 1, "teams": 4, "strips": 1}
    first = next(tiling for tiling in tilings(Gather.of(problem), H100) if wanted.items() <= tiling.config.items())
    monkeypatch.setattr(Thin, "configs", lambda *_: [first.config | {"stages": stages, "loaders": loaders}])
    assert not {"x_channels_last", "y_channels_last"} & {*next(registry.candidates("thin", problem, H100)).plan.scratch}
    verify("thin", problem)


@st.composite
def problems(draw, direction, grouped, channels_last):
    image, taps, options = draw(geometries(taps=4, dilation=2, image=14))
    if not channels_last:  # rows of odd length would only be copied
        image, options["channels_last"] = (image[0], image[1] + image[1] % 2), False
    if grouped:
        groups, widths = draw(st.integers(2, 9)), st.sampled_from([2, 3, 4, 6, 8, 12, 16, 24, 26, 36])
        c, k = draw(widths), draw(widths)
    else:
        groups, (c, k) = 1, draw(st.permutations([draw(st.integers(1, 20)), draw(st.integers(1, 70))]))
    options |= {"groups": groups, "direction": direction, "dtype": draw(st.sampled_from(HALVES))}
    if direction != "bwd_weights":
        options["epilogue"] = draw(st.sampled_from([(), *EPILOGUES]))
    return half_problem((draw(st.integers(1, 3)), c * groups, *image), (k * groups, c, *taps), **options)


@EACH_DIRECTION
@pytest.mark.parametrize("solver", ["thin", "grouped"])
@pytest.mark.parametrize("channels_last", [False, True], ids=["nchw", "nhwc"])
@seeded(2, 10)
@given(data=st.data())
def test_any_geometry_config_and_epilogue(solver, direction, channels_last, data):
    problem = data.draw(problems(direction, solver == "grouped", channels_last))
    assume(applies(solver, problem))
    verify(solver, problem, pick=data.draw(st.integers(0, 47)))


@pytest.mark.parametrize("name", ["stem", "packed_groups_with_a_tail"])
def test_statistics_come_from_the_kernel(name):
    problem = layer(name, epilogue=("bias", "statistics"))
    first = next(registry.candidates(solver_of(problem), problem, H100))
    assert [launch.kernel.template for launch in first.plan.launches] == ["Thin", "FinishStatistics"]
    verify(solver_of(problem), problem, pick=1)


@pytest.mark.parametrize(("direction", "arch"), [("fwd", 80), ("bwd_data", 90), ("bwd_weights", 120)])
@pytest.mark.parametrize(("c", "k", "taps", "groups"), [(3, 64, 7, 1), (256, 256, 3, 32)])
@pytest.mark.parametrize("channels_last", [False, True], ids=["nchw", "nhwc"])
def test_compiles_within_the_least_shared_memory(c, k, taps, groups, direction, arch, channels_last):
    options = {
        "stride": 2,
        "padding": taps // 2,
        "groups": groups,
        "direction": direction,
        "channels_last": channels_last,
    }
    problem = half_problem((64, c, 112, 112), (k, c // groups, taps, taps), **options)
    assert_compiles_cleanly(solver_of(problem), problem, replace(H100, arch=arch, shared_bytes=99 << 10))


def test_the_batch_size_reaches_no_kernel():
    small, large = (half_problem((n, 3, 64, 64), (32, 3, 3, 3), stride=2) for n in (5, 96))
    first = next(registry.candidates("thin", small, H100))
    assert replace(first, problem=large).sources == first.sources
