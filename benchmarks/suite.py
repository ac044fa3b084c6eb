"""The layer suite, and the files that benchmarks write."""

from __future__ import annotations

import argparse
import csv
import datetime
import json
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import torch_convfind as cf
from torch_convfind.core.problem import DIRECTIONS, Direction
from torch_convfind.runtime.driver import describe_device
from torch_convfind.search.check import seeded_inputs

from .stopwatch import Stopwatch

FOLDER = Path(__file__).parent
PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16, "tf32": torch.float32, "fp32": torch.float32}


@dataclass(frozen=True)
class Layer:
    """A row of layers.csv. `count` is how often ResNet-50 uses it."""

    family: str
    name: str
    n: int
    c: int
    h: int
    w: int
    k: int
    r: int
    s: int
    stride: int
    pad: int
    dilation: int
    groups: int
    transposed: int
    count: int

    @property
    def directions(self) -> Sequence[Direction]:
        return ("fwd",) if self.family == "batch1" else DIRECTIONS

    def problem(self, mode: str, direction: Direction = "fwd", device: str = "cuda", **options: Any) -> cf.Problem:
        """`mode` is a precision and a layout, such as bf16-nhwc or tf32-nchw."""
        precision, layout = mode.split("-")
        outer, inner = (self.c, self.k) if self.transposed else (self.k, self.c)
        return cf.Problem.create(
            (self.n, self.c, self.h, self.w),
            (outer, inner // self.groups, self.r, self.s),
            stride=self.stride,
            padding=self.pad,
            dilation=self.dilation,
            groups=self.groups,
            transposed=bool(self.transposed),
            direction=direction,
            device=device,
            dtype=PRECISIONS[precision],
            channels_last={"nhwc": True, "nchw": False}[layout],
            tf32=precision == "tf32",
            **options,
        )


def layers() -> list[Layer]:
    with (FOLDER / "layers.csv").open(newline="") as file:
        return [Layer(family, name, *map(int, sizes)) for family, name, *sizes in list(csv.reader(file))[1:]]


def timed_again(problem: cf.Problem, where: torch.device, functions: Sequence[Callable[..., Any]]) -> list[float]:
    """The microseconds of each function of the problem's inputs, taken in turns and apart from Find."""
    output_bytes = problem.output_view.numel * problem.dtype.itemsize
    stopwatch = Stopwatch(lambda: list(seeded_inputs(problem, where).values()), output_bytes)
    return stopwatch.compare(functions, samples=7)


def clock(where: torch.device) -> float:
    """The wall clock, or for work on a single CPU thread the process's own time, which other programs disturb least."""
    return time.process_time() if where.type == "cpu" and torch.get_num_threads() == 1 else time.perf_counter()


def parser(description: str | None, result: str) -> argparse.ArgumentParser:
    """With the options that `save` needs."""
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    made.add_argument("--out", type=Path, default=FOLDER / "results" / f"{result}.json", help="where results go")
    made.add_argument("--commit", help="the commit to record, if this is not a git checkout")
    return made


def save(arguments: argparse.Namespace, device: str, results: dict[str, Any]) -> None:
    """Writes results with the hardware, versions and commit that gave them."""
    describe = ["git", "describe", "--always", "--dirty"]
    facts = {
        "date": datetime.date.today().isoformat(),
        "commit": arguments.commit
        or subprocess.run(describe, cwd=FOLDER, capture_output=True, text=True).stdout.strip(),
        "hardware": describe_device(torch.device(device)).name,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "cudnn": torch.backends.cudnn.version() if device == "cuda" else None,
    }
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_text(json.dumps(facts | results, indent=1) + "\n")
