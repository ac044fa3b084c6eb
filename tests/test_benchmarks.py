"""The benchmarks need a GPU to run, but must not rot without one."""

import importlib
import itertools
import json
import pkgutil
import types

import pytest
import torch

import benchmarks
import torch_convfind as cf
from benchmarks import averages, chart, fallback, layers, models, reported, served, suite, turns


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(benchmarks.__path__)])
def test_imports_and_says_what_it_measures(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__


def test_rows_are_selected_by_family_or_name():
    jobs = layers.selected(["tf32-nchw:batch1,s1.3x3"])
    assert [(layer.name, direction) for layer, _, direction in jobs][2:4] == [
        ("s1.3x3", "bwd_weights"),
        ("3x3.64", "fwd"),
    ]
    with pytest.raises(SystemExit, match="is not a mode"):
        layers.selected(["bf16-nhwc:resnet51"])


def test_averages():
    rows = [{"count": 3, "stock_us": 2.0, "ours_us": 1.0}, {"count": 1, "stock_us": 4.0, "ours_us": 8.0}]
    assert [f(rows, "ours_us") for f in (averages.weighted, averages.geometric, averages.worst)] == pytest.approx(
        [10 / 11, 1, 0.5]
    )


def test_the_stored_results_can_be_summarised_and_drawn(tmp_path):
    results = json.loads((suite.FOLDER / "results" / "layers.json").read_text())
    assert "ResNet-50 without its stem" in averages.summary(results["rows"])
    chart.draw(results, tmp_path / "layers.png")
    chart.draw_models(chart.stored(suite.FOLDER / "results", *chart.MODEL_FILES), tmp_path / "models.png")
    assert [path.read_bytes()[:4] for path in tmp_path.iterdir()] == [b"\x89PNG"] * 2


def test_a_models_bars_all_come_from_one_run():
    partial = {"models": {"rrdb": {"stock": {"ms": 9}, "fused": {"ms": 1}}}}
    whole = {"models": {"rrdb": {"stock": {"peak_gib": 1}, "compiled-stock": {"ms": 4}, "fused": {"ms": 2}}}}
    assert chart.model_times([partial, whole]) == {chart.MODELS["rrdb"]: {"compiled-stock": 4, "fused": 2}}


def test_each_ratio_is_of_its_own_two_figures():
    results = {models.RESNET: {"stock": {"ms": 30.0}, "patched": {"ms": 31.0}, "fused": {"ms": 13.0}}}
    lines = [line.split() for line in models.summary(results).splitlines()[1:]]
    assert [(line[1], line[-1]) for line in lines] == [("fused", "2.31x"), ("patched", "0.97x")]
    assert models.ways_of("train:efficientnet_b0:128") == ["stock", "patched"]


def test_the_fallback_is_another_solver_of_ours(fresh):
    row = fallback.measure(cf.Problem.create((2, 8, 6, 6), (8, 8, 3, 3), device="cpu"), torch.device("cpu"))
    assert len({"aten", row["winner"], row["next"]}) == 3
    assert min(row["winner_us"], row["next_us"]) > 0


def test_a_reported_layer_is_timed_beside_stock(fresh):
    row = reported.measure(cf.Problem.create((2, 8, 6, 6), (8, 8, 3, 3), device="cpu"), torch.device("cpu"))
    assert row["choice"].split()[0] in cf.solvers()
    assert min(row["stock_us"], row["choice_us"]) > 0


def test_the_compilers_time_counts_every_graph(monkeypatch):
    def broken(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    monkeypatch.setattr(turns, "time", types.SimpleNamespace(thread_time=itertools.count().__next__))
    monkeypatch.setattr(turns, "_waits", [])
    step = torch.compile(broken, backend="eager")
    assert turns.first_step(lambda: step(torch.ones(2)), "compiled-stock") == 2


def test_our_share_is_of_the_arithmetic_since_the_counts_were_taken(fresh):
    layer = cf.patch(torch.nn.Conv2d(8, 8, 3))
    assert served.our_share({}) == 0
    with torch.no_grad():
        with cf.using("aten"):
            layer(torch.randn(3, 8, 6, 6))
        before = served.calls()
        with cf.using("im2col_gemm"):
            layer(torch.randn(1, 8, 6, 6))
    assert (served.our_share({}), served.our_share(before)) == (0.25, 1)
