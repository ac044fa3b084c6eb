"""Times each layer of the suite on a GPU: our kernels alone, Find's choice, stock, and the roofline floor.

Stock has `cudnn.benchmark = True`. Find only names the winners: each is then timed again beside stock, as CUDA graph
replays over operands that rotate through four times the L2. The floor's two rates are measured in the same run.
"""

from __future__ import annotations

import csv
import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import torch_convfind as cf
from torch_convfind.core.policy import Policy
from torch_convfind.core.problem import Direction
from torch_convfind.runtime import compiler
from torch_convfind.runtime.driver import describe_device
from torch_convfind.search.entrants import current, entrants

from . import averages, chart, suite, turns
from .stopwatch import Stopwatch

GPU = torch.device("cuda", 0)
DEFAULT_RUNS = ["bf16-nhwc", "bf16-nchw:depthwise,resnet50,thin,grouped", "fp32-nchw:depthwise", "tf32-nchw:resnet50"]


@dataclass(frozen=True)
class Volume(suite.Layer):
    """A row of volumes.csv: a 3-D layer, with the depth of its input and filter, and its padding along that axis."""

    d: int
    t: int
    pad_d: int

    def problem(self, mode: str, direction: Direction = "fwd", device: str = "cuda", **options: Any) -> cf.Problem:
        plane = super().problem(mode)
        return cf.Problem.create(
            (self.n, self.c, self.d, self.h, self.w),
            (self.k, self.c, self.t, self.r, self.s),
            stride=self.stride,
            padding=(self.pad_d, self.pad, self.pad),
            direction=direction,
            device=device,
            dtype=plane.dtype,
            channels_last=mode.endswith("nhwc"),
            tf32=plane.tf32,
            **options,
        )


def every_layer() -> list[suite.Layer]:
    with (suite.FOLDER / "volumes.csv").open(newline="") as file:
        volumes = [Volume(family, name, *map(int, sizes)) for family, name, *sizes in list(csv.reader(file))[1:]]
    return suite.layers() + volumes


def _time_us(function: Callable[..., Any], *operands: torch.Tensor) -> float:
    return Stopwatch(lambda: operands, 0).compare([function])[0]


@functools.cache
def bytes_per_us() -> float:
    source = torch.randn(1 << 27, device=GPU)
    return 2 * source.nbytes / _time_us(torch.neg, source)


@functools.cache
def flops_per_us(precision: str) -> float:
    square = torch.randn(4096, 4096, device=GPU, dtype=suite.PRECISIONS[precision])
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    try:
        return 2 * len(square) ** 3 / _time_us(torch.mm, square, square.T)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def floor_us(layer: suite.Layer, problem: cf.Problem, precision: str) -> float:
    read = 1.0 if problem.direction == "bwd_data" else min(1.0, layer.r * layer.s / layer.stride**2)
    elements = problem.x.numel * read + problem.w.numel + problem.y.numel  # pixels that a stride skips are not read
    return max(problem.flops / flops_per_us(precision), elements * problem.dtype.itemsize / bytes_per_us())


def stock_call(problem: cf.Problem) -> Callable[..., Any]:
    """The call that autograd would make, on the problem's inputs."""
    backward, geometry = torch.ops.aten.convolution_backward, problem.geometry
    like = torch.empty_strided(*problem.output_view, dtype=problem.dtype, device=GPU)
    return {
        "fwd": lambda x, w: torch.convolution(x, w, None, *geometry),
        "bwd_data": lambda w, y: backward(y, like, w, None, *geometry, [True, False, False]),
        "bwd_weights": lambda x, y: backward(y, x, like, None, *geometry, [False, True, False]),
    }[problem.direction]


@turns.card()
def measure(layer: suite.Layer, mode: str, direction: Direction) -> dict[str, Any]:
    problem, precision = layer.problem(mode, direction), mode.split("-")[0]
    torch.backends.cudnn.allow_tf32 = precision == "tf32"
    ranking = cf.find(problem)
    choice, ours = ranking[0], next(result for result in ranking if result.solver != "aten")
    if ours.status != "timed":  # Find dropped all of ours as far behind stock
        with cf.using(exclude="aten"):
            ours = cf.find(problem)[0]
    candidate = current(ours, problem, describe_device(GPU))
    assert candidate and ours.status == "timed", ours
    stock_us, ours_us = suite.timed_again(problem, GPU, [stock_call(problem), candidate.load(GPU).run])
    return {
        "family": layer.family,
        "name": layer.name,
        "mode": mode,
        "direction": direction,
        "count": layer.count,
        "transposed": bool(layer.transposed),
        "stock_us": round(stock_us, 2),
        "ours_us": round(ours_us, 2),
        "choice_us": round(stock_us if choice.solver == "aten" else ours_us, 2),
        "floor_us": round(floor_us(layer, problem, precision), 2),
        "choice": choice.solver,
        "ours": " ".join([ours.solver, *(f"{name}={value}" for name, value in ours.config.items())]),
        "rejected": [f"{r.solver} {r.config}: {r.reason}" for r in ranking if r.status == "rejected"],
    }


def selected(runs: list[str]) -> list[tuple[suite.Layer, str, Direction]]:
    jobs = []
    for run in runs:
        mode, _, wanted = run.partition(":")
        chosen = [layer for layer in every_layer() if not wanted or {layer.family, layer.name} & set(wanted.split(","))]
        if not chosen or mode not in [f"{name}-{layout}" for name in suite.PRECISIONS for layout in ("nhwc", "nchw")]:
            raise SystemExit(
                f"{run!r} is not a mode such as bf16-nhwc, followed by any families or layers of the suite"
            )
        jobs += [(layer, mode, direction) for layer in chosen for direction in layer.directions]
    return jobs


def main() -> None:
    parser = suite.parser(__doc__, "layers")
    parser.add_argument("runs", nargs="*", default=DEFAULT_RUNS, metavar="MODE[:FAMILY_OR_LAYER,...]")
    parser.add_argument("--chart", type=Path, help="a PNG file in which to draw the bf16-nhwc rows")
    arguments = parser.parse_args()
    jobs = selected(arguments.runs)
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    torch.backends.cudnn.benchmark = True
    device = describe_device(GPU)
    offered = [entrants(layer.problem(mode, direction), device, Policy())[0] for layer, mode, direction in jobs]
    compiler.compile_all((text for candidates in offered for c in candidates for text in c.sources), device.arch)

    rows = []
    for job in jobs:
        rows.append(row := measure(*job))
        times = "  ".join(f"{name} {row[f'{name}_us']:7.1f}" for name in ("stock", "ours", "floor"))
        print(
            f"{row['name']:19}{row['mode']:10}{row['direction']:12}{times}  {row['ours']}", *row["rejected"], flush=True
        )
        suite.save(
            arguments, "cuda", {"bytes_per_us": bytes_per_us(), "bf16_flops_per_us": flops_per_us("bf16"), "rows": rows}
        )
    print(averages.summary(rows))
    if arguments.chart:
        chart.draw(json.loads(arguments.out.read_text()), arguments.chart)


if __name__ == "__main__":
    main()
