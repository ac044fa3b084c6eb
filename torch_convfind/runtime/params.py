"""Lays a step's parameters out as the bytes of a C struct."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..core.plan import Address, Float64, Int64, TensorMap, Value
from ..core.symbols import deferred, value_of

TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT = 128, 64
_STRUCTS = (dict, tuple, list, Mapping)
_CODES: dict[type, str] = {Int64: "q", Float64: "d", float: "f"}


@dataclass
class Packed:
    """A `struct` format with its values, holes where pointers and tensor maps go, and each member's offset and size."""

    codes: str = ""
    values: list[Any] = field(default_factory=list)
    size: int = 0
    alignment: int = 1
    holes: list[tuple[int, Address | TensorMap]] = field(default_factory=list)
    members: dict[str, tuple[int, int]] = field(default_factory=dict)

    def _align(self, alignment: int) -> None:
        if gap := -self.size % alignment:
            self.codes, self.size = f"{self.codes}{gap}x", self.size + gap

    def data(self, encode: Callable[[TensorMap], bytes] | None = None) -> bytes:
        """Raises struct.error if a number does not fit."""
        values = [(deferred(encode, one) if encode else b"") if type(one) is TensorMap else one for one in self.values]
        return deferred(struct.Struct(self.codes).pack, *values)


def pack(value: Value) -> Packed:
    if isinstance(value, TensorMap):
        return Packed(f"{TENSOR_MAP_BYTES}s", [value], TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT, [(0, value)])
    if value is None or isinstance(value, Address):
        return Packed("8x", [], 8, 8, [(0, value)] if value else [])
    if not isinstance(value, _STRUCTS):
        code = _CODES.get(type(value_of(value)), "i")
        return Packed(code, [value], size := struct.calcsize(code), size)
    whole = Packed()
    for name, member in value.items() if isinstance(value, Mapping) else enumerate(value):
        if type(member) is int:  # most members are, and planning packs them often
            whole.members[str(name)] = (whole.size, 4)
            whole.codes, whole.size, whole.alignment = whole.codes + "i", whole.size + 4, max(whole.alignment, 4)
            whole.values.append(member)
            continue
        part = pack(member)
        whole._align(part.alignment)
        whole.members[str(name)] = (whole.size, part.size)
        whole.holes += [(whole.size + offset, target) for offset, target in part.holes]
        whole.codes, whole.size = whole.codes + part.codes, whole.size + part.size
        whole.values += part.values
        whole.alignment = max(whole.alignment, part.alignment)
    whole._align(whole.alignment)
    return whole
