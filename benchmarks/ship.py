"""Tunes popular models after `fuse` on this machine's GPU, and writes their winners where the package ships them.

The models are tuned side by side into an empty cache, and the file, such as h100_models.json, is replaced. What is
shipped now gives no tips. Stock has `cudnn.benchmark = True`, since what beats it so also beats
it without. Where nothing beat it clearly, its best rival is kept, which spares a user's tuning the others.
A problem whose timing other work disturbed leaves no record. Use an idle GPU.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import torch

import torch_convfind as cf
from torch_convfind.records import exchange, shipped, store
from torch_convfind.records.environment import hardware
from torch_convfind.runtime import files
from torch_convfind.runtime.driver import describe_device

from . import turns
from .planned import workload
from .real_models import MODELS

POPULAR = (*MODELS, "resnet50", "resnet50:eval", "mobilenet_v2", "resnext50_32x4d")


def tune(name: str, device: str, search: bool) -> bool:
    """Inference is a bf16 model, and training both passes under bf16 autocast, as in `workloads`."""
    module, inputs, call = workload(name.removesuffix(":eval"))
    module.train(module.training and not name.endswith(":eval"))
    dtype = torch.float32 if module.training else torch.bfloat16
    cf.fuse(module.to(device, dtype))
    inputs = tuple(one.to(device, dtype if one.is_floating_point() else None) for one in inputs)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(shipped, "families", lambda _: {}))
        stack.enter_context(torch.backends.cudnn.flags(enabled=True, benchmark=True))
        stack.enter_context(turns.tuning(search=search))
        with torch.set_grad_enabled(module.training), torch.autocast(device, torch.bfloat16, enabled=module.training):
            output = call(module, *inputs)
        if module.training:
            output.backward(output.detach())
    return True


def ship(names: Sequence[str], folder: Path, device: str = "cuda", search: bool = False, jobs: int = 1) -> str:
    """Returns what it wrote. If a model fails, the earlier file stays as it is."""
    kind = hardware(describe_device(torch.device(device)).name)
    path = folder / re.sub(r"[^\w.]+", "_", f"{kind} models.json").lower()
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, {files.CACHE_VARIABLE: cache}):
        if not all(turns.side_by_side(tune, [(name, device, search) for name in names], jobs)):
            raise SystemExit("nothing was written, because a model failed")
        if not (
            records := [one for record in store.stored() if (one := exchange.abridged(record, or_best_rival=True))]
        ):
            raise SystemExit("nothing was written, because no timing was undisturbed")
        return f"wrote {exchange.write_records(path, records)} records to {path}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=POPULAR, default=POPULAR)
    parser.add_argument("--search", action="store_true", help="try every config, which takes many times as long")
    parser.add_argument("--out", type=Path, default=shipped.FOLDER, help="the folder for the file")
    turns.add_jobs_option(parser)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("shipped records are measured on a GPU, and this machine has none")
    arguments.out.mkdir(parents=True, exist_ok=True)
    print(ship(arguments.models, arguments.out, "cuda", arguments.search, arguments.jobs))


if __name__ == "__main__":
    main()
