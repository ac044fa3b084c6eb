"""Torch's batched GEMM as a plan step, on matrices that lie anywhere in operands or scratch."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..core.plan import Call
from ..runtime import precision


class Matrices(NamedTuple):
    """A batch of matrices in a named buffer. Strides and the offset count elements of `dtype`."""

    buffer: str
    dtype: torch.dtype
    shape: tuple[int, int, int]
    strides: tuple[int, int, int]
    offset: int = 0

    @property
    def transposed(self) -> Matrices:
        (batch, rows, columns), (outer, down, across) = self.shape, self.strides
        return self._replace(shape=(batch, columns, rows), strides=(outer, across, down))

    @property
    def suits_blas(self) -> bool:
        """If not, torch would make a copy of its own, outside the workspace."""
        (_, rows, columns), (_, down, across) = self.shape, self.strides
        return (across == 1 and columns <= down < 1 << 31) or (down == 1 and rows <= across < 1 << 31)

    def among(self, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
        # Adapters may have reshaped the problem, so only the tensor's address is used.
        memory = tensors[self.buffer].detach()
        if memory.dtype != self.dtype:
            memory = memory.view(self.dtype)
        return memory.as_strided(self.shape, self.strides, memory.storage_offset() + self.offset)


class _Strictness:
    """Switches off what matmul's flags allow and a convolution's do not, while any thread is inside `held`.

    The flags are process-wide, so they are written only if the user has loosened them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._undo = contextlib.ExitStack()

    @contextlib.contextmanager
    def held(self, tighten: Callable[[contextlib.ExitStack], None]) -> Iterator[None]:
        with self._lock:
            tighten(self._undo)
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._undo.close()


_strictness = _Strictness()


def _sum_in_fp32(undo: contextlib.ExitStack) -> None:
    if (flags := torch.backends.cuda.matmul).allow_fp16_accumulation:
        flags.allow_fp16_accumulation = False
        undo.callback(setattr, flags, "allow_fp16_accumulation", True)


def _multiply_in_fp32(backend: str, undo: contextlib.ExitStack) -> None:
    if precision.in_force(flag := (backend, "matmul")) not in ("ieee", "none"):
        undo.enter_context(precision.overridden(flag, "ieee"))


def _full_precision(operand: torch.Tensor, tf32: bool) -> contextlib.AbstractContextManager[None]:
    if operand.dtype == torch.float16:
        return _strictness.held(_sum_in_fp32)
    if operand.dtype == torch.float32 and not tf32:
        return _strictness.held(functools.partial(_multiply_in_fp32, "cuda" if operand.is_cuda else "mkldnn"))
    return contextlib.nullcontext()


def product(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, accumulate: bool) -> None:
    wider: dict[str, Any] = {} if out.dtype == a.dtype else {"out_dtype": out.dtype}
    if accumulate:
        torch.baddbmm(out, a, b, **wider, out=out)
    else:
        torch.bmm(a, b, **wider, out=out)


def multiply(a: Matrices, b: Matrices, out: Matrices, tf32: bool, accumulate: bool = False) -> Call:
    """`out = a @ b`, or `out += a @ b`, on the current stream. 16-bit operands need a GPU and an fp32 `out`."""

    def run(tensors: dict[str, torch.Tensor]) -> None:
        left = a.among(tensors)
        with _full_precision(left, tf32):
            product(left, b.among(tensors), out.among(tensors), accumulate)

    return Call(run)
