"""Whether a frame takes longer in a longer video: Wan's fused VAE, tuned at 17 frames, at 17 and 81 in turns."""

from __future__ import annotations

import functools
import statistics

import torch

import torch_convfind as cf

from . import served, suite, turns
from .real_models import MODELS
from .sizes import DTYPE, seconds
from .steps import DEVICE

LENGTHS = (17, 81)


@torch.no_grad()
def measure(small: bool) -> dict[str, float]:
    model, (example,), call = MODELS["wan_vae_decode"](small)
    cf.fuse(model.to(DEVICE, DTYPE))
    shapes = [(*example.shape[:2], (frames + 3) // 4, *example.shape[3:]) for frames in LENGTHS]
    short, long = (functools.partial(call, model, torch.randn(one, device=DEVICE, dtype=DTYPE)) for one in shapes)
    turns.first_step(short, "fused")
    with turns.alone():
        short()
        first, before = seconds(long), served.calls()
        rounds = [(seconds(short), seconds(long)) for _ in range(5)]
    each = [1e3 * statistics.median(times) / frames for frames, *times in zip(LENGTHS, *rounds, strict=True)]
    times = {f"ms_a_frame_at_{frames}": round(ms, 3) for frames, ms in zip(LENGTHS, each, strict=True)}
    return times | {"first_long_call_s": round(first, 2), "our_share": served.our_share(before)}


def main() -> None:
    parser = suite.parser(__doc__, "frames" if DEVICE == "cuda" else "frames_cpu")
    parser.add_argument("--small", action="store_true", help="a toy model and frames, for a CPU")
    arguments = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    results = measure(arguments.small)
    suite.save(arguments, DEVICE, {"small": arguments.small} | results)
    print(*(f"{name} {value}" for name, value in results.items()), sep="  ")


if __name__ == "__main__":
    main()
