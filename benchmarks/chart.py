"""Draws stored results: whole models beside eager and torch.compile, and single layers beside cuDNN and the floor."""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

from torch_convfind.core.problem import DIRECTIONS

from .suite import FOLDER

STYLES: dict[str, dict[str, Any]] = {
    "floor_us": {"label": "roofline floor", "marker": "|", "color": "black", "s": 70},
    "stock_us": {"label": "cuDNN", "marker": "o", "color": "#9aa0a6", "s": 26},
    "ours_us": {"label": "our kernels", "marker": "o", "color": "#1a73e8", "s": 26},
}
WIN, LOSS = "#1a73e8", "#d93025"
WAYS = {"stock": ("eager", "#dadce0"), "compiled-stock": ("torch.compile", "#80868b"), "fused": ("cf.fuse", WIN)}
MODELS = {
    "train:resnet50:128": "ResNet-50, training",
    "infer:resnet50:128": "ResNet-50, inference",
    "train:resnext50_32x4d:128": "ResNeXt-50, training",
    "train:mobilenet_v2:128": "MobileNetV2, training",
    "efficientnet_b0": "EfficientNet-B0, training",
    "convnext_tiny": "ConvNeXt-T, training",
    "yolo11m": "YOLO11-m, training",
    "nnunet3d": "nnU-Net, training",
    "ddpm_unet": "DDPM U-Net, training",
    "sd_vae_decode": "FLUX's VAE, decoding",
    "wan_vae_decode": "Wan's VAE, decoding",
    "hifigan": "HiFi-GAN, inference",
    "rrdb": "Real-ESRGAN, inference",
}
MODEL_FILES = ("workloads.json", "models.json")


def draw(results: dict[str, Any], path: Path) -> None:
    rows = [row for row in results["rows"] if row["mode"] == "bf16-nhwc"]
    layers = list(dict.fromkeys((row["family"], row["name"]) for row in rows))
    figure = Figure(figsize=(13, 1.6 + 0.2 * len(layers)), layout="constrained")
    panels = figure.subplots(1, len(DIRECTIONS), sharey=True, sharex=True)
    for panel, direction in zip(panels, DIRECTIONS, strict=True):
        shown = {layers.index((row["family"], row["name"])): row for row in rows if row["direction"] == direction}
        for column, style in STYLES.items():
            panel.scatter([row[column] for row in shown.values()], list(shown), zorder=3, **style)
        for place, row in shown.items():
            speedup = row["stock_us"] / row["ours_us"]
            colour, edge = WIN if speedup >= 1 else LOSS, panel.get_yaxis_transform()
            panel.plot([row["ours_us"], row["stock_us"]], [place, place], color=colour, alpha=0.4)
            panel.text(1.01, place, f"{speedup:.2f}x", transform=edge, va="center", fontsize=8, color=colour)
        for place in range(1, len(layers)):
            if layers[place][0] != layers[place - 1][0]:
                panel.axhline(place - 0.5, color="#dadce0")
        panel.set(xscale="log", xlabel="microseconds", title=direction, ylim=(len(layers), -1))
        panel.xaxis.set_major_formatter(ScalarFormatter())
        panel.grid(axis="x", color="#f1f3f4")
    panels[0].set_yticks(range(len(layers)), [" ".join(layer) for layer in layers], fontsize=8)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(STYLES), frameon=False)
    figure.suptitle(f"{results['hardware']}, bf16 channels-last: speed-up over cuDNN, with losses in red")
    figure.savefig(path, dpi=100)


def model_times(runs: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    """Wall milliseconds by model and way. Each model's come from the first run that timed it fused and compiled."""
    found: dict[str, dict[str, float]] = {}
    for run in runs:
        for name, ways in (run.get("models") or run["cases"]).items():
            times = {way: ways[way]["ms"] for way in WAYS if "ms" in ways.get(way, {})}
            if name in MODELS and {"fused", "compiled-stock"} <= times.keys():
                found.setdefault(MODELS[name], times)
    return dict(sorted(found.items(), key=lambda pair: pair[1]["fused"] / pair[1]["compiled-stock"]))


def draw_models(runs: list[dict[str, Any]], path: Path) -> None:
    models = model_times(runs)
    figure = Figure(figsize=(8.5, 1.1 + 0.56 * len(models)), layout="constrained")
    panel = figure.subplots()
    for offset, (way, (label, colour)) in enumerate(WAYS.items(), -1):
        speeds = [times["compiled-stock"] / times.get(way, math.inf) for times in models.values()]
        bars = panel.barh(
            [place + 0.28 * offset for place in range(len(models))], speeds, 0.26, color=colour, label=label
        )
        notes = [
            f"{times[way]:.1f} ms" + f", {speed:.2f}x" * (way == "fused") if way in times else f"{label} not timed"
            for times, speed in zip(models.values(), speeds, strict=True)
        ]
        panel.bar_label(bars, notes, padding=4, fontsize=8, color=WIN if way == "fused" else "#5f6368")
    panel.set_yticks(range(len(models)), list(models))
    panel.set(xticks=[], ylim=(len(models) - 0.5, -0.5))
    panel.margins(x=0.16)
    panel.spines[:].set_visible(False)
    panel.tick_params(left=False)
    figure.legend(loc="outside lower center", ncols=len(WAYS), frameon=False)
    hardware = " and ".join(dict.fromkeys(run["hardware"] for run in runs))
    figure.suptitle(f"Speed of a step over torch.compile's, by wall time\n{hardware}, bf16; longer is faster")
    figure.savefig(path, dpi=110)


def stored(folder: Path, *names: str) -> list[dict[str, Any]]:
    return [json.loads((folder / name).read_text()) for name in names if (folder / name).exists()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=FOLDER / "results", help="the folder of results")
    parser.add_argument("--out", type=Path, default=FOLDER.parent / "docs", help="the folder for the two pictures")
    arguments = parser.parse_args()
    layers, runs = stored(arguments.results, "layers.json"), stored(arguments.results, *MODEL_FILES)
    if not (layers or model_times(runs)):
        parser.error(f"{arguments.results} has no layers.json, and no model that was timed both fused and compiled")
    if layers:
        draw(layers[0], arguments.out / "layers.png")
    if model_times(runs):
        draw_models(runs, arguments.out / "models.png")


if __name__ == "__main__":
    main()
