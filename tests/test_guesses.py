"""The cost model: choices for layers that have no record, and the candidates that tuning keeps."""

import itertools
import json
from collections import Counter
from dataclasses import replace

import pytest
import torch

import torch_convfind as cf
from benchmarks import guesses as benchmark
from benchmarks import ship, turns
from benchmarks.real_models import Workload
from torch_convfind.core.device import H100, Device
from torch_convfind.core.epilogue import Op
from torch_convfind.core.policy import Policy, Selection, Tuning
from torch_convfind.core.problem import Problem
from torch_convfind.core.sizes import pitches_of, resized, sizes_of
from torch_convfind.dispatch.estimating import guesses
from torch_convfind.records import exchange, shipped
from torch_convfind.search import costs, rank
from torch_convfind.search.contest import running
from torch_convfind.search.entrants import entrants

from .harness import half_problem, verify

CPU = Device("cpu", "any", processors=1)
WIDE = half_problem((32, 192, 40, 40), (192, 192, 3, 3), padding=1, epilogue=("bias", "silu"))


def names(problem, device=H100, **policy):
    return [candidate.solver.name for candidate in guesses(problem, device, Policy(**policy))]


@pytest.mark.parametrize(
    ("problem", "first"),
    [
        (WIDE, ["igemm_sm90"]),
        (half_problem((8, 3, 320, 480), (48, 3, 5, 5), stride=2, epilogue=("statistics",)), ["thin"]),
        (half_problem((32, 200, 30, 50), (200, 1, 3, 3), groups=200, direction="bwd_data"), ["depthwise_rows"]),
        (half_problem((1, 384, 3000), (384, 1, 7), groups=384, channels_last=False), ["depthwise_planes"]),
        (half_problem((32, 160, 40, 40), (160, 8, 3, 3), groups=20), ["grouped"]),
        (half_problem((64, 320, 20, 20), (640, 320, 1, 1), direction="bwd_weights"), []),
        (half_problem((1, 64, 4, 4), (64, 64, 1, 1)), []),
        (half_problem((8, 64, 30, 30), (64, 64, 3, 3), dtype=torch.float64), []),
    ],
    ids=str,
)
def test_each_kind_of_layer_gets_its_solver_or_stock(problem, first):
    assert names(problem)[:1] == first


def test_a_fused_problem_is_done_in_the_kernel():
    relay = replace(WIDE, direction="bwd_data", epilogue=(Op("norm_gradient", (0.0, 0.0, 0.0)),))
    assert next(guesses(relay, H100, Policy())).config["relay"] == 1


def test_the_policy_is_obeyed():
    assert "igemm_sm90" not in names(WIDE, selections=(Selection(exclude=("igemm_sm90",)),))
    assert names(WIDE, selections=(Selection(("aten",)),)) == []
    sums = half_problem((32, 3, 200, 200), (32, 3, 3, 3), direction="bwd_weights")
    assert names(sums)
    assert not names(sums, tuning=Tuning(workspace_limit=0))


def test_nothing_is_guessed_on_a_gpu_that_was_never_measured():
    assert names(WIDE, replace(H100, name="A100", arch=80)) == []


@pytest.mark.parametrize(("solver", "channels", "groups"), [("winograd", 64, 1), ("cpu_depthwise", 1, 64)])
def test_a_cpu_guess_is_right_and_needs_work_for_every_thread(solver, channels, groups):
    problem = Problem.create((2, 64, 34, 35), (64, channels, 3, 3), groups=groups, device="cpu", epilogue=("bias",))
    (guess,) = guesses(problem, CPU, Policy())
    assert guess.solver.name == solver
    verify(solver, problem, guess.config)
    assert names(problem, replace(CPU, processors=64)) == []


def test_guesses_come_near_the_stored_winners_without_their_records():
    summary = benchmark.summary(list(map(benchmark.judged, list(benchmark.measurements())[::23])))
    assert summary["config"] > 0.9 > 0.5 > summary["stock"]
    assert summary["tuned"] > 0.98


def test_the_shipped_fp32_records_are_the_stored_measurements():
    rows = {one.problem: one for one in benchmark.measurements()}
    for record in exchange.parse_export(json.loads((shipped.FOLDER / "h100_fp32.json").read_text())):
        row, winner = rows[record.problem], record.timed[0]
        assert winner.key == row.ours[0].key
        assert (winner.time_us, record.stock_us) == pytest.approx((row.ours[0].time_us, row.stock_us), abs=0.06)


@pytest.mark.parametrize("ours_us", [10.0, 120.0])
def test_shipping_writes_stocks_best_rivals_and_leaves_the_users_cache_alone(fresh, tmp_path, monkeypatch, ours_us):
    layer = torch.nn.Conv2d(64, 64, 13, padding=6, groups=64, bias=False)
    model = Workload(torch.nn.Sequential(layer, torch.nn.ReLU()), (torch.randn(2, 64, 16, 16),))
    monkeypatch.setattr(ship, "workload", lambda name: model)

    def timed(contest):
        for entry in running(contest.entries):
            entry.note(time_us=100.0 if entry.is_stock else ours_us)
        return True

    monkeypatch.setattr(rank, "_time", timed)
    monkeypatch.setattr(turns, "side_by_side", lambda function, jobs, _: itertools.starmap(function, jobs))
    with cf.using("aten", "cpu_depthwise"):
        said = ship.ship(["wide"], tmp_path, "cpu")
    (path,) = tmp_path.glob("*_models.json")
    records = exchange.parse_export(json.loads(path.read_text()))
    assert said == f"wrote {len(records)} records to {path}"
    assert "bwd_weights" in {record.problem.direction for record in records}
    assert {record.timed[0].solver for record in records} == {"cpu_depthwise" if ours_us < 100 else "aten"}
    assert not fresh.exists()


def tried(problem, device=H100, **policy):
    candidates, declined = entrants(problem, device, Policy(**{"tuning": Tuning()} | policy))
    return Counter(one.solver.name for one in candidates), {result.solver: result.reason for result in declined}


def test_a_models_tuning_leaves_out_what_is_expected_to_lose():
    counts, reasons = tried(WIDE)
    assert (counts["aten"], counts["igemm_sm90"], counts["igemm_sm80"]) == (1, 3, 0)
    assert "expected to be far slower" in reasons["igemm_sm80"]


def test_near_a_shipped_record_tuning_times_its_winner_and_little_else(monkeypatch):
    records = exchange.parse_export(json.loads((shipped.FOLDER / "h100_models.json").read_text()))
    records = [one for one in records if one.timed[0].solver == "igemm_sm90" and one.problem.x.shape[0] == 128][::20]
    near = [resized(one.problem, pitches_of(one.problem), (120, *sizes_of(one.problem)[1:])) for one in records]
    few = [entrants(problem, H100, Policy(tuning=Tuning()))[0] for problem in near]
    for record, candidates in zip(records, few, strict=True):
        assert record.timed[0].config in [one.config for one in candidates]
        assert {"aten"} == {"aten", "direct", "im2col_gemm"} & {one.solver.name for one in candidates}
        exact = entrants(record.problem, H100, Policy(tuning=Tuning()))[0]
        assert [one.config for one in exact if one.solver.name in costs.JUDGED] == [record.timed[0].config]
    monkeypatch.setattr(shipped, "families", lambda _: {})
    assert sum(map(len, few)) < sum(len(entrants(problem, H100, Policy(tuning=Tuning()))[0]) for problem in near)


@pytest.mark.parametrize(
    "options",
    [
        {"is_thorough": True},
        {"tuning": Tuning(search=True)},
        {"selections": (Selection(("aten", "igemm_sm80")),)},
        {"device": replace(H100, name="A100", arch=80)},
    ],
    ids=["find", "search", "using", "other GPU"],
)
def test_a_slower_solver_is_still_timed_when_it_is_asked_for_or_has_no_rival(options):
    assert tried(WIDE, **options)[0]["igemm_sm80"] >= 2


def test_tuning_keeps_both_ways_to_relay_and_a_config_for_any_size():
    relay = replace(WIDE, direction="bwd_data", epilogue=(Op("norm_gradient", (0.0, 0.0, 0.0)),))
    stem = half_problem((8, 3, 320, 480), (48, 3, 5, 5), stride=2)
    for problem, solver, key, wanted in (relay, "igemm_sm90", "relay", 3), (stem, "thin", "any_size", 1):
        candidates = entrants(problem, H100, Policy(tuning=Tuning()))[0]
        has_key = [key in one.config for one in candidates if one.solver.name == solver]
        assert sum(has_key) == wanted < len(has_key)
