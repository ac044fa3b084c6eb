"""NVRTC, through CuPy, behind a disk cache. It needs neither a GPU nor a driver."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..core.bounded import BoundedDict
from ..core.device import Device
from . import files
from .source import digest, kernel_folder

_OPTIONS = ("-std=c++17", "--device-as-default-execution-space", "--ptxas-options=-v")
_EMPTY_KERNEL = 'extern "C" __global__ void empty() {}'
_CHECKSUM_BYTES = 32
_MOST_THREADS = 16


class CompileError(RuntimeError):
    pass


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    log: str  # ptxas's report of registers and spills
    ptx: str


@functools.cache
def _nvrtc() -> Any:
    from cupy_backends.cuda.libs import nvrtc  # this is `cupy.cuda.nvrtc`, without half a second of CuPy's imports

    return nvrtc


@functools.cache
def version() -> tuple[int, int] | None:
    """NVRTC's version, or None if it cannot be loaded."""
    try:
        return tuple(_nvrtc().getVersion())
    except Exception:  # a CuPy for another CUDA version fails in many ways
        return None


def _driver_major() -> int | None:
    """The newest CUDA that the driver supports, or None on a machine without a GPU, where kernels are only built."""
    if not torch.cuda.is_available():
        return None
    from cuda.bindings import driver

    return driver.cuDriverGetVersion()[1] // 1000


def _in_brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


@functools.cache
def _toolchain_fault(arch: int) -> str | None:
    extra = f"cuda{(torch.version.cuda or '13').split('.')[0]}"
    advice = f"install the {extra} extra, torch_convfind[{extra}], and no other CuPy"
    try:
        (major, minor), driver_major = _nvrtc().getVersion(), _driver_major()
    except Exception as error:
        return f"CuPy, NVRTC or cuda-bindings does not load ({_in_brief(error)}): {advice}"
    if driver_major is not None and major > driver_major:
        return f"a CUDA {driver_major} driver cannot load what NVRTC {major}.{minor} compiles: {advice}"
    try:
        cubin(_EMPTY_KERNEL, arch)
    except (RuntimeError, OSError) as error:
        return f"NVRTC {major}.{minor} cannot compile for sm_{arch} ({_in_brief(error)})"
    return None


def unavailable(device: Device) -> str | None:
    """Why CUDA kernels cannot be built and loaded here, if they cannot."""
    if torch.version.hip or device.arch < 80:
        return "the kernels need an NVIDIA GPU of compute capability 8.0 or later"
    return _toolchain_fault(device.arch)


def _target(arch: int) -> str:
    return f"sm_{arch}a" if arch == 90 else f"sm_{arch}"


def run_nvrtc(source: str, arch: int, *options: str) -> Binary:
    """Compiles without looking in our cache."""
    nvrtc = _nvrtc()
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, [f"-arch={_target(arch)}", f"-I{kernel_folder()}", *_OPTIONS, *options])
        # CuPy treats the binary as a C string and drops its last byte, a zero.
        binary = nvrtc.getCUBIN(program) + b"\0"
        return Binary(binary, nvrtc.getProgramLog(program), nvrtc.getPTX(program).decode())
    except nvrtc.NVRTCError as error:
        raise CompileError(nvrtc.getProgramLog(program).strip() or str(error)) from None
    finally:
        nvrtc.destroyProgram(program)


def _path(source: str, arch: int) -> Path:
    key = hashlib.sha256(repr((digest(source), _target(arch), _OPTIONS, version())).encode()).hexdigest()
    return files.cache_folder() / "kernels" / f"{key[:32]}.bin"


def is_compiled(source: str, arch: int) -> bool:
    """Whether `cubin` would not wait for the compiler."""
    begun = _queue.ahead.get((source, arch))
    return bool(begun and begun.done() and not begun.cancelled()) or os.path.exists(_path(source, arch))


@functools.lru_cache(maxsize=1024)
def cubin(source: str, arch: int) -> bytes:
    path = _path(source, arch)
    if (stored := files.read(path)) is not None:
        checksum, binary = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if hashlib.sha256(binary).digest() == checksum:
            return binary
        files.warn_about_cache(f"{path} is damaged; compiling it again")
    binary = run_nvrtc(source, arch).cubin
    files.write(path, hashlib.sha256(binary).digest() + binary)
    return binary


def _give_way(niceness: int) -> None:
    with contextlib.suppress(OSError):  # on Linux a priority belongs to one thread
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), os.nice(0) + niceness)


class _Queue:
    """Compiles on threads, since NVRTC releases the GIL. What is wanted later runs at a lower priority."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        cores = min(_MOST_THREADS, len(os.sched_getaffinity(0)))
        spare = max(1, cores - 1)  # the program is still running
        self.now, self.soon, self.later = (
            ThreadPoolExecutor(threads, "convfind-compile", _give_way, (niceness,))
            for threads, niceness in ((cores, 0), (spare, 3), (spare, 12))
        )
        self.ahead: BoundedDict[tuple[str, int], Future[None]] = BoundedDict(1024)


_queue = _Queue()
os.register_at_fork(after_in_child=_queue.reset)


def _submit(pool: ThreadPoolExecutor, source: str, arch: int) -> Future[None]:
    try:
        return pool.submit(_warm, source, arch)
    except RuntimeError:  # the main thread has ended; whoever loads the kernel compiles it
        done: Future[None] = Future()
        done.set_result(None)
        return done


def _warm(source: str, arch: int) -> None:
    cubin(source, arch)


def compile_ahead(sources: Iterable[str], arch: int, soon: bool) -> None:
    """Starts on kernels that will probably be wanted, and returns at once."""
    for source in sources:
        if (source, arch) not in _queue.ahead:
            _queue.ahead[source, arch] = _submit(_queue.soon if soon else _queue.later, source, arch)


def stop_compiling_ahead() -> None:
    while _queue.ahead:
        _queue.ahead.popitem()[1].cancel()


def compile_all(sources: Iterable[str], arch: int, timeout: float | None = None) -> None:
    """Fills the cache on every core. A source that does not compile raises when it is next asked for."""
    futures = []
    for source in dict.fromkeys(sources):
        begun = _queue.ahead.get((source, arch))
        futures.append(begun if begun and not begun.cancel() else _submit(_queue.now, source, arch))
    try:
        wait(futures, timeout)
    finally:
        for future in futures:
            future.cancel()
