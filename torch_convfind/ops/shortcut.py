"""Leaves a layer that stock serves in every direction to torch's own autograd node.

Going through our Function only to call stock adds a third to the host time of a small layer. A hook on torch's node
keeps the report right, and has the gradients computed again if the dispatcher would no longer have chosen stock.
"""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.problem import Geometry
from ..dispatch.cache import Choice
from ..dispatch.scope import Scope, state
from ..runtime.executable import signature
from .directions import gradients
from .eligibility import saving_hooks
from .tracers import only_inlined


class Shortcut:
    """What the latest backward of one layer met. It lasts until the dispatcher forgets a choice."""

    def __init__(self, geometry: Geometry, scope: Scope, grad: Tensor, chosen: Sequence[Choice]) -> None:
        self.generation = state.generation
        self._is_open = True  # for good once closed: layers that share a choice need not share their gradient's layout
        self._geometry, self._chosen, self._grad = geometry, chosen, signature(grad)
        self._hooks = self._hooks_for(scope)

    def _hooks_for(self, scope: Scope) -> tuple[Scope, Tensor]:
        """A tensor whose hooks any number of nodes can share. Registering one anew would add a tenth to a call."""
        holder = torch.zeros((), device="cpu", requires_grad=True)
        holder._backward_hooks = OrderedDict({0: functools.partial(self._before_backward, scope)})
        return scope, holder

    def convolve(self, scope: Scope, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor | None:
        """The output, or None if the shortcut does not apply."""
        if not self._is_open or self.generation != state.generation:
            return None
        if saving_hooks(False) is not None:  # under checkpointing the operands could not be unpacked a second time
            return None
        if (hooks := self._hooks)[0] is not scope:
            hooks = self._hooks = self._hooks_for(scope)
        if w.dtype is not x.dtype:
            w, bias = w.type_as(x), bias if bias is None else bias.type_as(x)
        y = torch.convolution(x, w, bias, *self._geometry)
        if (node := y.grad_fn) is not None:
            node._register_hook_dict(hooks[1])
        return y

    @only_inlined
    def _before_backward(self, saved: Scope, grad: Tensor | None) -> None:
        scope = saved if saved is state.scope else saved.resumed()
        is_current = scope.choices is saved.choices and self.generation == state.generation
        if is_current and signature(grad) == self._grad and not torch.is_grad_enabled():
            for choice in self._chosen:
                choice.count()
            return
        self._is_open = False
        node: Any = torch._C._current_autograd_node()
        handles: list[Any] = []
        handles.append(node.register_hook(functools.partial(self._after_backward, scope, handles)))

    @only_inlined
    def _after_backward(self, scope: Scope, handles: list[Any], computed: Any, given: Any) -> Any:
        handles.pop().remove()
        (grad,), wanted = given, (computed[0] is not None, computed[1] is not None)
        if grad is None or not any(wanted):
            return None
        node: Any = torch._C._current_autograd_node()
        x, w = node._saved_input, node._saved_weight
        return *gradients(grad, x, w, self._geometry, (*wanted, False), scope)[:2], *computed[2:]
