"""The epilogue operations `mask`, `gate` and `norm_gradient`: in the Hopper kernels, and as a pass after any other."""

from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from torch_convfind.algorithms import registry
from torch_convfind.core.device import H100
from torch_convfind.core.epilogue import RELU, Op, batch_norm, norm_gradient
from torch_convfind.core.policy import Policy
from torch_convfind.records.description import describe_problem, parse_problem
from torch_convfind.search.entrants import entrants

from ..harness import (
    HALVES,
    HAS_GPU,
    assert_check_rejects,
    assert_compiles_cleanly,
    geometries,
    half_problem,
    seeded,
    verify,
)

SUMS = norm_gradient(Op("identity"))
MASKED = (batch_norm(1e-5), "residual", "relu", "mask")
INNER, BLOCK, GATED = (norm_gradient(RELU),), ("residual", "gate", SUMS), ("residual", "gate")
CURVED = [(norm_gradient(op),) for op in (Op("clamp", (0.0, 1.0)), Op("leaky_relu", (0.1,)), Op("silu"))]
BATCH = 70 if HAS_GPU else 3


def relay_problem(input, weight, epilogue, **options):
    direction = "fwd" if "mask" in epilogue else "bwd_data"
    return half_problem(input, weight, direction=direction, epilogue=epilogue, **options)


def in_kernel(solver, problem):
    return [one for one in registry.candidates(solver, problem, H100) if "relay" in one.config]


@seeded(4, 30)
@given(data=st.data())
def test_igemm_on_any_shape(data):
    image, taps, options = data.draw(geometries(taps=3 if HAS_GPU else 2, image=40 if HAS_GPU else 9))
    n, c, k = data.draw(st.integers(1, 3)), *(32 * data.draw(st.integers(1, 10 if HAS_GPU else 3)) for _ in "ck")
    epilogue = data.draw(st.sampled_from([MASKED, INNER, BLOCK, GATED, ("gate",), ("residual", SUMS), *CURVED]))
    problem = relay_problem(
        (n, c, *image), (k, c, *taps), epilogue, dtype=data.draw(st.sampled_from(HALVES)), **options
    )
    assume(offered := in_kernel("igemm_sm90", problem))
    verify("igemm_sm90", problem, data.draw(st.sampled_from(offered)).config)


@pytest.mark.parametrize(
    ("epilogue", "c", "stride"), [(MASKED, 96, 1), (BLOCK, 96, 1), (BLOCK, 96, 2), (INNER, 72, 2), (CURVED[2], 72, 1)]
)
@pytest.mark.halved
def test_igemm_over_many_tiles(epilogue, c, stride):
    problem = relay_problem((BATCH, c, 13, 11), (96, c, 1, 2), epilogue, stride=stride)
    some = {"tile_m": 128, "tile_n": 128, "pingpong": 1, "resident": 0}
    verify("igemm_sm90", problem, {"relay": 1} if HAS_GPU else {"relay": 1, **some})


@pytest.mark.parametrize("epilogue", [INNER, CURVED[0]], ids=["relu", "clamp"])
def test_halo_over_many_tiles(epilogue):
    problem = relay_problem((BATCH, 72, 11, 10), (16, 72, 3, 3), epilogue, padding=1)
    verify("halo_sm90", problem, {"relay": 1} if HAS_GPU else {"relay": 1, "rows": 8})


@pytest.mark.parametrize("epilogue", [MASKED, INNER, BLOCK, GATED, (SUMS,), CURVED[1]], ids=str)
def test_a_pass_completes_any_other_solver(epilogue):
    problem = relay_problem((2, 24, 7, 5), (24, 24, 1, 1), epilogue)
    verify("direct", problem)
    verify("aten", problem)


def test_find_times_a_kernel_both_with_and_without_them():
    problem = relay_problem((128, 256, 14, 14), (1024, 256, 1, 1), INNER)
    found = entrants(problem, H100, Policy(), ["igemm_sm90"])[0]
    passes = [any("gradient_sums" in launch.kernel.name for launch in one.plan.launches) for one in found]
    assert passes == ["relay" not in one.config for one in found]
    assert passes.count(True) == passes.count(False) == registry.get_solver("igemm_sm90").shortlist


@pytest.mark.parametrize(
    ("epilogue", "name"),
    [(MASKED, "mask"), (INNER, "grad_gamma"), (INNER, "grad_beta"), (BLOCK, "corrections"), (GATED, "x")],
    ids=str,
)
def test_the_check_sees_one_wrong_value(epilogue, name):
    def spoil(tensors):
        values = tensors[name].as_strided((tensors[name].numel(),), (1,))
        values[-1] = values[-1] ^ 4 if name == "mask" else values[-1] * 1.01 + 0.5

    problem = relay_problem((2, 24, 7, 5), (24, 24, 1, 1), epilogue)
    assert_check_rejects(problem, spoil)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"dtype": torch.float32}, "16-bit"),
        ({"device": "cpu"}, "on a GPU"),
        ({"direction": "fwd"}, "follow backward-data"),
        ({"epilogue": (Op("bias"), SUMS)}, "nothing else but a residual"),
        ({"epilogue": (RELU, Op("mask"))}, "forward convolution's relu"),
        ({"epilogue": (Op("gate"), *INNER)}, "takes no activation"),
        ({"epilogue": (Op("norm_gradient", (1.5, 0.0, 0.0)),)}, "must number one of"),
    ],
)
def test_other_uses_are_refused(change, cause):
    with pytest.raises(ValueError, match=cause):
        replace(relay_problem((2, 8, 5, 5), (8, 8, 1, 1), INNER), **change)


def test_a_record_names_them():
    problem = relay_problem((2, 8, 5, 5), (8, 8, 1, 1), CURVED[0])
    assert parse_problem(describe_problem(problem)) == problem
    assert str(problem).endswith("+norm_gradient(clamp(0,1))")


@pytest.mark.parametrize(
    ("solver", "problem"),
    [
        ("igemm_sm90", relay_problem((128, 128, 28, 28), (512, 128, 1, 1), MASKED)),
        ("igemm_sm90", relay_problem((128, 1024, 14, 14), (256, 1024, 1, 1), BLOCK)),
        ("igemm_sm90", relay_problem((128, 256, 14, 14), (256, 256, 3, 3), INNER, padding=1)),
        ("halo_sm90", relay_problem((128, 64, 56, 56), (64, 64, 3, 3), INNER, padding=1)),
    ],
    ids=str,
)
def test_compiles_without_spills(solver, problem):
    assert_compiles_cleanly(solver, problem, pick=slice(0, 6, 2))
