"""Times the fixed choice of deterministic mode beside stock under the same flag, on a seeded sample of layers.

Three in four are layers of real models, at batch 1, 8 or 32. The rest are made up, with long filters and large strides.
"""

from __future__ import annotations

import itertools
import json
import math
import random
import statistics
from collections.abc import Iterator
from typing import Any

import torch

import torch_convfind as cf
from torch_convfind.algorithms import registry
from torch_convfind.algorithms.registry import Candidate
from torch_convfind.core.policy import Policy
from torch_convfind.core.problem import DIRECTIONS
from torch_convfind.core.solver import STOCK
from torch_convfind.dispatch import deterministic
from torch_convfind.runtime import compiler
from torch_convfind.runtime.driver import describe_device
from torch_convfind.search.check import seeded_inputs
from torch_convfind.search.entrants import entrants

from . import suite
from .stopwatch import Stopwatch

MODELS = suite.FOLDER.parent / "tests" / "data" / "model_layers.json"
_MODES = {
    "cuda": ["bf16-nhwc", "bf16-nhwc", "fp16-nchw", "tf32-nchw", "tf32-nchw", "tf32-nhwc"],
    "cpu": ["fp32-nchw", "fp32-nhwc"],
}
_MOST_FLOPS, _MOST_ELEMENTS = {"cuda": 2e11, "cpu": 2e9}, {"cuda": 1 << 27, "cpu": 1 << 22}


def _real(layer: dict[str, Any]) -> dict[str, Any]:
    image, taps = ([layer.get(axis, 1) for axis in axes][-layer["ndim"] :] for axes in ("dhw", "trs"))
    geometry = {name: layer[name][-layer["ndim"] :] for name in ("stride", "padding", "dilation", "output_padding")}
    return (
        {name: layer[name] for name in ("c", "k", "groups", "transposed")} | geometry | {"image": image, "taps": taps}
    )


def _made_up(chance: random.Random) -> dict[str, Any]:
    rank = chance.choice((1, 2, 2, 3))
    sides, lengths = [((500, 10000), (3, 16, 33)), ((7, 30, 64, 250), (1, 2, 3, 5, 9)), ((8, 30), (1, 3, 5))][rank - 1]
    c, k = chance.choices((2, 8, 24, 64, 100, 256, 1024), k=2)
    taps, groups = chance.choice(lengths), chance.choice((1, 1, 1, 2, math.gcd(c, k)))
    layer = {"c": c, "k": k, "groups": groups, "image": [chance.choice(sides)] * rank, "taps": [taps] * rank}
    layer |= {"stride": chance.choice((1, 1, 2, max(1, taps // 2 - 1), taps)), "dilation": chance.choice((1, 1, 1, 3))}
    return layer | {"padding": taps // 2, "transposed": chance.random() < 0.25}


def sample(seed: int, device: str) -> Iterator[cf.Problem]:
    chance, models = random.Random(seed), list(json.loads(MODELS.read_text()).values())
    while True:
        layer = _real(chance.choice(chance.choice(models))) if chance.random() < 0.75 else _made_up(chance)
        c, k, image, taps = map(layer.pop, ("c", "k", "image", "taps"))
        outer, inner = (c, k) if layer["transposed"] else (k, c)
        precision, layout = chance.choice(_MODES[device]).split("-")
        shapes = (chance.choice((1, 8, 32)), c, *image), (outer, inner // layer["groups"], *taps)
        layer |= {"dtype": suite.PRECISIONS[precision], "tf32": precision == "tf32", "device": device}
        layer |= {"channels_last": layout == "nhwc" and len(image) > 1, "direction": chance.choice(DIRECTIONS)}
        try:
            problem = cf.Problem.create(*shapes, **layer)
        except ValueError:  # the filter is larger than the image
            continue
        if problem.flops <= _MOST_FLOPS[device] and problem.x.numel + problem.y.numel <= _MOST_ELEMENTS[device]:
            yield problem


def times_us(candidate: Candidate, where: torch.device) -> list[float]:
    """Stock's time and the candidate's."""
    problem, device = candidate.problem, candidate.device
    runs = [one.load(where).run for one in (next(registry.candidates(STOCK, problem, device)), candidate)]
    output_bytes = problem.output_view.numel * problem.dtype.itemsize
    return Stopwatch(lambda: list(seeded_inputs(problem, where).values()), output_bytes).compare(runs, samples=3)


def main() -> None:
    parser = suite.parser(__doc__, "deterministic")
    parser.add_argument("--seed", type=int, default=3, help="the rules were drawn from seeds 1 and 2")
    parser.add_argument("--count", type=int, default=400, help="problems to draw")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=list(_MODES))
    arguments = parser.parse_args()
    torch.backends.cudnn.deterministic = True
    where = torch.empty(0, device=arguments.device).device
    device, chosen = describe_device(where), []
    problems = dict.fromkeys(itertools.islice(sample(arguments.seed, where.type), arguments.count))
    for problem in problems:
        if names := deterministic.preferred(problem):
            chosen += entrants(problem, device, Policy(), names)[0][:1]
    compiler.compile_all((text for candidate in chosen for text in candidate.sources), device.arch)
    speedups = {}
    for candidate in chosen:
        stock_us, ours_us = times_us(candidate, where)
        name = (
            f"{candidate.solver.name} on {candidate.problem.direction} of {candidate.problem}, stock {stock_us:.0f} us"
        )
        speedups[name] = round(stock_us / ours_us, 2)
    summary = {
        "problems": len(problems),
        "ours": len(chosen),
        "geometric_mean": round(statistics.geometric_mean(speedups.values()), 2),
        "below_0.8x": sum(speedup < 0.8 for speedup in speedups.values()),
    }
    worst = dict(sorted(speedups.items(), key=lambda row: row[1])[:20])
    suite.save(arguments, where.type, summary | {"seed": arguments.seed, "worst": worst})
    print(*(f"{speedup:5.2f}x  {name}" for name, speedup in worst.items()), summary, sep="\n")


if __name__ == "__main__":
    main()
