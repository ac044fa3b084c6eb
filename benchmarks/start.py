"""How long the first step of a later process takes: a fused model with a warm cache, and stock with `cudnn.benchmark`.

The clock starts once the model is built. Capturing it, importing Dynamo and loading the kernels all count.
Each side has had an earlier process, since stock's first on a machine takes several times as long as its later ones.
"""

from __future__ import annotations

import contextlib
import subprocess
import sys
import time

import torch

import torch_convfind as cf

from . import served, suite
from .steps import DEVICE, Case, make_step

WAYS = ("tuning", "stock", "fused")


def first_step_seconds(case: Case, size: int, way: str) -> float:
    torch.backends.cudnn.benchmark = True
    step, wait = make_step(case, size, None if way == "stock" else cf.fuse), torch.get_device_module(DEVICE).synchronize
    wait()
    began = time.perf_counter()
    with cf.tuning() if way == "tuning" else contextlib.nullcontext():
        step()
    wait()
    return time.perf_counter() - began


def main() -> None:
    parser = suite.parser(__doc__, "start" if DEVICE == "cuda" else "start_cpu")
    parser.add_argument("case", nargs="?", default="train:resnet50:128", metavar="{train,infer}:MODEL:BATCH")
    parser.add_argument("--size", type=int, default=224, help="of the images")
    parser.add_argument("--way", choices=WAYS, help="be the process that takes one first step")
    arguments = parser.parse_args()
    if arguments.way:
        took = first_step_seconds(Case.parse(arguments.case), arguments.size, arguments.way)
        return print(took, served.our_share({}))
    command = [sys.executable, "-m", __spec__.name, arguments.case, f"--size={arguments.size}", "--way"]
    for way in ("tuning", "stock"):
        subprocess.check_output([*command, way])
    (stock, _), (fused, share) = (map(float, subprocess.check_output([*command, way]).split()) for way in WAYS[1:])
    seconds = {"stock": round(stock, 2), "fused": round(fused, 2)}
    suite.save(arguments, DEVICE, {"case": arguments.case, "first_step_s": seconds, "our_share": share})
    print(*(f"{way} {value} s" for way, value in seconds.items()), f"our share {share}", sep="  ")


if __name__ == "__main__":
    main()
