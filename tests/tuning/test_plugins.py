"""Users' solvers, the examples that show them, and the tools for debugging a kernel."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import torch_convfind as cf
from examples import custom_solver, fault_injection
from torch_convfind.algorithms import registry
from torch_convfind.cli import main
from torch_convfind.core.device import H100
from torch_convfind.runtime import compiler, driver, executable

from ..harness import assert_compiles_cleanly, verify
from ..test_runtime import on_mock, scale
from .common import convolve, problem

PLUGIN = """
import torch_convfind as cf
from tests.support import Planted
solver = Planted("installed")
"""


def test_entry_points_load_on_first_use_and_a_broken_one_only_warns(tmp_path, monkeypatch):
    (tmp_path / "some_plugin.py").write_text(PLUGIN)
    (tmp_path / "decorated_plugin.py").write_text(
        PLUGIN.replace("installed", "decorated") + "cf.register_solver(solver)"
    )
    (metadata := tmp_path / "plugin-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    entries = "a = some_plugin:solver\nb = decorated_plugin:solver\nc = absent_plugin:solver\n"
    (metadata / "entry_points.txt").write_text(f"[torch_convfind.solvers]\n{entries}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_plugin_failures", None)
    assert "some_plugin" not in sys.modules
    with pytest.warns(cf.ConvfindWarning, match="absent_plugin") as caught, cf.using("installed"):
        assert convolve() == ("installed", "forced")
    assert (len(caught), cf.solvers()) == (1, ["aten", "direct", "installed", "decorated"])
    assert main(["doctor"]) == 1


def test_the_custom_solver_serves_a_model(device):
    cf.register_solver(custom_solver.Pointwise)
    layer, x = torch.nn.Conv2d(3, 2, 1, bias=False, device=device), torch.randn(2, 3, 9, 15, device=device)
    expected = torch.conv2d(x.double(), layer.weight.double()).float()
    with cf.tuning(), cf.using("my_pointwise"), cf.debug():
        torch.testing.assert_close(cf.patch(layer)(x), expected)
    assert [(row.solver, row.source) for row in cf.report()] == [("my_pointwise", "found")]


def test_the_custom_solvers_cuda_kernel_compiles_and_is_right():
    cf.register_solver(custom_solver.Pointwise)
    layer = cf.Problem.create((2, 5, 13, 11), (16, 5, 1, 1), device="cuda", tf32=False)
    assert_compiles_cleanly("my_pointwise", layer)
    verify("my_pointwise", layer, 0)
    assert registry.declines("my_pointwise", problem(device="cuda"), H100)


def test_fault_injection_hits_one_layer_and_high_bits_matter():
    changed = fault_injection.main(["--bits", "0", "30", "--device", "cpu"])
    assert changed[0] < 0.01 < 0.1 < changed[30]


def test_debug_waits_after_each_launch_and_names_the_one_that_failed(monkeypatch):
    waits = []

    def wait_for(device):
        waits.append(device)
        if len(waits) == 5:
            raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(executable, "wait_for", wait_for)
    x, y, middle = map(cf.Address, ("x", "y", "middle"))
    loaded = on_mock(scale(x, middle, 2.0), scale(middle, y, 3.0), middle=16)
    with cf.debug():
        assert (loaded.run(torch.ones(4))[0].tolist(), len(waits)) == ([6] * 4, 3)
        with pytest.raises(RuntimeError, match="my_solver on my problem: kernel scale failed: an illegal memory"):
            loaded.run(torch.ones(4))
    assert (loaded.run(torch.ones(4))[0].tolist(), len(waits)) == ([6] * 4, 5)


def test_only_kernels_that_find_alone_used_are_unloaded(monkeypatch):
    monkeypatch.setattr(driver, "_MOST_BORROWED", 1)
    monkeypatch.setattr(driver, "_MOST_KEPT", 1)
    monkeypatch.setattr(driver, "translation_unit", lambda launch: launch.kernel.name)
    monkeypatch.setattr(compiler, "cubin", lambda source, arch: source)
    gpu = object.__new__(driver.Gpu)
    gpu._api, gpu._modules, gpu._kept, gpu.device = mock.MagicMock(), {}, set(), H100
    gpu._api.cuModuleLoadData = str
    gpu._in_context = lambda function, *arguments: function(*arguments)
    winner, *losers = (SimpleNamespace(kernel=SimpleNamespace(name=name)) for name in "abc")
    for launch in (winner, *losers):
        gpu.borrow(launch)
    gpu.function(winner)
    gpu.trim()
    assert sorted(call.args[0] for call in gpu._api.cuModuleUnload.call_args_list) == ["b", "c"]
    assert (gpu.has_room_for(["a"]), gpu.has_room_for(["b"])) == (True, False)


@pytest.mark.gpu
def test_an_unloaded_kernel_is_loaded_again(monkeypatch):
    monkeypatch.setattr(driver, "_MOST_BORROWED", 0)
    gpu = driver.gpu(0)
    with cf.tuning(), cf.using("direct"):
        cf.find(problem(device="cuda", direction="bwd_data"))
        assert gpu._modules.keys() <= gpu._kept
        assert convolve(device="cuda", backward=True) == ("direct", "found")
