"""Keeps a model's images channels-last between its regions, and gives them stock's strides wherever they show."""

from __future__ import annotations

import math

import torch
from torch import Tensor, fx

from ..core.problem import tf32_allowed
from ..core.view import View
from ..graph import hardware
from ..graph.operators import Activation, Add, GroupNorm, MaxPool, Scale
from ..ops.layout import relaid
from ..ops.region import Region
from . import idioms
from .calls import Named, arguments, changed_in_place, example, name_of, recognise

_RELAID = Named("relaid", relaid)
_ELEMENTWISE = {"add", "iadd", "sub", "mul", "truediv"}
_SLICING = {"chunk", "split", "getitem"}
_ANY_LAYOUT = {*_ELEMENTWISE, *_SLICING, "cat", "concat", "mean", "max_pool2d", "adaptive_avg_pool2d", "interpolate"}


def pays(output: Tensor) -> bool:
    """For a convolution with this output. Kernels on tensor cores are channels-last."""
    if not output.is_cuda or hardware.lacks_passes(output.device) or hardware.target(output.device).arch < 80:
        return False
    return output.dtype.itemsize == 2 or (output.dtype is torch.float32 and tf32_allowed())


def _has_layout(node: fx.Node, channels_last: bool) -> bool:
    image = example(node)
    is_image = isinstance(image, Tensor) and 3 <= image.dim() <= 5
    return is_image and image.stride() == View.dense(image.shape, channels_last).strides


def _is_contiguous(node: fx.Node) -> bool:
    return getattr(example(node), "ndim", 0) < 3 or _has_layout(node, False)


def _can_be_restored(node: fx.Node, is_plain: bool) -> bool:
    """Among channels-last tensors, a fake one has stock's strides only on a GPU, and if it is in just one layout."""
    if not (_has_layout(node, False) or _has_layout(node, True)) or name_of(node) in _SLICING:  # a copy is no view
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


def _takes_any_layout(user: fx.Node, value: fx.Node) -> bool:
    """Whether it gives the same values for either layout, and changes no tensor that another call reads."""
    if region := _region(user):
        return value in _images(user, region)
    target = changed_in_place(user)
    is_private = target is value and len(value.users) == 1 and name_of(value) not in _SLICING
    if "out" in user.kwargs or (target and not is_private):
        return False
    name, call = str(name_of(user)).removesuffix("_"), recognise(user)
    if name == "avg_pool2d":  # with padding, torch's channels-last backward is wrong on the GPU
        settings = "kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override"
        given = arguments(user, **dict.fromkeys(settings))
        return bool(given) and given.padding in (None, 0, (0, 0), [0, 0])
    return name in _ANY_LAYOUT or bool(call and isinstance(call.op, Activation | Add | MaxPool | Scale))


def _has_channels_inside(node: fx.Node) -> bool:
    image = example(node)
    return isinstance(image, Tensor) and 3 <= image.dim() <= 5 and image.stride(1) == 1 != image.stride(2)


def _doubted(graph: fx.Graph) -> set[fx.Node]:
    """The values that are channels-last when traced, but may be NCHW in stock.

    At batch 1, a real reshape can leave a batch stride by which torch takes the image for NCHW. A fake one does not.
    """
    doubted = set[fx.Node]()
    for node in filter(_has_channels_inside, graph.nodes):
        image, region = example(node), _region(node)
        sources = {one for one in node.all_input_nodes if _has_channels_inside(one) and example(one).ndim == image.ndim}
        if image.shape[0] != 1 or (node.op == "placeholder" and _has_layout(node, True)):
            continue
        has_such_filter = region and not sources.issubset(_images(node, region))
        if region and has_such_filter and not any(isinstance(one.op, Add) for one in region.graph.nodes):
            continue
        if not sources or sources & doubted:
            doubted.add(node)
    return doubted


def _is_only_measured(user: fx.Node) -> bool:
    return name_of(user) == "size" or (name_of(user) == "mean" and example(user).dim() == 2)


def _hidden(graph: fx.Graph) -> tuple[set[fx.Node], set[fx.Node]]:
    """The values whose strides nothing sees, and those that may be in any layout because stock's can be restored."""
    hidden, free, doubted = set[fx.Node](), set[fx.Node](), _doubted(graph)
    is_plain = all(map(_is_contiguous, graph.find_nodes(op="placeholder")))
    for node in reversed(graph.nodes):
        if all(_is_only_measured(user) or (user in free and _takes_any_layout(user, node)) for user in node.users):
            hidden.add(node)
        if node in hidden or (node not in doubted and _can_be_restored(node, is_plain)):
            free.add(node)
    return hidden, free


def keep_channels_last(graph: fx.Graph) -> None:
    """Where all is channels-last in stock too, regions are left to work out stock's strides for themselves."""
    (hidden, free), turned = _hidden(graph), set[fx.Node]()
    for node in list(graph.nodes):
        if node not in free or _is_only_measured(node):
            continue
        region, follows = _region(node), not turned.isdisjoint(node.all_input_nodes)
        if region and (follows or _gains(node, region)):
            region.channels_last = True
            for image in dict.fromkeys(_images(node, region)):
                if not (image in turned and _region(image)) and 3 <= example(image).dim() <= 5:
                    with graph.inserting_before(node):
                        node.replace_input_with(image, copy := graph.call_function(_RELAID, (image, True)))
                    copy.meta = dict(image.meta)
        elif not follows:
            continue
        if node in hidden:
            turned.add(node)
        else:  # every reader takes it from here, so the tensor that shows gets the whole gradient
            shown = idioms.insert(node, _RELAID, node, not _has_layout(node, False))
            node.replace_all_uses_with(shown, lambda user: user is not shown)  # noqa: B023


def _gains(node: fx.Node, region: Region) -> bool:
    """Whether to start a run of channels-last values at this region."""
    outputs = node.meta["convolutions"]
    if not outputs or not pays(outputs[0]):
        return False
    has_groups = any(isinstance(one.op, GroupNorm) for one in region.graph.nodes)
    return has_groups or not all(_has_layout(one, True) for one in (node, *_images(node, region)))
