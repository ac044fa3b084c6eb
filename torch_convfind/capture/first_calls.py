"""Learns of a module's first call, at no cost to later ones.

Each call of a module reads `_compiled_call_impl`, which is None on `nn.Module` unless `module.compile()` has set it on
the instance. For as long as it is needed, a descriptor stands in for that None, and still gives None. Unlike a hook,
it is not copied, pickled, scripted or traced.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

from ..ops.eligibility import is_ordinary
from ..ops.tracers import frame_compiler, only_inlined

_SLOT = "_compiled_call_impl"
_CALL = nn.Module._wrapped_call_impl.__code__


class _Watch(NamedTuple):
    cls: type
    module: weakref.ref[nn.Module]
    before_call: Callable[[nn.Module], object]


class _Listeners:
    def __init__(self) -> None:
        self.to_all: Callable[[nn.Module, bool], None] | None = None
        self.met: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self.to_one: dict[int, _Watch] = {}
        self._suppress, self._slot = contextlib.suppress, _SLOT  # a model may die at exit, after this file's globals

    def unwatch(self, key: int) -> _Watch | None:
        ended = self.to_one.pop(key, None)
        if ended and all(other.cls is not ended.cls for other in list(self.to_one.values())):
            with self._suppress(AttributeError):  # another thread was first
                delattr(ended.cls, self._slot)
        return ended


_listeners = _Listeners()


class _Doorbell:
    def __get__(self, module: nn.Module | None, owner: type | None = None) -> None:
        if not torch.compiler.is_dynamo_compiling() and module is not None and sys._getframe(1).f_code is _CALL:
            _ring(module, bool(frame_compiler()))

    only_inlined(__get__, callees_too=False)


@only_inlined
def _ring(module: nn.Module, is_compiled: bool) -> None:
    if not is_ordinary() or torch.compiler.is_compiling() or is_fx_symbolic_tracing():
        return
    if (ended := _listeners.unwatch(id(module))) and not is_compiled:
        ended.before_call(module)
    if _listeners.to_all:
        _listeners.to_all(module, False)


def watch(module: nn.Module, before_call: Callable[[nn.Module], object]) -> None:
    """Tells of the module's next call, unless that is compiled."""
    key, cls, unwatch = id(module), type(module), _listeners.unwatch
    if isinstance(vars(cls).get(_SLOT, _Doorbell()), _Doorbell) and _SLOT not in vars(module):
        unwatch(key)
        _listeners.to_one[key] = _Watch(cls, weakref.ref(module, lambda _: unwatch(key)), before_call)
        setattr(cls, _SLOT, _Doorbell())


def listen(listener: Callable[[nn.Module, bool], None] | None) -> None:
    """From now on `listener(module, False)` comes before each call of a module, until it is given to `pass_over`."""
    _listeners.to_all = listener
    setattr(nn.Module, _SLOT, listener and _Doorbell())


def is_listening() -> bool:
    return _listeners.to_all is not None


def has_met(module: nn.Module) -> bool:
    return id(module) in _listeners.met


def pass_over(module: nn.Module) -> None:
    """Ends the watch on it, and keeps its calls from the listener."""
    _listeners.unwatch(id(module))
    if is_listening():
        _listeners.met[id(module)] = module
        vars(module).setdefault(_SLOT, None)


def meet_newcomers(block: nn.Module) -> None:
    """Calls that Dynamo traces are not heard, so before a capture the listener is given the block, with True."""
    if _listeners.to_all:
        _listeners.to_all(block, True)


def forget() -> list[nn.Module]:
    """Returns the modules that were passed over, whose calls a listener will now hear again."""
    modules = list(_listeners.met.values())
    _listeners.met.clear()
    for module in modules:
        if vars(module).get(_SLOT, True) is None:
            del vars(module)[_SLOT]
    return modules
