"""Helpers for tests of the public API."""

import contextlib
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import torch_convfind as cf
from torch_convfind.algorithms import aten, registry
from torch_convfind.core.plan import Call, Plan
from torch_convfind.dispatch import checking, classes, foresight, searching, usage
from torch_convfind.dispatch.scope import state
from torch_convfind.graph import loading
from torch_convfind.ops import compiled, convolution, directions, fused, layout, lone
from torch_convfind.records import store
from torch_convfind.records.environment import environment as this_environment
from torch_convfind.records.record import Record, ranked
from torch_convfind.runtime import files
from torch_convfind.runtime.driver import describe_device
from torch_convfind.search.entrants import result_of


def forget_calls():
    state.forget_choices()
    usage.usages.clear()


def forget():
    """Drops what this process remembers, and leaves what is on disk."""
    forget_calls()
    foresight.stop()
    checking.forget()
    classes.forget()
    for memory in (store._found_here, searching._first_benchmark, files._warned):
        memory.clear()


def forget_plans():
    loading.loaders.clear()
    lone.lones.clear()
    for single in (layout.copy_in, layout.shuffled, directions.sum_of):
        single.lowerings.clear()
        single.programs.clear()
    fused._region.cache_clear()
    convolution.layers.clear()
    compiled._entries.clear()


@contextlib.contextmanager
def only_ours(*directions):
    """Excludes stock, and fails unless solvers of ours ran inside, in exactly these directions if any are given."""
    before = {row.problem: row.calls for row in cf.report()}
    with cf.using(exclude="aten"):
        yield
    ran = [row for row in cf.report() if row.calls > before.get(row.problem, 0)]
    assert ran
    assert "aten" not in {row.solver for row in ran}
    assert not directions or {row.direction for row in ran} == set(directions)


class Planted(cf.Solver):
    """Computes the exact result, then lets `after(output, tensors)` spoil or delay it. It counts its runs."""

    proved = True  # so that it runs where its runs are counted

    def __init__(self, name, after=lambda output, tensors: None, configs=({},), scratch=0):
        self.name, self.after, self._configs, self.scratch = name, after, configs, scratch
        self.runs = []

    def declines(self, problem, device):
        return "it takes no epilogue" if problem.epilogue else None

    def configs(self, problem, device):
        return self._configs

    def plan(self, problem, device, config):
        def solve(tensors):
            self.runs.append(config)
            with torch.backends.cudnn.flags(enabled=False):
                tensors[problem.output].copy_(aten.convolve(problem, tensors))
            self.after(tensors[problem.output], tensors)

        return Plan((Call(solve),), {"scratch": self.scratch} if self.scratch else {})


def plant_record(problem, origin="recorded", environment=None, **times_us):
    """Files a record in which each named solver's first config took that long, and returns it."""
    device = describe_device(torch.device(problem.device))
    firsts = {name: next(registry.candidates(name, problem, device)) for name in times_us}
    results = ranked(replace(result_of(firsts[name]), time_us=float(time)) for name, time in times_us.items())
    record = Record(problem, this_environment(device) | (environment or {}), results, origin)
    files.write(*store.serialised(record))
    return record


def torchrun(device, *command):
    """What a program prints on two ranks, or on one for each GPU."""
    ranks = ["--nproc-per-node", "2" if device == "cpu" else "gpu"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launch = [sys.executable, "-m", "torch.distributed.run", *ranks, *meeting, "--", *command]
    return subprocess.check_output(launch, text=True, timeout=300)


def pretrained(name):
    """The folder of a model from the Hugging Face hub. Without a network the test is skipped."""
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, "config.json")
        return Path(hf_hub_download(name, "model.safetensors")).parent
    except Exception as error:  # the client has many ways to say that there is no network
        pytest.skip(f"{name} cannot be downloaded: {error}")
