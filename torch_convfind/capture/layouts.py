"""Keeps a model's images channels-last between its regions, and gives them stock's strides wherever they show."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, fx

from ..core.problem import tf32_allowed
from ..core.view import View
from ..graph import hardware
from ..graph.operators import Activation, Add, Concat, GroupNorm, MaxPool, Scale, Upsample
from ..graph.pixels import Extend, LayerScale, Modulate, PixelNorm
from ..ops.layout import contiguous, merged, relaid, restrided
from ..ops.region import Region
from . import aliases, idioms, projections
from .calls import Named, arguments, changed_in_place, example, name_of, recognise
from .sizes import always_holds
from .strides import RESHAPES, has_channels_inside, in_stock, order_of

_RELAID = Named("relaid", relaid, pure=True)
_RESTRIDED, _MERGED, _CONTIGUOUS = (Named(one.__name__, one) for one in (restrided, merged, contiguous))
_ELEMENTWISE = {"add", "iadd", "sub", "mul", "truediv"}
_SLICING = {"chunk", "split", "getitem"}
_ANY_LAYOUT = {
    *(*_ELEMENTWISE, *_SLICING, "cat", "concat", "clone"),
    *("mean", "max_pool2d", "adaptive_avg_pool2d", "interpolate"),
}
_VIEWS = {*RESHAPES, "permute", "transpose", "movedim", "squeeze", "unsqueeze", "narrow", "unbind"}
_PASSING = {*_VIEWS, "contiguous", "stack", "concatenate", "pad", "repeat", "repeat_interleave"}
"""These, and casts, take any layout too. But that is only worth it on the way to a call that gains."""


def copy_in_order(clone: fx.Node, source: fx.Node) -> None:
    """Replaces a clone by a copy of `source`, in any layout, that has the clone's strides."""
    idioms.replace(clone, _RELAID, source, order_of(clone), True)


def pays(output: Tensor) -> bool:
    """For a convolution with this output. Kernels on tensor cores are channels-last."""
    if not output.is_cuda or hardware.lacks_passes(output.device) or hardware.target(output.device).arch < 80:
        return False
    return output.dtype.itemsize == 2 or (output.dtype is torch.float32 and tf32_allowed())


def _has_layout(node: fx.Node, channels_last: bool) -> bool:
    image = in_stock(node)
    is_image = isinstance(image, Tensor) and 3 <= image.dim() <= 5
    return is_image and image.stride() == View.dense(image.shape, channels_last).strides


def _is_planar(node: fx.Node) -> bool:
    image = example(node)
    return getattr(image, "ndim", 0) < 3 or not (has_channels_inside(image) or 0 < image.stride(1) < image.stride(-1))


def _may_alias(node: fx.Node) -> bool:
    """Whether its result may share memory with its input, in stock or in another layout."""
    name, source = name_of(node), aliases.cast_source(node)
    is_alike = source is not None and example(source).dtype is example(node).dtype
    return is_alike or name in _SLICING or name in _VIEWS or name == "contiguous" or _stacked(node) is not None


def _can_be_restored(node: fx.Node, is_plain: bool) -> bool:
    """Among channels-last tensors, a fake one has stock's strides only on a GPU, and if it is in just one layout."""
    if order_of(node) is None or _may_alias(node):  # a copy is no view
        return False
    image = example(node)
    return is_plain or (image.is_cuda and image.shape[1] != 1 and math.prod(image.shape[2:]) != 1)


def _region(node: fx.Node) -> Region | None:
    region = getattr(node.target, "function", None)
    return region if isinstance(region, Region) else None


def _images(node: fx.Node, region: Region) -> list[fx.Node]:
    images = {number for one in region.graph.nodes for number in one.images}
    pairs = zip(region.graph.inputs, node.args, strict=True)
    return [value for number, value in pairs if number in images and isinstance(value, fx.Node)]


def _earlier_frames(node: fx.Node, region: Region) -> set[Any]:
    """The images that it reads only as frames to put before others. That pass changes their layout as it copies."""
    pairs = ((one.op, place, number) for one in region.graph.nodes for place, number in enumerate(one.images))
    others = {number for op, place, number in pairs if not (isinstance(op, Extend) and place)}
    return set(node.args) - {value for n, value in zip(region.graph.inputs, node.args, strict=True) if n in others}


def _passes(node: fx.Node) -> bool:
    is_reinterpreted = name_of(node) == "view" and example(node).dtype is not example(node.args[0]).dtype
    return (name_of(node) in _PASSING and not is_reinterpreted) or aliases.cast_source(node) is not None


def _takes_any_layout(user: fx.Node, value: fx.Node) -> bool:
    """Whether it gives the same values for either layout, and changes no tensor that another call reads."""
    if region := _region(user):
        return value in _images(user, region)
    target = changed_in_place(user)
    is_private = target is value and len(value.users) == 1 and not _may_alias(value)
    if "out" in user.kwargs or (target and not is_private):
        return False
    name, call = str(name_of(user)).removesuffix("_"), recognise(user)
    if name == "avg_pool2d":  # with padding, torch's channels-last backward is wrong on the GPU
        settings = "kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override"
        given = arguments(user, **dict.fromkeys(settings))
        return bool(given) and given.padding in (None, 0, (0, 0), [0, 0])
    is_known = name in _ANY_LAYOUT or _passes(user)
    return is_known or bool(call and isinstance(call.op, Activation | Add | MaxPool | Scale | Upsample))


def _sets_layout(user: fx.Node, value: fx.Node) -> bool:
    """Whether its result is the same for either layout, strides and all."""
    if user.args[:1] != (value,) or value in user.args[1:]:
        return False
    name = name_of(user)
    return (
        user.target in (_RELAID, projections.TOGETHER)
        or name in ("linear", "layer_norm")
        or (name == "contiguous" and aliases.is_private(user))
    )


def _has_channels_inside(node: fx.Node) -> bool:
    return has_channels_inside(in_stock(node))


def _doubted(graph: fx.Graph) -> set[fx.Node]:
    """The values that are channels-last when traced, but may be NCHW in stock.

    At batch 1, a reshape can leave a batch stride by which torch takes the image for NCHW, and fakes may not.
    """
    doubted = set[fx.Node]()
    for node in filter(_has_channels_inside, graph.nodes):
        image, region = example(node), _region(node)
        sources = {one for one in node.all_input_nodes if _has_channels_inside(one) and example(one).ndim == image.ndim}
        if image.shape[0] != 1 or (node.op == "placeholder" and _has_layout(node, True)):
            continue
        has_such_filter = region and not sources.issubset(_images(node, region))
        if region and has_such_filter and not any(isinstance(one.op, Add | Concat) for one in region.graph.nodes):
            continue
        turns = region and any(getattr(one.op, "turns", False) for one in region.graph.nodes)
        if not (sources or turns) or sources & doubted:
            doubted.add(node)
    return doubted


def _is_only_measured(user: fx.Node) -> bool:
    return name_of(user) == "size" or (name_of(user) == "mean" and example(user).dim() == 2)


def _hidden(graph: fx.Graph) -> tuple[set[fx.Node], set[fx.Node]]:
    """The values whose strides nothing sees, and those that may be in any layout because stock's can be restored."""
    hidden, free, gaining, doubted = set[fx.Node](), set[fx.Node](), set[fx.Node](), _doubted(graph)
    is_plain = all(map(_is_planar, graph.find_nodes(op="placeholder")))
    for node in reversed(graph.nodes):
        if node.op == "placeholder":
            continue
        setters = {user for user in node.users if user not in free and _sets_layout(user, node)}
        readers = (user for user in node.users if user not in setters and not _is_only_measured(user))
        if all(user in free and _takes_any_layout(user, node) for user in readers):
            hidden.add(node)
        if _region(node) or (node in hidden and (setters or not gaining.isdisjoint(node.users))):
            gaining.add(node)
        if _sets_layout(node, next(iter(node.all_input_nodes), node)) and name_of(node) != "contiguous":
            continue
        if _passes(node) and node not in gaining:
            continue
        if node in hidden or (node not in doubted and _can_be_restored(node, is_plain)):
            free.add(node)
    return hidden, free


def _stacked(node: fx.Node) -> tuple[fx.Node, int] | None:
    """The tensor and its axis, if the call stacks all its slices along that in order."""
    parts: Any = node.args[0] if name_of(node) == "stack" and node.args else ()
    if not (isinstance(parts, list | tuple) and parts and all(name_of(part) == "getitem" for part in parts)):
        return None
    whole, first = parts[0].args
    if not (isinstance(example(whole), Tensor) and isinstance(first, tuple) and 0 in first):
        return None
    axis, everything = first.index(0), (slice(None),) * len(first)
    wanted = [(whole, (*everything[:axis], place, *everything[axis + 1 :])) for place in range(len(parts))]
    return (
        (whole, axis) if [part.args for part in parts] == wanted and example(whole).shape[axis] == len(parts) else None
    )


def _merges(source: Tensor, result: Tensor) -> list[int] | None:
    """How many of the source's axes make each of the result's, if a reshape splits none."""
    sizes, counts = list(source.shape), []
    for wanted in result.shape:
        count = next((n for n in range(len(sizes) + 1) if always_holds(math.prod(sizes[:n]) == wanted)), None)
        if count is None:
            return None
        counts.append(count)
        del sizes[:count]
    return [*counts[:-1], counts[-1] + len(sizes)]


def _without_copies(node: fx.Node) -> fx.Node:
    """A call in its place that takes any strides, and copies only where a reshape must, to channels-last."""
    name, read = name_of(node), node.all_input_nodes
    if stacked := _stacked(node):
        node = idioms.replace(node, torch.movedim, *stacked, arguments(node, dim=0).dim)
    elif name == "contiguous":
        node = idioms.replace(node, torch.ops.aten.alias, node.args[0])
    elif name in RESHAPES:
        source: Any = node.args[0]
        while name_of(source) in RESHAPES and example(source.args[0]).dim() > example(source).dim():
            source = source.args[0]
        is_depth_to_space = example(source).dim() > 5 >= example(node).dim() > 3
        if is_depth_to_space and (counts := _merges(example(source), example(node))):
            node = idioms.replace(node, _MERGED, source, counts)
        elif name == "view":
            node.target = "reshape"
    aliases.prune(read)
    return node


def _turn_images(node: fx.Node, region: Region, turned: set[fx.Node]) -> None:
    region.channels_last = True
    for image in dict.fromkeys(_images(node, region)):
        if (image in turned and _region(image)) or not 3 <= example(image).dim() <= 5:
            continue
        if image not in _earlier_frames(node, region):
            with node.graph.inserting_before(node):
                source = node.graph.call_function(_RESTRIDED, (image,)) if image in turned else image
                node.replace_input_with(image, copy := node.graph.call_function(_RELAID, (source, True)))
            source.meta, copy.meta = image.meta if source is image else dict(image.meta), dict(image.meta)


def keep_channels_last(graph: fx.Graph) -> None:
    """Where all is channels-last in stock too, regions are left to work out stock's strides for themselves."""
    (hidden, free), turned = _hidden(graph), set[fx.Node]()
    for node in list(graph.nodes):
        follows = not turned.isdisjoint(node.all_input_nodes)
        if follows and node not in free and name_of(node) == "contiguous":  # it may have left odd strides as they are
            idioms.replace(node, _CONTIGUOUS, *node.args, **node.kwargs)
        if node not in free or _is_only_measured(node):
            continue
        if (region := _region(node)) and (follows or _gains(node, region)):
            _turn_images(node, region, turned)
        elif not follows:
            continue
        if node in hidden:
            turned.add(_without_copies(node))
            continue
        layout = False if _has_layout(node, False) else _has_layout(node, True) or order_of(node)
        if name_of(node) == "clone" and node.args:
            copy_in_order(node, node.args[0])
        else:  # every reader takes it from here, so the tensor that shows gets the whole gradient
            shown = idioms.insert(node, _RELAID, node, layout)
            node.replace_all_uses_with(shown, lambda user: user is not shown)  # noqa: B023


def _gains(node: fx.Node, region: Region) -> bool:
    """Whether to start a run of channels-last values at this region."""
    outputs, ops = node.meta["convolutions"], [one.op for one in region.graph.nodes]
    if any(isinstance(op, PixelNorm | LayerScale) for op in ops):
        return not example(node).is_cuda or pays(example(node))
    if any(isinstance(op, Extend | Modulate) for op in ops):
        return pays(outputs[0] if outputs else example(node))
    if not outputs or not pays(outputs[0]):
        return False
    has_groups = any(isinstance(op, GroupNorm) for op in ops)
    return has_groups or not all(_has_layout(one, True) for one in (node, *_images(node, region)))
