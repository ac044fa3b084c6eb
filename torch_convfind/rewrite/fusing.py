"""`fuse`: each block's `forward` looks for a program whose conditions still hold, and traces one if there is none."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from ..nn import ConvBNAct2d
from ..ops.modules import has_global_hooks
from ..ops.tracers import frame_compiler, only_inlined
from . import known
from .compiling import program_for
from .graph import leaves, mapped
from .patching import CONVOLUTIONS, Model, modules_of, patch
from .program import Program
from .tracing import TENSOR, is_constant, trace
from .turning import Turned, may_turn, restored, settle
from .wrapping import FUSED, Method, divert, unwrapped

_KEPT_PROGRAMS = 8
# A block whose conditions change on every call must not be traced on every call.
_MOST_CREDIT, _CREDIT_PER_TRACE = 1000, 50


class Programs:
    """One block's programs, newest first. Replicas share it; copies and pickles start without it."""

    def __init__(self) -> None:
        self.entries: list[tuple[Hashable, Program]] = []
        self.credit = _MOST_CREDIT

    @property
    def starved(self) -> str | None:
        return "its block's attributes or arguments keep changing" if self.credit < _CREDIT_PER_TRACE else None

    def __reduce__(self) -> tuple[type, tuple[bool]]:
        return bool, (True,)


def fuse(model: Model) -> Model:
    """`patch`, and also run convolution, bias, BatchNorm, residual add and activation as fused operators.

    Works in place and returns `model`, which keeps its classes, attributes, methods and `state_dict` keys. Whatever
    cannot be proved equal runs as before; `fusions(model)` says what and why.
    """
    for module in modules_of(model, "fuse"):
        if is_block(module):
            divert(type(module), "forward", FUSED, _fused_forward)
            vars(module).setdefault(FUSED, Programs())
    return patch(model)


def is_block(module: nn.Module) -> bool:
    """Whether `module` has a `forward` that may call a convolution or a BatchNorm and then something else."""
    if (
        isinstance(module, (*CONVOLUTIONS, ConvBNAct2d, torch.jit.ScriptModule))
        or type(module).forward is nn.Module.forward
    ):
        return False
    if norm := known.norm_class(module):
        return bool(norm.then)
    return any(isinstance(inner, CONVOLUTIONS) or known.norm_class(inner) for inner in module.modules())


def _fused_forward(forward: Method, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return _compile(forward, block, args, kwargs)
    # Other tracers get the standard operators. After a graph break, Dynamo is to try the block's own code next.
    if torch.compiler.is_compiling() or frame_compiler():
        return forward(block, *args, **kwargs)
    return _run(forward, block, args, kwargs)


only_inlined(_fused_forward, callees_too=False)


def _run(
    forward: Method,
    block: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    nested: bool = False,
    unseen: bool = False,
) -> Any:
    if len(args) == 1 and not kwargs and type(args[0]) in (Tensor, Turned):
        key: Hashable = forward
        inputs = [args[0]]
    else:
        key, inputs = (forward, _signature((args, kwargs))), list(leaves((args, kwargs), Tensor))
    if not has_global_hooks():
        programs = _programs_of(block)
        program, modules = _find(programs, key, block) or _trace(programs, key, forward, block, (args, kwargs))
        if program and modules and (program.is_fused or (program.calls_blocks and _pays_to_join(inputs))):
            return program.run(modules, inputs, _enter, nested, unseen)
    if unseen:
        settle(args[0])
    return forward(block, *map(restored, args), **kwargs)


def _pays_to_join(inputs: list[Any]) -> bool:
    """Whether blocks gain from handing values straight on: in training they share work, and in NCHW a layout."""
    return torch.is_grad_enabled() or any(map(may_turn, inputs))


def _enter(forward: Method, block: nn.Module, value: Any, unseen: bool) -> Any:
    return _run(forward, block, (value,), {}, True, unseen)


def _compile(
    forward: Method, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], nested: bool = False
) -> Any:
    """`_run`, as Dynamo traces it. Since it traces `bind` too, the program's conditions become the graph's guards."""
    if not (torch.compiler._is_exporting_flag or has_global_hooks()):
        program, inputs = program_for(forward, block, args, kwargs)
        modules = None if program is None else program.graph.bind(block)
        if program and modules and (program.is_fused or (program.calls_blocks and any(map(may_turn, inputs)))):
            program.graph.guard(modules)
            return program.run(modules, inputs, _enter_compiled, nested)
    return forward(block, *map(restored, args), **kwargs)


def _enter_compiled(forward: Method, block: nn.Module, value: Any, unseen: bool) -> Any:
    return _compile(forward, block, (value,), {}, nested=True)


def _programs_of(block: nn.Module) -> Programs:
    programs = block.__dict__[FUSED]
    if type(programs) is not Programs:
        programs = block.__dict__[FUSED] = Programs()
    return programs


def _signature(value: Any) -> Any:
    """Equal for arguments that trace alike."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind, *map(_signature, value)
    if kind is dict:
        return kind, *((key, _signature(item)) for key, item in value.items())
    return (kind, value) if is_constant(value) else kind


def _find(programs: Programs, key: Hashable, block: nn.Module) -> tuple[Program, list[Any]] | None:
    programs.credit = min(programs.credit + 1, _MOST_CREDIT)
    for traced_for, program in programs.entries:
        if traced_for == key and (modules := program.graph.bind(block)):
            return program, modules
    return None


def _trace(
    programs: Programs, key: Hashable, forward: Method, block: nn.Module, arguments: Any
) -> tuple[Program | None, list[Any] | None]:
    if programs.starved:
        return None, None
    programs.credit -= _CREDIT_PER_TRACE
    args, kwargs = mapped(arguments, lambda value: TENSOR if type(value) in (Tensor, Turned) else value)
    program = Program(*trace(block, unwrapped(forward), args, kwargs), block)
    programs.entries = [(key, program), *programs.entries[: _KEPT_PROGRAMS - 1]]
    return program, program.graph.bind(block)
