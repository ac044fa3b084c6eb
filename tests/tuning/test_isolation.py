"""What is not proved on this hardware runs in a worker, and what killed one process is kept from the next."""

import contextlib
import os
import signal
import sys
import threading
from dataclasses import replace

import pytest
import torch

import torch_convfind as cf
from torch_convfind.algorithms import registry
from torch_convfind.core.device import H100
from torch_convfind.records import casualties
from torch_convfind.runtime.driver import describe_device
from torch_convfind.search import isolation, rank
from torch_convfind.search.entrants import result_of

from ..support import Planted, forget
from .common import convolve, problem, reasons


class Unproved(Planted):
    proved = cf.Solver.proved


def test_plugins_run_in_a_worker_as_far_as_they_can(monkeypatch):
    monkeypatch.setattr(torch, "loaded_by_the_program", None, raising=False)
    crashes = cf.register_solver(Unproved("crashes", lambda *_: os._exit(3)))
    sound = cf.register_solver(Unproved("sound"))
    local = cf.register_solver(Unproved("local", lambda *_: torch.loaded_by_the_program))
    unsendable = cf.register_solver(Unproved("unsendable"))
    unsendable.lock = threading.Lock()
    with pytest.warns(cf.ConvfindWarning, match="runs in this process"), cf.tuning():
        ranking = cf.find(problem())
    assert reasons(ranking) == {"crashes": "it crashed: exit status 3"}
    assert not reasons(ranking, "declined")
    assert not crashes.runs
    assert all(solver.runs for solver in (sound, local, unsendable))


@pytest.mark.parametrize(
    ("plugin", "options", "in_worker"),
    [
        (None, {}, False),
        (None, {"search": True}, True),
        (None, {"search": True, "isolate": False}, False),
        (Planted, {}, False),
        (Planted, {"isolate": True}, True),
        (Unproved, {}, True),
        (Unproved, {"isolate": False}, False),
    ],
)
def test_where_find_runs(monkeypatch, plugin, options, in_worker):
    sent = []
    monkeypatch.setattr(isolation, "_in_worker", lambda *job: sent.append(job) or rank.measure(*job[:2]))
    if plugin:
        cf.register_solver(plugin("plugin"))
    with cf.tuning(**options):
        convolve()
    assert bool(sent) == in_worker


@pytest.mark.parametrize(("arch", "proved"), [(80, False), (89, False), (90, True), (100, False), (120, False)])
def test_our_kernels_are_proved_only_on_hopper(arch, proved):
    layer, device = problem(device="cuda"), replace(H100, arch=arch)
    assert next(registry.candidates("direct", layer, device)).is_proved == proved
    assert next(registry.candidates("aten", layer, device)).is_proved


def test_where_no_worker_can_start_find_runs_here(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    monkeypatch.setattr(isolation, "_without_workers", set())
    solver = cf.register_solver(Unproved("plugin"))
    with pytest.warns(cf.ConvfindWarning, match="no worker process could start"), cf.tuning():
        assert convolve()[1] == "found"
    assert solver.runs


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_candidate_that_killed_a_process_is_not_run_by_the_next():
    parent, threads = os.getpid(), torch.get_num_threads()
    killer = Planted("killer", lambda *_: os.getpid() == parent or os.kill(os.getpid(), signal.SIGKILL))
    cf.register_solver(killer)
    if not (child := os.fork()):
        with contextlib.suppress(BaseException), cf.using("killer"):
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
            torch.get_num_threads = lambda: threads
            cf.find(problem())
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL

    with pytest.warns(cf.ConvfindWarning, match="died while running killer"):
        assert reasons(cf.find(problem())) == {"killer": casualties.DIED}
    with cf.using("killer"), pytest.raises(cf.NoSolverError, match="died"):
        convolve()
    assert not killer.runs

    with cf.tuning(force=True, isolate=False):
        cf.find(problem())
    forget()
    assert not reasons(cf.find(problem()))


def test_a_candidate_that_another_process_is_still_running_is_no_casualty():
    device = describe_device(torch.device("cpu"))
    note = casualties.Note(problem(), device)
    note.write(casualties.tag(result_of(next(registry.candidates("direct", problem(), device)))))
    assert not casualties.reasons(problem(), device)
    note.close(keep=True)
    assert casualties.reasons(problem(), device)
