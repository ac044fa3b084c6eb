"""Times FP8 on a GPU that has it: wide layers beside cuDNN in bf16, and whole models beside `fuse` in bf16.

Layers are those of the suite with a 3x3 or 3x3x3 filter and 128 channels or more on both sides. Their operands are in
FP8 already. Models have random weights and no limit on the error, so each layer that gains runs in FP8. Their times
are sums of kernels' times, conversions included. `benchmarks.fp8_error` measures the error with pretrained weights.
"""

from __future__ import annotations

import statistics
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
import torchvision

import torch_convfind as cf
from torch_convfind.dispatch.reporting import table
from torch_convfind.quantizing import gains, quantizer, trials
from torch_convfind.runtime.driver import describe_device
from torch_convfind.search.entrants import current

from . import layers, suite, turns
from .real_models import MODELS, Workload
from .workloads import kernel_times

NAMES = ("sd_vae_decode", "wan_vae_decode", "resnet50")


def wide_layers() -> list[suite.Layer]:
    dense = (one for one in layers.every_layer() if one.groups == 1 and one.family != "batch1")
    return [one for one in dense if (one.r, one.s) == (3, 3) and min(one.c, one.k) >= 128]


@turns.card()
def measure_layer(layer: suite.Layer) -> dict[str, Any]:
    plain, where = layer.problem("bf16-nhwc"), layers.GPU
    ranking = cf.find(problem := replace(plain, fp8=True))
    candidate = current(best := ranking[0], problem, describe_device(where))
    assert candidate, ranking
    (stock_us,) = suite.timed_again(plain, where, [layers.stock_call(plain)])
    (fp8_us,) = suite.timed_again(problem, where, [candidate.load(where).run])
    return {
        "name": f"{layer.family} {layer.name}",
        "stock_us": round(stock_us, 2),
        "fp8_us": round(fp8_us, 2),
        "choice": " ".join([best.solver, *(f"{name}={value}" for name, value in best.config.items())]),
        "rejected": [f"{r.solver} {r.config}: {r.reason}" for r in ranking if r.status == "rejected"],
    }


def _workload(name: str) -> Workload:
    if name in MODELS:
        return MODELS[name](False)
    return Workload(torchvision.models.get_model(name).eval(), (torch.randn(128, 3, 224, 224),))


def measure_model(name: str) -> dict[str, Any]:
    torch.manual_seed(0)
    model, (x,), call = _workload(name)
    layout = torch.preserve_format if name in MODELS else torch.channels_last
    model, x = model.to("cuda", torch.bfloat16), x.to("cuda", torch.bfloat16, memory_format=layout)
    with (
        turns.tuning(),
        mock.patch.object(trials.Simulation, "_run", turns.card(shared=True)(trials.Simulation._run)),
        mock.patch.object(gains, "time_us", turns.card()(gains.time_us)),
        mock.patch.object(quantizer, "seconds_each", turns.card()(quantizer.seconds_each)),
    ):
        report = cf.quantize(model, lambda model: call(model, x), min_snr=0)
    print(report, flush=True)
    step = torch.no_grad()(lambda: call(model, x))
    times = {}
    for key in ("fp8_ms", "bf16_ms"):
        turns.first_step(step, "fused")
        with turns.card():
            step()
            times[key] = sum(kernel_times(step).values())
        cf.fuse(cf.unpatch(model))
    return {"name": name, "layers": len(report.chosen)} | {key: round(ms, 3) for key, ms in times.items()}


def main() -> None:
    parser = suite.parser(__doc__, "fp8")
    parser.add_argument("--models", nargs="*", choices=NAMES, default=NAMES)
    parser.add_argument("--no-layers", action="store_true")
    turns.add_jobs_option(parser)
    arguments = parser.parse_args()
    if not (torch.cuda.is_available() and describe_device(layers.GPU).has_fp8):
        raise SystemExit("this benchmark needs a GPU of compute capability 8.9 or later")
    results: dict[str, list[dict[str, Any]]] = {"layers": [], "models": []}
    if not arguments.no_layers:
        torch.backends.cudnn.benchmark = True
        rows = results["layers"] = list(map(measure_layer, wide_layers()))
        suite.save(arguments, "cuda", results)
        speeds = [row["stock_us"] / row["fp8_us"] for row in rows]
        lines = [(*list(row.values())[:4], f"{speed:.2f}x") for row, speed in zip(rows, speeds, strict=True)]
        print(table(("layer", "cudnn_bf16_us", "fp8_us", "choice", "speed"), lines))
        rejected = sum(len(row["rejected"]) for row in rows)
        print(f"geometric mean: {statistics.geometric_mean(speeds):.2f}x; {rejected} candidates failed the check")
    for row in filter(None, turns.side_by_side(measure_model, [(name,) for name in arguments.models], arguments.jobs)):
        results["models"].append(row)
        suite.save(arguments, "cuda", results)
        name, _, fp8_ms, bf16_ms = row.values()
        print(f"{name}: {bf16_ms} ms in bf16, {fp8_ms} in FP8: {bf16_ms / fp8_ms:.2f}x")
    if len(results["models"]) < len(arguments.models):
        raise SystemExit("a model failed")


if __name__ == "__main__":
    main()
