"""The one harness that every solver passes through: on the GPU if there is one, else in the emulator."""

import functools
import os
import re

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

from torch_convfind.algorithms import registry
from torch_convfind.core.device import H100
from torch_convfind.core.epilogue import Op, batch_norm
from torch_convfind.core.plan import Call, Plan
from torch_convfind.core.problem import Problem
from torch_convfind.runtime import compiler, driver
from torch_convfind.runtime.executable import Executable
from torch_convfind.search.check import Trial, WrongResult, same_values, seeded_inputs, trials
from torch_convfind.search.reference import reference

from .emulator import EmulatedGpu

HAS_GPU = torch.cuda.is_available()
HALVES = [torch.bfloat16, torch.float16]
EPILOGUES = [
    ("bias", "relu"),
    ("statistics",),
    (batch_norm(1e-5), "residual", "relu"),
    ("bias", batch_norm(1e-3, affine=False, fp32=False), "silu", "statistics"),
    ("bias", "residual", Op("clamp", (0.0, 6.0))),
    ("bias", "mish", "residual"),
    (Op("blend", (0.25, 2.0, -4.0)), "residual", "relu"),
]


def seeded(emulated, on_gpu):
    """Hypothesis settings that draw the same examples on every run: this many without a GPU, and with one."""
    examples = int(os.environ.get("EXAMPLES", on_gpu if HAS_GPU else emulated))
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.explicit, Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


@st.composite
def geometries(draw, rank=2, taps=5, stride=3, dilation=3, image=12):
    """An image size, a filter size and the keywords of `Problem.create`, each up to the given limit."""
    axes = []
    for _ in range(rank):
        filter_size, step, spread = (draw(st.integers(1, most)) for most in (taps, stride, dilation))
        reach = (filter_size - 1) * spread + 1
        pad = draw(st.integers(0, reach))
        axes.append((max(1, reach - 2 * pad) + draw(st.integers(0, image)), filter_size, step, pad, spread))
    size, filter_sizes, steps, pads, spreads = zip(*axes, strict=True)
    return size, filter_sizes, {"stride": steps, "padding": pads, "dilation": spreads}


def half_problem(input, weight, **options):
    """A bf16 channels-last CUDA problem."""
    return Problem.create(
        input, weight, **{"device": "cuda", "dtype": torch.bfloat16, "channels_last": True, **options}
    )


@functools.cache
def _backend(device_type):
    """Where tensors live, the description that solvers plan for, and the driver."""
    if device_type == "cpu":
        return torch.device("cpu"), driver.describe_device(torch.device("cpu")), None
    gpu = driver.gpu(0) if HAS_GPU else EmulatedGpu()
    return torch.device("cuda:0" if HAS_GPU else "cpu"), gpu.device, gpu


def load(plan, inputs, outputs, device_type="cuda", label="test"):
    """An executable for any plan, and the torch device on which its tensors belong."""
    where, _, gpu = _backend(device_type)
    return Executable(plan, list(inputs), outputs, where, label, gpu), where


def planned_for(device_type="cuda"):
    """The device whose plans `load` runs."""
    return _backend(device_type)[1]


def applies(solver, problem):
    return registry.declines(solver, problem, _backend(problem.device)[1]) is None


def verify(solver, problem, pick=None, seed=0):
    """Holds a solver to the contracts on one problem, which it must accept.

    `pick` chooses configs: None is all of them, an int one of them (modulo their number), and a dict those that match.
    """
    where, device, _ = _backend(problem.device)
    assert (reason := registry.declines(solver, problem, device)) is None, reason
    chosen = list(registry.candidates(solver, problem, device))
    if isinstance(pick, int):
        chosen = [chosen[pick % len(chosen)]]
    elif pick is not None:
        chosen = [candidate for candidate in chosen if pick.items() <= candidate.config.items()]
    assert chosen, "no config matches"
    if HAS_GPU:
        compiler.compile_all((text for candidate in chosen for text in candidate.sources), device.arch)
    passes = list(trials(problem, where, seed))
    planted = _with_non_finite(problem, where, seed)
    expected = reference(problem, planted).values
    for candidate in chosen:
        label = f"{solver} {candidate.config} on {problem.direction} of {problem}"
        executable, _ = load(candidate.plan, problem.inputs, problem.outputs, problem.device, label)
        try:
            for trial in passes:
                trial.check(executable)
        except Exception as error:
            raise AssertionError(f"{label}: {error}") from error
        is_finite = executable.run(*planted.values())[0].double().isfinite()
        assert not (is_finite & ~expected.isfinite()).any(), f"{label} hid a NaN"
        assert_samples_stay_apart(executable, problem, label)
        if where.type == "cuda" or problem.device == "cpu":
            first, second = (passes[-1].run(executable) for _ in range(2))
            assert all(map(same_values, first, second)), f"{label} gave different bits on a second run"


def assert_check_rejects(problem, spoil):
    """Stock's result, once `spoil(tensors)` has changed it."""
    plan = next(registry.candidates("aten", problem, H100)).plan + Plan((Call(spoil),))
    executable, where = load(plan, problem.inputs, problem.outputs)
    with pytest.raises(WrongResult):
        Trial(problem, where, exact=False).check(executable)


def assert_samples_stay_apart(executable, problem, label):
    """Fills the even samples with NaN, which any product or sum would pass on, and then the odd ones.

    With some strides samples share memory, so the clean ones are found by looking.
    """
    if problem.direction == "bwd_weights" or problem.x.shape[0] == 1:
        return
    for parity in (0, 1):
        inputs = seeded_inputs(problem, _backend(problem.device)[0])
        images = [inputs[name] for name in inputs.keys() & {"x", "y", "raw", "residual"}]
        for image in images:
            if image.stride(0):  # an expanded batch has one sample
                image[parity::2].fill_(torch.nan)
        clean = torch.stack([image.double().isfinite().flatten(1).all(1) for image in images]).all(0)
        output = executable.run(*inputs.values())[0]
        assert output.double()[clean].isfinite().all(), f"{label} let a NaN reach another sample"


def _with_non_finite(problem, where, seed):
    inputs, generator = seeded_inputs(problem, where, seed=seed), torch.Generator().manual_seed(seed)
    first, second, *_ = inputs.values()
    # An activation may rightly turn an infinity into a number, and a padding zero turn it into a NaN first.
    for tensor, value in ((first, torch.nan), (second, torch.nan if problem.epilogue or problem.fp8 else torch.inf)):
        tensor[tuple(int(torch.randint(size, (), generator=generator)) for size in tensor.shape)] = value
    return inputs


@functools.cache
def _ptxas_log(text, arch):
    return compiler.run_nvrtc(text, arch, "--no-cache").log


def assert_compiles_cleanly(solver, problem, device=H100, pick=slice(1)):
    """Builds a slice of the solver's configs through NVRTC. Spills and serialised wgmma fail."""
    chosen = list(registry.candidates(solver, problem, device))[pick]
    assert chosen, registry.declines(solver, problem, device)
    for candidate in chosen:
        assert candidate.sources
        assert all(launch.shared_bytes <= device.shared_bytes for launch in candidate.plan.launches)
        for text in candidate.sources:
            log = _ptxas_log(text, device.arch)
            assert "0 bytes spill stores" in log, log
            assert not re.search(r"[1-9]\d* bytes spill|C75\d\d", log), f"{candidate.config}: {log}"
