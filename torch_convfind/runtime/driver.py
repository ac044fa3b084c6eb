"""The CUDA driver: describes devices, loads kernels and encodes tensor maps."""

from __future__ import annotations

import ctypes
import functools
import platform
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from ..core.device import Device
from ..core.plan import Launch, TensorMap
from . import compiler
from .params import TENSOR_MAP_BYTES
from .source import translation_unit

# What the launcher calls, in the order of `struct Driver` in launch/driver.h.
ENTRY_POINTS = ("cuCtxGetCurrent", "cuCtxSetCurrent", "cuTensorMapReplaceAddress", "cuLaunchKernelEx", "cuGetErrorName")
_MAP_TYPES = {torch.bfloat16: "BFLOAT16", torch.float16: "FLOAT16", torch.float32: "FLOAT32", torch.float64: "FLOAT64"}
_PLACEHOLDER_ADDRESS = 1 << 40
_MOST_BORROWED, _MOST_KEPT = 1024, 4096


@functools.cache
def _processor_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name} AVX-512" if _has_avx512() else name  # virtual machines give several generations one name


@functools.cache
def _has_avx512() -> bool:
    """As torch sees it, so that ATEN_CPU_CAPABILITY=avx2 turns ours off too."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def describe_device(device: torch.device) -> Device:
    if device.type == "cpu":
        return Device("cpu", _processor_name(), torch.get_num_threads(), avx512=_has_avx512())
    gpu: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:  # AMD numbers its generations too, and gfx90a must not pass for sm_90
        return Device("cuda", gpu.name, gpu.multi_processor_count, l2_bytes=getattr(gpu, "L2_cache_size", 0))
    arch, shared = gpu.major * 10 + gpu.minor, gpu.shared_memory_per_block_optin
    return Device("cuda", gpu.name, gpu.multi_processor_count, arch, shared, gpu.L2_cache_size)


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status == 2:
        raise torch.OutOfMemoryError("the CUDA driver ran out of memory")
    if status:
        raise RuntimeError(f"the CUDA driver returned {status.name}")
    return values[0] if values else None


class Gpu:
    """One GPU's primary context, which torch uses too, and the kernels loaded into it."""

    def __init__(self, index: int) -> None:
        from cuda.bindings import driver

        self._api = driver
        self._modules: dict[str, tuple[Any, Any]] = {}  # by source, each with its function
        self._kept: set[str] = set()
        self.index = index
        self.device = describe_device(torch.device("cuda", index))
        self.context = int(_checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index)))))
        self.entry_points = [int(_checked(driver.cuGetProcAddress(name.encode(), 12000, 0))) for name in ENTRY_POINTS]
        self.current_stream = functools.partial(torch._C._cuda_getCurrentRawStream, index)
        self.encode = functools.lru_cache(maxsize=1024)(self._encode)  # at a new size, many layers ask for the same

    def _in_context(self, function: Any, *arguments: Any) -> Any:
        # Autograd's thread may have no context, and the current one may be another GPU's.
        _checked(self._api.cuCtxPushCurrent(self._api.CUcontext(self.context)))
        try:
            return _checked(function(*arguments))
        finally:
            self._api.cuCtxPopCurrent()

    def function(self, launch: Launch) -> int:
        """The kernel, loaded for good: a CUDA graph of the user's may come to refer to it."""
        source = translation_unit(launch)
        self._kept.add(source)
        return self._load(source, launch.kernel.name)

    def borrow(self, launch: Launch) -> int:
        """The kernel, loaded until the next `trim`."""
        return self._load(translation_unit(launch), launch.kernel.name)

    def trim(self) -> None:
        """Unloads the kernels that were only borrowed, once there are many. None of them may be running."""
        if len(self._modules) - len(self._kept) > _MOST_BORROWED:
            for source in self._modules.keys() - self._kept:
                self._in_context(self._api.cuModuleUnload, self._modules.pop(source)[0])

    def has_room_for(self, sources: Iterable[str]) -> bool:
        return len(self._kept) < _MOST_KEPT or self._kept.issuperset(sources)

    def _load(self, source: str, name: str) -> int:
        api = self._api
        if source not in self._modules:
            module = self._in_context(api.cuModuleLoadData, compiler.cubin(source, self.device.arch))
            function = self._in_context(api.cuModuleGetFunction, module, name.encode())
            names = api.CUfunction_attribute
            static = self._in_context(api.cuFuncGetAttribute, names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
            dynamic = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._in_context(api.cuFuncSetAttribute, function, dynamic, self.device.shared_bytes - static)
            self._modules[source] = module, function
        return int(self._modules[source][1])

    def _encode(self, tensor: TensorMap) -> bytes:
        """The descriptor, for a placeholder address that the launcher replaces."""
        api, element = self._api, "TFLOAT32" if tensor.tf32 else _MAP_TYPES[tensor.dtype]
        operand = (
            getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
            len(tensor.sizes),
            _PLACEHOLDER_ADDRESS,
            list(map(api.cuuint64_t, tensor.sizes)),
            list(map(api.cuuint64_t, tensor.strides)),
        )
        options = (
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            api.CUtensorMapSwizzle((0, 32, 64, 128).index(tensor.swizzle)),
            api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        if walk := tensor.im2col:
            steps = list(map(api.cuuint32_t, (1, *walk.stride, 1)))
            box = (list(walk.lower), list(walk.upper), tensor.box[0], walk.pixels, steps)
            encoded = self._in_context(api.cuTensorMapEncodeIm2col, *operand, *box, *options)
        else:
            sizes, steps = list(map(api.cuuint32_t, tensor.box)), [api.cuuint32_t(1)] * len(tensor.box)
            encoded = self._in_context(api.cuTensorMapEncodeTiled, *operand, sizes, steps, *options)
        return ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES)


@functools.cache
def gpu(index: int) -> Gpu:
    return Gpu(index)
