"""Find's stopwatch on a simulated GPU, and on a real one that has other users."""

import contextlib
import math
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import torch_convfind as cf
from torch_convfind.search import timing


class SimulatedGpu:
    """A queue on a clock of its own. If it is `shared`, another process has the GPU for every other 2 ms."""

    def __init__(self, patch, launch_us=5, shared=False, blocking=False):
        self.launch_us, self.shared, self.blocking = launch_us, shared, blocking
        self.now = self.idle_at = 0.0
        patch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: self.now / 1e6))
        patch.setattr(timing, "on_own_stream", self.stream)
        patch.setattr(timing, "_spin", self.launch)
        patch.setattr(timing, "_event", self.event)

    def launch(self, us):
        self.now += self.launch_us
        start = max(self.now, self.idle_at)
        if self.shared:
            ours = start // 4000 * 2000 + min(start % 4000, 2000) + us
            self.idle_at = max(start, ours + math.floor(ours / 2000) * 2000)
        else:
            self.idle_at = start + us
        if self.blocking:
            self.wait(self.idle_at)

    def wait(self, until):
        self.now = max(self.now, until)

    def event(self):
        at = max(self.now, self.idle_at)
        event = SimpleNamespace(at=at, query=lambda: self.now >= at, synchronize=lambda: self.wait(at))
        event.elapsed_time = lambda end: (end.at - at) / 1e3
        return event

    @contextlib.contextmanager
    def stream(self, device):
        yield
        self.wait(self.idle_at)

    def measure(self, kernel_us):
        """As Find does: the time, or None if brief samples are disturbed too."""
        for brief in (False, True):
            sampler = timing._GpuSampler(lambda _: self.launch(kernel_us), [[torch.empty(0)]] * 32, None, brief)
            for _ in range(7):
                sampler.take()
            if sampler.is_sound(lambda: timing.is_shared(None)):
                return sampler.time_us
        return None


@pytest.mark.parametrize("launch_us", [5, 100, 3000])
@pytest.mark.parametrize("kernel_us", [3, 80, 5000])
def test_launches_are_left_out_however_slow_the_host(monkeypatch, launch_us, kernel_us):
    assert SimulatedGpu(monkeypatch, launch_us).measure(kernel_us) == pytest.approx(kernel_us)


@pytest.mark.parametrize(("kernel_us", "expected"), [(3, 3), (80, 80), (300, 300), (2500, None), (9000, None)])
def test_on_a_shared_gpu_a_time_is_right_or_known_to_be_disturbed(monkeypatch, kernel_us, expected):
    assert SimulatedGpu(monkeypatch, shared=True).measure(kernel_us) == pytest.approx(expected)


@pytest.mark.parametrize("kernel_us", [2500, 9000])
def test_a_time_is_known_to_be_disturbed_after_the_other_process_has_left(monkeypatch, kernel_us):
    gpu = SimulatedGpu(monkeypatch, shared=True)
    sampler = timing._GpuSampler(lambda _: gpu.launch(kernel_us), [[torch.empty(0)]], None, brief=False)
    for shared in (True, False):
        gpu.shared = shared
        sampler.take()
        sampler.take()
        assert sampler.is_sound(lambda: False) != shared
    assert sampler.time_us == pytest.approx(kernel_us)


def test_a_time_under_blocking_launches_is_known_to_be_disturbed(monkeypatch):
    assert SimulatedGpu(monkeypatch, blocking=True).measure(20) is None


def tune(channels):
    x, w = (
        torch.ones(*shape, device="cuda", requires_grad=True) for shape in ((2, channels, 8, 8), (16, channels, 3, 3))
    )
    with cf.using("aten", "direct"), cf.tuning():
        cf.conv2d(x, w).sum().backward()
    assert [row.time_us > 0 for row in cf.report() if row.problem.x.shape == x.shape] == [True] * 3


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*disturbed")
@pytest.mark.parametrize("work", [lambda: torch.rand(8, device="cuda"), torch.cuda.synchronize])
def test_another_thread_goes_on_using_the_gpu(work):
    stop, errors = threading.Event(), []

    def other():
        try:
            while not stop.is_set():
                work()
                time.sleep(1e-4)
        except Exception as error:
            errors.append(error)

    (thread := threading.Thread(target=other)).start()
    try:
        tune(8)
    finally:
        stop.set()
        thread.join()
    assert not errors


@pytest.mark.gpu
def test_under_cuda_malloc_async():
    command = [sys.executable, "-c", "from tests.tuning.test_timing import tune; tune(8)"]
    variables = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    subprocess.run(command, cwd=Path(__file__).parents[2], env=variables, check=True)
