"""What a solver returns: steps to run, as data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import torch

from .symbols import Symbol, computed

SCRATCH_ALIGNMENT = 256


@dataclass(frozen=True)
class Address:
    """A pointer, `offset` bytes into an operand or a scratch buffer. It is filled in on each call."""

    buffer: str
    offset: int = 0


class Int64(int):
    """A `long long` parameter; a plain int is 32 bits wide."""

    def __new__(cls, value: int) -> Int64:
        return computed(cls, value) if isinstance(value, Symbol) else super().__new__(cls, value)


class Float64(float):
    """A `double` parameter; a plain float is 32 bits wide."""

    def __new__(cls, value: float) -> Float64:
        return computed(cls, value) if isinstance(value, Symbol) else super().__new__(cls, value)


@dataclass(frozen=True)
class Im2col:
    """Turns a tensor map into one that walks `pixels` filter positions a load. Axes are W first."""

    lower: tuple[int, ...]
    upper: tuple[int, ...]
    stride: tuple[int, ...]
    pixels: int


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor, innermost axis first. `strides` are in bytes and leave that axis out.

    With `im2col`, `box` holds only the number of channels. Positions outside the tensor read as zero.
    With `tf32`, loads round fp32 elements to TF32.
    """

    address: Address
    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int = 128  # bytes: 0, 32, 64 or 128
    im2col: Im2col | None = None
    tf32: bool = False


# A mapping is a struct, a tuple an array, and None a null pointer. Members are aligned as in C.
Value: TypeAlias = "int | float | Address | TensorMap | tuple[Value, ...] | Mapping[str, Value] | None"
Params: TypeAlias = dict[str, Value]
Constants: TypeAlias = dict[str, int | bool | torch.dtype]


@dataclass(frozen=True)
class Kernel:
    """One instance of a class template `convfind::{template}<Config>` with `Params` and a static `run(params)`.

    `constants` become the members of `Config`: an int or bool a `static constexpr`, a dtype a type alias.
    `header` is a path under csrc/cuda, unless `code` gives its text. `name` is what profilers show.
    On Hopper, each run of `cluster` blocks along x starts together and can reach one another's shared memory.
    """

    name: str
    header: str
    template: str
    constants: Mapping[str, int | bool | torch.dtype]
    threads: int
    blocks_per_processor: int = 1
    code: str | None = None
    cluster: int = 1


@dataclass(frozen=True)
class Launch:
    """A kernel launch. `params` are the members of the kernel's `Params`, in order; the compiler checks them.

    A `dependent` launch may start before the previous kernel ends, so its kernel must call `await_previous_kernel()`
    before it touches global memory.
    """

    kernel: Kernel
    grid: tuple[int, ...]
    params: Mapping[str, Value]
    shared_bytes: int = 0
    dependent: bool = False


@dataclass(frozen=True)
class NativeCall:
    """A CPU kernel of the extension, by name, with the members of its `Params`."""

    kernel: str
    params: Mapping[str, Value]


@dataclass(frozen=True)
class Call:
    """Python code, given every operand and scratch buffer (as bytes) by name.

    It either writes the outputs, or, as a plan's first step, names in `returns` the output that it allocates itself.
    """

    function: Callable[[dict[str, torch.Tensor]], Any] = field(repr=False)
    returns: str | None = None


Step: TypeAlias = Launch | NativeCall | Call


@dataclass(frozen=True)
class Plan:
    """Steps that run in order on the current stream, and the bytes of each named scratch buffer.

    Scratch is uninitialised. `roundings` counts how often a value is rounded to the output's dtype before the last.
    """

    steps: tuple[Step, ...]
    scratch: Mapping[str, int] = field(default_factory=dict)
    roundings: int = 0

    def __add__(self, later: Plan) -> Plan:
        return Plan(self.steps + later.steps, {**self.scratch, **later.scratch}, self.roundings + later.roundings)

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    @property
    def has_python(self) -> bool:
        return any(isinstance(step, Call) for step in self.steps)

    @property
    def scratch_offsets(self) -> dict[str, int]:
        offsets, end = {}, 0
        for name, size in self.scratch.items():
            offsets[name], end = end, end + _padded(size)
        return offsets

    @property
    def workspace_bytes(self) -> int:
        return sum(map(_padded, self.scratch.values()))

    def renamed(self, names: Mapping[str, str]) -> Plan:
        """The same steps on other buffers."""

        def step(s: Step) -> Step:
            if not isinstance(s, Call):
                return _readdressed(s, lambda at: Address(names.get(at.buffer, at.buffer), at.offset))
            function = s.function
            return Call(
                lambda tensors: function(tensors | {old: tensors[new] for old, new in names.items() if new in tensors}),
                s.returns and names.get(s.returns, s.returns),
            )

        return replace(self, steps=tuple(map(step, self.steps)))

    def shifted(self, shifts: Mapping[str, int]) -> Plan:
        """With its kernels' addresses that many bytes further into each buffer."""

        def moved(at: Address) -> Address:
            return Address(at.buffer, at.offset + shifts.get(at.buffer, 0))

        return replace(self, steps=tuple(s if isinstance(s, Call) else _readdressed(s, moved) for s in self.steps))


def _readdressed(step: Launch | NativeCall, change: Callable[[Address], Address]) -> Step:
    def value(v: Any) -> Any:
        if isinstance(v, Address):
            return change(v)
        if isinstance(v, TensorMap):
            return replace(v, address=change(v.address))
        if isinstance(v, Mapping):
            return {name: value(member) for name, member in v.items()}
        return tuple(map(value, v)) if isinstance(v, tuple) else v

    return replace(step, params=value(step.params))


def _padded(size: int) -> int:
    return ceil_div(size, SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
