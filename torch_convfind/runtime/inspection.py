"""What a kernel is made of: its source, resources, PTX and machine code. None of it needs a GPU."""

from __future__ import annotations

import importlib.util
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from ..core.plan import Launch
from . import compiler
from .source import kernel_folder, translation_unit


@dataclass(frozen=True)
class KernelInfo:
    """`name` is what profilers and NVBit show. `source` is the kernel's header, then the text that instantiates it."""

    name: str
    grid: tuple[int, ...]
    threads: int
    registers: int
    shared_bytes: int
    spilled_bytes: int
    source: str = field(repr=False)
    ptx: str = field(repr=False)
    cubin: bytes = field(repr=False)

    def sass(self) -> str | None:
        """The machine code, or None if no disassembler is installed."""
        if not (tool := disassembler()):
            return None
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(self.cubin)
            done = subprocess.run([tool, "--print-code", file.name], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{tool} failed: {done.stderr.strip()}")
        return done.stdout


def disassembler() -> str | None:
    """`nvdisasm` from the path, or else the copy in Triton, which torch's CUDA builds bring along."""
    triton = importlib.util.find_spec("triton")
    bundled = Path(triton.origin).parent / "backends/nvidia/bin" if triton and triton.origin else None
    return shutil.which("nvdisasm") or (shutil.which("nvdisasm", path=bundled) if bundled else None)


def inspect(launch: Launch, arch: int) -> KernelInfo:
    kernel, text = launch.kernel, translation_unit(launch)
    # Newer NVRTCs have a cache of their own, and report no resources for what they find in it.
    binary = compiler.run_nvrtc(text, arch, *["--no-cache"] * ((compiler.version() or ()) >= (12, 9)))

    def reported(unit: str) -> int:
        return int(match[1]) if (match := re.search(rf"(\d+) {unit}", binary.log)) else 0

    if kernel.code is None:
        header = kernel_folder() / kernel.header
        text = f"// {header}\n{header.read_text()}\n// The translation unit\n{text}"
    resources = reported("registers"), launch.shared_bytes + reported("bytes smem"), reported("bytes spill stores")
    return KernelInfo(kernel.name, launch.grid, kernel.threads, *resources, text, binary.ptx, binary.cubin)
