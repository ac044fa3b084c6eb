"""Lays a step's parameters out as the bytes of a C struct."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..core.plan import Address, Float64, Int64, TensorMap, Value

TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT = 128, 64


@dataclass
class Packed:
    """The bytes, with holes where pointers and tensor maps go, and the offset and size of each member."""

    data: bytearray = field(default_factory=bytearray)
    alignment: int = 1
    holes: list[tuple[int, Address | TensorMap]] = field(default_factory=list)
    members: dict[str, tuple[int, int]] = field(default_factory=dict)


def pack(value: Value) -> Packed:
    if isinstance(value, TensorMap):
        return Packed(bytearray(TENSOR_MAP_BYTES), TENSOR_MAP_ALIGNMENT, [(0, value)])
    if value is None or isinstance(value, Address):
        return Packed(bytearray(8), 8, [(0, value)] if value else [])
    if isinstance(value, int | float):
        code = {Int64: "q", Float64: "d", float: "f"}.get(type(value), "i")
        return Packed(bytearray(struct.pack(code, value)), struct.calcsize(code))
    whole = Packed()
    for name, member in value.items() if isinstance(value, Mapping) else enumerate(value):
        part = pack(member)
        whole.data += bytes(-len(whole.data) % part.alignment)
        whole.members[str(name)] = (len(whole.data), len(part.data))
        whole.holes += [(len(whole.data) + offset, target) for offset, target in part.holes]
        whole.data += part.data
        whole.alignment = max(whole.alignment, part.alignment)
    whole.data += bytes(-len(whole.data) % whole.alignment)
    return whole
