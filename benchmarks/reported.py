"""Times the layers that PyTorch's users have reported as slow on a GPU: our choice against stock.

The method is that of `benchmarks.layers`, with torch's default TF32 flag. A row's bias is part of both times, and a row
that trains counts the sum of its directions. Under a row's deterministic flag the choice is the fixed one, not Find's.
Where one stock call takes over 5 ms, single calls are timed, as launches and L2 no longer matter.
"""

from __future__ import annotations

import functools
import json
import statistics
from dataclasses import replace
from typing import Any

import torch

import torch_convfind as cf
from torch_convfind.algorithms import aten
from torch_convfind.core.policy import Policy
from torch_convfind.core.view import View
from torch_convfind.dispatch.choosing import decide
from torch_convfind.dispatch.scope import state
from torch_convfind.runtime import compiler
from torch_convfind.runtime.driver import describe_device
from torch_convfind.search.check import seeded_inputs
from torch_convfind.search.entrants import entrants
from torch_convfind.search.timing import rough_us

from . import suite
from .stopwatch import Stopwatch

_LONG_US = 5000

Row = dict[str, Any]


def rows() -> list[Row]:
    return json.loads((suite.FOLDER / "reported_shapes.json").read_text())


def problems(row: Row) -> list[cf.Problem]:
    """One for each of the row's directions."""
    options = {name: row[name] for name in ("stride", "padding", "dilation", "groups", "transposed", "output_padding")}
    options |= {"device": row.get("device", "cuda"), "dtype": getattr(torch, row["dtype"])}
    options["tf32"] = (options["device"], row["dtype"]) == ("cuda", "float32")
    channels_last = row.get("layout") == "channels_last"
    options["channels_last"] = channels_last and len(row["input"]) > 3  # stock's 1-D output is contiguous even so
    made = []
    for direction in row["direction"].split("+"):
        epilogue = ["bias"] if direction == "fwd" and row.get("bias") else []
        problem = cf.Problem.create(row["input"], row["weight"], direction=direction, epilogue=epilogue, **options)
        made.append(replace(problem, x=View.dense(row["input"], channels_last)))
    return made


def measure(problem: cf.Problem, where: torch.device) -> Row:
    def stock(*operands: torch.Tensor) -> torch.Tensor:
        return aten.convolve(problem, dict(zip(problem.inputs, operands, strict=True)))

    def make_operands() -> list[torch.Tensor]:
        return list(seeded_inputs(problem, where).values())

    ranking = [] if torch.backends.cudnn.deterministic else cf.find(problem)
    candidate = decide(problem, where, state.scope, calls=1, is_first=True).candidate
    functions, operands = [stock, candidate.load(where).run], make_operands()
    once = functools.partial(rough_us, operands=operands)
    if min(once(stock), once(stock)) > _LONG_US:
        stock_us, choice_us = (min(once(function), once(function)) for function in functions)
    else:
        stopwatch = Stopwatch(make_operands, problem.output_view.numel * problem.dtype.itemsize)
        stock_us, choice_us = stopwatch.compare(functions)
    return {
        "direction": problem.direction,
        "stock_us": round(stock_us, 2),
        "choice_us": round(stock_us if candidate.solver.name == "aten" else choice_us, 2),
        "choice": " ".join([candidate.solver.name, *(f"{name}={value}" for name, value in candidate.config.items())]),
        "rejected": [f"{r.solver} {r.config}: {r.reason}" for r in ranking if r.status == "rejected"],
    }


def run(chosen: list[Row], where: torch.device) -> list[Row]:
    results = []
    for row in chosen:
        torch.backends.cudnn.deterministic = row.get("deterministic", False)
        parts, name = [measure(problem, where) for problem in problems(row)], str(problems(row)[0])
        stock_us, choice_us = (sum(part[column] for part in parts) for column in ("stock_us", "choice_us"))
        results.append({"name": name, "speedup": round(stock_us / choice_us, 3), "directions": parts})
        print(f"{name:74} stock {stock_us:9.1f}  choice {choice_us:8.1f}  {stock_us / choice_us:6.2f}x")
        for part in parts:
            print(f"    {part['direction']}: {part['choice']}", *part["rejected"], flush=True)
    return results


def main() -> None:
    arguments = suite.parser(__doc__, "reported").parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    torch.backends.cudnn.benchmark = True
    where = torch.device("cuda", 0)
    device = describe_device(where)
    slow = [row for row in rows() if row["symptom"] == "slow" and row.get("device") != "cpu"]
    offered = [entrants(problem, device, Policy())[0] for row in slow for problem in problems(row)]
    compiler.compile_all((text for candidates in offered for c in candidates for text in c.sources), device.arch)

    results = run(slow, where)
    mean = statistics.geometric_mean(result["speedup"] for result in results)
    suite.save(arguments, "cuda", {"geometric_mean": round(mean, 3), "rows": results})
    print(f"geometric mean {mean:.2f}x over stock")


if __name__ == "__main__":
    main()
