"""Captures one call of a block's `forward` with Dynamo, leaving Dynamo's own cache and settings as they are."""

from __future__ import annotations

import builtins
import contextlib
import gc
import itertools
import logging
import random
import threading
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dynamo import OptimizedModule, config, convert_frame, utils
from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr
from torch._guards import CompileContext, compile_context
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ..ops import tracers
from ..ops.region import Region
from . import caches, comparisons, from_fx
from .calls import TORCH_FOLDER, example
from .from_fx import Placed
from .guards import Guards
from .modules import namer
from .varying import Varying
from .watch import Watch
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
# Torch 2.11 sets function modes aside itself, and would lose them if that were done twice.
_DOES_SO = "torch_function_mode_stack_state_mgr" in convert_frame.preserve_global_state(print).__code__.co_names
_MODES_ASIDE: Any = contextlib.nullcontext() if _DOES_SO else torch_function_mode_stack_state_mgr


class Refused(Exception):
    """The call is to run as plain Python."""


def _call(forward: Method, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(block, *args, **kwargs)


class History:
    """What Dynamo remembers between captures of one block, to make the sizes that change symbolic."""

    def __init__(self) -> None:
        self.code = _call.__code__.replace(co_name=f"fused_forward_{next(_numbers)}")
        self.frame: dict[str, Any] = {}
        self.varying = Varying()


class Capture:
    """`run` takes the arguments of `_call`, and does what that does as long as they `fit`. Raises Refused."""

    def __init__(self, history: History, arguments: dict[str, Any]) -> None:
        self.placed: list[Placed] = []
        inner = [module for module in arguments["block"].modules() if module is not arguments["block"]]
        if any(module._compiled_call_impl or isinstance(module, OptimizedModule) for module in inner):
            raise Refused("a part of it is left to torch.compile")
        self._block, self._names = arguments["block"], set[str]()
        self._given, self._slots = (arguments["args"], arguments["kwargs"]), list[caches.Slot]()
        scope = {"__builtins__": builtins, "__name__": __name__}
        try:
            with _quietly(), _tracing(history), history.varying.marked(self._block, self._given):
                frame: Any = (history.code, scope, arguments, vars(builtins), (), self._backend, True, set())
                with _MODES_ASIDE:
                    output = convert_frame.compile_frame(*frame, frame_state=history.frame)
                graph: Any = output.tracer_output.output_graph
                for code in graph.traced_code:
                    if not code.co_filename.startswith(TORCH_FOLDER) and {"grad_fn", "is_leaf"} & {*code.co_names}:
                        raise Refused(f"{code.co_name} reads a tensor's autograd history")
                self._watch = Watch(self._block, list(graph.traced_code), self._names)
                self._guards = Guards(history.code, graph, self._block)
        except Exception as error:
            raise Refused(_explained(error)) from None
        finally:
            del self._block, self._given
        if not self.fits(arguments):  # or every call would be captured anew
            raise Refused("Dynamo's guards do not hold for the call that they were made from")
        self.run = caches.with_handles(types.FunctionType(output.bytecode, scope), self._slots)

    def fits(self, arguments: dict[str, Any]) -> bool:
        return self._watch.holds() and self._guards.hold(arguments)

    def _backend(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        for node in module.graph.nodes:
            if isinstance(node.target, torch._ops.HigherOrderOperator):
                raise Refused(f"it calls {node.target.name().removeprefix('tag_').replace('_', ' ')}")
            if node.op.startswith("call"):
                self._names.add(getattr(node.target, "__name__", str(node.target)))
        if not all(type(one) in (Tensor, nn.Parameter) for one in inputs if isinstance(one, Tensor)):
            raise Refused("it is given a subclass of Tensor")
        caches.mark_cached(*self._given)
        self.placed = from_fx.rewrite(module, namer(self._block), Region)
        switches = any(node.op == "call_function" and example(node) is None for node in module.graph.nodes)
        self._slots = caches.free_early(module, inputs, *self._given)
        return _restoring(module.forward) if switches else module.forward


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
        if gc.isenabled():  # a trace makes so many objects that the whole heap would be searched, more than once
            stack.callback(gc.enable)
            gc.disable()
        stack.callback(random.setstate, random.getstate())
        stack.callback(torch._C._set_grad_enabled, torch.is_grad_enabled())
        stack.callback(setattr, tracers.trace, "is_ours", False)
        tracers.trace.is_ours = True
        for context in (
            torch._C._PreserveDispatchKeyGuard(),
            config.patch(settings),
            comparisons.traced_whole(),
            # A number that an operator reads from a tensor, as `full` may, needs no name: the graph runs as it is.
            ShapeEnv().ignore_fresh_unbacked_symbols(),
            compile_context(CompileContext(convert_frame.get_compile_id(history.frame))),
            utils.chromium_event_timed("dynamo", log_pt2_compile_event=True),
            utils.get_metrics_context(),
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
