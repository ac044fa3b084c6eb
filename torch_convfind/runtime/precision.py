"""Changes one of torch's `fp32_precision` flags for a while, and leaves no trace.

A flag with no value of its own follows its backend's, and that the global one. Reading gives the value in force, so
writing back what was read would cut the flag off from the ones above it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

Flag = tuple[str, str]  # a backend and an operation
_GLOBAL: Flag = ("generic", "all")
_CUDA: Flag = ("cuda", "all")
_CONVOLUTION: Flag = ("cuda", "conv")
_MATMUL: Flag = ("cuda", "matmul")


def in_force(flag: Flag) -> str:
    return torch._C._get_fp32_precision_getter(*flag)


def _inherits(flag: Flag) -> bool:
    parent, value = _GLOBAL if flag[1] == "all" else (flag[0], "all"), in_force(flag)
    if flag == _GLOBAL or value == "none":
        return value == "none"
    if value != in_force(parent) and flag != _CONVOLUTION:
        return False
    with overridden(parent, "tf32" if value == "ieee" else "ieee"):
        return in_force(flag) != value


@contextlib.contextmanager
def overridden(flag: Flag, value: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        inherits = _inherits(flag)
        if inherits and flag == _CONVOLUTION:
            # It may have its initial value, "TF32 unless a flag above says otherwise", which cannot be written back.
            stack.enter_context(overridden(_MATMUL, "tf32" if in_force(_MATMUL) == "tf32" else "ieee"))
            stack.enter_context(overridden(_CUDA, value))
        else:
            stack.callback(torch._C._set_fp32_precision_setter, *flag, "none" if inherits else in_force(flag))
            torch._C._set_fp32_precision_setter(*flag, value)
        yield
