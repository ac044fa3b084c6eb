"""FP8 problems: their kernels, the simulation, and the check."""

import os
from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import torch_convfind as cf
from torch_convfind import cli
from torch_convfind.algorithms import registry
from torch_convfind.algorithms.adapters.relayed import for_problem
from torch_convfind.algorithms.cuda import igemm_sm90
from torch_convfind.algorithms.passes.pixelnorm import Border, PixelTail
from torch_convfind.algorithms.passes.quantize import Weight
from torch_convfind.core import fp8
from torch_convfind.core.device import H100
from torch_convfind.core.epilogue import Op, Pixelwise, quantize
from torch_convfind.core.formulas import traced
from torch_convfind.core.plan import Call, Plan
from torch_convfind.core.problem import Operand
from torch_convfind.core.view import View
from torch_convfind.graph.fp8_steps import QuantizeWeights, Quantizing
from torch_convfind.graph.pixel_steps import PixelPass
from torch_convfind.records.description import describe_problem, parse_problem
from torch_convfind.runtime.binding import with_fixed_kernels
from torch_convfind.search.check import WrongResult, seeded_inputs, trials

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

ONLY, BOTH = quantize(keeps=False), quantize(keeps=True)
BATCH = 500 if HAS_GPU else 7  # so that blocks loop
NORMED = Pixelwise(Op("silu"), "normalize", 1e-12, 9.0, ("gamma",)).op
SKIP = "residual_scale", "residual"
needs_fp8 = pytest.mark.skipif(not planned_for().has_fp8, reason="needs a GPU with FP8")


def fp8_problem(input, weight, **options):
    return half_problem(input, weight, fp8=True, **options)


def first(solver, problem, **config):
    offered = registry.candidates(solver, problem, planned_for(problem.device))
    return next(candidate for candidate in offered if config.items() <= candidate.config.items())


def executable_of(candidate):
    problem = candidate.problem
    return load(candidate.plan, problem.inputs, problem.outputs, problem.device)


@needs_fp8
@pytest.mark.skipif(not (HAS_GPU or "EXAMPLES" in os.environ), reason="each shape takes the emulator a second")
@pytest.mark.parametrize("solver", ["igemm_sm90", "igemm_sm80"])
@seeded(1, 40)
@given(data=st.data())
def test_any_shape_and_epilogue(solver, data):
    rank = data.draw(st.integers(1, 3))
    image, taps, options = data.draw(geometries(rank, taps=3, dilation=2, image=24 // rank if HAS_GPU else 4))
    c, k = (16 * data.draw(st.integers(1, 20 if HAS_GPU else 5)) for _ in range(2))
    epilogue = data.draw(st.sampled_from([(), *EPILOGUES]))
    if "statistics" not in epilogue:
        epilogue += data.draw(st.sampled_from([(), (ONLY,), (BOTH,)]))
    options |= {"dtype": data.draw(st.sampled_from(HALVES)), "epilogue": epilogue}
    problem = fp8_problem((data.draw(st.integers(1, 2)), c, *image), (k, c, *taps), **options)
    assume(applies(solver, problem))
    verify(solver, problem, data.draw(st.integers(0, 99)))


@needs_fp8
@pytest.mark.parametrize(
    ("solver", "problem", "config"),
    [
        ("igemm_sm90", fp8_problem((3, 144, 9, 8), (80, 144, 1, 1), epilogue=(*EPILOGUES[2], BOTH)), {"tile_n": 64}),
        ("igemm_sm90", fp8_problem((1, 48, 3, 4, 9), (32, 48, 2, 1, 3), padding=1, epilogue=[ONLY]), {"reuse": 1}),
        (
            "igemm_sm90",
            fp8_problem((2, 32, 4, 5), (32, 24, 4, 4), stride=2, padding=1, transposed=True, epilogue=EPILOGUES[1]),
            {"tile_n": 64},
        ),
        ("igemm_sm90", fp8_problem((BATCH, 16, 9, 8), (80, 16, 1, 1), epilogue=(*SKIP, "relu", ONLY)), {"tile_m": 64}),
        ("igemm_sm90", fp8_problem((3, 16, 9, 8), (80, 16, 1, 1), epilogue=(*SKIP, "relu")), {"tile_n": 64}),
        (
            "igemm_sm90",
            half_problem((BATCH, 16, 9, 8), (144, 16, 1, 2), epilogue=(*EPILOGUES[2], ONLY)),
            {"tile_n": 160, "reuse": 1, "pingpong": 0},
        ),
        ("igemm_sm90", fp8_problem((1, 272, 5, 5), (24, 272, 2, 2), epilogue=EPILOGUES[2]), {"split": 1}),
        ("igemm_sm90", fp8_problem((2, 32, 5, 7), (96, 32, 1, 3), epilogue=("bias", NORMED)), {"tile_n": 96}),
        ("igemm_sm80", fp8_problem((2, 32, 5, 7), (24, 32, 2, 3), channels_last=False), {}),
        ("igemm_sm80", fp8_problem((2, 48, 3, 4, 5), (16, 48, 2, 1, 2), epilogue=(*EPILOGUES[4], ONLY)), {}),
    ],
    ids=str,
)
def test_kernels(solver, problem, config):
    if not applies(solver, problem):
        pytest.skip("needs a Hopper GPU")
    offered = [candidate.config for candidate in registry.candidates(solver, problem, planned_for())]
    verify(solver, problem, None if HAS_GPU else offered.index(first(solver, problem, **config).config))


@pytest.mark.skipif(planned_for().arch != 90, reason="needs a Hopper GPU")
@pytest.mark.parametrize(
    ("activation", "factor", "expected"),
    [("relu", 2.0**-60, 1), ("relu", 2.0**120, 2.0**-20), ("relu", 99, 2.0**-126), ("identity", 1, 2.0**-4)],
)
def test_an_epilogue_shows_inf_and_keeps_it_out_of_the_scale(activation, factor, expected):
    problem = fp8_problem((1, 16, 5, 5), (48, 16, 1, 1), epilogue=("residual", activation, ONLY))
    kernel, where = executable_of(first("igemm_sm90", problem, tile_m=64, relay=1))
    inputs = seeded_inputs(problem, where)
    inputs["w"].copy_(torch.zeros(()))
    inputs["expected_scale"].fill_(expected)
    residual = inputs["residual"].mul_(factor)
    residual[0, 3, 0, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    wanted = fp8.quantized_image(residual.relu() if activation == "relu" else residual, inputs["expected_scale"])
    assert_same_bits(kernel.run(*inputs.values()), wanted)


def test_one_trace_plans_other_sizes():
    def plan(sizes):
        problem = fp8_problem((sizes[0], 128, *sizes[1:]), (128, 128, 3, 3), padding=1, epilogue=["bias", BOTH])
        config = {"tile_m": 128, "tile_n": 128, "consumers": 2, "pingpong": 1}
        solver = for_problem(registry.get_solver("igemm_sm90"), problem)
        return [with_fixed_kernels(solver.plan(problem, H100, config | relay)) for relay in ({"relay": 1}, {})]

    assert traced(plan, (40, 40, 56))(7, 99, 200) == plan((7, 99, 200))


def assert_same_bits(made, wanted):
    torch.testing.assert_close(
        [one.float() for one in made], [one.float() for one in wanted], rtol=0, atol=0, equal_nan=True
    )


@needs_fp8
@pytest.mark.parametrize("has_long_filters", [False, True])
def test_weights_of_any_layout_are_rounded_as_torch_does(has_long_filters):
    """Every E4M3 number is among them, and every tie between two."""
    numbers = torch.arange(127, dtype=torch.uint8).view(fp8.E4M3).float()
    numbers = torch.cat([numbers, (numbers[1:] + numbers[:-1]) / 2]).clamp(max=255)
    values = torch.cat([numbers, -numbers, torch.tensor([torch.inf, torch.nan]), torch.randn(4100) * 9])
    shapes = {
        (2, 48, 3, 4, 4): (0, False),
        (32, 24, 6): (1, False),
        (48, 16, 2, 3): (1, True),
        (9, 64, 2, 4): (0, True),
    }
    shapes = {(1, 160, 3, 3, 3): (0, False)} if has_long_filters else shapes
    listed = [
        Weight(Operand(View.dense(shape, last), torch.float32), axis, 0.5) for shape, (axis, last) in shapes.items()
    ]
    work = QuantizeWeights(tuple(listed))
    executable, where = load(work.plan(planned_for()), work.inputs, work.outputs(planned_for()))
    sources = [values.to(where).as_strided(*weight.source.view) for weight in listed]
    wanted = (fp8.quantized_weight(w, weight.outputs_axis) for w, weight in zip(sources, listed, strict=True))
    assert_same_bits(executable.run(*sources), [one for pair in wanted for one in (*pair, pair[1].new_full((1,), 0.5))])


@needs_fp8
@pytest.mark.parametrize("largest", [1, 1000])
@pytest.mark.parametrize("channels_last", [False, True])
def test_earlier_frames_share_the_scale_of_their_image(largest, channels_last):
    earlier = Operand(View.dense((1, 16, 2, 3, 4), channels_last), torch.half)
    border = Border(((1, 0), (0, 0), (0, 0)), (1, 1, 1))
    tail = PixelTail.copying((1, 16, 3, 3, 4), torch.half, torch.half)
    work = Quantizing(PixelPass(tail, border, earlier), keeps=False)
    plan = work.plan(planned_for())
    assert any("strided" in launch.params for launch in plan.launches) != channels_last  # a layout copy
    executable, where = load(plan, work.inputs, work.outputs(planned_for()))
    x, frames = (
        torch.empty_strided(*view, dtype=torch.half, device=where).normal_() for view in (tail.view, earlier.view)
    )
    given = {"x": x, "earlier": frames.mul_(largest), "expected_scale": torch.full((1,), 2**-4, device=where)}
    whole = torch.cat([torch.zeros_like(x[:, :, :1]), frames, x], 2)
    assert_same_bits(executable.run(*map(given.get, work.inputs)), fp8.quantized_image(whole, given["expected_scale"]))


def errors_from_the_simulation(problem, **config):
    """Of the kernel, and of E4M3 itself, on normal operands."""
    kernel, where = executable_of(first("igemm_sm90", problem, **config))
    inputs = seeded_inputs(problem, where)
    x, w = (torch.randn(view.shape, dtype=torch.float64, device=where) for view in (problem.x, problem.w))
    for name, values in {"x": x, "w": w, "image_scale": 1, "weight_scales": 1}.items():
        inputs[name].copy_(values)
    exact, simulated = torch.conv2d(x, w), torch.conv2d(inputs["x"].double(), inputs["w"].double())
    return [
        float(error.norm() / exact.norm()) for error in (kernel.run(*inputs.values())[0] - simulated, exact - simulated)
    ]


@pytest.mark.skipif(planned_for().arch != 90, reason="needs a Hopper GPU")
def test_the_longest_sums_stay_close_to_the_simulation():
    """One that the tensor cores keep to its end, and one that they hand over in parts."""
    for channels, most in ((igemm_sm90._MOST_FP8_TERMS, 0.2), (igemm_sm90._MOST_FP8_TERMS + 128, 0.1)):
        problem = fp8_problem((1, channels, 4, 4), (16, channels, 1, 1))
        own, rounding = errors_from_the_simulation(problem, tile_m=128, tile_n=32)
        assert own < most * rounding


@pytest.mark.parametrize(
    "epilogue", [("bias", "residual", "silu", ONLY), (*SKIP, "relu", BOTH), ("statistics",)], ids=str
)
@pytest.mark.parametrize("transposed", [False, True])
def test_stock_simulates(device, transposed, epilogue):
    options = {"stride": 2, "transposed": transposed, "epilogue": epilogue, "device": device}
    verify("aten", fp8_problem((2, 16, 5, 6), (16, 16, 3, 2), dtype=torch.float32, **options))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tensors: tensors["scale"].mul_(2), "not"),
        (lambda tensors: tensors["scale"].mul_(1.01), "does not fit"),
        (lambda tensors: tensors["y"].view(torch.uint8)[0, 0].bitwise_xor_(2), "not"),
    ],
)
def test_the_check_sees_a_wrong_scale_or_value(spoil, message):
    problem = fp8_problem((1, 16, 4, 4), (16, 16, 3, 3), epilogue=[ONLY], device="cpu", dtype=torch.float32)
    executable, where = load(first("aten", problem).plan + Plan((Call(spoil),)), problem.inputs, problem.outputs, "cpu")
    with pytest.raises(WrongResult, match=message):
        for trial in trials(problem, where):
            trial.check(executable)


def test_nothing_is_clipped_and_inf_shows():
    expected = torch.tensor([fp8.expected_scale(3.0)])
    for peak in (1e-30, 1e-3, 3.0, 20.0, 1e3, 1e38):
        image = torch.tensor([peak, -peak / 3, 0, torch.inf, -torch.inf, torch.nan])
        values, scale = fp8.quantized_image(image, expected)
        assert (scale == expected) == (peak in (3.0, 20.0))
        widened = fp8.widened(values, scale, torch.float32)
        torch.testing.assert_close(widened[:3], image[:3], rtol=2**-4, atol=0)
        assert widened[3:].isnan().all()


def test_a_record_is_kept_apart_from_the_16_bit_one(fresh):
    problem = fp8_problem((1, 16, 4, 4), (16, 32, 2, 2), transposed=True, epilogue=["bias", BOTH], device="cpu")
    assert parse_problem(describe_problem(problem)) == problem
    assert "fp8" not in describe_problem(replace(problem, fp8=False))
    best, *others = cf.find(problem)
    assert (best.solver, best.status) == ("aten", "timed")
    assert {other.reason for other in others if not other.solver.startswith("igemm_sm")} == {"it takes no FP8 operands"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": 2}, "no groups"),
        ({"direction": "bwd_weights"}, "backward-weights"),
        ({"dtype": torch.float64}, "float64"),
    ],
)
def test_what_fp8_does_not_go_with(options, message):
    with pytest.raises(ValueError, match=message):
        fp8_problem((1, 32, 4, 4), (16, 32 // options.get("groups", 1), 1, 1), **options)


def test_miopens_line(fresh, capsys):
    line = "convfp8 -n 1 -c 16 -H 6 -W 6 -k 16 -y 3 -x 3 -p 1 -q 1 --in_layout NHWC --fil_layout NHWC --out_layout NHWC"
    assert cli.main([*line.split(), "-F", "1", "-t", "1", "-i", "1"]) == 0
    printed = capsys.readouterr().out
    assert "Verifies OK" in printed
    assert ("FP8 is simulated" in printed) != (HAS_GPU and planned_for().has_fp8)
    assert cli.main([*line.split(), "-F", "2"]) != 0
    assert "only the forward pass" in capsys.readouterr().err


VAE = (1, 512, 128, 128), (512, 512, 3, 3)


@pytest.mark.parametrize(
    ("solver", "problem", "arch"),
    [
        ("igemm_sm90", fp8_problem(*VAE, padding=1, epilogue=["bias", "residual", "statistics"]), 90),
        ("igemm_sm90", fp8_problem((128, 256, 14, 14), (1024, 256, 1, 1), epilogue=(*EPILOGUES[2], BOTH)), 90),
        ("igemm_sm90", fp8_problem((128, 64, 56, 56), (256, 64, 1, 1), epilogue=(*SKIP, "relu", ONLY)), 90),
        ("igemm_sm90", fp8_problem((1, 1024, 4, 30, 52), (1024, 1024, 3, 3, 3), epilogue=["bias"]), 90),
        *[("igemm_sm80", fp8_problem(*VAE, epilogue=["bias"]), arch) for arch in (89, 120)],
    ],
    ids=str,
)
def test_compiles_without_spills(solver, problem, arch):
    assert_compiles_cleanly(
        solver, problem, replace(H100, arch=arch, shared_bytes=H100.shared_bytes if arch == 90 else 99 << 10)
    )


def test_older_gpus_are_left_to_the_simulation():
    assert "8.9" in registry.declines("igemm_sm80", fp8_problem(*VAE), replace(H100, arch=86))
