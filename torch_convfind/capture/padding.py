"""Folds what pads a convolution's image, or puts earlier frames before it, into the geometry or into one pass."""

from __future__ import annotations

import operator
from typing import Any

from torch import SymInt, fx

from ..algorithms.passes.pixelnorm import MODES, Border
from ..core.problem import Geometry
from ..core.view import View
from ..graph import hardware
from ..graph.operators import Conv
from ..graph.pixel_rules import reads_frames
from ..graph.pixels import Extend, PixelNorm
from . import aliases, idioms, layouts, strides
from .calls import CONVOLUTIONS, arguments, example, name_of, recognise
from .frames import ALL, FIRST, LAST, extend, frames_of, parts_in_depth
from .sizes import always_holds

Widths = list[tuple[int, int]]


def _copies(parts: list[fx.Node], x: fx.Node, edge: tuple[slice, ...]) -> int | None:
    """How many frames the parts hold, if all are that edge of `x`."""
    sources: list[Any] = [part.args[0] if name_of(part) == "repeat" else part for part in parts]
    counts = [example(part).shape[2] for part in parts]
    is_edge = all(frames_of(one, x) in edge for one in sources) and all(type(count) is int for count in counts)
    return sum(counts) if is_edge else None


def _fold_cat(node: Any) -> fx.Node:
    """Copies of the first and last frames are replicated padding. Any other frames before the image are a cache."""
    parts = parts_in_depth(node, or_empty=True)  # a filter of one frame gets no copies, by the same code
    if len(parts) < 2 or not example(node).numel():
        return node
    ones, rest = (1,) * (example(node).dim() - 2), ((0, 0),) * (example(node).dim() - 3)
    for place, x in enumerate(parts):
        before = _copies(parts[:place], x, FIRST)
        after = _copies(parts[place + 1 :], x, LAST)
        if before is not None and after is not None and aliases.is_undisturbed(x, node, x):
            return aliases.supplant(node, extend(node, Border(((before, after), *rest), ones, "replicate"), x))
    if len(parts_in_depth(node)) != 2:
        return node
    return aliases.supplant(node, extend(node, Border(((0, 0), *rest), ones), parts[1], parts[0]))


def _padding(node: Any) -> tuple[Widths, str] | None:
    """For each spatial axis, and the mode."""
    name = name_of(node)
    if name == "pad":
        given = arguments(node, pad=None, mode="constant", value=None)
    else:
        given = arguments(node, pad=None, value=None) if name == "constant_pad_nd" else None
    if not given or (mode := getattr(given, "mode", "constant")) not in MODES or given.value not in (None, 0):
        return None
    sides, rank = [example(side) for side in given.pad], example(node).dim() - 2
    if any(isinstance(side, SymInt) for side in sides) and len(parts := parts_in_depth(node.args[0])) == 2:
        int(example(parts[0]).shape[2])  # the padding makes up for what a cache lacks, and a cache has few lengths
    sides = [side.node.maybe_as_int() if isinstance(side, SymInt) else side for side in sides]
    if len(sides) > 2 * rank or not all(type(side) is int and side >= 0 for side in sides):
        return None
    return [(0, 0)] * (rank - len(sides) // 2) + list(zip(sides[::2], sides[1::2], strict=True))[::-1], mode


def _into_geometry(node: fx.Node, geometry: Geometry, operands: Any, x: fx.Node, widths: Widths) -> Widths:
    """Gives the convolution as much of the zeros as it can pad itself, and returns the others."""
    _, weight, bias = operands
    padding, left = [], Widths()
    for axis, ((before, after), own, stride, dilation) in enumerate(
        zip(widths, geometry.padding, geometry.stride, geometry.dilation, strict=True)
    ):
        size, taps, outputs = (example(one).shape[2 + axis] for one in (x, weight, node))
        before, after, idle = before + own, after + own, 0
        while axis == 0 and idle + 1 < taps and before - dilation >= after:  # a tap that reads only zeros is left out
            if not always_holds((outputs - 1) * stride < before):
                break
            before, idle = before - dilation, idle + 1
        if idle:
            with node.graph.inserting_before(node), (fake := example(weight)).fake_mode:
                weight = node.graph.call_method("narrow", (weight, 2, idle, int(taps - idle)))
                weight.meta = node.meta | {"example_value": fake[:, :, idle:]}
        reach = (taps - idle - 1) * dilation + 1
        is_even = before == after or always_holds((size + 2 * before - reach) // stride + 1 == outputs)
        padding.append(before if is_even else min(before, after))
        left.append((0, 0) if is_even else (before - padding[-1], after - padding[-1]))
    node.args, node.kwargs = (
        (operands[0], weight, bias, geometry.stride, tuple(padding), geometry.dilation, geometry.groups),
        {},
    )
    return left


def _after_upsampling(x: fx.Node, border: Border, pad: fx.Node) -> Border | None:
    """Both as one, if `x` only repeats an image's pixels. What that crops are copies of the first frame."""
    op = getattr(x.target, "op", None)
    if not isinstance(op, Extend) or op.has_earlier or op.border.pads or len(x.users) > 1:
        return None
    (cropped, _), (before, after), *rest = op.border.widths[0], *border.widths
    if (cropped and before and border.mode != "replicate") or not aliases.is_undisturbed(x, pad, x.args):
        return None
    is_mirrored = cropped and after and border.mode == "reflect"
    return None if is_mirrored else Border(((before + cropped, after), *rest), op.border.repeats, border.mode)


def _fold_pad(node: fx.Node, conv: Conv, operands: Any) -> None:
    pad = operands[0]
    if not (found := _padding(pad)):
        _fold_cat(pad)
        return
    x: Any = pad.args[0]
    (widths, mode), ones = found, (1,) * len(found[0])
    if not example(x).numel():
        return
    # Stock saves the padded copy for backward, and so lets the image change.
    may_read_x = not example(node).requires_grad or aliases.is_private(x)
    is_direct = may_read_x and len(pad.users) == 1 and aliases.is_undisturbed(pad, node, x)
    if is_direct and not conv.geometry.transposed and (mode == "constant" or not any(map(any, widths))):
        widths = _into_geometry(node, conv.geometry, operands, x, widths)
    if not any(map(any, widths)):
        if is_direct:
            _fold_cat(aliases.supplant(pad, x))
        return
    border, parts = Border(tuple(widths), ones, mode), parts_in_depth(x)
    if mode == "constant" and len(parts) == 2 and len(x.users) == 1 and aliases.is_undisturbed(x, pad, parts):
        new = extend(pad, border, parts[1], parts[0])
    elif whole := _after_upsampling(x, border, pad):
        new = extend(pad, whole, x.args[0])
    else:
        new = extend(pad, border, _fold_cat(x))
    if (shape := border.shape(example(x).shape)) != tuple(example(pad).shape):
        with (fake := strides.in_stock(x)).fake_mode:
            new.meta["example_value"] = Extend(border).reference(fake, None)
        assert tuple(example(new).shape) == shape
    aliases.supplant(pad, new)


def _cache_from_result(node: fx.Node, op: Extend) -> None:
    """A model that keeps a norm's last frames can copy them from the result, so that the norm writes nothing else."""
    x, earlier = list[Any](node.args)
    others = [user for user in x.users if user is not node]
    if not others or not isinstance(getattr(x.target, "op", None), PixelNorm) or (earlier and earlier > x):
        return
    if op.border.widths[0][1] or any(map(any, op.border.widths[1:])) or example(x).dtype is not example(node).dtype:
        return
    clones = [clone for user in others for clone in user.users]
    if not all((index := frames_of(user, x)) and index.stop is None for user in others):
        return
    if not all(
        name_of(one) == "clone" and type(example(one).shape[2]) is int and strides.order_of(one) for one in clones
    ):
        return
    if not aliases.is_undisturbed(x, max(node, *clones), [x, earlier, node]):
        return
    x.append(node)
    for clone in clones:
        last, source = (ALL, ALL, slice(-example(clone).shape[2], None)), clone.args[0]
        with clone.graph.inserting_before(clone), (fake := example(node)).fake_mode:
            frames = clone.graph.call_function(operator.getitem, (node, last))
            frames.meta = clone.meta | {"example_value": fake[last]}
        layouts.copy_in_order(clone, frames)
        aliases.prune([source])


def _return_channels_last(node: fx.Node, source: fx.Node, copy: bool) -> None:
    """The list gets the values of `source` in place of the node's."""
    output, new = next(iter(node.users)), idioms.insert(node, layouts._RELAID, source, True, copy)
    with (fake := example(node)).fake_mode:
        new.meta["example_value"] = fake.new_empty_strided(*View.dense(fake.shape, channels_last=True))
    output.replace_input_with(node, new)
    if not node.users:
        read = node.all_input_nodes
        node.graph.erase_node(node)
        aliases.prune(read)


def _cache_channels_last(x: fx.Node) -> None:
    """The last frames that a model keeps in its list are stored as the next call's kernel will read them."""
    cuts = [user for user in x.users if (index := frames_of(user, x)) and index.stop is None]
    clones = [one for cut in cuts for one in cut.users if name_of(one) == "clone" and not one.kwargs]
    is_spare = len(clones) == 1 and isinstance(getattr(x.target, "op", None), PixelNorm) and aliases.is_private(x)
    for clone in clones:
        cut: Any = clone.args[0]
        if aliases.is_cached(clone):
            is_whole = is_spare and always_holds(example(clone).shape[2] == example(x).shape[2])
            _return_channels_last(clone, x if is_whole else cut, copy=not is_whole)
        for joined in [user for user in clone.users if parts_in_depth(user) and aliases.is_cached(user)]:
            if len(clone.users) == 1 and aliases.is_undisturbed(clone, joined, x):
                joined.replace_input_with(clone, cut)
                clone.graph.erase_node(clone)
            _return_channels_last(joined, joined, copy=False)


def _causal_image(node: fx.Node, conv: Conv, operands: Any) -> fx.Node | None:
    """The image, if a kernel will read it in place behind earlier frames or padding, and nothing is learnt."""
    (image, weight, _), output = operands, example(node)
    if output.requires_grad or not layouts.pays(output) or conv.geometry.transposed:
        return None
    if not reads_frames(example(weight).shape, conv.geometry.groups, output.dtype, hardware.target(output.device)):
        return None
    widths, mode = _padding(image) or ([(0, 0)], None)
    image = image.args[0] if mode else image
    parts = parts_in_depth(image)
    is_causal = (len(parts) == 2 and len(image.users) == 1) or (not parts and widths[0][0] > 0)
    is_plain = mode in (None, "constant") and not widths[0][1] and all(a == b for a, b in widths[1:])
    return (parts or [image])[-1] if is_causal and is_plain and example(image).dtype is output.dtype else None


def fold(node: fx.Node) -> None:
    call = recognise(node) if name_of(node) in CONVOLUTIONS else None
    if not (call and isinstance(call.op, Conv)):
        return
    if causal := _causal_image(node, call.op, call.operands):
        _cache_channels_last(causal)
    _fold_pad(node, call.op, call.operands)
    image: Any = node.args[0]
    if isinstance(op := getattr(image.target, "op", None), Extend):
        _cache_from_result(image, op)
        if (stack := image.meta.get("nn_module_stack")) and stack == node.meta.get("nn_module_stack"):
            image.meta["nn_module_stack"] = dict(list(stack.items())[:-1])  # not a second call of that layer
