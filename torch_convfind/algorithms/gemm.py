"""Torch's batched GEMM as a plan step, on matrices that lie anywhere in operands or scratch."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..core.plan import Call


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


class _Precision:
    """Switches off what matmul's flags allow and a convolution's do not, while any thread is inside `held`.

    The flags are process-wide, so they are written only if the user has loosened them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._loosened: list[tuple[Any, str, Any]] = []

    @contextlib.contextmanager
    def held(self, flags: Any, name: str, strict: tuple[Any, ...]) -> Iterator[None]:
        with self._lock:
            if (value := getattr(flags, name)) not in strict:
                self._loosened.append((flags, name, value))
                setattr(flags, name, strict[0])
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                while self._loosened and not self._holders:
                    setattr(*self._loosened.pop())


_precision = _Precision()


def _full_precision(operand: torch.Tensor, tf32: bool) -> contextlib.AbstractContextManager[None]:
    if operand.dtype == torch.float16:
        return _precision.held(torch.backends.cuda.matmul, "allow_fp16_accumulation", (False,))
    if operand.dtype == torch.float32 and not tf32:
        backend: Any = torch.backends.cuda if operand.is_cuda else torch.backends.mkldnn
        return _precision.held(backend.matmul, "fp32_precision", ("ieee", "none"))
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
