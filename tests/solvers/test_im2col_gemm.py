import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import torch_convfind as cf
from torch_convfind.algorithms import gemm, im2col_gemm, registry
from torch_convfind.core.device import H100, Device
from torch_convfind.core.plan import Call
from torch_convfind.core.policy import Policy, Tuning
from torch_convfind.core.problem import DIRECTIONS, DTYPE_NAMES, Problem
from torch_convfind.runtime import driver
from torch_convfind.search.check import Trial
from torch_convfind.search.entrants import entrants

from ..harness import EPILOGUES, HAS_GPU, applies, assert_compiles_cleanly, seeded, verify
from .test_direct import TARGETS, problems

NAME = "im2col_gemm"
EACH_DIRECTION = pytest.mark.parametrize("direction", DIRECTIONS)
LAYOUTS = pytest.mark.parametrize("channels_last", [False, True], ids=["nchw", "nhwc"])


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    """Adds a last config that cuts even a test's problem into many tiles."""
    for target, sizes in im2col_gemm._TILE_KIB.items():
        monkeypatch.setitem(im2col_gemm._TILE_KIB, target, (*sizes, 1))
    if not HAS_GPU:  # emulated plans run on CPU tensors, whose GEMM has no wider output
        product = gemm.product
        monkeypatch.setattr(gemm, "product", lambda a, b, out, add: product(a.to(out), b.to(out), out, add))


def verify_whole_and_tiled(problem):
    verify(NAME, problem, 0)
    verify(NAME, problem, -1)


@TARGETS
@pytest.mark.parametrize("dtype", DTYPE_NAMES, ids=DTYPE_NAMES.values())
@EACH_DIRECTION
@seeded(5, 12)
@given(data=st.data())
def test_any_geometry_and_layout(target, dtype, direction, data):
    problem = data.draw(problems(device=target, dtype=dtype, direction=direction))
    assume(applies(NAME, problem))
    verify_whole_and_tiled(problem)


@TARGETS
@LAYOUTS
@EACH_DIRECTION
@pytest.mark.parametrize("groups", [1, 2])
def test_1x1_needs_no_copy(target, channels_last, direction, groups):
    options = {"groups": groups, "direction": direction, "device": target, "channels_last": channels_last}
    problem = Problem.create((3, 6, 5, 4), (10, 6 // groups, 1, 1), **options)
    plan = next(registry.candidates(NAME, problem, replace(H100, type=target))).plan
    assert plan.workspace_bytes == 0
    assert all(isinstance(step, Call) for step in plan.steps)
    verify(NAME, problem, 0)
    verify_whole_and_tiled(replace(problem, dtype=torch.bfloat16))


@TARGETS
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("ops", EPILOGUES, ids=lambda ops: "+".join(map(str, ops)))
def test_epilogue(target, transposed, ops):
    options = {"stride": 2, "padding": 1, "transposed": transposed, "channels_last": transposed}
    verify_whole_and_tiled(Problem.create((2, 6, 7, 6), (6, 6, 3, 3), device=target, epilogue=ops, **options))


@TARGETS
@LAYOUTS
def test_long_rows_and_tiles_that_no_output_touches(target, channels_last):
    options = {"direction": "bwd_data", "device": target, "channels_last": channels_last}
    verify(NAME, Problem.create((1, 150, 1, 150), (2, 150, 1, 2), **options), 0)
    verify(NAME, Problem.create((1, 300, 4, 4), (2, 300, 1, 1), stride=3, **options), -1)


@pytest.mark.parametrize(
    ("direction", "device", "shape"),
    [
        ("fwd", H100, (128, 64, 128, 128)),
        ("bwd_data", Device("cpu", "any", 2), (1, 64, 2048, 1024)),
        ("bwd_weights", H100, (1, 64, 3, 700_000)),
    ],
    ids=["images", "rows", "columns"],
)
def test_4_gib_of_columns_fit_16_mib(direction, device, shape):
    problem = Problem.create(shape, (64, 64, 3, 3), padding=1, direction=direction, device=device.type)
    assert 9 * 4 * problem.x.numel >= 4 << 30
    [candidate, *_] = entrants(problem, device, Policy((), Tuning(workspace_limit=16 << 20)), [NAME])[0]
    assert 4 << 20 < candidate.plan.workspace_bytes <= 16 << 20
    assert len(candidate.plan.steps) < 3 * 2 * 9 * 4 * problem.x.numel / (8 << 20)


def test_find_gets_smaller_tiles_under_a_limit():
    problem = Problem.create((4, 16, 64, 64), (16, 16, 3, 3), device="cpu")
    policy = Policy((), Tuning(workspace_limit=1 << 20))
    admitted, _ = entrants(problem, driver.describe_device(torch.device("cpu")), policy, [NAME])
    assert [candidate.config["tile_kib"] for candidate in admitted] == [512, 64]


def test_matmul_flags_do_not_reach_the_convolution(device, fresh, monkeypatch):
    flags = (torch.backends.cuda if device == "cuda" else torch.backends.mkldnn).matmul
    x, w = torch.randn(2, 32, 16, 16, device=device), torch.randn(64, 32, 3, 3, device=device)
    seen, product = set(), gemm.product
    monkeypatch.setattr(gemm, "product", lambda *args: (seen.add(flags.fp32_precision), product(*args)))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.set_float32_matmul_precision("medium")
    try:
        loosened = flags.fp32_precision
        with cf.using(NAME):
            y = cf.conv2d(x, w)
        assert seen == {"ieee"}
        assert flags.fp32_precision == loosened != "ieee"
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(y, torch.conv2d(x.double(), w.double()).float(), rtol=0, atol=5e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_compiles(dtype):
    assert_compiles_cleanly(NAME, Problem.create((2, 4, 7, 6), (6, 4, 3, 2), dtype=dtype, device="cuda"))


class Seams:
    """A plan of many tiles, on operands of ±1 so that every element has one right value."""

    def __init__(self, direction, device, seed=0):
        problem = Problem.create((2, 16, 24, 24), (16, 16, 3, 3), padding=1, direction=direction, device=device)
        self.where = torch.device(device, 0) if device == "cuda" else torch.device(device)
        offered = registry.candidates(NAME, problem, driver.describe_device(self.where))
        self.candidate = next(candidate for candidate in offered if candidate.config["tile_kib"] == 64)
        assert sum(isinstance(step, Call) for step in self.candidate.plan.steps) >= 12
        self.executable = self.candidate.load(self.where)
        self.trials = [Trial(problem, self.where, exact=True, seed=seed + i) for i in range(2)]

    def run(self, which=0):
        return self.executable.run(*self.trials[which].inputs.values())[0]

    def is_right(self, result, which=0):
        return bool((result == self.trials[which]._reference.values).all())

    def is_right_on_a_side_stream(self):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [self.run(i % 2) for i in range(4)]
        torch.cuda.synchronize()
        return all(self.is_right(result, i % 2) for i, result in enumerate(results))


@EACH_DIRECTION
def test_two_threads_at_once(direction, device):
    seams, start = Seams(direction, device), threading.Barrier(2)

    def work(which):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            start.wait()
            return all(seams.is_right(result, which) for result in [seams.run(which) for _ in range(8)])

    if device == "cuda":
        torch.cuda.synchronize()
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(work, range(2)))


@pytest.mark.gpu
@EACH_DIRECTION
def test_side_stream_and_two_streams(direction):
    seams = Seams(direction, "cuda")
    assert seams.is_right_on_a_side_stream()
    streams, results = [torch.cuda.Stream() for _ in range(2)], []
    for i in range(8):
        with torch.cuda.stream(streams[i % 2]):
            torch.cuda._sleep(20_000_000 * (i < 2))  # so that both have work queued when they start
            results.append(seams.run(i % 2))
    torch.cuda.synchronize()
    assert all(seams.is_right(result, i % 2) for i, result in enumerate(results))


@pytest.mark.gpu
@EACH_DIRECTION
def test_inside_a_graph(direction):
    seams, graph = Seams(direction, "cuda"), torch.cuda.CUDAGraph()
    seams.run()
    with torch.cuda.graph(graph):
        result = seams.run()
    for _ in range(3):
        result.fill_(torch.nan)
        graph.replay()
        assert seams.is_right(result)


@pytest.mark.gpu
@pytest.mark.parametrize("waits", [True, False])
def test_a_broken_order_is_noticed(waits, monkeypatch):
    """Products move to a slow stream of their own. Unless the next im2col waits for them, it overwrites their input."""
    seams, other, product = Seams("bwd_weights", "cuda"), torch.cuda.Stream(), gemm.product

    def elsewhere(*args):
        current = torch.cuda.current_stream()
        other.wait_stream(current)
        with torch.cuda.stream(other):
            torch.cuda._sleep(2_000_000)
            product(*args)
        if waits:
            current.wait_stream(other)

    monkeypatch.setattr(gemm, "product", elsewhere)
    assert seams.is_right_on_a_side_stream() == waits
