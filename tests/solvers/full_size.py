"""What the tests of real and huge shapes share: limits that a plan must keep, and one quick pass of the check."""

import torch

from torch_convfind.algorithms import registry
from torch_convfind.core.device import H100
from torch_convfind.core.plan import TensorMap
from torch_convfind.runtime import compiler, driver
from torch_convfind.runtime.params import pack
from torch_convfind.search.check import Trial

OURS = [name for name in registry.solvers() if name in registry.BUILT_IN and not name.startswith("aten")]
TUNED = [solver.name for solver in registry.TUNED]


def first_of_each(problem, device, names=OURS):
    """Lazily, the first candidate of each named solver that applies."""
    offers = (next(registry.candidates(name, problem, device), None) for name in names)
    return filter(None, offers)


def assert_launchable(plan, device=H100):
    """Holds each launch to CUDA's limits, and each int to its 32 bits."""
    assert plan.steps
    for launch in plan.launches:
        name, (x, *others) = launch.kernel.name, launch.grid
        assert 0 < x < 1 << 31, name
        assert all(0 < size < 1 << 16 for size in others), name
        assert launch.kernel.threads <= 1024, name
        assert launch.shared_bytes <= device.shared_bytes, name
        assert all(abs(value) < 1 << 31 for value in launch.kernel.constants.values() if type(value) is int), name
        for _, hole in pack(launch.params).holes:  # raises if a value does not fit
            if isinstance(hole, TensorMap):
                assert max(hole.sizes) <= 1 << 32, name
                assert max(hole.strides) < 1 << 40, name


def compiled_for_this_gpu(jobs):
    """For each label's problem and `choose(problem, device)`, its candidates. They compile together, on every core."""
    device = driver.gpu(0).device
    chosen = {label: list(choose(problem, device)) for label, (problem, choose) in jobs.items()}
    compiler.compile_all((text for each in chosen.values() for c in each for text in c.sources), device.arch)
    return chosen


def check_on_gpu(candidates, exact):
    """Compares every element of their one problem with float64."""
    where = torch.device("cuda", 0)
    assert candidates
    trial = Trial(candidates[0].problem, where, exact)
    for candidate in candidates:
        try:
            trial.check(candidate.load(where))
        except Exception as error:
            raise AssertionError(f"{candidate.solver.name} {candidate.config}: {error}") from error
