"""Two comparisons by which models look after their caches.

Torch 2.11's Dynamo cannot trace `tensor == "text"`. It traces `shape == other` an axis at a time, and so needs a
capture for each axis at which two shapes first differ.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Size, Tensor, nn
from torch._dynamo.symbolic_convert import compare_op_handlers
from torch._dynamo.variables import ConstantVariable, TensorVariable, UserFunctionVariable, VariableTracker
from torch._dynamo.variables.lists import SizeVariable

Handler = Callable[[Any, list[VariableTracker], dict[str, VariableTracker]], VariableTracker]


def _is_plain_tensor(value: VariableTracker) -> bool:
    return isinstance(value, TensorVariable) and value.python_type() in (Tensor, nn.Parameter)


def _is_text(value: VariableTracker) -> bool:
    return isinstance(value, ConstantVariable) and type(value.value) is str


def _is_shape(value: VariableTracker) -> bool:
    return isinstance(value, SizeVariable)


def _says(left: Size, right: Size, if_unequal: bool) -> bool:
    are_equal = len(left) == len(right)
    for one, other in zip(left, right):  # noqa: B905
        are_equal = are_equal & (one == other)
    return not if_unequal if are_equal else if_unequal


def _answering(answer: bool, otherwise: Handler) -> Handler:
    def compare(tracer: Any, sides: list[VariableTracker], named: dict[str, VariableTracker]) -> VariableTracker:
        if any(map(_is_plain_tensor, sides)) and any(map(_is_text, sides)):
            return ConstantVariable.create(answer)
        if all(map(_is_shape, sides)) and not all(side.is_python_constant() for side in sides):
            says = UserFunctionVariable(_says)  # type: ignore[arg-type]
            return says.call_function(tracer, [*sides, ConstantVariable.create(answer)], {})
        return otherwise(tracer, sides, named)

    return compare


@contextlib.contextmanager
def traced_whole() -> Iterator[None]:
    """The caller holds Dynamo's lock, so no other trace sees the change."""
    equal, unequal = compare_op_handlers["=="], compare_op_handlers["!="]
    compare_op_handlers.update({"==": _answering(False, equal), "!=": _answering(True, unequal)})
    try:
        yield
    finally:
        compare_op_handlers.update({"==": equal, "!=": unequal})
