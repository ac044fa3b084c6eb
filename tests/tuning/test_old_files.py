"""Files in `data/format1`, which torch_convfind 0.1 wrote before pins had files of their own, still open whole.

Under `slow` and `wrong` they name two planted solvers. Size 6 was tuned, 20 tuned and pinned, 60 imported with a pin.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import torch_convfind as cf
from torch_convfind.algorithms import registry
from torch_convfind.core.device import H100
from torch_convfind.records import environment, store
from torch_convfind.runtime import compiler, driver

from ..support import Planted, forget
from .common import convolve, problem, reasons

pytestmark = pytest.mark.filterwarnings("error::torch_convfind.ConvfindWarning")
DATA = Path(__file__).parents[1] / "data" / "format1"


@pytest.fixture(autouse=True)
def _as_it_was(monkeypatch):
    monkeypatch.setattr(driver, "_processor_name", lambda: "Some CPU")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(torch, "__version__", "2.11.0")
    del registry._solvers["direct"]
    for name in ("slow", "wrong"):
        cf.register_solver(Planted(name))


def assert_served_and_exported_as_before(path):
    served = [convolve(size=size) for size in (6, 20, 60)]
    assert served == [("aten", "recorded"), ("slow", "forced"), ("slow", "forced")]
    assert cf.export_records(path) == 4

    def groups(file):
        return sorted(json.loads(file.read_text())["groups"], key=str)

    assert groups(path) == groups(DATA / "records.json")


def test_a_cache(fresh, tmp_path, finds):
    shutil.copytree(DATA / "cache", fresh)
    assert_served_and_exported_as_before(tmp_path / "again.json")
    assert reasons(cf.find(problem())) == {"wrong": "y[0, 0, 0, 1] is 2, not 1"}
    assert not finds


def test_an_export(tmp_path):
    assert cf.import_records(DATA / "records.json") == 4
    assert_served_and_exported_as_before(tmp_path / "again.json")


def test_a_problem_file():
    assert cf.load_problems(DATA / "problems.jsonl") == [problem(size=6), problem(size=20)]


def test_a_pin_inside_a_record_outlasts_force_until_it_is_unpinned(fresh):
    shutil.copytree(DATA / "cache", fresh)
    with cf.tuning(force=True, isolate=False):
        cf.find(problem(size=20))
    forget()
    assert convolve(size=20) == ("slow", "forced")
    cf.unpin(problem(size=20))
    forget()
    assert convolve(size=20)[1] == "recorded"


def test_a_gpu_record_is_one_with_benchmark_off_and_its_pin_holds_either_way(fresh, monkeypatch):
    monkeypatch.setattr(environment, "cudnn_version", lambda: 92400)
    monkeypatch.setattr(compiler, "version", lambda: (13, 0))
    shutil.copytree(DATA / "cache", fresh)
    (old,) = (record for record in store.stored() if record.problem.device == "cuda")
    assert store.load(old.problem, H100) == old
    benchmarked = replace(old.problem, benchmark=True)
    assert store.load(benchmarked, H100) is None
    assert [record.pinned for record in store.Family(benchmarked, H100).related()] == [("halo_sm90", (("rows", 16),))]
