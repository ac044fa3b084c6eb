"""Lets Dynamo trace `tensor == "text"`, by which models tell a cached tensor from a marker. Torch 2.11's cannot."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch._dynamo.symbolic_convert import compare_op_handlers
from torch._dynamo.variables import ConstantVariable, TensorVariable, VariableTracker

Handler = Callable[[Any, list[VariableTracker], dict[str, VariableTracker]], VariableTracker]


def _is_plain_tensor(value: VariableTracker) -> bool:
    return isinstance(value, TensorVariable) and value.python_type() in (Tensor, nn.Parameter)


def _is_text(value: VariableTracker) -> bool:
    return isinstance(value, ConstantVariable) and type(value.value) is str


def _answering(answer: bool, otherwise: Handler) -> Handler:
    def compare(tracer: Any, sides: list[VariableTracker], named: dict[str, VariableTracker]) -> VariableTracker:
        if any(map(_is_plain_tensor, sides)) and any(map(_is_text, sides)):
            return ConstantVariable.create(answer)
        return otherwise(tracer, sides, named)

    return compare


@contextlib.contextmanager
def with_text() -> Iterator[None]:
    """The caller holds Dynamo's lock, so no other trace sees the change."""
    equal, unequal = compare_op_handlers["=="], compare_op_handlers["!="]
    compare_op_handlers.update({"==": _answering(False, equal), "!=": _answering(True, unequal)})
    try:
        yield
    finally:
        compare_op_handlers.update({"==": equal, "!=": unequal})
