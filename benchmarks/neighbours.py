"""What a fused training step gains on a Hopper GPU from neighbouring layers doing each other's work.

Each model is timed as one CUDA graph: without those rules, with BatchNorm's gradient sums in backward-data, and with
normalisation in prologues too. The three take turns. Then come the problems that do such work, each with Find's best
time in one kernel and with a separate pass.
"""

from __future__ import annotations

import statistics
from typing import Any
from unittest import mock

import torch

import torch_convfind as cf
from torch_convfind.dispatch.reporting import table
from torch_convfind.graph import rules
from torch_convfind.search.timing import in_turn

from . import suite
from .steps import Case, Step, graphed, make_step, wall_ms

LEFT_OUT = {
    "apart": (rules.gradient_sums, rules.gate, rules.prologue),
    "with_sums": (rules.prologue,),
    "with_prologues": (),
}


def captured(model: str, way: str) -> tuple[Step, Step]:
    """The graph's replay, and the step that owns its tensors."""
    with mock.patch.object(rules, "RULES", [rule for rule in rules.RULES if rule not in LEFT_OUT[way]]):
        step = make_step(Case.parse(f"train:{model}:128"), 224, cf.fuse)
        with cf.tuning():
            step()
        step()
        return graphed(step), step


def step_times(model: str) -> dict[str, float]:
    graphs = {way: captured(model, way) for way in LEFT_OUT}
    times: dict[str, list[float]] = {way: [] for way in graphs}
    for lap in range(3):
        for way in in_turn(list(graphs), lap):
            times[way].append(wall_ms(graphs[way][0], 5))
    return {way: round(statistics.median(own), 3) for way, own in times.items()}


def problem_times(problem: cf.Problem) -> dict[str, Any]:
    timed = [result for result in cf.find(problem) if result.status == "timed"]
    times = {
        column: min((result.time_us for result in timed if ("relay" in result.config) == fuses), default=None)
        for column, fuses in (("in_kernel_us", True), ("with_pass_us", False))
    }
    return {"problem": f"{problem.direction} {problem}", **times}


def main() -> None:
    parser = suite.parser(__doc__, "neighbours")
    parser.add_argument("models", nargs="*", default=["resnet50", "mobilenet_v2"])
    arguments = parser.parse_args()
    if not (torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)):
        raise SystemExit("this benchmark needs a Hopper GPU")
    torch.backends.cudnn.benchmark = True
    torch.cuda.set_stream(torch.cuda.Stream())
    steps = {model: step_times(model) for model in arguments.models}
    problems = [problem_times(row.problem) for row in cf.report() if row.problem.is_relay]
    suite.save(arguments, "cuda", {"graph_ms": steps, "problems": problems})
    print(table(("problem", "in one kernel, us", "with a pass"), [list(row.values()) for row in problems]))
    for model, times in steps.items():
        print(model, *(f"{way} {ms} ms" for way, ms in times.items()), sep="  ")


if __name__ == "__main__":
    main()
