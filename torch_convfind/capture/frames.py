"""Reads how video models slice, join and upsample the frames of a volume."""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx

from ..algorithms.passes.pixelnorm import Border
from ..graph.pixels import Extend
from . import aliases, idioms
from .calls import Named, arguments, example, name_of
from .upsampling import nearest_repeats

ALL = slice(None)
FIRST, REST, LAST = (slice(1), slice(0, 1)), (slice(1, None),), (slice(-1, None),)


def extend(after: fx.Node, border: Border, x: Any, earlier: fx.Node | None = None) -> fx.Node:
    op = Extend(border, earlier is not None)
    return idioms.insert(after, Named("pad", op.reference, op, pure=True), x, earlier)


def parts_in_depth(node: Any, or_empty: bool = False) -> list[fx.Node]:
    """Of a `cat` along the first spatial axis."""
    given = arguments(node, dim=0) if name_of(node) in ("cat", "concat", "concatenate") else None
    if not (given and isinstance(node.args[0], list | tuple) and given.dim in (2, 2 - example(node).dim())):
        return []
    fakes = [example(one) for one in node.args[0]]
    is_plain = all(one.dim() == example(node).dim() and one.is_floating_point() for one in fakes)
    return list(node.args[0]) if is_plain and (or_empty or all(one.numel() for one in fakes)) else []


def _index(node: Any) -> Any:
    """Of `x[:, :, index]`, or Ellipsis if it is no such call."""
    index = node.args[1] if name_of(node) == "getitem" else None
    if not (isinstance(index, tuple) and len(index) > 2 and index[:2] == (ALL, ALL)):
        return ...
    return index[2] if all(one is ... or one == ALL for one in index[3:]) else ...


def frames_of(node: Any, x: fx.Node) -> slice | None:
    """The index, if it is `x[:, :, index]`."""
    return index if isinstance(index := _index(node), slice) and index.step is None and node.args[0] is x else None


def _piece(node: Any) -> tuple[Any, Any]:
    """The volume of which it is some frames, and their index."""
    node = node.args[0] if name_of(node) == "contiguous" else node
    whole: Any = node.args[0] if name_of(node) == "getitem" else None
    if name_of(whole) != "split":
        return whole, _index(node)
    given, pieces = arguments(whole, split_size=None, dim=0), example(whole)
    is_first_and_rest = given and given.dim == 2 and len(pieces) == 2 and pieces[0].shape[2] == 1
    return (whole.args[0], (FIRST, REST)[node.args[1]][0]) if is_first_and_rest else (None, ...)


def _first_frame(node: Any) -> tuple[Any, tuple[int, ...]] | None:
    """The volume whose first frame it upsamples, perhaps as an image, and the repeats of its rows and columns."""
    if repeats := nearest_repeats(node):
        whole, index = _piece(node.args[0])
        return (whole, repeats[1:]) if index in FIRST and repeats[0] == 1 else None
    is_unsqueezed = _index(node) is None or (name_of(node), node.args[1:]) == ("unsqueeze", (2,))
    if not (is_unsqueezed and (repeats := nearest_repeats(node.args[0]))):
        return None
    image = node.args[0].args[0]
    if (name_of(image), image.args[1:]) == ("squeeze", (2,)):
        whole, index = _piece(image.args[0])
        return (whole, repeats) if index in FIRST else None
    return (image.args[0], repeats) if type(index := _index(image)) is int and index == 0 else None


def _is_volume(node: fx.Node) -> bool:
    return isinstance(result := example(node), Tensor) and result.dim() == 5 and result.is_floating_point()


def fold_causal_upsampling(node: fx.Node) -> None:
    """Causal models repeat every frame but the first, which is to repeat all and then crop."""
    parts = parts_in_depth(node) if _is_volume(node) else []
    if len(parts) != 2 or not (repeats := nearest_repeats(parts[1])):
        return
    x, index = _piece(parts[1].args[0])
    if index in REST and _first_frame(parts[0]) == (x, repeats[1:]) and aliases.is_undisturbed(x, node, [x, parts]):
        aliases.supplant(node, extend(node, Border(((1 - repeats[0], 0), (0, 0), (0, 0)), repeats), x))


def fold_upsampling(node: fx.Node) -> None:
    """Torch has no channels-last kernel that repeats a volume's pixels."""
    if _is_volume(node) and (repeats := nearest_repeats(node)) and max(repeats) > 1:
        aliases.supplant(node, extend(node, Border(((0, 0),) * 3, repeats), node.args[0]))
