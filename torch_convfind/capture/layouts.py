"""Keeps an NCHW model's images channels-last between its regions, and gives them stock's strides wherever they show."""

from __future__ import annotations

import torch
from torch import Tensor, fx

from ..core.problem import tf32_allowed
from ..core.view import View
from ..graph import hardware
from ..graph.operators import Activation, Add, MaxPool, Scale
from ..ops.layout import relaid
from ..ops.region import Region
from . import idioms
from .calls import Named, arguments, changed_in_place, example, name_of, recognise

_RELAID = Named("relaid", relaid)
_ANY_LAYOUT = {"add", "iadd", "mul", "cat", "concat", "mean", "max_pool2d", "adaptive_avg_pool2d", "avg_pool2d", "size"}


def pays(output: Tensor) -> bool:
    """For a convolution with this output. Kernels on tensor cores are channels-last."""
    if not output.is_cuda or hardware.lacks_passes(output.device) or hardware.target(output.device).arch < 80:
        return False
    return output.dtype.itemsize == 2 or (output.dtype is torch.float32 and tf32_allowed())


def _is_nchw(node: fx.Node) -> bool:
    image = example(node)
    return isinstance(image, Tensor) and image.dim() == 4 and image.stride() == View.dense(image.shape).strides


def _images(node: fx.Node) -> list[fx.Node]:
    """Of a region."""
    region = getattr(node.target, "function", None)
    if not isinstance(region, Region):
        return []
    images = {number for one in region.graph.nodes for number in one.images}
    pairs = zip(region.graph.inputs, node.args, strict=True)
    return [value for number, value in pairs if number in images and isinstance(value, fx.Node)]


def _takes_any_layout(user: fx.Node, value: fx.Node) -> bool:
    """Whether it gives the same values for either layout, in a tensor that shares no memory with one that shows."""
    if images := _images(user):
        return value in images and _is_nchw(user) and all(map(_is_nchw, images))
    if (target := changed_in_place(user)) and (len(target.users) > 1 or target is not value):
        return False
    name, call, result = str(name_of(user)).removesuffix("_"), recognise(user), example(user)
    is_ours = call and isinstance(call.op, Activation | Add | MaxPool | Scale)
    if "out" in user.kwargs or not (name in _ANY_LAYOUT or is_ours):
        return False
    if name == "avg_pool2d":  # with padding, torch's channels-last backward is wrong on the GPU
        settings = "kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override"
        given = arguments(user, **dict.fromkeys(settings))
        return bool(given) and given.padding in (None, 0, (0, 0), [0, 0]) and _is_nchw(user)
    return name == "size" or _is_nchw(user) or (name == "mean" and result.dim() == 2)


def keep_channels_last(graph: fx.Graph) -> None:
    given = [node for node in graph.find_nodes(op="placeholder") if getattr(example(node), "ndim", 0) == 4]
    if not all(map(_is_nchw, given)):  # a fake's strides are then a poor guide to stock's
        return
    turned: set[fx.Node] = set()
    for node in list(graph.nodes):
        images, convolution = _images(node), node.meta.get("convolution")
        if not _is_nchw(node):
            continue
        starts = images and convolution is not None and convolution.dim() == 4 and pays(convolution)
        if not (turned.intersection(node.all_input_nodes) or (starts and all(map(_is_nchw, images)))):
            continue
        for image in dict.fromkeys(images):
            if not (image in turned and _images(image)):
                with graph.inserting_before(node):
                    node.replace_input_with(image, copy := graph.call_function(_RELAID, (image, True)))
                copy.meta = dict(image.meta)
        if all(_takes_any_layout(user, node) for user in node.users):
            turned.add(node)
        else:  # every reader takes it from here, so the tensor that shows gets the whole gradient
            shown = idioms.insert(node, _RELAID, node, False)
            node.replace_all_uses_with(shown, lambda user: user is not shown)  # noqa: B023
