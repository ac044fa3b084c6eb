"""What Find costs: ResNet-50's first tuning step, a tuned step's peak memory, a cache hit's host time, and the import.

MobileNetV2's patched step shows the host time of a whole model. Without a GPU, the two models are left out.
The first figure means what it says only if TORCH_CONVFIND_CACHE names an empty folder, so by default it is given one.
"""

from __future__ import annotations

import contextlib
import copy
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torchvision

import torch_convfind as cf

from . import suite, turns
from .served import calls, our_share
from .steps import DEVICE, Case, Step, make_step


def seconds(step: Step, repeats: int = 1) -> float:
    torch.get_device_module(DEVICE).synchronize()
    began = time.perf_counter()
    for _ in range(repeats):
        step()
    torch.get_device_module(DEVICE).synchronize()
    return (time.perf_counter() - began) / repeats


def peak_bytes(step: Step) -> int:
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - held


def training_step(model: torch.nn.Module, x: torch.Tensor) -> Step:
    labels = torch.randint(1000, (len(x),), device="cuda")

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        model.zero_grad()

    return step


def resnet50() -> dict[str, float]:
    model = torchvision.models.resnet50().cuda().to(memory_format=torch.channels_last)
    x = torch.randn(128, 3, 224, 224, device="cuda").contiguous(memory_format=torch.channels_last)
    stock, ours = training_step(model, x), training_step(cf.patch(copy.deepcopy(model)), x)
    with cf.tuning():
        first = seconds(ours)
    before = calls()
    rounds = [[1e3 * seconds(step, 4) for step in (stock, ours)] for _ in range(7)]
    stock_ms, ours_ms = map(statistics.median, zip(*rounds[2:], strict=True))
    return {
        "first_tuning_step_s": first,
        "stock_step_ms": stock_ms,
        "patched_step_ms": ours_ms,
        "peak_memory_ratio": peak_bytes(ours) / peak_bytes(stock),
        "our_share": our_share(before),
    }


def in_turns(case: str) -> dict[str, float]:
    """The step of `benchmarks.models`. One that the host bounds drifts by a tenth, so stock and `patch` take turns."""
    stock, ours = (make_step(Case.parse(case), 224, rewrite) for rewrite in (None, cf.patch))
    turns.first_step(stock, "stock")
    turns.first_step(ours, "patched")
    with turns.alone():
        before = calls()
        rounds = [[1e3 * seconds(step, 3) for step in (stock, ours)] for _ in range(43)][3:]
    stock_ms, ours_ms = map(statistics.median, zip(*rounds, strict=True))
    quartiles = statistics.quantiles(theirs / own for theirs, own in rounds)
    speeds = dict(zip(("speed_lower_quartile", "speed", "speed_upper_quartile"), quartiles, strict=True))
    return {"stock_step_ms": stock_ms, "patched_step_ms": ours_ms, **speeds, "our_share": our_share(before)}


def host_time(*names: str, exclude: tuple[str, ...] = ()) -> dict[str, float]:
    """Forward plus backward of a layer so small that its arithmetic is never waited for."""
    dtype, channels, size = (torch.bfloat16, 64, 14) if DEVICE == "cuda" else (torch.float32, 2, 2)
    layout = {"device": DEVICE, "dtype": dtype, "memory_format": torch.channels_last}
    stock = torch.nn.Conv2d(channels, channels, 3, padding=1, bias=False).to(**layout)
    x, grad = (torch.randn(2, channels, size, size).to(**layout).requires_grad_() for _ in range(2))
    steps = [
        lambda m=m: torch.autograd.grad(m(x), (x, m.weight), grad) for m in (stock, cf.patch(copy.deepcopy(stock)))
    ]
    with cf.using(*names, exclude=exclude):
        with cf.tuning():
            steps[1]()
        rounds = [[1e6 * seconds(step, 200) for step in steps] for _ in range(11)]
    stock_us, ours_us = map(statistics.median, zip(*rounds, strict=True))
    return {"stock_us": stock_us, "ours_us": ours_us, "ratio": ours_us / stock_us}


def import_time() -> dict[str, float]:
    """Seconds beyond torch's own import."""
    script = (
        "import time, torch; began = time.perf_counter(); import torch_convfind; print(time.perf_counter() - began)"
    )
    return {
        "seconds": statistics.median(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(3))
    }


OURS = [name for name in cf.solvers() if not name.startswith("aten")]
MEASUREMENTS: dict[str, Callable[[], dict[str, float]]] = {
    **({"resnet50": resnet50, "mobilenet_v2": lambda: in_turns("train:mobilenet_v2:128")} if DEVICE == "cuda" else {}),
    "hit_on_our_kernels": lambda: host_time(exclude=("aten",)),
    "hit_on_stock": lambda: host_time("aten"),
    "hit_on_both": lambda: host_time(
        "aten:bwd_weights", *(f"{name}:{d}" for name in OURS for d in ("fwd", "bwd_data"))
    ),
    "import": import_time,
}


def main() -> None:
    parser = suite.parser(__doc__, "overheads" if DEVICE == "cuda" else "overheads_cpu")
    parser.add_argument("--cache", help="an empty folder to leave the records in")
    parser.add_argument("--only", nargs="+", choices=MEASUREMENTS, default=list(MEASUREMENTS))
    arguments = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    with contextlib.nullcontext(arguments.cache) if arguments.cache else tempfile.TemporaryDirectory() as cache:
        os.environ["TORCH_CONVFIND_CACHE"] = cache
        os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC keeps a cache of its own
        results = {}
        for name in arguments.only:
            results[name] = MEASUREMENTS[name]()
            print(name, *(f"{key}={value:.2f}" for key, value in results[name].items()), flush=True)
            suite.save(arguments, DEVICE, results)


if __name__ == "__main__":
    main()
