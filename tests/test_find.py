"""Find, its records and the blocks that steer it."""

import json
import re
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_convfind as cf
from torch_convfind.records.record import Result, ranked
from torch_convfind.runtime import compiler
from torch_convfind.search import rank

from .support import Planted, forget

pytestmark = pytest.mark.usefixtures("fresh")
PROBLEM = cf.Problem.create((2, 3, 6, 6), (4, 3, 3, 3), device="cpu")


def operands(device="cpu"):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 3, 6, 6), (4, 3, 3, 3))]


def step(device="cpu"):
    x, w = operands(device)
    y = cf.conv2d(x, w)
    y.backward(torch.ones_like(y))


@pytest.fixture
def finds(monkeypatch):
    """The problem of each Find that measures anything."""
    problems, ranking = [], rank._rank
    monkeypatch.setattr(rank, "_rank", lambda contest, n: problems.append(contest.problem) or ranking(contest, n))
    return problems


def test_each_direction_is_found_once_and_only_inside_tuning(device, finds):
    step(device)
    assert not finds
    assert {(row.solver, row.source, row.time_us) for row in cf.report()} == {("aten", "stock", None)}
    for _ in range(2):
        with cf.tuning():
            step(device)
    step(device)
    assert [problem.direction for problem in finds] == ["fwd", "bwd_data", "bwd_weights"]
    assert all(row.source == "found" and row.calls == 4 and row.time_us <= row.stock_time_us for row in cf.report())
    assert len(str(cf.report()).splitlines()) == 5


SECOND_PROCESS = """
import sys, torch, torch_convfind as cf
from torch_convfind.runtime import compiler
from torch_convfind.search import rank
compiler.run_nvrtc = rank.measure = None
x, w = (torch.randn(shape, device=sys.argv[1], requires_grad=True) for shape in ((2, 3, 6, 6), (4, 3, 3, 3)))
with cf.tuning(), cf.using(exclude="aten"):
    y = cf.conv2d(x, w)
    y.backward(torch.ones_like(y))
print(*(f"{row.solver}:{row.source}" for row in cf.report()))
"""


def test_a_second_process_times_and_compiles_nothing(device):
    compiler.cubin.cache_clear()
    compiler._toolchain_fault.cache_clear()
    with cf.tuning(), cf.using(exclude="aten"):
        step(device)
    printed = subprocess.check_output([sys.executable, "-c", SECOND_PROCESS, device], text=True)
    assert printed.split() == [f"{row.solver}:recorded" for row in cf.report()]


def test_the_fastest_right_candidate_wins():
    cf.register_solver(Planted("slow", lambda *_: time.sleep(0.02)))
    cf.register_solver(Planted("quick"))
    cf.register_solver(Planted("wrong", lambda output, _: output[1, 2, 3, 0].add_(1)))
    with cf.using("slow", "quick", "wrong"):
        results = {result.solver: result for result in cf.find(PROBLEM)}
        cf.conv2d(*operands())
    assert [results[name].status for name in ("quick", "slow", "wrong", "aten")] == [
        "timed",
        "dropped",
        "rejected",
        "declined",
    ]
    assert results["wrong"].reason.startswith("y[1, 2, 3, 0] is ")
    assert [(row.solver, row.source) for row in cf.report()] == [("quick", "found")]


SPOILERS = {
    "is nan": lambda output, _: output[0, 0, 0].fill_(torch.nan),
    "outside its output": lambda output, _: output.as_strided((1,), (1,), output.storage_offset() - 1).zero_(),
    "changed its input": lambda _, tensors: tensors["w"].zero_(),
    "ZeroDivisionError": lambda *_: 1 / 0,
    ", not ": lambda output, _: output.copy_(output.bfloat16()),
}


@pytest.mark.parametrize(("reason", "spoil"), SPOILERS.items(), ids=SPOILERS)
def test_a_bad_solver_never_runs_on_user_data(reason, spoil):
    cf.register_solver(Planted("bad", spoil))
    with cf.using("bad"), pytest.raises(cf.NoSolverError, match=f"bad: .*{reason}"):
        cf.conv2d(*operands())


def test_stock_wins_a_near_tie():
    def winner(time_us):
        return ranked([Result("ours", {}, "timed", time_us), Result("aten", {}, "timed", 100.0)])[0].solver

    assert (winner(98.0), winner(96.0)) == ("aten", "ours")


def test_search_tries_every_config_and_force_measures_again(finds):
    solver = cf.register_solver(Planted("many", configs=[{"tile": tile} for tile in range(6)]))
    cf.find(PROBLEM)
    assert {config["tile"] for config in solver.runs} == {0, 1, 2, 3}
    with cf.tuning(search=True, isolate=False):
        assert {result.config["tile"] for result in cf.find(PROBLEM) if result.solver == "many"} == set(range(6))
    cf.find(PROBLEM)
    assert len(finds) == 2
    for expected in (3, 4):
        with cf.tuning(force=True):
            cf.conv2d(*operands())
            cf.conv2d(*operands())
        assert len(finds) == expected


def test_workspace_limit():
    solver = cf.register_solver(Planted("greedy", scratch=1 << 20))
    with cf.using("greedy"):
        with cf.tuning(workspace_limit=1 << 19), pytest.raises(cf.NoSolverError, match="workspace limit"):
            cf.conv2d(*operands())
        assert not solver.runs
        with cf.tuning(workspace_limit=1 << 20):
            assert cf.find(PROBLEM)[0].workspace_bytes == 1 << 20


def test_a_new_or_changed_solver_prompts_a_new_find(finds):
    cf.find(PROBLEM)
    solver = cf.register_solver(Planted("plugin"))
    cf.find(PROBLEM)
    cf.find(PROBLEM)
    solver.version += 1
    cf.find(PROBLEM)
    assert len(finds) == 3


def test_using_one_direction_reaches_a_later_backward_on_another_thread(device):
    with cf.using("direct:bwd_weights"):
        y = cf.conv2d(*operands(device))
    thread = threading.Thread(target=y.sum().backward)
    thread.start()
    thread.join()
    served = {row.direction: (row.solver, row.source) for row in cf.report()}
    assert served == {"fwd": ("aten", "stock"), "bwd_data": ("aten", "stock"), "bwd_weights": ("direct", "forced")}


def test_tuning_leaves_no_trace(device):
    x, w = operands(device)
    cf.find(cf.Problem.create((1, 2, 4, 4), (2, 2, 1, 1), device=device))  # libraries take their own workspace once
    generator = torch.cuda if device == "cuda" else torch
    expected, state = F.conv2d(x.bfloat16(), w.bfloat16()).detach(), generator.get_rng_state()
    held = torch.cuda.memory_allocated()
    with cf.tuning(), torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        assert_close(cf.conv2d(x, w), expected)
    assert cf.report()[0].source == "found"
    assert torch.equal(generator.get_rng_state(), state)
    assert torch.cuda.memory_allocated() == held


def test_short_of_memory_it_serves_stock_and_tries_again_at_the_end(monkeypatch):
    with cf.tuning():
        with monkeypatch.context() as patch:
            patch.setattr(rank, "trials", lambda *_, **__: torch.empty(1 << 60, dtype=torch.uint8))
            cf.conv2d(*operands())
        assert cf.report()[0].source == "stock"
    cf.conv2d(*operands())
    assert cf.report()[0].source == "found"


def test_a_candidate_that_runs_out_of_memory_is_rejected_but_not_for_good(fresh, finds):
    short = True
    cf.register_solver(Planted("large", lambda *_: short and torch.empty(1 << 60, dtype=torch.uint8)))
    with pytest.warns(cf.ConvfindWarning, match="this process only, because too little memory"):
        large = next(result for result in cf.find(PROBLEM) if result.solver == "large")
    assert (large.status, large.reason) == ("rejected", "it ran out of memory")
    assert not list(fresh.rglob("*.json"))
    with cf.tuning():
        cf.conv2d(*operands())
        cf.conv2d(*operands())
        short = False
    assert len(finds) == 3
    assert next(result for result in cf.find(PROBLEM) if result.solver == "large").status != "rejected"


def test_a_stored_config_must_be_one_that_the_solver_offers(fresh):
    solver = cf.register_solver(Planted("plugin", configs=[{"tile": 1}]))
    with cf.using("plugin"):
        cf.find(PROBLEM)
        (path,) = fresh.rglob("*.json")
        record = json.loads(path.read_text())
        record["results"][0]["config"] = {"tile": 666}
        path.write_text(json.dumps(record))
        forget()
        cf.conv2d(*operands())
    assert {"tile": 666} not in solver.runs


def test_a_damaged_record_costs_one_warning(fresh):
    with cf.tuning():
        step()
    for path in fresh.rglob("*.json"):
        path.write_bytes(path.read_bytes()[:40])
    forget()
    with pytest.warns(cf.ConvfindWarning, match="ignoring") as caught:
        step()
    assert len(caught) == 1
    assert {row.source for row in cf.report()} == {"stock"}


def test_progress_bar(capsys):
    model = cf.patch(torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Conv2d(4, 5, 3)))
    with cf.tuning(progress=True), cf.using("aten"):
        model(operands()[0]).sum().backward()
    shown = capsys.readouterr().err
    assert list(dict.fromkeys(re.findall(r"(\d) more, after", shown))) == list("543210")
    assert "6/6" in shown


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: cf.using("dircet"), "no solver is named 'dircet'"),
        (lambda: cf.using("direct:backward"), "no direction is named 'backward'"),
        (lambda: cf.using(["direct"]), "takes solver names"),
        (lambda: cf.tuning(workspace_limit=-1), "zero or more"),
        (lambda: cf.tuning(workspace_limit="1GB"), "number of bytes"),
        (lambda: cf.tuning().stop(), "not open"),
        (lambda: cf.find((1, 2, 3)), "takes a Problem"),
        (lambda: cf.register_solver(Planted("direct")), "already registered"),
        (lambda: cf.register_solver(Planted("a:b")), "letters, digits"),
        (lambda: cf.Problem.create((1, 3, 8, 8), (4, 2, 3, 3)), "does not fit 3 input channels"),
        (lambda: cf.Problem.create((1, 3, 2, 2), (4, 3, 3, 3)), "leaves no output"),
        (lambda: cf.Problem.create((1, 3, 8), (4, 3, 3), epilogue=["relu", "bias"]), "in the order"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        mistake()
