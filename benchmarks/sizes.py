"""What a new size and a first call cost. Every measurement has a process and an empty cache of its own.

streams  a model's mean time at batch 1 on inputs that are each of a new size, after a warm-up pass on as many others
layer    a patched layer's first call at a new size of a tuned class
first    the first call of `fuse` without `tuning()`, beside the part of a cold `torch.compile`'s that is on one thread
untuned  the device time of `fuse` without `tuning()`, once warm, and then tuned
tuning   the processor time of a first tuning, and for ResNet-50, which has the machine to itself, the wall time
memory   the host memory that many sizes add

`untuned` and `tuning` have `cudnn.benchmark` on. `first` has it off: the compiler's time leaves out cuDNN's search.
"""

from __future__ import annotations

import argparse
import itertools
import os
import random
import resource
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

import torch_convfind as cf

from . import steps, suite, turns, workloads
from .other_models import OTHERS
from .real_models import MODELS
from .served import calls, our_share
from .steps import DEVICE

WHERE, DTYPE = torch.device(DEVICE), torch.bfloat16 if DEVICE == "cuda" else torch.float32
# The number of inputs in a pass, and every shape that they are drawn from.
STREAMS = {
    "hifigan": (200, [(1, frames, 80) for frames in range(50, 1501)]),
    "sd_vae_decode": (30, [(1, 16, *sides) for sides in itertools.product(range(64, 137, 8), repeat=2)]),
    "yolo11m": (50, [(1, 3, *sides) for sides in itertools.product(range(320, 961, 32), repeat=2)]),
}
LAYERS = {
    "depthwise": lambda: nn.Conv1d(192, 192, 7, padding=3, groups=192),
    "dense": lambda: nn.Conv1d(192, 192, 3, padding=1),
    "tiny": lambda: nn.Conv1d(4, 8, 3),
}
RESNET = "train:resnet50:128"
UNTUNED = (*MODELS, *OTHERS, RESNET, "train:regnet_y_3_2gf:128", "train:densenet121:128")


def with_empty_caches(function: Callable[..., Any], *arguments: Any) -> Any:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        caches = ("TORCH_CONVFIND_CACHE", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")  # NVRTC uses the last
        os.environ |= {name: f"{folder}/{name}" for name in caches}
        return function(*arguments)


def seconds(work: Callable[[], object]) -> float:
    wait = torch.get_device_module(DEVICE).synchronize
    wait()
    began = suite.clock(WHERE)
    work()
    wait()
    return suite.clock(WHERE) - began


@torch.no_grad()
def stream(name: str, way: str, most: int) -> dict[str, float]:
    torch.backends.cudnn.benchmark = way == "stock_benchmark"
    (count, shapes), (model, _, call) = STREAMS[name], MODELS[name](False)
    call = (lambda model, x: model(x)) if name == "yolo11m" else call  # whose own is for training
    model.eval().to(DEVICE, DTYPE)
    drawn = random.Random(0).sample(shapes, 2 * count)[: 2 * most]
    inputs = [torch.randn(shape, device=DEVICE, dtype=DTYPE) for shape in drawn]
    model = cf.fuse(model) if way.startswith("fused") else model

    def one_pass(first: int) -> None:
        for x in inputs[first::2]:
            call(model, x)

    with turns.tuning() if way == "fused_tuned" else turns.card(shared=True):
        one_pass(0)
        cf.wait()
    with turns.alone():
        before, took = calls(), seconds(lambda: one_pass(1))
    found = {f"{way}_ms": round(took * 1e3 / (len(inputs) // 2), 2)}
    return found | ({f"{way}_our_share": our_share(before)} if before else {})


@torch.no_grad()
def first_call(name: str, is_patched: bool) -> dict[str, float]:
    layer = LAYERS[name]().to(DEVICE, DTYPE)

    def took(length: int) -> float:
        x = torch.randn(1, layer.in_channels, length, device=DEVICE, dtype=DTYPE)
        return seconds(lambda: layer(x))

    if is_patched:
        cf.patch(layer)
    with turns.tuning() if is_patched else turns.card(shared=True):
        took(4000)
    with turns.card(shared=True):
        for length in (3003, 3997, 4999):  # a kernel for ragged lengths may still be compiling
            took(length)
        cf.wait()
    with turns.alone():
        before, time_us = calls(), round(1e6 * statistics.median(map(took, range(3001, 5000, 10))), 1)
    return {"ours_us": time_us, "our_share": our_share(before)} if is_patched else {"stock_us": time_us}


def step_of(name: str, way: str) -> steps.Step:
    if name in MODELS | OTHERS:
        return workloads.make_step(name, way)[0]
    return steps.make_step(steps.Case.parse(name), 224, *((cf.fuse, None) if way == "fused" else (None, True)))


def first_step(name: str, way: str) -> dict[str, float]:
    """Other jobs can only lengthen ours."""
    step = step_of(name, way)
    if way == "fused":
        with turns.card(shared=True):
            return {"ours_s": round(seconds(step), 1)}
    return {"compile_thread_s": turns.first_step(step, way)}


def untuned(name: str) -> dict[str, float]:
    def device_ms() -> float:
        with turns.card():
            step()
            ms = sum(workloads.kernel_times(step).values())
            torch.cuda.empty_cache()
        return round(ms, 3)

    torch.backends.cudnn.benchmark = True
    step = step_of(name, "fused")
    with turns.card(shared=True):
        for _ in range(3):  # a fusion is asked for once its parts are ready
            step()
            torch.cuda.empty_cache()
            cf.wait()
    before = device_ms()
    turns.first_step(step, "fused", force=True)  # or at a shipped size it would time only what has just served
    after = device_ms()
    return {"untuned_ms": before, "tuned_ms": after, "share_of_tuned": round(after / before, 3)}


def tuning(name: str) -> dict[str, float]:
    def processor_seconds() -> float:
        return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))

    torch.backends.cudnn.benchmark = True
    step, before = step_of(name, "fused"), processor_seconds()
    if name != RESNET:
        turns.first_step(step, "fused")
        return {"processor_s": round(processor_seconds() - before, 1)}
    with turns.alone(), cf.tuning():
        wall = seconds(step)
    return {"processor_s": round(processor_seconds() - before, 1), "wall_s": round(wall, 1)}


def added_megabytes(is_fused: bool, count: int) -> dict[str, int]:
    def resident() -> int:
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() >> 20

    model = nn.Sequential(nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.GELU(), nn.Conv1d(8, 8, 3), nn.ReLU()).to(DEVICE)
    model, before = cf.fuse(model) if is_fused else model, 0
    with turns.card(shared=True):
        for number in range(count):
            model(torch.randn(1 + number % 4, 4, 100 + number // 4, device=DEVICE)).sum().backward()
            before = resident() if number == 0 else before
    return {"fused_mb" if is_fused else "stock_mb": resident() - before}


def jobs_of(part: str, arguments: argparse.Namespace) -> list[tuple[str, tuple[Any, ...]]]:
    """Each with the name of the row to which it adds."""

    def chosen(*names: str) -> list[str]:
        return [name for name in names if name in (arguments.models or names)]

    if part == "streams":
        most = dict.fromkeys(arguments.ways, arguments.most) | {"stock_benchmark": arguments.most_benchmarked}
        return [(name, (stream, name, way, most[way])) for name in chosen(*STREAMS) for way in arguments.ways]
    if part == "layer":
        return [(name, (first_call, name, on)) for name in LAYERS for on in (False, True)]
    if part == "first":
        ways = ["fused", *["compiled-stock"] * (not arguments.no_compile)]
        return [(name, (first_step, name, way)) for name in chosen(*UNTUNED) for way in ways]
    if part == "untuned":
        return [(name, (untuned, name)) for name in chosen(*UNTUNED)]
    if part == "tuning":
        return [(name, (tuning, name)) for name in chosen("yolo11m", "hifigan", RESNET)]
    return [(f"{arguments.sizes} sizes", (added_megabytes, on, arguments.sizes)) for on in (False, True)]


def main() -> None:
    parser = suite.parser(__doc__, "sizes" if DEVICE == "cuda" else "sizes_cpu")
    parts = ["streams", "layer", "memory", *["first", "untuned", "tuning"] * (DEVICE == "cuda")]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--models", nargs="+", help="only these")
    parser.add_argument("--most", type=int, default=200, help="inputs in a pass of a stream")
    parser.add_argument("--sizes", type=int, default=20000, help="for memory")
    ways = ["stock", *["stock_benchmark"] * (DEVICE == "cuda"), "fused", "fused_tuned"]
    parser.add_argument("--ways", nargs="+", choices=ways, default=ways, help="for streams")
    parser.add_argument("--most-benchmarked", type=int, default=200, help="--most for stock with cudnn.benchmark")
    parser.add_argument(
        "--no-compile", action="store_true", help="for first; `workloads` also gives the compiler's time"
    )
    turns.add_jobs_option(parser)
    arguments = parser.parse_args()
    results = {"most": arguments.most, "most_benchmarked": arguments.most_benchmarked}
    jobs = [(part, name, job) for part in arguments.parts for name, job in jobs_of(part, arguments)]
    found = turns.side_by_side(with_empty_caches, [job for *_, job in jobs], arguments.jobs)
    for (part, name, _), row in zip(jobs, found, strict=True):
        results.setdefault(part, {}).setdefault(name, {}).update(row or {})
        suite.save(arguments, DEVICE, results)
        print(f"{part:9}{name:26}", *(f"{key} {value}" for key, value in (row or {"failed": ""}).items()), flush=True)


if __name__ == "__main__":
    main()
