"""Hands Dynamo a block's program while it traces, so that torch.compile keeps what `fuse` finds."""

from __future__ import annotations

import types
from typing import Any

import torch
from torch import Tensor, nn

from .program import Program
from .tracing import TENSOR, trace
from .turning import Turned
from .wrapping import Method, unwrapped

_programs = types.ModuleType("programs")  # after a graph break, Dynamo's bytecode fetches them from here


def program_for(
    forward: Method, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Program | None, list[Any]]:
    """The program and its inputs. There is none if an argument is a container or a number, which may be symbolic."""
    values = [*args, *kwargs.values()]
    outline = tuple([Tensor if type(value) in (Tensor, Turned) else value for value in values])
    program, programs, names = None, _programs, tuple(kwargs)  # noqa: F841 (`_set_program` works on these)
    if torch.compiler.is_dynamo_compiling() and all(map(_is_fixed, outline)):
        from torch._dynamo.comptime import comptime

        comptime(_set_program)
    return program, [value for value in values if type(value) in (Tensor, Turned)]


def _is_fixed(value: Any) -> bool:
    return value is Tensor or value is None or type(value) in (bool, str)


def _set_program(context: Any) -> None:
    """Runs as plain Python while Dynamo is tracing `program_for`, and assigns that function's `program`.

    `assume_constant_result` would not do: Dynamo cannot call its result's methods, and it ties a graph to one instance
    of the block. A program never changes, and guards on it would cost milliseconds a call.
    """
    from torch._dynamo.source import AttrSource, SkipGuardSource
    from torch._dynamo.variables import VariableTracker

    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    local = {name: frame.symbolic_locals[name] for name in ("forward", "block", "outline", "names", "programs")}
    values = [TENSOR if value is Tensor else value for value in local["outline"].as_python_constant()]
    names, block = local["names"].as_python_constant(), local["block"].value
    count = len(values) - len(names)
    arguments = tuple(values[:count]), dict(zip(names, values[count:], strict=True))
    program = Program(*trace(block, unwrapped(local["forward"].fn), *arguments, compiling=True), block, eager=False)
    setattr(_programs, name := f"program{len(vars(_programs))}", program)
    source = SkipGuardSource(AttrSource(local["programs"].source, name))
    frame.symbolic_locals["program"] = VariableTracker.build(frame, program, source)
