"""Describes a norm to the passes, or finds that they cannot take it."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from ..algorithms.passes import groupnorm
from ..algorithms.passes.tail import Norm
from ..core.view import View
from .operators import BatchNorm, GroupNorm, Node, Unfit
from .steps import Value

STATE = ("mean", "variance", "gamma", "beta", "batches")
"""A BatchNorm's operands after its image."""


def grouped(node: Node, op: GroupNorm, x: Value, given: Mapping[str, Value]) -> Norm:
    samples, channels, *image = x.view.shape
    dtype, *others = {given[name].dtype for name in ("gamma", "beta") if name in given} or {x.dtype}
    if others or dtype not in (x.dtype, torch.promote_types(x.dtype, torch.float32)):
        raise Unfit(node, f"the norm is in {dtype} and its input in {x.dtype}")
    if not image or samples > groupnorm.MOST_SAMPLES:
        raise Unfit(node, f"the norm's input is no image, or has over {groupnorm.MOST_SAMPLES} samples")
    return Norm(op.eps, dtype, training=True, groups=op.groups or channels)


def batch(node: Node, op: BatchNorm, x: Value, given: Mapping[str, Value], turned: bool) -> Norm:
    """Whatever stock would refuse is unfit, so that stock does."""
    view, tables = x.view, [given[name] for name in STATE[:4] if name in given]
    may_turn = len(view.shape) > 3 or turned
    if not x.aligned or view not in (View.dense(view.shape), View.dense(view.shape, may_turn)):
        raise Unfit(node, "BatchNorm's input is neither contiguous nor channels-last")
    if op.training and view.numel == view.shape[1]:
        raise Unfit(node, "there is one value a channel")
    if ("mean" in given) != ("variance" in given) or not ("mean" in given or op.training):
        raise Unfit(node, "BatchNorm lacks running statistics")
    momentum = 0.0 if op.momentum is None and "batches" in given else op.momentum
    if momentum is None or not (momentum >= 0 and (op.eps > 0 or (op.eps == 0 and not op.training))):
        raise Unfit(node, "BatchNorm's eps or momentum is not a positive number")
    dtype = tables[0].dtype if tables else x.dtype
    if dtype is not x.dtype and (dtype is not torch.float32 or x.dtype.itemsize != 2):
        raise Unfit(node, f"BatchNorm is in {dtype} and its input in {x.dtype}")
    if not all(table.is_like(View.dense(view.shape[1:2]), dtype) for table in tables):
        raise Unfit(node, "BatchNorm's tensors do not match its input")
    if "mean" in given and (given["mean"].learns or given["variance"].learns):
        raise Unfit(node, "BatchNorm's running statistics require gradients")
    if "batches" in given and (given["batches"].view.numel, given["batches"].dtype) != (1, torch.int64):
        raise Unfit(node, "BatchNorm's counter of batches is not one integer")
    return Norm(op.eps, dtype, op.training, op.momentum if op.training else 0.0)
