"""Runs CUDA plans on CPU tensors: the real launcher and kernel sources, over a mock driver and twin PTX headers.

It shows wrong indexing, missing barriers and waits, deadlocks and misaligned accesses. It says nothing about speed,
and proves nothing about the hardware: the same tests run on a GPU when there is one.
"""

import ctypes
import functools
import hashlib
import os
import struct
import subprocess
from dataclasses import replace
from pathlib import Path

from torch_convfind.core.device import H100
from torch_convfind.runtime import driver, source

HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build" / "emulator"
FLAGS = ["-std=c++17", "-O1", "-fPIC", "-w", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-fcf-protection=none"]
KERNEL_FLAGS = ["-Wno-psabi", "-fsanitize=alignment", "-fvisibility=internal", "-fno-gnu-unique"]


@functools.cache
def _own_sources():
    paths = sorted(path for path in HERE.rglob("*") if path.suffix in (".h", ".cpp", ".cuh"))
    return "".join(path.read_text() for path in paths) + source.digest('#include "common/scalar.cuh"')


def _built(digest, suffix, build):
    """The file that `build(path)` writes. It gets its name when it is whole, since several processes share it."""
    inputs = "".join([digest, *FLAGS, *KERNEL_FLAGS, _own_sources()])
    path = BUILD / f"{hashlib.sha256(inputs.encode()).hexdigest()[:24]}{suffix}"
    if not path.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        build(partial := path.with_suffix(f".{os.getpid()}"))
        partial.replace(path)
    return path


def _compile(*arguments, text=None):
    includes = [f"-I{folder}" for folder in (HERE, source.kernel_folder(), HERE.parents[1] / "csrc")]
    subprocess.run(["c++", *FLAGS, *includes, *arguments], input=text, text=True, check=True)


def _library(text, digest, *flags):
    return str(_built(digest, ".so", lambda path: _compile(*flags, "-shared", "-xc++", "-", "-o", path, text=text)))


@functools.cache
def _prelude():
    """A header whose precompiled form lies beside it. Parsing it takes longer than compiling most kernels."""
    header = _built("prelude", ".h", lambda path: path.write_text('#include "machine.h"\n'))
    _built("prelude", ".h.gch", lambda path: _compile(*KERNEL_FLAGS, "-xc++-header", header, "-o", path))
    return header


@functools.cache
def machine():
    return ctypes.CDLL(_library('#include "machine.cpp"', "machine"), ctypes.RTLD_GLOBAL)


@functools.cache
def _entry(text):
    entry = 'extern "C" [[gnu::visibility("default")]] void entry(const Instance::Params* p) { Instance::run(*p); }'
    # The machine supplies the standard libraries and the sanitizer's handler.
    flags = *KERNEL_FLAGS, "-include", _prelude(), "-nodefaultlibs"
    return ctypes.CDLL(_library(f"{text}\n{entry}", source.digest(text), *flags)).entry


def _address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


class EmulatedGpu:
    """Stands in for `driver.Gpu`. It has few processors, so that persistent kernels loop on small problems."""

    context = 0xC0DE
    device = replace(H100, name="emulator", processors=3)

    def __init__(self):
        self.entry_points = [_address(getattr(machine(), name)) for name in driver.ENTRY_POINTS]

    def current_stream(self):
        return 0x57EA

    def function(self, launch):
        entry = _entry(source.translation_unit(launch))
        machine().set_cluster_size(entry, launch.kernel.cluster)
        return _address(entry)

    def encode(self, tensor):
        walk, item = tensor.im2col, tensor.dtype.itemsize
        assert item == 4 if tensor.tf32 else item in (2, 4)
        assert all(stride % 16 == 0 for stride in tensor.strides)
        assert all(1 <= size <= 256 for size in tensor.box)
        assert item * tensor.box[0] == tensor.swizzle or (not tensor.swizzle and item * tensor.box[0] % 16 == 0)
        rank = len(tensor.sizes)
        if walk:
            limit = 1 << 16 // (rank - 2) - 1
            assert all(-limit <= corner < limit for corner in walk.lower + walk.upper)
            assert max(walk.stride) <= 8
            assert walk.pixels <= 1024
        strides, sizes, box = ((*axes, 1, 1, 1, 1)[:5] for axes in ((item, *tensor.strides), tensor.sizes, tensor.box))
        triples = (walk.lower, walk.upper, walk.stride) if walk else ((), (), ())
        corners = *(value for axes in triples for value in (*axes, 0, 0, 0)[:3]), walk.pixels if walk else 0
        return struct.pack("6q5i18h24x", 0, *strides, *sizes, *box, rank, tensor.swizzle, *corners, tensor.tf32)
