"""Times whole torchvision models: `patch` and `fuse` beside stock, each eager and under `torch.compile`.

On a GPU, training is bf16 autocast, channels-last, with fused SGD. Inference is a bf16 channels-last model; stock's has
BatchNorm folded away, and is compiled with freezing. Stock has `cudnn.benchmark = True`. Each is timed as it is, and
replayed as one CUDA graph. On the CPU everything is fp32. Tuning and compiling take minutes, so each way has a process
of its own, which then waits for its turn.

A training case may end in `:nchw` (model and input left contiguous) or `:fp32` (that, and no autocast, so TF32 by
torch's defaults). A case runs in the ways that `RATIOS` names for it, unless --ways says otherwise.
"""

from __future__ import annotations

import argparse
from typing import NamedTuple

import torch
import torch._inductor.config

import torch_convfind as cf
from torch_convfind.dispatch.reporting import table

from . import suite, turns
from .steps import DEVICE, Case, Times, make_step, measure

REWRITES = {"stock": None, "patched": cf.patch, "fused": cf.fuse}
WAYS = [*REWRITES, *(f"compiled-{name}" for name in REWRITES)]


class Ratio(NamedTuple):
    """Of `theirs` to `ours`. `their_case` is for a comparison of two cases."""

    case: str
    ours: str
    theirs: str
    measure: str
    their_case: str | None = None


RESNET = "train:resnet50:128"
RATIOS = [
    Ratio(RESNET, "fused", "stock", "ms"),
    Ratio("train:mobilenet_v2:128", "fused", "stock", "ms"),
    Ratio("infer:resnet50:128", "fused", "stock", "ms"),
    Ratio(RESNET, "fused", "stock", "peak_gib"),
    *(
        Ratio(case, "fused", "compiled-stock", "graph_ms")
        for case in (
            RESNET,
            "train:resnext50_32x4d:128",
            "train:mobilenet_v2:128",
            "infer:resnet50:128",
            "infer:resnet50:1",
        )
    ),
    Ratio(f"{RESNET}:nchw", "fused", "stock", "ms"),
    *(Ratio(f"{RESNET}:nchw", "fused", "fused", key, RESNET) for key in ("ms", "graph_ms")),
    Ratio(f"{RESNET}:fp32", "fused", "stock", "ms"),
    *(
        Ratio(f"train:{name}:128", "compiled-patched", "compiled-stock", "graph_ms")
        for name in ("resnet50", "convnext_tiny")
    ),
    *(
        Ratio(f"train:{name}:128", "patched", "stock", "ms")
        for name in ("resnet50", "resnext50_32x4d", "mobilenet_v2", "efficientnet_b0", "convnext_tiny")
    ),
    Ratio(RESNET, "compiled-fused", "compiled-stock", "graph_ms"),
    Ratio(RESNET, "compiled-fused", "compiled-stock", "ms"),
]


def ways_of(case: str) -> list[str]:
    named = {way for ratio in RATIOS if ratio.case == case for way in (ratio.ours, ratio.theirs)}
    return [way for way in WAYS if way in named] or WAYS


def summary(results: dict[str, dict[str, Times]]) -> str:
    lines = []
    for case, ours, theirs, key, their_case in RATIOS:
        pair = [results.get(one, {}).get(way, {}).get(key) for one, way in ((their_case or case, theirs), (case, ours))]
        if pair[0] and pair[1]:
            against = f"{theirs}{' channels-last' if their_case else ''}"
            lines.append((case, ours, against, key, *(f"{one:.2f}" for one in pair), f"{pair[0] / pair[1]:.2f}x"))
    return table(("case", "way", "against", "measure", "theirs", "ours", "ratio"), lines)


def run(case: Case, way: str, size: int, budget: float | None) -> Times:
    torch._inductor.config.freezing = not case.training
    if DEVICE == "cuda":
        torch.backends.cudnn.benchmark = True
        torch.cuda.set_stream(torch.cuda.Stream())
    step = make_step(case, size, REWRITES[way.removeprefix("compiled-")], way not in REWRITES)
    turns.first_step(step, way, budget=budget)
    with turns.alone():
        return measure(step, not way.endswith("stock"))


def parse() -> argparse.Namespace:
    parser = suite.parser(__doc__, "models" if DEVICE == "cuda" else "models_cpu")
    default = list(dict.fromkeys(ratio.case for ratio in RATIOS))
    parser.add_argument("cases", nargs="*", default=default, metavar="{train,infer}:MODEL:BATCH")
    parser.add_argument("--ways", nargs="+", choices=WAYS, help="run every case in these ways")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--size", type=int, default=224, help="of the images")
    parser.add_argument("--budget", type=float, help="the most seconds of tuning for each case and way")
    turns.add_jobs_option(parser)
    return parser.parse_args()


def main() -> None:
    arguments = parse()
    cases = {text: Case.parse(text) for text in arguments.cases}
    jobs = [(text, way) for text in cases for way in arguments.ways or ways_of(text)]
    jobs = [(text, way) for text, way in jobs if way in REWRITES or not arguments.no_compile]
    work = [(cases[text], way, arguments.size, arguments.budget) for text, way in jobs]
    results: dict[str, dict[str, Times]] = {text: {} for text in cases}
    for (text, way), times in zip(jobs, turns.side_by_side(run, work, arguments.jobs), strict=True):
        results[text] |= {way: times} if times else {}
        print(f"{text:30}{way:18}", *(f"{k} {v}" for k, v in results[text].get(way, {}).items()), flush=True)
        facts = {"size": arguments.size, "tuning_budget_s": arguments.budget, "cases": results}
        suite.save(arguments, DEVICE, facts)
    print(summary(results))
    if failed := [f"{text} {way}" for text, way in jobs if way not in results[text]]:
        raise SystemExit(f"these failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
