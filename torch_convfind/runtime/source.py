"""Turns a launch into the C++ text that instantiates its kernel."""

from __future__ import annotations

import functools
import hashlib
import re
from importlib import resources
from pathlib import Path

import torch

from ..core.plan import Launch
from .params import pack

C_TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "float", torch.float64: "double"}
_INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)


@functools.cache
def kernel_folder() -> Path:
    return Path(str(resources.files("torch_convfind.kernels")))


def _identifier(name: str) -> str:
    if not (name.isascii() and name.isidentifier()):
        raise ValueError(f"{name!r} is not a C++ identifier")
    return name


def _member(name: str, value: object) -> str:
    if isinstance(value, torch.dtype):
        return f"  using {_identifier(name)} = {C_TYPES[value]};"
    if isinstance(value, bool):
        return f"  static constexpr bool {_identifier(name)} = {str(value).lower()};"
    if isinstance(value, int):
        return f"  static constexpr int {_identifier(name)} = {value:d};"
    raise TypeError(f"kernel constant {name} must be an int, bool or dtype, not {value!r}")


def translation_unit(launch: Launch) -> str:
    kernel, packed = launch.kernel, pack(launch.params)
    return "\n".join(
        [
            '#include "common/types.cuh"',
            f'#include "{kernel.header}"' if kernel.code is None else kernel.code,
            "using namespace convfind;",
            "struct KernelConfig {",
            *(_member(name, value) for name, value in kernel.constants.items()),
            "};",
            f"using Instance = {_identifier(kernel.template)}<KernelConfig>;",
            f'static_assert(sizeof(Instance::Params) == {packed.size}, "the plan and Params differ in size");',
            *(
                f"CHECK_MEMBER(Instance::Params, {_identifier(name)}, {offset}, {size});"
                for name, (offset, size) in packed.members.items()
            ),
            f'extern "C" __global__ void __launch_bounds__({kernel.threads:d}, {kernel.blocks_per_processor:d})',
            *[f"__cluster_dims__({kernel.cluster:d}, 1, 1)"] * (kernel.cluster > 1),
            f"{_identifier(kernel.name)}(const __grid_constant__ Instance::Params params) {{ Instance::run(params); }}",
            "",
        ]
    )


@functools.cache
def _header_digest(header: str) -> str:
    return digest((kernel_folder() / header).read_text())


def digest(source: str) -> str:
    """A hash of the text and of every header that it reaches."""
    return hashlib.sha256("".join([source, *map(_header_digest, _INCLUDE.findall(source))]).encode()).hexdigest()
