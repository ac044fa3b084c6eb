"""What a solver may know about the hardware."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    """Plain numbers, so that a machine without a GPU can plan and compile for one."""

    type: str
    name: str
    processors: int  # streaming multiprocessors, or torch's CPU threads
    arch: int = 0  # compute capability: 90 is Hopper
    shared_bytes: int = 0  # the most that one block can have
    l2_bytes: int = 0
    avx512: bool = False


H100 = Device("cuda", "NVIDIA H100 80GB HBM3", processors=132, arch=90, shared_bytes=227 << 10, l2_bytes=50 << 20)
