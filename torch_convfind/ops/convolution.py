"""One convolution on its own, as `patch` runs it: the `Convolution` Function, and its programs."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ..core.bounded import BoundedDict
from ..core.formulas import Sizes
from ..core.problem import Geometry
from ..dispatch.cache import choose_for, foresee
from ..dispatch.choosing import is_capturing, may_defer
from ..dispatch.scope import Scope, state
from ..graph.inputs import numbers
from ..graph.loading import NotReady
from ..graph.program import Program
from ..runtime.executable import without_sizes
from .directions import NoPass, bare_apply, gradients
from .eligibility import is_ordinary, is_plain_backward, is_readable, whole_call
from .lone import Lone, lone_for
from .shortcut import Shortcut
from .tracers import only_inlined


class Layer:
    """Serves calls with one `whole_call`."""

    __slots__ = ("_forward", "_is_passing", "_shortcuts", "_sizes", "backward", "lone")

    def __init__(self, lone: Lone, sizes: Sizes, is_passing: bool = False) -> None:
        """If it `is_passing`, its size may never come again, and its first call is not worth a program."""
        self.lone, self._sizes, self._is_passing = lone, sizes, is_passing
        self._forward: dict[int, Program] = {}  # by a scope's table of choices, as are the next two
        self._shortcuts: dict[int, Shortcut] = {}
        self.backward: dict[tuple[bytes | None, int], Program] = BoundedDict(8) if lone.learns else {}

    def run(self, scope: Scope, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        program, lone = self._forward.get(table := id(scope.choices)), self.lone
        if program is None or not program.renew():
            if self._is_passing:
                self._is_passing, choice = False, choose_for(lone.problem_at(self._sizes), lone.device, scope)
                return (choice.run(x, w) if bias is None else choice.run(x, w, bias))[0]
            defers = may_defer(lone.device, scope)
            if self._sizes == lone.first_sizes and not defers:
                foresee(lone.problem, lone.wanted[:2], lone.device, scope)
            program = Program(lone.forward, self._sizes, scope, (), defers, will_vary=scope.session is not None)
            self._forward[table] = program.count()
        if not lone.learns:
            return program.run([x, w, bias])[0]
        if (shortcut := self._shortcuts.get(table)) and (y := shortcut.convolve(scope, x, w, bias)) is not None:
            return y
        return _apply(x, w, bias, (self, program, scope))

    def plan_backward(self, grad: Tensor, x: Tensor, w: Tensor, scope: Scope) -> Program | None:
        """From these three to the gradients of the layer's operands. None if they are to be made one by one."""
        if (lowering := self.lone.backward(grad, x, w)) is None:
            return None
        try:
            return Program(lowering, (*numbers(grad), *numbers(x)), scope, (), may_defer(grad.device, scope)).count()
        except (NotReady, NoPass):
            return None

    def offer_shortcut(self, forward: Program, backward: Program, grad: Tensor, scope: Scope) -> None:
        """If stock serves every direction, and will go on doing so."""
        choices, known = (*forward.choices, *backward.choices), self._shortcuts.get(id(scope.choices))
        if state.is_overridden or is_capturing(grad.device) or (known and known.generation == state.generation):
            return
        if all(choice.is_stock and not (choice.interim or choice.is_pending or choice.expires) for choice in choices):
            self._shortcuts[id(scope.choices)] = Shortcut(self.lone.problem.geometry, scope, grad, backward.choices)
            self.backward.clear()  # so that a backward comes here again once the shortcut has ended


layers: BoundedDict[Hashable, Layer] = BoundedDict(4096)


def remember(key: bytes, layer: Layer) -> None:
    """For the next call with this `whole_call`, whose first argument is the image, and for those at other sizes."""
    layers[key] = layers[(without_sizes(key),)] = layer


def at_new_size(key: bytes, x: Tensor, w: Tensor) -> Layer | None:
    if (like := layers.get((without_sizes(key),))) is None or not like.lone.takes(x, w):
        return None
    layer = layers[key] = Layer(like.lone, numbers(x), is_passing=like.lone.only_convolves)
    return layer


def layer_for(x: Tensor, w: Tensor, bias: Tensor | None, geometry: Geometry) -> Layer | None:
    """For ordinary tensors, of which `x` has been through autocast. None if stock is to run the call or refuse it."""
    key = whole_call(x, w, bias), geometry
    if (layer := layers.get(key)) is None and key[0] and (lone := lone_for(x, w, bias, geometry)):
        layer = layers[key] = Layer(lone, numbers(x))
    return layer


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, call: tuple[Layer, Program, Scope]) -> Tensor:
        y, copy = call[1].run([x, w, bias])
        ctx.call, ctx.weight = call, None if copy is w else w
        ctx.save_for_backward(x, copy)
        return y

    @staticmethod
    @only_inlined
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (layer, forward, saved_scope), (x, w) = ctx.call, ctx.saved_tensors
        scope = saved_scope if saved_scope is state.scope else saved_scope.resumed()
        program = None
        if not torch.compiler.is_dynamo_compiling():
            program = layer.backward.get(key := (whole_call(grad, x, w), id(scope.choices)))
            if program is not None and not program.renew():
                program = None
            can_plan = program is None and key[0] and is_plain_backward(grad) and is_ordinary(x, w)
            if can_plan and is_readable(grad, x, w) and (program := layer.plan_backward(grad, x, w, scope)):
                layer.backward[key] = program
                if scope is saved_scope:
                    layer.offer_shortcut(forward, program, grad, scope)
        if program:
            return tuple(program.run([grad, x, w]))
        if ctx.weight is not None and torch.is_grad_enabled():  # the copy, as a function of the weight
            w = w + (ctx.weight - ctx.weight.detach()).to(w.dtype)
        return *gradients(grad, x, w, layer.lone.problem.geometry, layer.lone.wanted, scope), None


_apply = bare_apply(Convolution)
