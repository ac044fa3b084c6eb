"""Tells Dynamo which sizes will vary. By itself it learns that one axis, and one capture, at a time."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

_MARK = "_dynamo_weak_dynamic_indices"  # as `maybe_mark_dynamic` sets it, for good


def _kept_sides(block: nn.Module) -> set[str]:
    """Patterns for Dynamo's names of the heights and widths that modules remember from their last call."""
    attributes = (pair for module in block.modules() for pair in vars(module).items())
    shapes = {(name, len(value)) for name, value in attributes if type(value) is torch.Size and name.isidentifier()}
    return {rf".*\.{re.escape(name)}\[{rank - side}\]$" for name, rank in shapes for side in (1, 2) if rank > 3}


class Varying:
    """A sequence's length is taken to vary from the start, and both sides of an image once either has."""

    def __init__(self) -> None:
        self._first_image: Sequence[int] | None = None
        self._has_varied = False

    def _axes(self, tensor: Tensor, channels: set[int]) -> set[int]:
        if tensor.dim() == 3:  # it may be transposed on the way to the first layer
            lengths = {axis for axis in (1, 2) if tensor.shape[axis] not in channels}
            return lengths if len(lengths) == 1 else set()
        return {tensor.dim() - 2, tensor.dim() - 1} if tensor.dim() > 3 and self._has_varied else set()

    @contextlib.contextmanager
    def marked(self, block: nn.Module, arguments: Any) -> Iterator[None]:
        tensors = [one for one in tree_leaves(arguments) if type(one) is Tensor and not one.is_nested]
        if image := next((one.shape[-2:] for one in tensors if one.dim() > 3), None):
            self._first_image = self._first_image or image
            self._has_varied |= image != self._first_image
        channels = {one.in_channels for one in block.modules() if isinstance(one, nn.Conv1d | nn.ConvTranspose1d)}
        with contextlib.ExitStack() as stack:
            if self._has_varied:
                patterns = ",".join([torch.compiler.config.dynamic_sources, *_kept_sides(block)])
                stack.enter_context(torch.compiler.config.patch(dynamic_sources=patterns))  # type: ignore[attr-defined]
            for tensor in tensors:
                if _MARK not in vars(tensor) and (axes := self._axes(tensor, channels)):
                    vars(tensor)[_MARK] = axes
                    stack.callback(vars(tensor).pop, _MARK)
            yield
