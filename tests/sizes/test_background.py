"""Outside `tuning()`, stock serves until a kernel has been compiled and checked elsewhere."""

import contextlib
import os
import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_convfind as cf
from torch_convfind.dispatch import background, choosing
from torch_convfind.dispatch.scope import state
from torch_convfind.graph import loading
from torch_convfind.records.record import Result
from torch_convfind.search import supervisor
from torch_convfind.search.rank import Findings

from ..fusion.compare import assert_agree, image, observe, reasons, twins
from ..support import Planted, forget, plant_record
from .test_classes import WEIGHT, convolve, problem
from .test_regions import Mixed


@pytest.fixture(autouse=True)
def _with_background(monkeypatch):
    monkeypatch.setattr(background, "_refused", set())
    monkeypatch.setattr(background, "_QUIET_SECONDS", 1e3)  # so that nothing happens until `wait`
    yield
    background.cancel()
    assert cf.wait(60)


def test_stock_serves_until_another_process_has_passed_the_kernel(few, device, work):
    cf.register_solver(Planted("crashes", lambda *_: os.abort()))
    plant_record(problem(1000, device=device), direct=1, aten=2)
    plant_record(problem(50, device=device), crashes=1, aten=2)
    assert [convolve(length, device=device)[0] for length in (51, 700, 701, 702)] == ["aten"] * 4
    with cf.using("aten"):
        assert convolve(1001, device=device)[0] == "aten"
    assert not cf.wait(timeout=0)
    assert cf.wait()
    assert [convolve(length, device=device)[0] for length in (700, 702, 703)] == ["direct"] * 3
    forget()
    assert [convolve(length, device=device)[0] for length in (704, 51)] == ["direct"] * 2
    assert not work["checks"]
    assert not background._queue.supervisor.has_worker


@pytest.mark.parametrize("fault", [None, "it is wrong"])
def test_a_class_is_planned_while_it_waits_and_serves_only_if_its_check_passes(few, work, monkeypatch, fault):
    def run(job, timeout):
        return Findings([Result("direct", {}, "rejected" if fault else "timed", reason=fault)])

    monkeypatch.setattr(background._queue.supervisor, "run", run)
    plant_record(problem(1000), direct=1, aten=2)
    assert [convolve(length)[0] for length in (700, 701)] == ["aten"] * 2
    background.cancel()
    cf.wait()
    work.clear()
    assert convolve(702)[0] == "aten"
    cf.wait()
    with pytest.warns(match=fault) if fault else contextlib.nullcontext():
        assert [convolve(length)[0] for length in (703, 702)] == ["aten" if fault else "direct"] * 2
    assert work["decisions"] == bool(fault)


def test_a_graph_capture_waits_for_what_the_warm_up_asked_for(few, monkeypatch):
    plant_record(problem(1000), direct=1, aten=2)
    assert [convolve(700)[0] for _ in range(3)] == ["aten"] * 3
    monkeypatch.setattr(choosing, "is_capturing", lambda where: True)
    assert convolve(700)[0] == "direct"


@pytest.mark.gpu
def test_a_captured_graph_holds_our_kernel(few):
    plant_record(problem(1000, device="cuda"), direct=1, aten=2)
    x, w, graph = torch.randn(2, 4, 700, device="cuda"), torch.randn(WEIGHT, device="cuda"), torch.cuda.CUDAGraph()
    expected = cf.conv1d(x, w, padding=1)
    with torch.cuda.graph(graph):
        y = cf.conv1d(x, w, padding=1)
    graph.replay()
    torch.testing.assert_close(y, expected, atol=0.05, rtol=0)
    assert cf.report()[0].solver == "direct"


def test_deterministic_results_do_not_depend_on_the_background():
    with torch.backends.cudnn.flags(deterministic=True):
        assert convolve(700) == ("cpu_dense", "forced")
    assert not background._queue.errands


def test_without_a_worker_the_call_does_the_check(few, monkeypatch, work):
    monkeypatch.setattr(supervisor.sys, "executable", "/no/such/python")
    plant_record(problem(1000), direct=1, aten=2)
    assert convolve(700)[0] == "aten"
    cf.wait()
    assert (convolve(700)[0], bool(work["checks"])) == ("direct", True)


def test_find_stops_the_background_and_nothing_is_lost(few):
    plant_record(problem(1000), direct=1, aten=2)
    convolve(700)
    cf.find(problem(20))
    assert cf.wait(60) and not background._refused
    convolve(700)
    assert background._queue.errands


def test_a_forked_child_does_not_wait_for_its_parents_thread(few):
    plant_record(problem(1000), direct=1, aten=2)
    convolve(700)
    assert "convfind-background" in {thread.name for thread in threading.enumerate()}
    if (child := os.fork()) == 0:
        os._exit(not cf.wait(timeout=0) or any(choice.is_pending for choice in state.scope.choices.values()))
    assert os.waitpid(child, 0)[1] == 0


def test_a_region_runs_in_stock_while_its_kernels_compile(monkeypatch):
    compiled = []

    def require(sources, device):
        if not compiled:
            raise loading.NotReady

    monkeypatch.setattr(loading, "require", require)
    stock, fused = twins(Mixed().double())
    assert_agree(stock, fused, x := image(2, 8, 9, 10))
    assert "still being compiled" in reasons(fused)["first"]
    compiled.append(True)
    state.generation += 1
    assert_agree(stock, fused, x)
    assert not reasons(fused)["first"]


def test_both_runs_of_a_checkpoint_take_the_same_path(monkeypatch):
    class Checkpointed(torch.nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=False)

    stock, fused = twins(Mixed().double())
    monkeypatch.setattr(loading, "require", lambda sources, device: pytest.fail("it did not wait"))
    x = image(2, 8, 9, 10)
    torch.testing.assert_close(observe(Checkpointed(fused), x), observe(Checkpointed(stock), x))
    assert not reasons(fused)["first"]


def test_a_timeout_is_a_number():
    with pytest.raises(TypeError, match="number of seconds"):
        cf.wait("5")
