"""What a traced `forward` sees in place of tensors, modules and its globals.

The function runs on these alone and can reach no real object, so tracing has no side effect, changes nothing that
another thread sees, and notices everything that the function depends on.
"""

from __future__ import annotations

import builtins
import operator
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import nn

from . import bytecode
from .graph import Kind, Node, Untraceable
from .known import Method

if TYPE_CHECKING:
    from .tracing import Tracer


def _refuse(reason: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise Untraceable(reason)

    return refuse


def slot(standin: Any, name: str) -> Any:
    return object.__getattribute__(standin, name)


class Value:
    """The result of a recorded call. `certain` says that it is sure to be a tensor."""

    __slots__ = ("certain", "node", "tracer")

    def __init__(self, tracer: Tracer, node: Node, certain: bool) -> None:
        for name, value in (("tracer", tracer), ("node", node), ("certain", certain)):
            object.__setattr__(self, name, value)

    def __getattribute__(self, name: str) -> Any:
        tracer = slot(self, "tracer")
        if name.startswith("__") or name in ("backward", "register_hook", "retain_grad"):
            raise Untraceable(f"uses a tensor's {name}")
        if callable(getattr(torch.Tensor, name, None)):
            return lambda *args, **kwargs: tracer.record(Kind.FUNCTION, Method(name), (self, *args), kwargs)
        return tracer.record(Kind.FUNCTION, getattr, (self, name))

    def __iter__(self) -> Iterator[Value]:
        count = bytecode.unpacking(sys._getframe(1))
        if count is None:
            raise Untraceable("loops over a tensor, a shape or a call's result")
        tracer = slot(self, "tracer")
        items = tracer.record(Kind.FUNCTION, _unpack, (self, count))
        return iter([items[index] for index in range(count)])

    __bool__ = __int__ = __float__ = __index__ = __contains__ = _refuse("branches on a tensor or its shape")
    __len__ = __hash__ = _refuse("takes the length or hash of a tensor or a call's result")
    __str__ = __repr__ = __format__ = _refuse("formats a tensor")
    __setattr__ = __delattr__ = _refuse("sets an attribute of a tensor")


def _unpack(values: Any, count: int) -> tuple[Any, ...]:
    if len(values := tuple(values)) != count:
        raise ValueError(f"expected {count} values to unpack, got {len(values)}")
    return values


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Value]:
    def apply(*operands: Any) -> Value:
        return slot(operands[0], "tracer").record(Kind.FUNCTION, function, operands[::-1] if reflected else operands)

    return apply


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"):
    setattr(Value, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
    setattr(Value, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), reflected=True))
    setattr(Value, f"__i{_name}__", _operator(getattr(operator, f"__i{_name}__")))
for _name in ("neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne", "getitem", "setitem"):
    setattr(Value, f"__{_name}__", _operator(getattr(operator, _name)))


class Shadow:
    """A module. Reading an attribute makes its value a condition of the trace."""

    __slots__ = ("index", "tracer")

    def __init__(self, tracer: Tracer, index: int) -> None:
        object.__setattr__(self, "tracer", tracer)
        object.__setattr__(self, "index", index)

    def __getattribute__(self, name: str) -> Any:
        return slot(self, "tracer").attribute(slot(self, "index"), name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return slot(self, "tracer").call(slot(self, "index"), args, kwargs)

    def __iter__(self) -> Iterator[Any]:
        return iter(_contents(self, "__iter__"))

    def __len__(self) -> int:
        return len(_contents(self, "__len__"))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            raise Untraceable("slices a container of modules")
        return _contents(self, "__getitem__")[key]

    def __bool__(self) -> bool:
        cls = type(slot(self, "tracer").modules[slot(self, "index")])
        if hasattr(cls, "__bool__"):
            raise Untraceable(f"tests the truth of a {cls.__name__}")
        return not hasattr(cls, "__len__") or len(self) > 0

    __setattr__ = __delattr__ = _refuse("writes to a module")
    __str__ = __repr__ = __format__ = _refuse("formats a module")


def _contents(shadow: Shadow, method: str) -> list[Any] | dict[str, Any]:
    tracer, index = slot(shadow, "tracer"), slot(shadow, "index")
    cls = type(tracer.modules[index])
    for container in (nn.Sequential, nn.ModuleList, nn.ModuleDict):
        if getattr(cls, method, None) is getattr(container, method):
            children = tracer.children(index)
            return children if container is nn.ModuleDict else list(children.values())
    raise Untraceable(f"uses a {cls.__name__} as a container")


class Namespace:
    """`torch`, `math` or one of their submodules."""

    __slots__ = ("module", "tracer")

    def __init__(self, tracer: Tracer, module: ModuleType) -> None:
        object.__setattr__(self, "tracer", tracer)
        object.__setattr__(self, "module", module)

    def __getattribute__(self, name: str) -> Any:
        module = slot(self, "module")
        return slot(self, "tracer").admit(getattr(module, name), f"{module.__name__}.{name}")

    __setattr__ = __delattr__ = _refuse("writes to a global")


class Class:
    """A class, which is good for `isinstance` alone."""

    __slots__ = ("cls",)

    def __init__(self, cls: type) -> None:
        object.__setattr__(self, "cls", cls)

    def __getattribute__(self, name: str) -> NoReturn:
        raise Untraceable(f"uses {slot(self, 'cls').__name__}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Untraceable(f"makes a {slot(self, 'cls').__name__}")

    __setattr__ = __delattr__ = __eq__ = __hash__ = _refuse("uses a class as a value")


def _isinstance(value: Any, classes: Any) -> bool:
    if type(classes) is tuple:
        return any(_isinstance(value, one) for one in classes)
    cls = slot(classes, "cls") if type(classes) is Class else classes
    if type(value) is Shadow:
        return isinstance(slot(value, "tracer").modules[slot(value, "index")], cls)
    if type(value) is Value:
        if not slot(value, "certain") or (cls is not torch.Tensor and issubclass(cls, torch.Tensor)):
            raise Untraceable("tests the type of a call's result")
        return issubclass(torch.Tensor, cls)
    return isinstance(value, cls)


def _lookup(function: Callable[..., Any]) -> Callable[..., Any]:
    def look_up(owner: Any, *args: Any) -> Any:
        if type(owner) is not Shadow:
            raise Untraceable(f"calls {function.__name__}() on something other than a module")
        return function(owner, *args)

    return look_up


_PURE = ("abs", "all", "any", "bool", "dict", "enumerate", "float", "int", "len", "list", "max", "min", "range")
_PURE_TOO = ("reversed", "round", "slice", "str", "sum", "tuple", "zip")
_BUILTINS = {name: getattr(builtins, name) for name in _PURE + _PURE_TOO}
_BUILTINS |= {"isinstance": _isinstance, "getattr": _lookup(getattr), "hasattr": _lookup(hasattr)}


class Globals(dict[str, Any]):
    """A function's globals, each vetted as it is read."""

    def __init__(self, tracer: Tracer, real: dict[str, Any]) -> None:
        super().__init__(__builtins__={})
        self.tracer, self.real = tracer, real

    def __missing__(self, name: str) -> Any:
        if name in self.real:
            return self.tracer.global_value(self.real, name)
        if name not in _BUILTINS:
            raise Untraceable(f"uses {name}")
        return _BUILTINS[name]
