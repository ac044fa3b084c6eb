"""Autocast's casts of a layer's weight and bias, made inside our Function.

As autograd nodes of their own they would cost nearly as much host time as the convolution.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch.cache import Choice
from ..dispatch.replays import Replays
from ..dispatch.scope import Scope
from .copies import WeightCopy


class Narrowing:
    """Belongs to a choice of `choose_narrowed`, whose calls all have parameters like these."""

    def __init__(self, choice: Choice, parameters: Sequence[Tensor]) -> None:
        self._choice = choice
        self.convolve = Replays(self._convolve, are_alike=True).run
        self.copies = [WeightCopy(one, choice.problem.dtype, channels_last=False) for one in parameters]

    def _convolve(self, _: Scope, __: None, x: Tensor, *parameters: Tensor) -> Sequence[Tensor]:
        """The output, and the weight as it was used."""
        narrowed = [copy.of(one) for copy, one in zip(self.copies, parameters, strict=True)]
        return self._choice.run(x, *narrowed)[0], narrowed[0]

    def widened(self, gradients: Sequence[Any]) -> list[Any]:
        """The parameters' gradients, from those of their copies. Autograd itself casts a vectorised one."""
        pairs = zip(self.copies, gradients, strict=True)
        return [copy.gradient(one) if one is not None and torch._C._has_storage(one) else one for copy, one in pairs]
