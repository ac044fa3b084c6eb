"""Every kernel family that is not Hopper's own compiles for each other architecture, within its shared memory."""

import itertools
from dataclasses import replace

import pytest
import torch

from torch_convfind.algorithms import registry
from torch_convfind.algorithms.passes import batchnorm, expansion
from torch_convfind.algorithms.passes.interpolate import interpolate
from torch_convfind.algorithms.passes.tail import Norm, Pool, Slope, Tail
from torch_convfind.core.device import Device
from torch_convfind.core.epilogue import Op
from torch_convfind.core.problem import DIRECTIONS, Operand
from torch_convfind.core.view import View
from torch_convfind.graph.shuffling import Shuffle
from torch_convfind.runtime import compiler, source

from ..harness import half_problem
from .full_size import OURS, assert_launchable

GPUS = [
    Device("cuda", "A100", 108, 80, 163 << 10, 40 << 20),
    Device("cuda", "RTX 3090", 82, 86, 99 << 10, 6 << 20),
    Device("cuda", "RTX 4090", 128, 89, 99 << 10, 72 << 20),
    Device("cuda", "B200", 148, 100, 227 << 10, 126 << 20),
    Device("cuda", "RTX 5090", 170, 120, 99 << 10, 96 << 20),
]
FP32 = {"dtype": torch.float32, "channels_last": False}
# input, weight, options
FAMILIES = {
    "thin": ((32, 16, 56, 56), (32, 16, 3, 3), {}),
    "grouped": ((32, 128, 28, 28), (128, 4, 3, 3), {"groups": 32, "dtype": torch.float16}),
    "igemm_sm80": ((32, 128, 28, 28), (128, 128, 3, 3), {}),
    "igemm_planar": ((32, 64, 28, 28), (64, 64, 3, 3), FP32 | {"tf32": True}),
    "depthwise_rows": ((32, 96, 28, 28), (96, 1, 3, 3), {"groups": 96}),
    "depthwise_planes": ((32, 96, 28, 28), (96, 1, 3, 3), FP32 | {"groups": 96}),
    "depthwise_toeplitz": ((32, 96, 28, 28), (96, 1, 7, 7), {"groups": 96, "channels_last": False}),
    "depthwise_volume": ((4, 48, 8, 28, 28), (48, 1, 3, 3, 3), {"groups": 48}),
    "direct": ((2, 8, 9, 9), (8, 8, 3, 3), {"dtype": torch.float64}),
    "im2col_gemm": ((2, 8, 9, 9), (8, 8, 3, 3), {}),
    "winograd": ((32, 64, 28, 28), (64, 64, 3, 3), FP32),
}


def layer(family, direction, **changes):
    input, weight, options = FAMILIES[family]
    return half_problem(input, weight, padding=weight[-1] // 2, direction=direction, **options | changes)


def _tail(channels, **changes):
    view, norm = View.dense((32, channels, 56, 56), channels_last=True), Norm(1e-5, torch.float32, True, 0.1)
    tail = Tail(view, torch.bfloat16, torch.bfloat16, frozenset({"gamma", "beta"}), Op("relu"), norm)
    return replace(tail, **{"slope": Slope.FROM_INPUTS} | changes)


def _passes(device):
    plain, pooled, wide = _tail(64), _tail(64, pool=Pool(3, 2, 1)), _tail(128, slope=Slope.FROM_OUTPUT)
    volume = half_problem((2, 16, 4, 8, 8), (16, 16, 3, 3, 3), channels_last=False)
    large = View.dense((32, 64, 112, 112), channels_last=True)
    plans = [
        *(batchnorm.forward(tail, device)[0] for tail in (plain, pooled)),
        batchnorm.backward(pooled, device, True)[0],
        expansion.forward(wide, 32, device)[0],
        expansion.backward(wide, View.dense((128, 32, 1, 1)), device)[0],
        next(registry.candidates("igemm_sm80", volume, device)).plan,
        interpolate(Operand(plain.view, plain.dtype), Operand(large, torch.float32), (2, 2), True, True),
        Shuffle(Operand(plain.view, plain.dtype), (2, 2)).plan(device),
    ]
    for plan in plans:
        assert_launchable(plan, device)
    launches = (launch for plan in plans for launch in plan.launches if launch.kernel.header.startswith("passes/"))
    return list({launch.kernel.template: launch for launch in launches}.values())


def assert_compiles(launches, device):
    for text in {source.translation_unit(launch) for launch in launches}:
        assert compiler.run_nvrtc(text, device.arch).cubin.startswith(b"\x7fELF")


def test_no_portable_family_is_left_out():
    assert {name for name in OURS if not name.endswith("_sm90") and not name.startswith("cpu_")} == set(FAMILIES)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_shortlisted_config_fits_every_gpu(family):
    for device, direction in itertools.product((GPUS[0], GPUS[1]), DIRECTIONS):  # less shared memory than Hopper
        chosen = list(registry.candidates(family, layer(family, direction), device, everything=False))
        assert chosen, registry.declines(family, layer(family, direction), device)
        for candidate in chosen:
            assert_launchable(candidate.plan, device)


@pytest.mark.parametrize("device", GPUS, ids=lambda device: f"sm_{device.arch}")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_compiles(family, device):
    """In one direction for each GPU, taken in turn. Reductions and copies are left to the test of the passes."""
    direction = DIRECTIONS[(list(FAMILIES).index(family) + GPUS.index(device)) % 3]
    plan = next(registry.candidates(family, layer(family, direction), device)).plan
    assert_launchable(plan, device)
    own = [launch for launch in plan.launches if launch.kernel.header.startswith("conv/")]
    assert own
    assert_compiles(own, device)


@pytest.mark.parametrize("device", GPUS, ids=lambda device: f"sm_{device.arch}")
def test_the_passes_compile(device):
    """Their only code that depends on the architecture is in common/, so each GPU takes a share of them."""
    assert_compiles(_passes(device)[GPUS.index(device) :: len(GPUS)], device)


def test_hoppers_solvers_decline_elsewhere():
    for name, device in itertools.product(("igemm_sm90", "halo_sm90", "planar_sm90"), GPUS):
        assert "Hopper" in registry.declines(name, layer("thin", "fwd"), device)
