"""Times real diffusion, detection, video, audio and medical models on a GPU: `fuse` beside stock and `torch.compile`.

Inference is a bf16 model. Training is forward and backward under bf16 autocast. `fuse` and stock eager get the model as
its library ships it, and `torch.compile` gets it channels-last. All but stock eager have `cudnn.benchmark` on.
Device time is the sum of the kernels' times, which is what a CUDA graph would take.
Tuning and compiling take minutes a model.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

import torch_convfind as cf
from torch_convfind.dispatch.reporting import table

from . import served, suite, turns
from .other_models import OTHERS
from .real_models import MODELS
from .steps import Step, Times, wall_ms

WAYS = ("stock", "fused", "compiled-stock", "compiled-fused")
MEASURES = ("device_ms", "ms", "peak_gib")


def channels_last(tensor: Tensor) -> Tensor:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.to(memory_format=formats.get(tensor.dim(), torch.preserve_format))


def make_step(name: str, way: str) -> tuple[Step, nn.Module]:
    torch.manual_seed(0)
    model, inputs, call = OTHERS[name]() if name in OTHERS else MODELS[name](False)
    dtype = torch.float32 if model.training else torch.bfloat16
    model.to("cuda", dtype)
    inputs = tuple(one.to("cuda", dtype if one.is_floating_point() else None) for one in inputs)
    if way == "compiled-stock":
        inputs = tuple(map(channels_last, inputs))
        model._apply(channels_last)
    if way.endswith("fused"):
        cf.fuse(model)
    run = turns.compiled(call) if way.startswith("compiled") else call

    def train() -> None:
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            output = run(model, *inputs)
        output.backward(output.detach())

    return train if model.training else torch.no_grad()(lambda: run(model, *inputs)), model


def kernel_times(step: Step, repeats: int = 3) -> dict[str, float]:
    """Milliseconds a step, by name. A kernel that overlaps the one before it counts from that one's end."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            step()
        torch.cuda.synchronize()
    kernels = (event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    times, end = dict[str, float](), 0.0
    for kernel in sorted(kernels, key=lambda event: event.time_range.start):
        own, end = max(0, kernel.time_range.end - max(kernel.time_range.start, end)), max(end, kernel.time_range.end)
        times[kernel.name] = times.get(kernel.name, 0) + own / repeats / 1e3
    if not times:
        raise RuntimeError("the profiler saw no kernels")
    return dict(sorted(times.items(), key=lambda pair: -pair[1]))


def measure(name: str, way: str, kernels_shown: int, budget: float | None) -> Times:
    torch.backends.cudnn.benchmark = way != "stock"
    step, _ = make_step(name, way)
    compiling = turns.first_step(step, way, budget=budget)
    with turns.alone():
        before, wall = served.calls(), wall_ms(step, 5)
        torch.cuda.reset_peak_memory_stats()
        kernels = kernel_times(step)  # last, since the profiler leaves every later launch slower
        for kernel, ms in list(kernels.items())[:kernels_shown]:
            print(f"{name:18}{way:16}{ms:10.3f} ms  {kernel[:100]}", flush=True)
    peak = torch.cuda.max_memory_allocated() / 2**30
    times = {"device_ms": round(sum(kernels.values()), 3), "ms": round(wall, 3), "peak_gib": round(peak, 3)}
    if way.endswith("fused"):
        return times | {"our_share": served.our_share(before)}
    return times | ({"compile_thread_s": compiling} if way == "compiled-stock" else {})


def main() -> None:
    parser = suite.parser(__doc__, "workloads")
    parser.add_argument("--models", nargs="+", choices=[*MODELS, *OTHERS], default=list(MODELS))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS[:3])
    parser.add_argument("--kernels", type=int, default=0, help="list this many of each step's longest kernels")
    parser.add_argument("--budget", type=float, help="the most seconds of tuning for each model")
    turns.add_jobs_option(parser)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    results: dict[str, dict[str, Times]] = {name: {} for name in arguments.models}
    jobs = [(name, way, arguments.kernels, arguments.budget) for name in results for way in arguments.ways]
    for (name, way, *_), times in zip(jobs, turns.side_by_side(measure, jobs, arguments.jobs), strict=True):
        if times:
            results[name][way] = times
            print(f"{name:18}{way:16}", *(f"{key} {value}" for key, value in times.items()), flush=True)
            suite.save(arguments, "cuda", {"tuning_budget_s": arguments.budget, "models": results})
    rows = []
    for name, ways in results.items():
        for theirs in ("stock", "compiled-stock"):
            if {"fused", theirs} <= ways.keys():
                rows.append((name, theirs, *(f"{ways[theirs][key] / ways['fused'][key]:.2f}x" for key in MEASURES)))
    print(table(("model", "fused over", *MEASURES), rows))
    if failed := [f"{name} {way}" for name, way, *_ in jobs if way not in results[name]]:
        raise SystemExit(f"these failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
