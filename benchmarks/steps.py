"""One training or inference step of a torchvision model, and its time and memory."""

from __future__ import annotations

import gc
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torchvision

import torch_convfind

from . import served, turns

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Step = Callable[[], Any]
Times = dict[str, float]


class Case(NamedTuple):
    training: bool
    model: str
    batch: int
    variant: str

    @classmethod
    def parse(cls, text: str) -> Case:
        task, model, batch, variant, *extra = *text.split(":"), "", "", ""
        known = task in ("train", "infer") and model in torchvision.models.list_models(torchvision.models)
        varies = variant == "" or (task == "train" and variant in ("nchw", "fp32"))
        if not (known and varies and batch.isdecimal() and int(batch) > 0 and not any(extra)):
            raise SystemExit(
                f"{text!r} is not train:MODEL:BATCH[:nchw|:fp32] or infer:MODEL:BATCH of a torchvision model"
            )
        return cls(task == "train", model, int(batch), variant)


def make_step(case: Case, size: int, rewrite: Callable[[Any], Any] | None, is_compiled: bool = False) -> Step:
    """`rewrite` is None for stock."""
    torch.manual_seed(0)
    model = torchvision.models.get_model(case.model).train(case.training)
    layout = torch.contiguous_format if case.variant else torch.channels_last
    narrow = DEVICE == "cuda" and case.variant != "fp32"
    dtype = torch.bfloat16 if narrow and not case.training else torch.float32
    if not (case.training or rewrite):
        from torch.fx.experimental.optimization import fuse

        model = fuse(model)
    model.to(DEVICE, dtype, memory_format=layout)
    x = torch.randn(case.batch, 3, size, size, device=DEVICE, dtype=dtype).contiguous(memory_format=layout)
    run = rewrite(model) if rewrite else model
    run = turns.compiled(run) if is_compiled else run
    if not case.training:
        return torch.no_grad()(lambda: run(x))

    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, fused=True)
    labels = torch.randint(1000, (case.batch,), device=DEVICE)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=narrow, cache_enabled=False):
            loss = torch.nn.functional.cross_entropy(run(x), labels)
        loss.backward()
        optimizer.step()

    return step


def wall_ms(step: Step, repeats: int) -> float:
    """The median of three rounds, after one to warm up."""
    rounds, wait = [], torch.get_device_module(DEVICE).synchronize
    for count in (3, repeats, repeats, repeats):
        wait()
        began = time.perf_counter()
        for _ in range(count):
            step()
        wait()
        rounds.append((time.perf_counter() - began) * 1e3 / count)
    return statistics.median(rounds[1:])


def graphed(step: Step) -> Step:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        step()
    return graph.replay


def python_calls(step: Step) -> int:
    """Of functions in the package."""
    folder, files = os.path.dirname(torch_convfind.__file__), list[str]()
    with torch.autograd.set_multithreading_enabled(False):
        step()
        sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename))
        try:
            step()
        finally:
            sys.setprofile(None)
    return sum(name.startswith(folder) for name in files)


def measure(step: Step, is_ours: bool) -> Times:
    gc.collect()  # earlier models must not count toward the peak
    before, plain_ms = served.calls(), wall_ms(step, 3 if DEVICE == "cpu" else 10)
    ours = {"our_share": served.our_share(before), "python_calls": python_calls(step)} if is_ours else {}
    if DEVICE == "cpu":
        return {"ms": round(plain_ms, 3), **ours}
    torch.cuda.reset_peak_memory_stats()
    step()
    peak = torch.cuda.max_memory_allocated()
    times = {"ms": round(plain_ms, 3), "peak_gib": round(peak / 2**30, 3), **ours}
    return times | {"graph_ms": round(wall_ms(graphed(step), max(10, int(100 / plain_ms))), 3)}
