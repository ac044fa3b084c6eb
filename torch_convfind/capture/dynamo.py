"""Captures one call of a block's `forward` with Dynamo, leaving Dynamo's own cache and settings as they are."""

from __future__ import annotations

import builtins
import contextlib
import gc
import itertools
import logging
import os
import random
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch._dynamo import OptimizedModule, config, convert_frame, utils
from torch._dynamo.guards import CheckFunctionManager
from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr
from torch._guards import CompileContext, compile_context

from ..nn.fused import GLOBAL_HOOKS
from ..ops import tracers
from ..ops.region import Region
from . import from_fx
from .calls import TORCH_FOLDER, example, implementations
from .from_fx import Placed
from .modules import namer
from .wrapping import Method

_SETTINGS = {
    # Guards that Dynamo leaves out to save time.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "skip_fsdp_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    "allow_unspec_int_on_nn_module": True,
    # What Dynamo would otherwise do differently from Python.
    "rewrite_assert_with_torch_assert": False,
    "trace_numpy": False,
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    "reorderable_logging_functions": set(),
}
_numbers = itertools.count()
_functions: dict[int, tuple[types.CodeType, weakref.WeakSet[types.FunctionType]]] = {}  # by the id of their code


class Refused(Exception):
    """The call is to run as plain Python."""


def _call(forward: Method, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(block, *args, **kwargs)


class _Guards(CheckFunctionManager):
    is_alive = True

    def invalidate(self, obj_str: str) -> None:
        """An object that is known by its id has been freed."""
        self.is_alive = False


class History:
    """What Dynamo remembers between captures of one block, to make the sizes that change symbolic."""

    def __init__(self) -> None:
        self.code = _call.__code__.replace(co_name=f"fused_forward_{next(_numbers)}")
        self.frame: dict[str, Any] = {}


class Capture:
    """`run` takes the arguments of `_call`, and does what that does as long as they `fit`. Raises Refused."""

    def __init__(self, history: History, arguments: dict[str, Any]) -> None:
        self.placed: list[Placed] = []
        inner = [module for module in arguments["block"].modules() if module is not arguments["block"]]
        if any(module._compiled_call_impl or isinstance(module, OptimizedModule) for module in inner):
            raise Refused("a part of it is left to torch.compile")
        self._block, self._names = arguments["block"], set[str]()
        scope = {"__builtins__": builtins, "__name__": __name__}
        try:
            with _quietly(), _tracing(history):
                output = convert_frame.compile_frame(
                    history.code,
                    scope,
                    arguments,
                    vars(builtins),
                    (),
                    self._backend,
                    True,
                    set(),
                    frame_state=history.frame,  # type: ignore[arg-type]
                )
                graph: Any = output.tracer_output.output_graph
                self._watch(list(graph.traced_code))
                self._guards = _Guards(history.code, graph)
        except Exception as error:
            raise Refused(_explained(error)) from None
        finally:
            del self._block
        self._check, self.run = self._guards.guard_manager.check, types.FunctionType(output.bytecode, scope)

    def fits(self, arguments: dict[str, Any]) -> bool:
        is_current = self._guards.is_alive and list(map(getattr, self._owners, self._attributes)) == self._values
        return is_current and self._tables == self._copies and self._check(arguments)

    def _backend(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        for node in module.graph.nodes:
            if isinstance(node.target, torch._ops.HigherOrderOperator):
                raise Refused(f"it calls {node.target.name().removeprefix('tag_').replace('_', ' ')}")
            if node.op.startswith("call"):
                self._names.add(getattr(node.target, "__name__", str(node.target)))
        if not all(type(one) in (Tensor, nn.Parameter) for one in inputs if isinstance(one, Tensor)):
            raise Refused("it is given a subclass of Tensor")
        self.placed = from_fx.rewrite(module, namer(self._block), Region)
        switches = any(node.op == "call_function" and example(node) is None for node in module.graph.nodes)
        return _restoring(module.forward) if switches else module.forward

    def _watch(self, codes: Sequence[types.CodeType]) -> None:
        """Dynamo trusts that methods, their code, torch's functions, global hooks and the environment stay the same."""
        for code in codes:
            if not code.co_filename.startswith(TORCH_FOLDER) and {"grad_fn", "is_leaf"}.intersection(code.co_names):
                raise Refused(f"{code.co_name} reads a tensor's autograd history")
        names = {"forward", "__call__", "_call_impl"}.union(*((code.co_name, *code.co_names) for code in codes))
        methods = itertools.product({type(module) for module in self._block.modules()}, names)
        watched: list[tuple[Any, str]] = [(function, "__code__") for function in _functions_of(codes)]
        watched += [place for place in methods if isinstance(getattr(*place, None), types.FunctionType | property)]
        watched += [place for name in self._names for place in implementations(name)]
        watched += [(F, name) for name in self._names if name in vars(F)]
        if torch.distributed.is_available() and "is_initialized" in names:
            watched.append((torch.distributed.distributed_c10d._world, "group_count"))  # as SyncBatchNorm asks
        self._owners, self._attributes = [owner for owner, _ in watched], [name for _, name in watched]
        self._values = list(map(getattr, self._owners, self._attributes))
        self._tables = [*GLOBAL_HOOKS, *([vars(os.environ)["_data"]] if names & {"environ", "getenv"} else [])]
        self._copies = [table.copy() for table in self._tables]


def _functions_of(codes: Sequence[types.CodeType]) -> list[types.FunctionType]:
    """Code does not know its functions, so the heap is searched for those that are new."""
    if new := {id(code): code for code in codes if id(code) not in _functions}:
        _functions.update({key: (code, weakref.WeakSet()) for key, code in new.items()})
        for referrer in gc.get_referrers(*new.values()):
            if isinstance(referrer, types.FunctionType) and id(referrer.__code__) in new:
                _functions[id(referrer.__code__)][1].add(referrer)
    return [function for key in {id(code) for code in codes} for function in _functions[key][1]]


def _restoring(function: Callable[..., Any]) -> Callable[..., Any]:
    """In a graph, a `with` block is two calls, and an exception between them skips the second."""

    def run(*inputs: Any) -> Any:
        casts = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
        learns = torch.is_grad_enabled()
        try:
            return function(*inputs)
        except BaseException:
            torch._C._set_grad_enabled(learns)
            for kind, is_enabled, dtype in casts:
                torch.set_autocast_enabled(kind, is_enabled)
                torch.set_autocast_dtype(kind, dtype)
            raise

    return run


@contextlib.contextmanager
def _tracing(history: History) -> Iterator[None]:
    settings = {name: value for name, value in _SETTINGS.items() if hasattr(config, name)}
    with contextlib.ExitStack() as stack:
        stack.enter_context(convert_frame.compile_lock)
        stack.callback(random.setstate, random.getstate())
        stack.callback(torch._C._set_grad_enabled, torch.is_grad_enabled())
        stack.callback(setattr, tracers.trace, "is_ours", False)
        tracers.trace.is_ours = True
        for context in (
            torch._C._PreserveDispatchKeyGuard(),
            utils.maybe_disable_inference_mode(),
            utils.maybe_disable_inference_mode_for_fake_prop(),
            config.patch(settings),  # type: ignore[attr-defined]
            compile_context(CompileContext(convert_frame.get_compile_id(history.frame))),
            utils.chromium_event_timed("dynamo", log_pt2_compile_event=True),
            utils.get_metrics_context(),
            torch_function_mode_stack_state_mgr,
        ):
            stack.enter_context(context)
        yield


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Whatever is wrong with the call shows when it runs as plain Python."""
    thread = threading.get_ident()

    def is_others(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.levelno < logging.WARNING

    with contextlib.ExitStack() as stack:
        for name, logger in list(logging.root.manager.loggerDict.items()):
            if name.startswith("torch.") and isinstance(logger, logging.Logger):
                logger.addFilter(is_others)
                stack.callback(logger.removeFilter, is_others)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        yield


def _explained(error: BaseException) -> str:
    error = getattr(error, "inner_exception", error)
    if isinstance(error, Refused):
        return str(error)
    frames = [one for one in getattr(error, "real_stack", None) or () if not one.filename.startswith(_NOT_THE_USERS)]
    place = f", in {frames[-1].name} at `{frames[-1].line}`" if frames and frames[-1].line else ""
    return f"{(str(error).strip() or type(error).__name__).splitlines()[0]}{place}"


_NOT_THE_USERS = (TORCH_FOLDER, __file__.rpartition("capture")[0])
