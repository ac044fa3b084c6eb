"""Average speeds of groups of single layers, as ratios to stock in one run. Run it to see the stored results."""

from __future__ import annotations

import json
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

from torch_convfind.dispatch.reporting import table

from .suite import FOLDER

Row = dict[str, Any]


def weighted(rows: list[Row], column: str) -> float:
    return sum(row["count"] * row["stock_us"] for row in rows) / sum(row["count"] * row[column] for row in rows)


def geometric(rows: list[Row], column: str) -> float:
    return statistics.geometric_mean(row["stock_us"] / row[column] for row in rows)


def worst(rows: list[Row], column: str) -> float:
    return min(row["stock_us"] / row[column] for row in rows)


class Group(NamedTuple):
    label: str
    family: str | None
    average: Callable[[list[Row], str], float]
    keep: Callable[[Row], bool] = lambda row: True
    column: str = "ours_us"
    mode: str | None = "bf16-nhwc"

    def rows_among(self, rows: list[Row]) -> list[Row]:
        return [
            r for r in rows if self.mode in (None, r["mode"]) and self.family in (None, r["family"]) and self.keep(r)
        ]


def _is_stem(row: Row) -> bool:
    return row["name"].startswith("stem")


def _is_body(row: Row) -> bool:
    return not _is_stem(row)


def _is_narrow(row: Row) -> bool:
    return row["family"] in ("thin", "grouped")


def _is_trained(row: Row) -> bool:
    return not (_is_stem(row) and row["direction"] == "bwd_data")


_VOLUMES_AND_96 = ("wan", "nnunet", "by96")
GROUPS = [
    Group("ResNet-50 without its stem", "resnet50", weighted, _is_body),
    Group("ResNet-50's stem", "resnet50", geometric, lambda row: _is_stem(row) and _is_trained(row)),
    Group("ResNet-50, Find's choice", "resnet50", weighted, _is_trained, "choice_us"),
    Group("dense, not transposed", "dense", geometric, lambda row: not row["transposed"]),
    Group("thin", "thin", geometric),
    Group("4x4 stride 2, worst direction", "thin", worst, lambda row: row["name"].startswith("4x4s2")),
    Group("grouped", "grouped", geometric),
    Group("depthwise", "depthwise", geometric),
    Group("depthwise 3x3", "depthwise", geometric, lambda row: row["name"].startswith("3x3")),
    Group("depthwise, NCHW", "depthwise", geometric, mode="bf16-nchw"),
    Group("depthwise, NCHW, fp32", "depthwise", geometric, mode="fp32-nchw"),
    Group("transposed, Find's choice", None, geometric, lambda row: row["transposed"], "choice_us"),
    Group("batch 1, Find's choice", "batch1", geometric, column="choice_us"),
    Group("ResNet-50 in NCHW, Find's choice", "resnet50", weighted, _is_body, "choice_us", "bf16-nchw"),
    Group("the same in TF32", "resnet50", weighted, _is_body, "choice_us", "tf32-nchw"),
    Group("thin and grouped, NCHW", None, geometric, _is_narrow, "choice_us", "bf16-nchw"),
    Group("3x3x3 of Wan and nnU-Net", None, geometric, lambda row: row["family"] in ("wan", "nnunet")),
    Group("those and 96 or 192 channels, worst", None, worst, lambda row: row["family"] in _VOLUMES_AND_96),
    Group("Find's choice, worst row", None, worst, column="choice_us", mode=None),
]


def summary(rows: list[Row]) -> str:
    lines = []
    for group in GROUPS:
        if kept := group.rows_among(rows):
            speeds = (f"{group.average(kept, column):.2f}x" for column in (group.column, "floor_us"))
            lines.append((group.label, len(kept), *speeds))
    return table(("rows", "count", "over stock", "floor over stock"), lines)


if __name__ == "__main__":
    print(summary(json.loads((FOLDER / "results" / "layers.json").read_text())["rows"]))
