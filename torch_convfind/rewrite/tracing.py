"""Turns one block's `forward` into a graph, by running it on stand-ins.

A child that is a plain chain of operations is traced into, so that a pattern may cross its boundary. A child that
branches is a block of its own and stays one call, as does any child that cannot be traced.
"""

from __future__ import annotations

import enum
import functools
import inspect
import itertools
import math
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from ..ops.modules import is_hooked
from . import bytecode, known
from .graph import MISSING, Graph, Kind, ModuleAt, Node, Untraceable, Visit, leaves, mapped, state_of
from .patching import CONVOLUTIONS, has_stock_forward
from .standins import Class, Globals, Namespace, Shadow, Value, slot
from .wrapping import FUSED, ROUTED, unwrapped

# The modules whose globals a program reads. Dynamo guards only what is reached from outside the program, and it fails
# on `sys.modules` if anything is imported while it looks there.
_owners = types.ModuleType("owners")

TENSOR: Any = object()  # marks a tensor among the arguments given to `trace`

_SCALARS = (type(None), bool, int, float, str, type(...), torch.dtype, torch.device, torch.memory_format, torch.Size)
# A fused program never runs while one of these is true.
_FALSE = (torch.jit.is_scripting, torch.jit.is_tracing, torch.compiler.is_exporting)
_COMPILING = (torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling)
_DICT_VIEWS = (nn.ModuleDict.items, nn.ModuleDict.keys, nn.ModuleDict.values)
_SPENT = object()
_MOST_NODES = 10_000


def is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(is_constant, value))
    return type(value) in _SCALARS or issubclass(type(value), enum.Enum)


@functools.cache
def _torch_functions() -> frozenset[Any]:
    """The functions that compute on tensors, as opposed to those that read or change torch's state."""
    overridable = torch.overrides.get_overridable_functions()
    listed = [function for space in (torch, nn.functional, torch.linalg, torch.fft) for function in overridable[space]]
    factories = ("arange", "empty", "eye", "full", "linspace", "ones", "rand", "randint", "randn", "tensor", "zeros")
    return frozenset([*listed, *(getattr(torch, name) for name in factories), *known.ACTIVATIONS, torch._assert])


def trace(
    block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any, compiling: bool = False
) -> tuple[Graph, str | None]:
    """The graph of `forward(block, *args, **kwargs)`; or, with the reason that there is none, its conditions alone."""
    tracer = Tracer(block, compiling)

    def stand_in(value: Any) -> Any:
        return tracer.record(Kind.INPUT, None, ()) if value is TENSOR else value

    args, kwargs = mapped((args, kwargs), stand_in)
    try:
        before = tracer.lower((args, kwargs))
        tracer.graph.result = tracer.lower(tracer.enter(0, forward, args, kwargs))
        if tracer.lower((args, kwargs)) != before:
            raise Untraceable("changes a list or dict that it was given")
    except Exception as error:  # the real call will raise it too, unless a stand-in caused it
        tracer.graph.nodes.clear()
        return tracer.graph, _reason(error)
    return tracer.graph, None


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, Untraceable) else f"raises {type(error).__name__} when traced"


class Tracer:
    def __init__(self, block: nn.Module, compiling: bool) -> None:
        self._compiling = compiling
        self.graph = Graph(modules=[Visit(-1, "", "", state_of(block))])
        self.modules = [block]
        self._shadows = {(-1, ""): Shadow(self, 0)}
        self._uncertain = 0  # results so far that may turn out to be None
        self._called: list[nn.Module] = []  # modules run as they are, which may have changed since `bind`

    # Recording

    def record(self, kind: Kind, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> Value:
        if len(self.graph.nodes) >= _MOST_NODES:
            raise Untraceable(f"makes more than {_MOST_NODES} calls")
        node = Node(kind, target, self.lower(args), self.lower(kwargs or {}), len(self.graph.nodes))
        self.graph.nodes.append(node)
        certain = kind is not Kind.MODULE and (
            kind is not Kind.FUNCTION or target in known.ACTIVATIONS or target is torch.cat
        )
        self._uncertain += kind is Kind.MODULE or target is getattr
        return Value(self, node, certain)

    def lower(self, value: Any) -> Any:
        def lower_one(item: Any) -> Any:
            if type(item) is Value:
                return slot(item, "node")
            if type(item) is Shadow:
                return ModuleAt(slot(item, "index"))
            if item is _SPENT:
                raise Untraceable("passes a list or dict to a module, and needs it afterwards")
            if not is_constant(item):
                raise Untraceable(f"takes or passes on a {type(item).__name__}")
            return item

        return mapped(value, lower_one)

    # Functions and globals

    def admit(self, value: Any, name: str) -> Any:
        """The stand-in for something real that the function has reached."""
        if is_constant(value):
            return value
        if isinstance(value, types.ModuleType) and value.__name__.partition(".")[0] in ("torch", "math"):
            return Namespace(self, value)
        if isinstance(value, type):
            return Class(value)
        if isinstance(value, (types.FunctionType, types.BuiltinFunctionType)):
            if value in _FALSE:
                return lambda: False
            if value in _COMPILING:
                return lambda: self._compiling
            if value in known.DROPOUTS or known.qualified_name(value) in known.DROP_PATHS:
                return functools.partial(self._drop, value)
            if value in _torch_functions():
                return lambda *args, **kwargs: self.record(Kind.FUNCTION, value, args, kwargs)
            if getattr(value, "__self__", None) is math:
                return value
            if isinstance(value, types.FunctionType) and not (value.__module__ or "").startswith("torch."):
                return functools.partial(self._run, value)
        raise Untraceable(f"uses {name}" if callable(value) else f"reads {name}, a {type(value).__name__}")

    def global_value(self, namespace: dict[str, Any], name: str) -> Any:
        value = namespace[name]
        admitted = self.admit(value, name)
        if isinstance(value, types.ModuleType):
            return admitted
        if not self._compiling:
            self.graph.facts.append((0, lambda _: namespace.get(name, MISSING) is value, True))
        elif getattr(owner := sys.modules.get(namespace.get("__name__", "")), "__dict__", None) is namespace:
            setattr(_owners, key := f"module{id(owner)}", owner)
            self.graph.facts.append((0, lambda _: getattr(getattr(_owners, key), name, MISSING), value))
        else:
            raise Untraceable(f"reads {name} from a namespace that is no module's")
        return admitted

    def _run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(function, types.FunctionType):
            raise Untraceable("is not a Python function")
        if objection := bytecode.objection(function.__code__):
            raise Untraceable(objection)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        if not is_constant(defaults):
            raise Untraceable("has a default argument that is not a constant")
        copy = types.FunctionType(function.__code__, Globals(self, function.__globals__), None, function.__defaults__)
        copy.__kwdefaults__ = function.__kwdefaults__
        given = any(slot(value, "node").kind is Kind.MODULE for value in leaves((args, kwargs), Value))
        before = self._uncertain
        result = copy(*args, **kwargs)
        if (given or self._uncertain > before) and bytecode.tests_identity(function.__code__):
            raise Untraceable("may test whether a call's result is None")
        return result

    def _drop(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        probability = bound.arguments[known.DROP_PATHS.get(known.qualified_name(function), "p")]
        if probability == 0 or (not bound.arguments["training"] and 0 <= probability <= 1):
            return bound.args[0]
        return self.record(Kind.FUNCTION if function in known.DROPOUTS else Kind.DROP, function, bound.args)

    # Modules

    def attribute(self, index: int, name: str) -> Any:
        module = self.modules[index]
        inherited = inspect.getattr_static(type(module), name, MISSING)
        if name.startswith("__") or type(module).__getattribute__ is not object.__getattribute__:
            raise Untraceable(f"uses a module's {name}")
        if isinstance(inherited, property):
            return self._run(inherited.fget, self._shadow(index))
        if name in module._modules and inherited is MISSING:
            return self._child(index, name)
        if isinstance(_tensor(name, module), torch.Tensor):
            self.graph.facts.append((index, lambda now: isinstance(_tensor(name, now), torch.Tensor), True))
            return self.record(Kind.FUNCTION, getattr, (self._shadow(index), name))
        if not isinstance(inherited, types.FunctionType) and self._may_have_changed(module):
            raise Untraceable(f"reads {name} after a call that may have changed it")
        if name in vars(module):
            admitted = self.admit(vars(module)[name], f"the attribute {name}")
            self.graph.attributes[index, name] = vars(module)[name]
            return admitted
        self.graph.attributes[index, name] = MISSING
        if inherited is not MISSING:
            self.graph.facts.append((index, _class_attribute(name), _class_attribute(name)(module)))
            if inherited in _DICT_VIEWS:
                return getattr(self.children(index), name)
            if isinstance(inherited, types.FunctionType):
                return functools.partial(self._run, unwrapped(inherited), self._shadow(index))
            static = isinstance(inherited, staticmethod)
            return self.admit(inherited.__func__ if static else inherited, f"the attribute {name}")
        if type(module).__getattr__ is not nn.Module.__getattr__:
            raise Untraceable("reads an attribute through __getattr__")
        absent = not hasattr(module, name)  # or else a parameter or buffer that is None
        self.graph.facts.append((index, lambda now: getattr(now, name, MISSING) is (MISSING if absent else None), True))
        if absent:
            raise AttributeError(name)
        return None

    def children(self, index: int) -> dict[str, Any]:
        names = tuple(self.modules[index]._modules)
        self.graph.facts.append((index, lambda now: tuple(now._modules), names))
        return {name: self._child(index, name) for name in names}

    def call(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = self.modules[index]
        plain = type(module).__call__ is nn.Module.__call__ and not is_hooked(module)
        if isinstance(module, CONVOLUTIONS):
            stock = has_stock_forward(module) and ROUTED in vars(module) and not module._modules
            if plain and stock and _one_value(args, kwargs):
                return self.record(Kind.CONV, index, args)
        elif plain and index > 0 and (FUSED in vars(module) or not _holds_convolutions(module)):
            nodes = self.graph.nodes
            first, state = len(nodes), (self._uncertain, list(self._called))
            conditions = len(self.graph.modules), dict(self.graph.attributes), len(self.graph.facts)
            try:
                if not _containers((*args, *kwargs.values())):
                    result = self.enter(index, unwrapped(type(module).forward), args, kwargs)
                    if _is_chain(nodes[first:]):
                        return result
            except Exception:  # it runs as it is, and raises then if the fault is its own
                pass
            del nodes[first:]
            self._uncertain, self._called = state
            self._forget(*conditions)
        self._called.append(module)
        result = self.record(Kind.MODULE, index, args, kwargs)
        for container in _containers((*args, *kwargs.values())):  # the module may change them
            for key in list(container) if type(container) is dict else range(len(container)):
                container[key] = _SPENT
        return result

    def enter(self, index: int, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        norm = known.norm_class(self.modules[index])
        if norm is None or forward is not unwrapped(type(self.modules[index]).forward):
            return self._run(forward, self._shadow(index), *args, **kwargs)
        if not _one_value(args, kwargs):
            raise Untraceable("is not given one tensor")
        value = self.record(Kind.NORM, index, args)
        for name in norm.then:
            value = self.attribute(index, name)(value)
        return value

    def _shadow(self, index: int) -> Shadow:
        visit = self.graph.modules[index]
        return self._shadows[visit.parent, visit.name]

    def _child(self, parent: int, name: str) -> Shadow | None:
        module = self.modules[parent]._modules[name]
        if module is None:
            self.graph.facts.append((parent, lambda now: now._modules.get(name, MISSING) is None, True))
            return None
        if (parent, name) not in self._shadows:
            path = f"{self.graph.modules[parent].path}.{name}".lstrip(".")
            self._shadows[parent, name] = Shadow(self, len(self.modules))
            self.graph.modules.append(Visit(parent, name, path, state_of(module)))
            self.modules.append(module)
        return self._shadows[parent, name]

    def _forget(self, modules: int, attributes: dict[tuple[int, str], Any], facts: int) -> None:
        """Drop the conditions of an abandoned attempt, so that no call pays for checking them."""
        for visit in self.graph.modules[modules:]:
            del self._shadows[visit.parent, visit.name]
        del self.modules[modules:], self.graph.modules[modules:], self.graph.facts[facts:]
        self.graph.attributes = attributes

    def _may_have_changed(self, module: nn.Module) -> bool:
        """Whether code that ran earlier in this forward, out of the trace's sight, had `module` at hand."""
        for inner in (inner for called in self._called for inner in called.modules()):
            hooks = (*inner._forward_hooks.values(), *inner._forward_pre_hooks.values())
            if inner is module or any(held is module for hook in hooks for held in _held_by(hook)):
                return True
        return False


def _held_by(hook: Any) -> list[Any]:
    if isinstance(hook, functools.partial):
        return [*_held_by(hook.func), *hook.args, *hook.keywords.values()]
    cells = getattr(hook, "__closure__", None) or ()
    return [getattr(hook, "__self__", None), *(cell.cell_contents for cell in cells)]


def _tensor(name: str, module: Any) -> Any:
    for place in (module._parameters, module._buffers, module.__dict__):
        if name in place:
            return place[name]
    return None


def _class_attribute(name: str) -> Callable[[Any], Any]:
    return lambda module: getattr(type(module), name, MISSING)


def _containers(values: Iterable[Any]) -> list[Any]:
    """The lists and dicts among `values`, and within their tuples."""
    nested = [inner for value in values if type(value) is tuple for inner in _containers(value)]
    return nested + [value for value in values if type(value) in (list, dict)]


def _one_value(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return len(args) == 1 and not kwargs and type(args[0]) is Value


def _holds_convolutions(module: nn.Module) -> bool:
    return any(isinstance(inner, CONVOLUTIONS) for inner in module.modules())


def _is_chain(nodes: list[Node]) -> bool:
    """Whether each call takes the previous one's result alone, and not all are calls of other blocks."""
    linked = all(list(node.inputs()) == [before] for before, node in itertools.pairwise(nodes))
    useful = [node for node in nodes if node.kind is not Kind.MODULE]
    return linked and (bool(useful) or not nodes)
