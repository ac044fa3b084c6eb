"""Holds the choices for layers without a record against the stored measurements of an H200 and a CPU.

It needs no GPU. The rules were written with these measurements in view, so new layers may fare worse.
Each layer is guessed with every shipped record of its filter left out. The measurements give the time of stock and of
the best one or two candidates, so there are two figures. `solver` counts any config of the winning solver as the
winner, and is an upper limit. `config` counts a config that was not measured as 5% behind the slowest that was.
Another solver than those measured counts as stock's time in both, or 5% behind the slowest if that is more.
`tuned` counts as `config` does, for the best of the candidates that `tuning()` keeps of those that `find()` times.
"""

from __future__ import annotations

import json
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

from torch_convfind.core.device import H100, Device
from torch_convfind.core.policy import Policy, Tuning
from torch_convfind.core.problem import Problem
from torch_convfind.dispatch import estimating
from torch_convfind.dispatch.reporting import table
from torch_convfind.records import shipped
from torch_convfind.records.record import STOCK_MARGIN, Result, from_json
from torch_convfind.search.entrants import entrants, identity

from . import cpu, suite
from .layers import every_layer

_UNMEASURED = 1.05
_DEVICES = {"cuda": H100, "cpu": Device("cpu", "AMD EPYC AVX-512", processors=1, avx512=True)}


class Measured(NamedTuple):
    group: str
    problem: Problem
    stock_us: float
    ours: list[Result]


def _result(row: dict[str, Any]) -> Result:
    solver, *entries = row["ours"].split()
    config = {name: int(value) for name, value in (entry.split("=") for entry in entries)}
    return Result(solver, config, "timed", row["ours_us"])


def measurements() -> Iterator[Measured]:
    """The rows of the layer benchmark, each with the runner-up of its shipped record, scaled to the row's time."""
    layers = {(layer.family, layer.name): layer for layer in every_layer()}
    entries = (entry for family in shipped.families("H100").values() for entry in family.values())
    records = {record.problem: record for record in (from_json(*entry, "shipped") for entry in entries)}
    for row in json.loads((suite.FOLDER / "results" / "layers.json").read_text())["rows"]:
        problem = layers[row["family"], row["name"]].problem(row["mode"], row["direction"], benchmark=True)
        ours, known = [_result(row)], records[problem].faster_than_stock(STOCK_MARGIN) if problem in records else []
        if known and known[0].key == ours[0].key:  # or the two runs have no time in common to scale by
            for result in known[1:]:
                time_us = row["ours_us"] * (result.time_us or 0) / (known[0].time_us or 1)
                ours.append(Result(result.solver, result.config, "timed", time_us))
        yield Measured(row["mode"], problem, row["stock_us"], ours)


def cpu_measurements() -> Iterator[Measured]:
    for group, results in json.loads((suite.FOLDER / "results" / "cpu_layers.json").read_text())["groups"].items():
        layers = {layer.name: replace(layer, n=cpu.LAYER_BATCH) for layer in cpu.layers_of(group)}
        for row in results["rows"]:
            problem = layers[row["name"]].problem(f"fp32-{row['layout']}", row["direction"], "cpu")
            yield Measured("cpu", problem, 1e3 * row["stock_ms"], [_result(row | {"ours_us": 1e3 * row["ours_ms"]})])


def left_out(problem: Problem) -> Any:
    """A context in which no record of this filter exists, in any size, direction, layout or type."""
    layer = problem.w.shape, problem.geometry
    others = {
        key: [one for one in known if (one.record.problem.w.shape, one.record.problem.geometry) != layer]
        for key, known in estimating._known().items()
    }
    return mock.patch.object(estimating, "_known", lambda: others)


def tuned_share(measured: Measured) -> float:
    """The speed that a model's tuning reaches with its fewer candidates, as a share of what `find()` does."""
    _, problem, stock_us, ours = measured

    def best_us(policy: Policy) -> float:
        keys = {identity(one)[0] for one in entrants(problem, _DEVICES[problem.device], policy)[0]}
        times = [result.time_us or 0 for result in ours if result.key in keys]
        if any(name == result.solver for name, _ in keys for result in ours):
            times.append(_UNMEASURED * max(result.time_us or 0 for result in ours))
        return min([stock_us, *times])

    with mock.patch.object(shipped, "families", lambda _: {}):
        return best_us(Policy(tuning=Tuning(), is_thorough=True)) / best_us(Policy(tuning=Tuning()))


def judged(measured: Measured) -> dict[str, Any]:
    _, problem, stock_us, ours = measured
    with left_out(problem):
        began = time.process_time()
        guess = next(estimating.guesses(problem, _DEVICES[problem.device], Policy()), None)
        seconds = time.process_time() - began
    best_us, unmeasured_us = min(stock_us, ours[0].time_us or 0), _UNMEASURED * max(r.time_us or 0 for r in ours)
    by_solver = by_config = stock_us if guess is None else max(stock_us, unmeasured_us)
    if own := [result for result in ours if guess and result.solver == guess.solver.name]:
        by_solver = own[0].time_us or 0
        by_config = next((r.time_us or 0 for r in own if guess and r.config == guess.config), unmeasured_us)
    return {
        "name": f"{guess.solver.name if guess else 'aten'} on {problem.direction} of {problem}",
        "guessed": guess is not None,
        "other_solver": guess is not None and not own,
        "same_config": any(guess and result.config == guess.config for result in own),
        "stock": best_us / stock_us,
        "solver": min(1, best_us / by_solver),
        "config": min(1, best_us / by_config),
        "over_stock": stock_us / by_config,
        "tuned": tuned_share(measured),
        "ms": 1e3 * seconds,
    }


def summary(rows: list[dict[str, Any]]) -> dict[str, Any]:
    counts = {key: sum(row[key] for row in rows) for key in ("guessed", "other_solver", "same_config")}
    shares = {
        key: statistics.geometric_mean(row[key] for row in rows) for key in ("stock", "solver", "config", "tuned")
    }
    shares |= {"worst_over_stock": min(row["over_stock"] for row in rows)}
    shares |= {"median_ms": statistics.median(row["ms"] for row in rows)}
    return {"problems": len(rows), **counts, **{key: round(value, 3) for key, value in shares.items()}}


def main() -> None:
    arguments = suite.parser(__doc__, "guesses").parse_args()
    groups: dict[str, list[dict[str, Any]]] = {}
    for measured in measurements():
        groups.setdefault(measured.group, []).append(judged(measured))
    groups["gpu"] = [row for rows in groups.values() for row in rows]
    groups["cpu"] = list(map(judged, cpu_measurements()))
    results = {name: summary(rows) for name, rows in groups.items()}
    print(table(("mode", *results["gpu"]), [(name, *map(str, row.values())) for name, row in results.items()]))
    worst = {row["name"]: round(row["config"], 2) for row in sorted(groups["gpu"], key=lambda row: row["config"])[:12]}
    print(*(f"{share:.2f} of tuned speed: {name}" for name, share in worst.items()), sep="\n")
    suite.save(arguments, "cpu", {"modes": results, "worst": worst})


if __name__ == "__main__":
    main()
