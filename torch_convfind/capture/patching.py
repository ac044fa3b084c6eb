"""`patch` and `unpatch`: send a model's convolution modules through the dispatcher, and back."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from ..dispatch import foresight
from ..nn import Conv2d, ConvBiasAct2d
from ..ops import functional, tracers
from ..ops.eligibility import is_ordinary
from ..ops.functional import padded, try_convolve
from ..ops.tracers import only_inlined
from . import calls, first_calls, marks, names, unreached
from .wrapping import AUTOMATIC, FLAGS, FUSED, INTERCEPTED, NAME, QUANTIZED, ROUTED, Method, divert, unwrapped

Model = TypeVar("Model", bound=nn.Module)

DIRECT = (nn.Conv1d, nn.Conv2d, nn.Conv3d, Conv2d)
CONVOLUTIONS = (*DIRECT, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

_STOCK_FILES = {inspect.getfile(cls) for cls in DIRECT}
_STOCK_FUNCTIONS = {rank: (f"conv{rank}d", getattr(torch._C._VariableFunctions, f"conv{rank}d")) for rank in (1, 2, 3)}
_REPLACEMENTS = {getattr(torch, name): getattr(functional, name) for name in calls.CONVOLUTIONS}


def patch(model: Model) -> Model:
    """Send every convolution module of `model` through the dispatcher. Works in place and returns `model`.

    The modules stay the same objects of the same classes, with their hooks, parametrizations and `state_dict` keys.
    Copies of a patched model are patched too; modules added afterwards need another call.
    """
    for module in modules_of(model, "patch"):
        vars(module).pop(AUTOMATIC, None)
    patch_modules(dict(model.named_modules()))
    unreached.expect_convolutions(model)
    return model


def patch_modules(modules: Mapping[str, nn.Module]) -> None:
    """These alone, and not their children."""
    for name, module in modules.items():
        if not isinstance(module, CONVOLUTIONS):
            if FUSED in vars(module):
                vars(module)[NAME] = name
            continue
        names.give(module, name)
        if not hasattr(type(module), QUANTIZED):  # a guard on a missing attribute raises an exception on every call
            setattr(type(module), QUANTIZED, None)
        if type(module) is ConvBiasAct2d:
            continue
        if has_stock_forward(module):
            divert(type(module), "_conv_forward", ROUTED, _conv_forward)
            vars(module)[ROUTED] = True
        else:
            divert(type(module), "forward", INTERCEPTED, _intercepted_forward)
            vars(module)[INTERCEPTED] = True
    if convolutions := [module for module in modules.values() if isinstance(module, CONVOLUTIONS)]:
        foresight.expect(convolutions)


def unpatch(model: Model) -> Model:
    """Undo `patch` and `fuse` on `model`. Works in place and returns `model`."""
    for module in modules_of(model, "unpatch"):
        for flag in (*FLAGS, AUTOMATIC):
            vars(module).pop(flag, None)
        first_calls.pass_over(module)
    return model


def modules_of(model: nn.Module, caller: str) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}() takes a torch.nn.Module, not {type(model).__name__}")
    return list(model.modules())


def has_stock_forward(module: nn.Module) -> bool:
    """Whether `module` computes exactly what `torch.nn.Conv1d`, `Conv2d` or `Conv3d` does."""
    methods = (unwrapped(getattr(type(module), name, None)) for name in ("forward", "_conv_forward"))
    files = {getattr(getattr(method, "__code__", None), "co_filename", None) for method in methods}
    return isinstance(module, DIRECT) and files <= _STOCK_FILES


@only_inlined
def _conv_forward(stock: Method, conv: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rank = len(conv.output_padding)  # the class sets its length, whatever the filter's is
    name, function = _STOCK_FUNCTIONS[rank]
    if getattr(F, name) is not function:
        return stock(conv, input, weight, bias)
    if (is_traced := is_dynamo_compiling()) and tracers.is_fusing():
        return marks.traced(stock, conv, input, weight, bias)
    x, padding = (input, conv.padding) if conv.padding_mode == "zeros" else padded(conv, input)
    output = try_convolve(rank, x, weight, bias, conv.stride, padding, conv.dilation, conv.groups)
    if output is None:
        return stock(conv, input, weight, bias)
    if not is_traced and id(conv) not in names.seen:
        names.note_call(conv, x, weight, output)
    return output


class _Interception(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _REPLACEMENTS.get(func, func)(*args, **(kwargs or {}))


class _FirstInterception(_Interception):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._module = module

    @only_inlined
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = super().__torch_function__(func, types, args, kwargs)
        if func in _REPLACEMENTS:
            operands = dict(zip(("input", "weight"), args, strict=False)) | (kwargs or {})
            if is_ordinary(operands["input"], operands["weight"]):
                names.note_call(self._module, operands["input"], operands["weight"], output)
        return output


@only_inlined
def _intercepted_forward(forward: Method, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if (is_traced := is_dynamo_compiling()) and tracers.is_fusing():
        return marks.traced(forward, module, *args, **kwargs)
    with _Interception() if is_traced or id(module) in names.seen else _FirstInterception(module):
        return forward(module, *args, **kwargs)
