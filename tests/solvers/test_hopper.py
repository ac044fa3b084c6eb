"""igemm_sm90 and halo_sm90."""

import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from torch_convfind.algorithms import registry
from torch_convfind.algorithms.cuda.weights_sm90 import WeightTiles
from torch_convfind.core.device import H100, Device
from torch_convfind.core.epilogue import Op, sample_sums
from torch_convfind.core.problem import DIRECTIONS

from ..harness import (
    EPILOGUES,
    HALVES,
    HAS_GPU,
    applies,
    assert_compiles_cleanly,
    geometries,
    half_problem,
    load,
    planned_for,
    seeded,
    verify,
)

EACH_DIRECTION = pytest.mark.parametrize("direction", DIRECTIONS)
TF32 = {"dtype": torch.float32, "tf32": True}
CHANNELS = st.integers(1, 40 if HAS_GPU else 10).map(lambda eighths: 8 * eighths)


@EACH_DIRECTION
@seeded(4, 25)
@given(data=st.data())
def test_igemm_on_any_shape(direction, data):
    image, taps, options = data.draw(geometries(taps=4 if HAS_GPU else 2, image=40 if HAS_GPU else 9))
    n, c, k = data.draw(st.integers(1, 3)), data.draw(CHANNELS), data.draw(CHANNELS)
    dtype = data.draw(st.sampled_from(HALVES))
    epilogue = () if direction == "bwd_weights" else data.draw(st.sampled_from([(), *EPILOGUES]))
    problem = half_problem(
        (n, c, *image), (k, c, *taps), direction=direction, dtype=dtype, epilogue=epilogue, **options
    )
    assume(applies("igemm_sm90", problem))
    verify("igemm_sm90", problem, data.draw(st.integers(0, 99)))


@EACH_DIRECTION
@seeded(2, 12)
@given(data=st.data())
def test_halo_on_any_shape(direction, data):
    image, taps, options = data.draw(geometries(taps=3, stride=1, image=60 if HAS_GPU else 8))
    n, c, k = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 8)) * 8, data.draw(CHANNELS)
    dtype, epilogue = data.draw(st.sampled_from(HALVES)), data.draw(st.sampled_from([(), *EPILOGUES]))
    if direction == "bwd_data":
        c, k = k, c
    if direction == "bwd_weights":
        image, taps, epilogue = [size + 6 for size in image], (3, 3), ()
    problem = half_problem(
        (n, c, *image), (k, c, *taps), direction=direction, dtype=dtype, epilogue=epilogue, **options
    )
    assume(applies("halo_sm90", problem))
    verify("halo_sm90", problem, data.draw(st.integers(0, 99)))


@pytest.mark.parametrize("direction", DIRECTIONS[:2])
@seeded(3, 25)
@given(data=st.data())
def test_tf32_on_any_shape(direction, data):
    image, taps, options = data.draw(geometries(taps=4 if HAS_GPU else 2, image=40 if HAS_GPU else 9))
    n, c, k = data.draw(st.integers(1, 3)), data.draw(CHANNELS) - 4, data.draw(CHANNELS) - 4
    options |= {"direction": direction, "epilogue": data.draw(st.sampled_from([(), *EPILOGUES]))}
    problem = half_problem((n, c, *image), (k, c, *taps), **TF32, **options)
    assume(applies("igemm_sm90", problem))
    verify("igemm_sm90", problem, data.draw(st.integers(0, 99)))


@pytest.mark.parametrize("direction", DIRECTIONS[:2])
def test_tf32_operands_are_rounded_and_results_are_not(direction):
    """wgmma itself drops the low bits, which would pull every sum toward zero."""
    problem = half_problem((1, 12, 1, 1), (12, 12, 1, 1), direction=direction, **TF32)
    executable, where = load(
        next(registry.candidates("igemm_sm90", problem, H100)).plan, problem.inputs, problem.outputs
    )
    for values in itertools.permutations((1, 1 + 0.875 * 2**-10)):
        operands = zip(problem.inputs.values(), values, strict=True)
        (result,) = executable.run(
            *(torch.full(view.shape, value, device=where).float() for (view, _), value in operands)
        )
        assert (result == 12 * (1 + 2**-10)).all()


# Enough tiles that persistent blocks loop, with tails in pixels and in both channel counts.
BATCH = 350 if HAS_GPU else 6


@pytest.mark.parametrize(
    ("direction", "config"),
    [
        ("fwd", {"tile_m": 64, "tile_n": 64, "resident": 1}),
        ("fwd", {"tile_m": 192, "tile_n": 64, "resident": 0}),
        ("bwd_data", {"tile_m": 128, "tile_n": 128, "pingpong": 1, "resident": 0}),
        ("bwd_weights", {"tile_m": 64, "tile_n": 64, "stream": 1}),
        ("bwd_weights", {"tile_m": 128, "tile_n": 128, "stream": 0}),
    ],
)
def test_igemm_loops_over_tiles(direction, config):
    verify("igemm_sm90", half_problem((BATCH, 72, 9, 11), (88, 72, 1, 1), direction=direction), config)


@pytest.mark.parametrize("epilogue", [(), ("bias", "residual", "relu")])
@pytest.mark.parametrize(("taps", "padding"), [(1, 0), (3, 1)])
def test_strided_backward_data(taps, padding, epilogue):
    options = {"stride": 2, "padding": padding, "direction": "bwd_data", "epilogue": epilogue}
    problem = half_problem((BATCH, 24, 13, 14), (16, 24, taps, taps), **options)
    verify("igemm_sm90", problem, None if HAS_GPU else {"tile_m": 64, "resident": int(bool(epilogue))})


@pytest.mark.parametrize(("solver", "stride"), [("igemm_sm90", 1), ("igemm_sm90", 2), ("aten", 1)])
def test_a_residual_that_has_only_some_pixels(solver, stride):
    options = {"stride": stride, "direction": "bwd_data", "epilogue": (Op("residual_stride", (2, 3)), "residual")}
    problem = half_problem((2, 24, 7, 8), (16, 24, 2, 2), device="cpu" if solver == "aten" else "cuda", **options)
    verify(solver, problem, None if HAS_GPU else 0)
    assert "stored as the output is" in registry.declines("direct", problem, H100)


@pytest.mark.parametrize(("c", "k"), [(72, 88), (200, 72), (40, 88)])
@pytest.mark.halved
def test_two_blocks_share_their_loads(c, k):
    """Of dy, of x, and of x for want of a second column. The ring goes round more than once."""
    problem = half_problem((BATCH + 1, c, 9, 11), (k, c, 1, 1), direction="bwd_weights")
    verify("igemm_sm90", problem, {"tile_m": 64, "tile_n": 64, "pair": 1})


@pytest.mark.parametrize(("c", "k", "pair"), [(136, 72, {}), (72, 136, {}), (72, 72, {"pair": 1})])
@pytest.mark.halved
def test_split_tiles_meet_their_sums_in_any_order_of_blocks(c, k, pair, monkeypatch):
    monkeypatch.setattr(WeightTiles, "blocks", property(lambda tiles: 2 * tiles.tiles))
    problem = half_problem((2, c, 9, 11), (k, c, 1, 1), direction="bwd_weights")
    verify("igemm_sm90", problem, exactly(problem, {"tile_m": 64, "tile_n": 64} | pair))


def test_turned_tiles_meet_the_sums_of_many_blocks(monkeypatch):
    """With over 64, only half a warp has a total to store."""
    monkeypatch.setattr(WeightTiles, "blocks", property(lambda tiles: 65))
    problem = half_problem((5, 8, 31, 30), (24, 8, 2, 2), direction="bwd_weights", padding=1)
    verify("igemm_sm90", problem, exactly(problem, {"tile_m": 256, "tile_n": 32, "unit": 32}))


@pytest.mark.parametrize(("image", "stride"), [((5, 1), (1, 2)), ((1, 5), (2, 1)), ((1, 1), (2, 3))])
def test_backward_data_to_a_single_row_or_column_has_one_phase_whatever_its_stride(image, stride):
    options = {"stride": stride, "padding": 4, "dilation": 2, "direction": "bwd_data"}
    problem = half_problem((2, 16, *image), (8, 16, 3, 3), **options)
    configs = [one.config for one in registry.candidates("igemm_sm90", problem, planned_for())]
    verify("igemm_sm90", problem, max(configs, key=lambda config: "reuse" in config))


def test_backward_data_takes_a_stride_that_tma_could_not():
    verify("igemm_sm90", half_problem((2, 8, 9), (8, 16, 33), stride=15, transposed=True), 0)


@pytest.mark.parametrize("epilogue", EPILOGUES[2:4], ids=["residual", "statistics"])
@pytest.mark.parametrize(
    ("solver", "config"), [("igemm_sm90", {"tile_m": 64, "tile_n": 64, "resident": 0}), ("halo_sm90", {"rows": 8})]
)
def test_epilogue_over_many_tiles(solver, config, epilogue):
    verify(solver, half_problem((BATCH // 2, 16, 11, 10), (72, 16, 1, 2), epilogue=epilogue), config)


@pytest.mark.parametrize(
    ("direction", "stride", "epilogue"), [("fwd", 1, EPILOGUES[3]), ("bwd_data", 1, EPILOGUES[4]), ("bwd_data", 2, ())]
)
def test_tf32_over_many_tiles(direction, stride, epilogue):
    problem = half_problem(
        (BATCH, 68, 9, 11), (44, 68, 1, 1), stride=stride, direction=direction, epilogue=epilogue, **TF32
    )
    verify("igemm_sm90", problem, None if HAS_GPU else {"tile_m": 64, "tile_n": 64, "resident": 0})


@pytest.mark.parametrize(
    ("direction", "options"),
    [("fwd", {"epilogue": EPILOGUES[2]}), ("bwd_data", {}), ("bwd_data", TF32 | {"epilogue": EPILOGUES[4]})],
)
def test_a_small_batch_splits_its_sum(direction, options):
    c, k = (136, 56) if direction == "fwd" else (56, 136)
    problem = half_problem((1, c, 7, 7), (k, c, 3, 3), padding=1, direction=direction, **options)
    verify("igemm_sm90", problem, {"split": 1})


@EACH_DIRECTION
def test_transposed_1d_and_nchw_arrive_through_adapters(direction):
    options = {"transposed": True, "stride": 2, "output_padding": 1, "channels_last": False, "direction": direction}
    verify("igemm_sm90", half_problem((2, 16, 21), (16, 24, 3), **options), 0)


@pytest.mark.parametrize(
    ("direction", "taps", "stride", "epilogue"),
    [
        ("fwd", 3, 1, EPILOGUES[2]),
        ("fwd", 1, 1, EPILOGUES[1]),
        ("bwd_data", 1, 2, ()),
        ("bwd_data", 3, 2, EPILOGUES[4]),
        ("bwd_weights", 3, 1, ()),
    ],
)
def test_slices_are_read_and_written_where_they_lie(direction, taps, stride, epilogue):
    options = {"padding": taps // 2, "stride": stride, "direction": direction, "epilogue": epilogue}
    problem = half_problem((2, 16, 7, 6), (24, 16, taps, taps), **options)
    problem = replace(problem, x=problem.x.pitched(48), y=problem.y.pitched(56))
    for candidate in registry.candidates("igemm_sm90", problem, H100):
        assert not any(launch.kernel.header == "passes/transpose.cuh" for launch in candidate.plan.launches)
    verify("igemm_sm90", problem, None if HAS_GPU else 0)


def exactly(problem, config):
    """The place of the one config that has these entries and no other option."""
    offered = [candidate.config for candidate in registry.candidates("igemm_sm90", problem, planned_for())]
    return [{name: value for name, value in each.items() if value} for each in offered].index(config)


@pytest.mark.parametrize(
    ("direction", "c", "k", "options", "config"),
    [
        ("fwd", 96, 96, {"epilogue": EPILOGUES[2]}, {"tile_m": 128, "tile_n": 96, "pingpong": 1}),
        ("fwd", 40, 184, {"epilogue": EPILOGUES[3]}, {"tile_m": 256, "tile_n": 96, "reuse": 1, "narrow": 1}),
        ("fwd", 104, 32, {"padding": 3, "dilation": 2}, {"tile_m": 256, "tile_n": 32, "pingpong": 1, "reuse": 1}),
        ("bwd_data", 160, 32, {"padding": 0}, {"tile_m": 128, "tile_n": 160, "reuse": 1, "narrow": 1}),
        ("bwd_data", 96, 16, {"epilogue": ["gate"]}, {"tile_m": 256, "tile_n": 96, "narrow": 1, "relay": 1}),
        ("bwd_weights", 280, 96, {}, {"tile_m": 384, "tile_n": 96, "unit": 32, "reuse": 1}),
        ("bwd_weights", 64, 128, {"dilation": 2}, {"tile_m": 192, "tile_n": 128, "unit": 64, "reuse": 1}),
        ("bwd_weights", 32, 64, {"stride": 2}, {"tile_m": 256, "tile_n": 64, "unit": 32}),
    ],
)
def test_tiles_in_multiples_of_32_and_reused_lines(direction, c, k, options, config):
    options = {"padding": 1, "direction": direction, **options}
    problem = half_problem((BATCH // 3, c, 8, 17), (k, c, 2, 3), **options)
    verify("igemm_sm90", problem, exactly(problem, config | ({} if direction == "bwd_weights" else {"consumers": 2})))


@pytest.mark.parametrize(
    ("direction", "image", "stride", "epilogue", "config"),
    [
        ("fwd", (8, 10), 1, ("bias", "residual", "sample_statistics"), {"tile_m": 64, "tile_n": 64}),
        ("fwd", (3, 5, 9), 1, ("sample_statistics",), {"tile_m": 128, "tile_n": 96, "reuse": 1, "narrow": 1}),
        ("bwd_data", (7, 11), 1, ("residual", sample_sums(Op("silu"))), {"tile_m": 64, "tile_n": 64}),
        ("bwd_data", (3, 6, 5), 2, (sample_sums(Op("leaky_relu", (0.1,))),), {"tile_m": 128, "tile_n": 96}),
    ],
)
def test_sums_of_each_sample(direction, image, stride, epilogue, config):
    c, k = (16, 88) if direction == "fwd" else (88, 16)
    options = {"padding": 1, "stride": stride, "direction": direction, "epilogue": epilogue}
    problem = half_problem((3, c, *image), (k, c, *[3] * len(image)), **options)
    verify("igemm_sm90", problem, exactly(problem, config | {"consumers": 2, "pingpong": 1, "relay": 1}))


@pytest.mark.gpu
@EACH_DIRECTION
@pytest.mark.parametrize(("solver", "channels"), [("igemm_sm90", 264), ("halo_sm90", 64)])
def test_every_config(solver, channels, direction):
    verify(solver, half_problem((40, channels, 29, 31), (channels, channels, 3, 3), padding=1, direction=direction))


@pytest.mark.parametrize(
    ("solver", "problem", "count"),
    [
        ("igemm_sm90", half_problem((128, 256, 14, 14), (256, 256, 3, 3), padding=1), 8),
        ("igemm_sm90", half_problem((128, 256, 14, 14), (1024, 256, 1, 1), epilogue=EPILOGUES[1]), 6),
        ("igemm_sm90", half_problem((128, 256, 14, 14), (1024, 256, 1, 1), epilogue=EPILOGUES[2]), 6),
        ("igemm_sm90", half_problem((128, 256, 14, 14), (512, 256, 1, 1), stride=2, direction="bwd_data"), 6),
        (
            "igemm_sm90",
            half_problem((128, 256, 14, 14), (256, 256, 3, 3), direction="bwd_weights", dtype=torch.half),
            6,
        ),
        ("igemm_sm90", half_problem((128, 256, 14, 14), (1024, 256, 1, 1), epilogue=EPILOGUES[1], **TF32), 3),
        ("igemm_sm90", half_problem((128, 256, 14, 14), (256, 256, 3, 3), direction="bwd_data", **TF32), 3),
        *[("igemm_sm90", half_problem((1, 96, 6, 480, 832), (96, 96, 3, 3, 3), direction=d), 1) for d in DIRECTIONS],
        *[("halo_sm90", half_problem((128, 64, 56, 56), (64, 64, 3, 3), direction=d), 2) for d in DIRECTIONS],
        *[("halo_sm90", half_problem((128, 64, 56, 56), (64, 64, 3, 3), epilogue=e), 1) for e in EPILOGUES[1:3]],
    ],
    ids=str,
)
@pytest.mark.halved
def test_compiles_without_spills(solver, problem, count):
    assert_compiles_cleanly(solver, problem, pick=slice(count))


@pytest.mark.parametrize(
    ("problem", "device", "reason"),
    [
        (half_problem((1, 64, 8, 8), (64, 64, 1, 1)), Device("cuda", "A100", 108, 80, 163 << 10), "Hopper"),
        (half_problem((1, 60, 8, 8), (64, 60, 1, 1)), H100, "divisible by 8"),
        (half_problem((1, 64, 8, 8), (64, 64, 1, 1), dtype=torch.float32, tf32=False), H100, "allow TF32"),
        (half_problem((1, 64, 8, 8), (64, 64, 1, 1), direction="bwd_weights", **TF32), H100, "bf16 and fp16"),
        (half_problem((1, 64, 8, 8), (64, 64, 3, 3), padding=200, dilation=200), H100, "range of TMA"),
        (half_problem((1, 8, 1 << 16, 1 << 15), (8, 8, 1, 1)), H100, "2^30 pixels"),
    ],
)
def test_declines(problem, device, reason):
    assert reason in registry.declines("igemm_sm90", problem, device)
