"""Immediate mode: ResNet-50 tuned at batch 128 and 224 px, then trained at batch 96 and 256 px with no tuning.

It times the first step, and later ones beside stock's. Tuning happens in another process, so that this one starts with
no kernel loaded; `--cache` reuses a folder where it has been done.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torchvision

import torch_convfind as cf

from . import served, suite

Step = Callable[[], Any]


def steps(name: str, batch: int, size: int, device: str) -> tuple[Step, Step]:
    """A training step of the stock model, and of a patched copy."""
    model = torchvision.models.get_model(name).to(device, memory_format=torch.channels_last)
    x = torch.randn(batch, 3, size, size, device=device).contiguous(memory_format=torch.channels_last)
    labels = torch.randint(1000, (batch,), device=device)

    def step(model: torch.nn.Module) -> None:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = torch.nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        model.zero_grad()

    patched = cf.patch(copy.deepcopy(model))
    return lambda: step(model), lambda: step(patched)


def seconds(step: Step, device: str, repeats: int = 1) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    began = time.perf_counter()
    for _ in range(repeats):
        step()
    synchronize()
    return (time.perf_counter() - began) / repeats


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    device = arguments.device
    stock, ours = steps(arguments.model, *arguments.run, device)
    first = seconds(ours, device)
    torch.backends.cudnn.benchmark = True  # only now, since it makes cuDNN time kernels too
    for step in (stock, ours):
        seconds(step, device)
        cf.wait()
        seconds(step, device)
    before = served.calls()
    rounds = [[1e3 * seconds(step, device, 4) for step in (stock, ours)] for _ in range(5)]
    stock_ms, ours_ms = map(statistics.median, zip(*rounds, strict=True))
    return {
        "first_step_s": round(first, 2),
        "stock_step_ms": round(stock_ms, 2),
        "patched_step_ms": round(ours_ms, 2),
        "speedup": round(stock_ms / ours_ms, 3),
        "our_share": served.our_share(before),
        "sources": dict(Counter(row.source for row in cf.report())),
    }


def main() -> None:
    parser = suite.parser(__doc__, "immediate")
    parser.add_argument("--cache", help="a folder that already has the records of the tuned size")
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--tuned", type=int, nargs=2, default=(128, 224), metavar=("BATCH", "PIXELS"))
    parser.add_argument("--run", type=int, nargs=2, default=(96, 256), metavar=("BATCH", "PIXELS"))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tune-only", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    if arguments.tune_only:
        torch.backends.cudnn.benchmark = True
        with cf.tuning():
            steps(arguments.model, *arguments.tuned, arguments.device)[1]()
        return
    with contextlib.nullcontext(arguments.cache) if arguments.cache else tempfile.TemporaryDirectory() as cache:
        os.environ["TORCH_CONVFIND_CACHE"] = cache
        if not arguments.cache:
            subprocess.run([sys.executable, "-m", "benchmarks.immediate", *sys.argv[1:], "--tune-only"], check=True)
        results = measure(arguments)
    suite.save(arguments, arguments.device, results)
    print(*(f"{name}={value}" for name, value in results.items()))


if __name__ == "__main__":
    main()
