"""Times whole torchvision models on a GPU: `fuse` beside stock eager and `torch.compile`.

Training is bf16 autocast, channels-last, with fused SGD. Inference is a bf16 channels-last model; stock's has BatchNorm
folded away, and is compiled with freezing. Stock has `cudnn.benchmark = True`. Each is timed as it is, and replayed as
one CUDA graph. Compiling takes minutes, so it happens in a process for each case, which then waits for its turn.

A training case may end in `:nchw` (model and input left contiguous) or `:fp32` (that, and no autocast, so TF32 by
torch's defaults). Those run beside eager alone.
"""

from __future__ import annotations

import gc
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torchvision

import torch_convfind as cf
from torch_convfind.dispatch.reporting import table

from . import suite

Step = Callable[[], Any]
Times = dict[str, float]

DEFAULT_CASES = [
    *(f"train:{name}:128" for name in ("resnet50", "resnext50_32x4d", "mobilenet_v2")),
    *(f"infer:resnet50:{batch}" for batch in (128, 1)),
    *(f"train:resnet50:128:{variant}" for variant in ("nchw", "fp32")),
]
# The case, the stock way and the measure whose ratio to ours is judged, and its least and hoped-for values.
TARGETS = [
    ("train:resnet50:128", "eager", "ms", 1.55, 2.2),
    ("train:resnet50:128", "compiled", "graph_ms", 1.2, 1.5),
    ("train:resnext50_32x4d:128", "compiled", "graph_ms", 1.2, 1.5),
    ("train:mobilenet_v2:128", "compiled", "graph_ms", 1.25, 2.0),
    ("infer:resnet50:128", "compiled", "graph_ms", 1.35, 1.7),
    ("infer:resnet50:1", "compiled", "graph_ms", 1.0, 1.7),
    ("train:resnet50:128", "eager", "peak_gib", 1.0, 1 / 0.7),
    ("train:resnet50:128:nchw", "eager", "ms", 2.5, 3.5),
    ("train:resnet50:128:nchw", "fused channels-last", "ms", 1 / 1.05, 1.0),
    ("train:resnet50:128:nchw", "fused channels-last", "graph_ms", 1 / 1.05, 1.0),
    ("train:resnet50:128:fp32", "eager", "ms", 1.4, 2.0),
]


class Case(NamedTuple):
    training: bool
    model: str
    batch: int
    variant: str

    @classmethod
    def parse(cls, text: str) -> Case:
        task, model, batch, variant, *extra = *text.split(":"), "", "", ""
        known = task in ("train", "infer") and model in torchvision.models.list_models(torchvision.models)
        varies = variant == "" or (task == "train" and variant in ("nchw", "fp32"))
        if not (known and varies and batch.isdecimal() and int(batch) > 0 and not any(extra)):
            raise SystemExit(
                f"{text!r} is not train:MODEL:BATCH[:nchw|:fp32] or infer:MODEL:BATCH of a torchvision model"
            )
        return cls(task == "train", model, int(batch), variant)


def make_step(case: Case, prepare: Callable[[torch.nn.Module], Any], fold: bool = False) -> Step:
    torch.manual_seed(0)
    model = torchvision.models.get_model(case.model).train(case.training)
    layout = torch.contiguous_format if case.variant else torch.channels_last
    x = torch.randn(case.batch, 3, 224, 224, device="cuda").contiguous(memory_format=layout)
    if not case.training:
        from torch.fx.experimental.optimization import fuse

        model = (fuse(model) if fold else model).to("cuda", torch.bfloat16, memory_format=torch.channels_last)
        run, x = prepare(model), x.bfloat16()
        return torch.no_grad()(lambda: run(x))

    run = prepare(model.to("cuda", memory_format=layout))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, fused=True)
    labels = torch.randint(1000, (case.batch,), device="cuda")

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=case.variant != "fp32", cache_enabled=False):
            loss = torch.nn.functional.cross_entropy(run(x), labels)
        loss.backward()
        optimizer.step()

    return step


def wall_ms(step: Step, repeats: int = 10) -> float:
    """The median of three rounds, after one to warm up."""
    rounds = []
    for count in (3, repeats, repeats, repeats):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(count):
            step()
        torch.cuda.synchronize()
        rounds.append((time.perf_counter() - began) * 1e3 / count)
    return statistics.median(rounds[1:])


def graphed(step: Step) -> Step:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        step()
    return graph.replay


def measure(step: Step) -> Times:
    gc.collect()  # earlier models must not count toward the peak
    plain_ms = wall_ms(step)
    torch.cuda.reset_peak_memory_stats()
    step()
    peak = torch.cuda.max_memory_allocated()
    graph_ms = wall_ms(graphed(step), max(10, int(100 / plain_ms)))
    return {"ms": round(plain_ms, 3), "graph_ms": round(graph_ms, 3), "peak_gib": round(peak / 2**30, 3)}


def serve_compiled(case: Case) -> None:
    """Compiles, says so, and touches the GPU in earnest only once a line arrives: it tunes itself on its first run."""
    from torch._inductor.compile_fx import compile_fx

    torch._inductor.config.freezing = not case.training
    torch._functorch.config.force_non_lazy_backward_lowering = True
    answers, sys.stdout = sys.stdout, sys.stderr

    def compile_then_wait(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        compiled = compile_fx(graph, inputs)
        print("compiled", file=answers, flush=True)
        input()
        return compiled

    def prepare(model: torch.nn.Module) -> Any:
        return torch.compile(model, backend=compile_then_wait, fullgraph=True, dynamic=False)

    print(json.dumps(measure(make_step(case, prepare, fold=True))), file=answers, flush=True)


def summary(results: dict[str, dict[str, Times]]) -> str:
    lines = []
    for case, way, key, must, aim in TARGETS:
        other, other_way = (case.rpartition(":")[0], "fused") if way == "fused channels-last" else (case, way)
        if case in results and other_way in results.get(other, ()):
            stock, ours = results[other][other_way][key], results[case]["fused"][key]
            verdict = "aim met" if stock / ours >= aim else "must met" if stock / ours >= must else "MISSED"
            lines.append(
                (
                    case,
                    f"{way} {key}",
                    f"{stock:.2f}",
                    f"{ours:.2f}",
                    *(f"{r:.2f}x" for r in (stock / ours, must, aim)),
                    verdict,
                )
            )
    return table(("case", "against", "theirs", "fused", "ratio", "must", "aim", ""), lines)


def main() -> None:
    parser = suite.parser(__doc__, "models")
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES, metavar="{train,infer}:MODEL:BATCH")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--budget", type=float, help="the most seconds of tuning for each case")
    parser.add_argument("--serve", action="store_true", help="be the process that compiles one case")
    arguments = parser.parse_args()
    cases = {text: Case.parse(text) for text in arguments.cases}
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    torch.backends.cudnn.benchmark = True
    torch.cuda.set_stream(torch.cuda.Stream())
    if arguments.serve:
        return serve_compiled(*cases.values())

    command = [sys.executable, "-m", __spec__.name, "--serve"]
    compiled = [text for text, case in cases.items() if not (case.variant or arguments.no_compile)]
    workers: dict[str, Any] = {
        text: subprocess.Popen([*command, text], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        for text in compiled
    }
    for text, case in cases.items():
        began = time.perf_counter()
        with cf.tuning(budget=arguments.budget):
            make_step(case, cf.fuse)()
        print(f"{text}: tuned in {time.perf_counter() - began:.0f} s", flush=True)
    workers = {text: worker for text, worker in workers.items() if worker.stdout.readline()}

    results: dict[str, dict[str, Times]] = {}
    for text, case in cases.items():
        ways = {"eager": (lambda model: model, True), "fused": (cf.fuse, False)}
        results[text] = {way: measure(make_step(case, *options)) for way, options in ways.items()}
        torch.cuda.empty_cache()
        if text in workers:
            print(file=workers[text].stdin, flush=True)
            if answer := workers[text].stdout.readline():
                results[text]["compiled"] = json.loads(answer)
        for way, times in results[text].items():
            print(f"{text:28}{way:9}{times['ms']:8.2f} ms, as one graph{times['graph_ms']:8.3f} ms", flush=True)
        suite.save(arguments, "cuda", {"tuning_budget_s": arguments.budget, "cases": results})
    print(summary(results))
    for worker in workers.values():
        worker.wait()
    if failed := [text for text in compiled if "compiled" not in results[text]]:
        raise SystemExit(f"torch.compile failed on {', '.join(failed)}")


if __name__ == "__main__":
    main()
