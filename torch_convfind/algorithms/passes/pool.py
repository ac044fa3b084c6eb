"""BatchNorm, activation and max-pool in one pass."""

from __future__ import annotations

import torch

from ...core.device import Device
from ...core.plan import Address, Plan, ceil_div
from ...core.problem import Operand
from ...core.view import View
from .pointwise import channel_bytes, channel_constants, channel_outputs, channel_params
from .tail import Pool, Tail
from .walk import Style, Walk, activation_params

STYLE = Style(vectors=2, lanes=32, reversed=True, resident=2)


def applies(pool: Pool, view: View, device_type: str) -> bool:
    """Whether the kernels take it. Larger strides, and larger or denser windows, would not fit their registers."""
    window, stride, padding = pool
    small = 2 <= window <= min(3, 2 * stride) and stride <= 3 and 0 <= 2 * padding <= window
    fits = len(view.shape) == 4 and all(size + 2 * padding >= window for size in view.shape[2:])
    return device_type == "cuda" and small and fits and view.shape[1] > 1 and not view.is_contiguous


def max_pool(tail: Tail, device: Device) -> tuple[Plan, dict[str, Operand]]:
    """The plan, and what it writes."""
    view, keeps = tail.output_view, tail.slope is not None
    walk = Walk.over(view, tail, device, STYLE)
    params = {
        "x": Address("x"),
        "out": Address("out"),
        "winners": Address("winners") if keeps else None,
        "places": Address("places") if keeps else None,
        "channel": channel_params(tail),
        **activation_params(tail),
        "walk": walk.params,
        "pool": pool_params(tail),
    }
    constants = channel_constants(tail) | pool_constants(tail) | {"KEEP": keeps}
    return Plan((walk.step("pool", "MaxPool", tail, params, constants, channel_bytes(tail)),)), max_pool_outputs(tail)


def max_pool_outputs(tail: Tail) -> dict[str, Operand]:
    view = tail.output_view
    outputs = {"out": Operand(view, tail.out_dtype), **channel_outputs(tail)}
    if tail.slope is not None:
        outputs |= {"winners": Operand(view, tail.dtype), "places": Operand(view, torch.uint8)}
    return outputs


def cells_of(tail: Tail) -> View:
    """The image with one pixel for each that a step of the pool moves over."""
    if not tail.pool:
        return tail.view
    samples, channels, *sizes = tail.view.shape
    return View.dense((samples, channels, *(ceil_div(size, tail.pool[1]) for size in sizes)), channels_last=True)


def pool_params(tail: Tail) -> dict[str, int]:
    sizes = (*tail.view.shape[2:], *tail.output_view.shape[2:]) if tail.pool else (0, 0, 0, 0)
    return dict(zip(("height", "width", "pooled_height", "pooled_width"), sizes, strict=True))


def pool_constants(tail: Tail) -> dict[str, int]:
    return dict(zip(("WINDOW", "STRIDE", "PADDING"), tail.pool or (1, 1, 0), strict=True))
