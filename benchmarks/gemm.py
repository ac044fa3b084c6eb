"""Measures Winograd's error, and how `im2col_gemm` scales with the batch under a 16 MiB workspace limit."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

import torch_convfind as cf
from torch_convfind.algorithms import registry
from torch_convfind.core.problem import DIRECTIONS
from torch_convfind.runtime.driver import describe_device
from torch_convfind.search.check import seeded_inputs
from torch_convfind.search.reference import reference

from . import suite
from .suite import clock

LIMIT = 16 << 20
BATCHES = (32, 64, 128)


def errors(where: torch.device) -> Iterator[dict[str, Any]]:
    """The largest error of any element over the rms of the float64 result, on ResNet-50's 3x3 layers at batch 8."""
    layers = [replace(layer, n=8) for layer in suite.layers() if layer.name in ("s1.3x3", "s4.3x3")]
    for layer, direction in itertools.product(layers, DIRECTIONS):
        problem = layer.problem("fp32-nhwc", direction, where.type)
        inputs = seeded_inputs(problem, where)
        exact = reference(replace(problem, dtype=torch.float64), {k: v.double() for k, v in inputs.items()})
        row: dict[str, Any] = {"name": layer.name, "direction": direction}
        for label, solver, tile in (("stock", "aten", None), ("F2", "winograd", 2), ("F4", "winograd", 4)):
            offered = registry.candidates(solver, problem, describe_device(where))
            result = next(c for c in offered if c.config.get("tile") == tile).load(where).run(*inputs.values())[0]
            row[label] = float(f"{float((result - exact.values).abs().max()) / exact.rms:.2g}")
        yield row


def scaling(where: torch.device) -> Iterator[dict[str, Any]]:
    """Forward of a 3x3 layer whose columns take 32 MiB an image. Operands are ±1, so stock must agree exactly."""
    for batch in BATCHES:
        shapes = (batch, 57, 128, 128), (16, 57, 3, 3)
        problem = cf.Problem.create(*shapes, padding=1, device=where.type, channels_last=True)
        offered = registry.candidates("im2col_gemm", problem, describe_device(where))
        candidate = next(one for one in offered if one.plan.workspace_bytes <= LIMIT)
        executable, operands, times = candidate.load(where), seeded_inputs(problem, where, exact=True).values(), []
        for _ in range(3):
            began = clock(where)
            result = executable.run(*operands)[0]
            result[0, 0, 0, 0].item()  # waits for a GPU
            times.append(clock(where) - began)
        yield {
            "batch": batch,
            "columns_gib": round(9 * 4 * problem.x.numel / 2**30, 2),
            "workspace_mib": round(candidate.plan.workspace_bytes / 2**20, 1),
            "ms": round(1e3 * min(times), 1),
            "right": torch.equal(result, torch.conv2d(*operands, padding=1).round()),
        }


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    arguments = suite.parser(__doc__, f"gemm_{device}").parse_args()
    torch.backends.cudnn.allow_tf32 = False
    results: dict[str, Any] = {"errors": [], "scaling": []}
    for name, measure in (("errors", errors), ("scaling", scaling)):
        for row in measure(torch.device("cuda", 0) if device == "cuda" else torch.device(device)):
            print(*(f"{key} {value}" for key, value in row.items()), sep="  ", flush=True)
            results[name].append(row)
    suite.save(arguments, device, results)


if __name__ == "__main__":
    main()
