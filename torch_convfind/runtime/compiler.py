"""NVRTC, through CuPy, behind a disk cache. It needs neither a GPU nor a driver."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from ..core.device import Device
from . import files
from .source import digest, kernel_folder

_OPTIONS = ("-std=c++17", "--device-as-default-execution-space", "--ptxas-options=-v")
_CHECKSUM_BYTES = 32


class CompileError(RuntimeError):
    pass


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    log: str  # ptxas's report of registers and spills


@functools.cache
def _nvrtc() -> Any:
    from cupy.cuda import nvrtc

    return nvrtc


@functools.cache
def version() -> tuple[int, int] | None:
    """NVRTC's version, or None if CuPy or NVRTC is not installed."""
    try:
        return tuple(_nvrtc().getVersion())
    except (ImportError, RuntimeError, OSError):
        return None


def unavailable(device: Device) -> str | None:
    """Why CUDA kernels cannot be built here, if they cannot."""
    if torch.version.hip or device.arch < 80:
        return "the kernels need an NVIDIA GPU of compute capability 8.0 or later"
    if version() is None:
        extra = f"cuda{(torch.version.cuda or '13').split('.')[0]}"
        return f"CuPy or NVRTC is missing: install the {extra} extra, torch_convfind[{extra}]"
    return None


def _target(arch: int) -> str:
    return f"sm_{arch}a" if arch == 90 else f"sm_{arch}"


def run_nvrtc(source: str, arch: int, *options: str) -> Binary:
    """Compiles without looking in our cache."""
    nvrtc = _nvrtc()
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, [f"-arch={_target(arch)}", f"-I{kernel_folder()}", *_OPTIONS, *options])
        # CuPy treats the binary as a C string and drops its last byte, a zero.
        return Binary(nvrtc.getCUBIN(program) + b"\0", nvrtc.getProgramLog(program))
    except nvrtc.NVRTCError as error:
        raise CompileError(nvrtc.getProgramLog(program).strip() or str(error)) from None
    finally:
        nvrtc.destroyProgram(program)


@functools.lru_cache(maxsize=1024)
def cubin(source: str, arch: int) -> bytes:
    key = hashlib.sha256(repr((digest(source), _target(arch), _OPTIONS, version())).encode()).hexdigest()
    path = files.cache_folder() / "kernels" / f"{key[:32]}.bin"
    if (stored := files.read(path)) is not None:
        checksum, binary = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if hashlib.sha256(binary).digest() == checksum:
            return binary
        files.warn_about_cache(f"{path} is damaged; compiling it again")
    binary = run_nvrtc(source, arch).cubin
    files.write(path, hashlib.sha256(binary).digest() + binary)
    return binary


def compile_all(sources: Iterable[str], arch: int) -> None:
    """Fills the cache on every core. A source that does not compile raises when it is next asked for."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for source in set(sources):
            pool.submit(cubin, source, arch)
