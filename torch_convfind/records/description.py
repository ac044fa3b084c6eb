"""A problem as JSON values, which are the key of its record."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
from typing import Any, NamedTuple, TypeAlias

from ..core.epilogue import Op, Ops
from ..core.problem import DTYPE_NAMES, Frames, Geometry, Problem
from ..core.view import View

Description: TypeAlias = dict[str, Any]

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_FLAGS = {field.name: field.default for field in dataclasses.fields(Problem) if isinstance(field.default, bool)}
_DENSE = ("channels_last", "contiguous")
_LARGEST = 1 << 40


def describe_problem(problem: Problem) -> Description:
    """Everything that a record depends on. Whatever has its usual value is left out."""
    facts = {
        "direction": problem.direction,
        "device": problem.device,
        "dtype": DTYPE_NAMES[problem.dtype],
        "x": list(problem.x.shape),
        "w": list(problem.w.shape),
        "layouts": [v.layout if v.layout in _DENSE else list(v.significant_strides) for v in problem.views.values()],
        **{name: list(v) if isinstance(v, tuple) else v for name, v in problem.geometry._asdict().items()},
        **{
            name: [[op.kind, *map(float, op.args)] for op in getattr(problem, name)]
            for name in ("prologue", "epilogue")
        },
        **{name: getattr(problem, name) for name in _FLAGS},
        "frames": list(problem.frames or ()),
    }
    usual = _usual(problem.rank)
    return {name: value for name, value in facts.items() if value != usual.get(name)}


def _usual(rank: int) -> Description:
    ones, zeros = [1] * rank, [0] * rank
    geometry = {"stride": ones, "padding": zeros, "dilation": ones, "output_padding": zeros}
    return {**geometry, "transposed": False, "groups": 1, "prologue": [], "epilogue": [], "frames": [], **_FLAGS}


def parse_problem(description: Any) -> Problem:
    """The inverse of `describe_problem`. Raises ValueError, naming the cause, for anything else."""
    if not isinstance(description, dict):
        raise ValueError("a problem must be a JSON object")
    required = ("direction", "device", "dtype", "x", "w", "layouts")
    if missing := [name for name in required if name not in description]:
        raise ValueError(f"the problem has no {missing[0]!r}")
    x, w = _sizes(description, "x"), _sizes(description, "w")
    usual = _usual(len(x) - 2)
    if unknown := sorted(description.keys() - {*required, *usual}):
        raise ValueError(f"a problem has no field {unknown[0]!r}")
    facts = usual | description
    if wrong := [name for name in ("transposed", *_FLAGS) if not isinstance(facts[name], bool)]:
        raise ValueError(f"{wrong[0]} must be true or false")
    if not _is_size(facts["groups"]):
        raise ValueError("groups must be a whole number")
    if facts["dtype"] not in list(_DTYPES):
        raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}")
    stride, padding, dilation, extra = (_sizes(facts, n) for n in ("stride", "padding", "dilation", "output_padding"))
    geometry = Geometry(stride, padding, dilation, facts["transposed"], extra, facts["groups"])
    x_view, w_view, y_view = _views((x, w, geometry.output_shape(x, w)), facts["layouts"])
    rest: dict[str, Any] = {name: _ops(facts[name]) for name in ("prologue", "epilogue")}
    rest |= {name: facts[name] for name in _FLAGS}
    if frames := _sizes(facts, "frames"):
        if len(frames) != len(Frames._fields):
            raise ValueError(f"frames must count {', '.join(Frames._fields)}")
        rest["frames"] = Frames(*frames)
    return Problem(
        facts["direction"], facts["device"], _DTYPES[facts["dtype"]], x_view, w_view, y_view, geometry, **rest
    )


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 <= value < _LARGEST


def _sizes(facts: Description, name: str) -> tuple[int, ...]:
    if not (isinstance(facts[name], list) and len(facts[name]) <= 5 and all(map(_is_size, facts[name]))):
        raise ValueError(f"{name} must be a list of up to five whole numbers below 2^40")
    return tuple(facts[name])


def _views(shapes: tuple[tuple[int, ...], ...], layouts: Any) -> list[View]:
    if not (isinstance(layouts, list) and len(layouts) == 3):
        raise ValueError("layouts must have an entry for each of x, w and y")
    views = []
    for shape, layout in zip(shapes, layouts, strict=True):
        if layout in _DENSE:
            views.append(View.dense(shape, layout == "channels_last"))
        elif isinstance(layout, list) and len(layout) == len(shape) and all(map(_is_size, layout)):
            views.append(View(shape, tuple(layout)))
        else:
            raise ValueError("a layout must be 'channels_last', 'contiguous' or a stride for each axis")
    # Stock picks its format from the strides of axes of size one too, so an operand in both layouts follows the rest.
    channels_last = any(view.is_channels_last and not view.is_contiguous for view in views)
    return [View.dense(v.shape, channels_last) if v.is_contiguous and v.is_channels_last else v for v in views]


def _ops(ops: Any) -> Ops:
    def well_formed(op: Any) -> bool:
        if not (isinstance(op, list) and op and isinstance(op[0], str)):
            return False
        return all(type(arg) is float or (type(arg) is int and abs(arg) < _LARGEST) for arg in op[1:])

    if not (isinstance(ops, list) and all(map(well_formed, ops))):
        raise ValueError("a fused operation must be a list of its name and its numbers")
    return tuple(Op(kind, tuple(map(float, args))) for kind, *args in ops)


def short_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


class Place(NamedTuple):
    """Where a problem's record is filed. Problems that differ only in batch and image size share a family."""

    family: str
    name: str  # begins with the number of input pixels

    @classmethod
    def of(cls, description: Description) -> Place:
        batch, channels, *image = description["x"]
        layouts = [layout if layout in _DENSE else "strided" for layout in description["layouts"]]
        family = short_hash(description | {"x": channels, "layouts": layouts})
        return cls(family, f"{batch * math.prod(image)}-{short_hash(description)}.json")

    @property
    def pixels(self) -> int:
        """Zero for a name that is no record's."""
        count = self.name.partition("-")[0]
        return int(count) if count.isdecimal() else 0
