"""Checks Dynamo's guards. Most are on the modules, and are skipped while a fingerprint shows those to be unchanged."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from operator import attrgetter, itemgetter
from types import CodeType
from typing import Any, NamedTuple

from torch import nn
from torch._dynamo.guards import CheckFunctionManager
from torch._guards import Guard

from ..runtime.executable import fingerprint

_OF_A_MODULE = re.compile(r"L\['block'\]((?:\._modules\['\w+'\])*)(?:\.(\w+)(?:\['(\w+)'\])?)?")
_STEP = re.compile(r"\['(\w+)'\]|\[(\d+)\]|\.(\w+)")
_SCALARS = (type(None), bool, int, float, str)
_Getter = Callable[[Any], Any]


class _All(CheckFunctionManager):
    is_alive = True

    def invalidate(self, obj_str: str) -> None:
        """An object that is known by its id has been freed."""
        self.is_alive = False


class _Rest(_All):
    """Without those that the fingerprint stands for. One that is not understood stays."""

    def __init__(self, code: CodeType, graph: Any, block: nn.Module) -> None:
        self.absent: set[tuple[type, str]] = set()  # what a module could also gain through its class
        self._left = {id(guard) for guard in graph.guards if not self._is_covered(guard, block)}
        self.tensors = [one.name for one in graph.guards if id(one) in self._left and _kind(one) == "TENSOR_MATCH"]
        super().__init__(code, graph)

    def build_guards(self, sorted_guards: list[Guard], *rest: Any, **options: Any) -> Any:
        return super().build_guards([guard for guard in sorted_guards if id(guard) in self._left], *rest, **options)

    def _is_covered(self, guard: Guard, block: nn.Module) -> bool:
        if not (parts := _OF_A_MODULE.fullmatch(guard.name)):
            return False
        (path, name, key), kind, module = parts.groups(), _kind(guard), block
        for child in re.findall(r"'(\w+)'", path):
            module = module._modules.get(child)  # type: ignore[assignment]
            if module is None:
                return False
        if name is None:
            return kind in ("TYPE_MATCH", "NOT_PRESENT_IN_GENERIC_DICT")
        if name not in vars(module):
            return kind == "HASATTR" and not key and self._stays_absent(module, name)
        value = vars(module)[name]
        if key:
            return name in ("_parameters", "_buffers") and kind in ("TENSOR_MATCH", "CONSTANT_MATCH")
        if all(type(one) in _SCALARS for one in (value if type(value) is tuple else [value])):
            return kind in ("TYPE_MATCH", "CONSTANT_MATCH", "SEQUENCE_LENGTH", "HASATTR")
        if name in ("_parameters", "_buffers", "_modules") and type(value) is dict:
            return kind in ("TYPE_MATCH", "DICT_KEYS_MATCH", "DICT_CONTAINS", "SEQUENCE_LENGTH")
        return kind == "TYPE_MATCH" or (kind == "EMPTY_NN_MODULE_HOOKS_DICT" and isinstance(value, dict))

    def _stays_absent(self, module: nn.Module, name: str) -> bool:
        kind: Any = type(module)
        is_plain = kind.__getattr__ is nn.Module.__getattr__ and kind.__getattribute__ is object.__getattribute__
        if not is_plain or hasattr(kind, name) or hasattr(module, name):
            return False
        self.absent.add((kind, name))
        return True


def _kind(guard: Guard) -> str:
    return guard.create_fn_name()


def _getters(source: str) -> list[_Getter] | None:
    """From the arguments to what Dynamo calls `source`, if that is a plain path."""
    steps = list(_STEP.finditer(source, 1))
    if source != "L" + "".join(step[0] for step in steps):
        return None
    parts = (step.groups() for step in steps)
    return [attrgetter(name) if name else itemgetter(key or int(index)) for key, index, name in parts]


def _step(found: Any, getter: _Getter) -> Any:
    return getter(found)


def _tensors(module: nn.Module | None) -> list[object]:
    if module is None:
        return []
    inner = (tensor for child in module._modules.values() for tensor in _tensors(child))
    return [*module._parameters.values(), *module._buffers.values(), *inner]


class _State(NamedTuple):
    """Of the modules, when every guard last held."""

    fingerprint: bytes
    kept: list[object]
    tensors: set[int]


class Guards:
    def __init__(self, code: CodeType, graph: Any, block: nn.Module) -> None:
        self.all, self._rest = _All(code, graph), _Rest(code, graph, block)
        paths = list(map(_getters, self._rest.tensors))
        # Dynamo also guards that the other tensors are none of the modules', and by them it sees inference mode.
        self._paths = [path for path in paths if path] if all(paths) else []
        self._absent = [[pair[side] for pair in self._rest.absent] for side in (0, 1)]
        self._passed: _State | None = None

    def hold(self, arguments: dict[str, Any]) -> bool:
        block, passed = arguments["block"], self._passed
        if not self.all.is_alive:
            return False
        if passed and fingerprint(block, None) == passed.fingerprint and not any(map(hasattr, *self._absent)):
            if not self._rest.guard_manager.check(arguments):
                return False
            if not any(id(functools.reduce(_step, path, arguments)) in passed.tensors for path in self._paths):
                return True
        if not self.all.guard_manager.check(arguments):
            return False
        kept: list[object] = []
        if self._paths and (found := fingerprint(block, kept)):
            self._passed = _State(found, kept, set(map(id, _tensors(block))))
        return True
