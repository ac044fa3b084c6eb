"""Draws stored results: ours, cuDNN and the floor for each bf16 channels-last layer, and each family's average."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

from torch_convfind.core.problem import DIRECTIONS

from .suite import FOLDER
from .targets import TARGETS

STYLES: dict[str, dict[str, Any]] = {
    "floor_us": {"label": "roofline floor", "marker": "|", "color": "black", "s": 70},
    "stock_us": {"label": "cuDNN", "marker": "o", "color": "#9aa0a6", "s": 26},
    "ours_us": {"label": "our kernels", "marker": "o", "color": "#1a73e8", "s": 26},
}
WIN, LOSS = "#1a73e8", "#d93025"
HEADLINES = {
    "ResNet-50, Find's choice": "ResNet-50, all layers",
    "dense, not transposed": "other dense layers",
    "grouped": "grouped",
    "thin": "thin",
    "depthwise": "depthwise",
    "ResNet-50's stem": "ResNet-50's stem",
}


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


def draw_headline(results: dict[str, Any], path: Path) -> None:
    by_label = {target.label: target for target in TARGETS}
    shown = {name: by_label[label] for label, name in HEADLINES.items() if by_label[label].rows_among(results["rows"])}
    speedups = [target.average(target.rows_among(results["rows"]), target.column) for target in shown.values()]
    figure = Figure(figsize=(7.5, 2.6), layout="constrained")
    panel = figure.subplots()
    panel.bar_label(panel.barh(list(shown), speedups, 0.65, color=WIN), fmt="{:.2f}x", padding=4)
    panel.axvline(1, color="black", linewidth=1)
    figure.suptitle(f"Speed over cuDNN (the line): {results['hardware']}, bf16 channels-last")
    panel.set(xticks=[])
    panel.margins(x=0.1)
    panel.spines[:].set_visible(False)
    panel.tick_params(left=False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=FOLDER / "results" / "layers.json")
    parser.add_argument("--out", type=Path, default=FOLDER.parent / "docs", help="the folder for the two pictures")
    arguments = parser.parse_args()
    stored = json.loads(arguments.results.read_text())
    draw(stored, arguments.out / "layers.png")
    draw_headline(stored, arguments.out / "headline.png")
