"""What a function's bytecode shows that running it on stand-ins would not."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType, FrameType

_REFUSED = {
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL"), "writes to a global"),
    **dict.fromkeys(("PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH"), "has a `with` or `try` block"),
    **dict.fromkeys(("MATCH_CLASS", "MATCH_MAPPING", "MATCH_SEQUENCE"), "has a `match` statement"),
    "IMPORT_NAME": "imports a module",
    "LOAD_BUILD_CLASS": "defines a class",
}


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@functools.cache
def objection(code: CodeType) -> str | None:
    """Why no trace of `code` can be trusted, if so."""
    if code.co_freevars:
        return "calls super()" if code.co_freevars == ("__class__",) else "is decorated, or reads a closure"
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE):
        return "is a generator"
    names = (instruction.opname for inner in _nested(code) for instruction in dis.get_instructions(inner))
    return next((_REFUSED[name] for name in names if name in _REFUSED), None)


@functools.cache
def tests_identity(code: CodeType) -> bool:
    """Whether `code` applies `is` to anything but an attribute. No stand-in can notice that test, or answer it."""
    for inner in _nested(code):
        steps = [step for step in dis.get_instructions(inner) if step.opname not in ("LOAD_CONST", "EXTENDED_ARG")]
        for before, step in itertools.pairwise(steps):
            if (step.opname == "IS_OP" or step.opname.endswith("_NONE")) and before.opname != "LOAD_ATTR":
                return True
    return False


def unpacking(frame: FrameType) -> int | None:
    """How many names the statement `a, b = value` that `frame` is running assigns, if it is running one."""
    current = [step for step in dis.get_instructions(frame.f_code) if step.offset <= frame.f_lasti][-1]
    return current.arg if current.opname == "UNPACK_SEQUENCE" else None
