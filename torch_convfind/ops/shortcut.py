"""Leaves a layer that stock serves in every direction to torch's own autograd node.

Going through our Function only to call stock doubles the host time of a small layer. A hook on torch's node keeps the
report right, and computes the gradients again if the dispatcher would no longer have chosen stock.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch.cache import Choice
from ..dispatch.scope import Scope, state
from ..runtime.executable import signature
from .tracers import only_inlined

Gradients = Callable[..., tuple[Any, ...]]
_saving_hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks


class Shortcut:
    """What the latest backward of one forward choice met. It lasts until the dispatcher forgets a choice."""

    def __init__(
        self,
        forward: Choice,
        scope: Scope,
        grad: Tensor,
        wanted: tuple[bool, bool],
        chosen: Sequence[Choice],
        redo: Gradients,
    ) -> None:
        self.generation = state.generation
        self.is_open = True  # for good once closed: layers that share a choice need not share their gradient's layout
        self._geometry, self._table, self._chosen, self._redo = forward.problem.geometry, scope.choices, chosen, redo
        self._call = signature(grad), *wanted

    def applies(self) -> bool:
        # Under checkpointing the hook could not unpack the operands a second time.
        return self.is_open and self.generation == state.generation and _saving_hooks(False) is None

    def convolve(self, scope: Scope, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        y = torch.convolution(x, w, bias, *self._geometry)
        if (node := y.grad_fn) is not None:
            node.register_hook(functools.partial(self._after_backward, scope))
        return y

    @only_inlined
    def _after_backward(self, scope: Scope, computed: Any, given: Any) -> Any:
        (grad,), scope = given, scope.resumed()
        wanted = computed[0] is not None, computed[1] is not None
        is_current = scope.choices is self._table and self.generation == state.generation
        if is_current and (signature(grad), *wanted) == self._call and not torch.is_grad_enabled():
            for choice in self._chosen:
                choice.count()
            return None
        self.is_open = False
        if grad is None or not any(wanted):
            return None
        node: Any = torch._C._current_autograd_node()
        operands = node._saved_input, node._saved_weight
        return *self._redo(grad, *operands, self._geometry, (*wanted, False), scope)[:2], *computed[2:]
