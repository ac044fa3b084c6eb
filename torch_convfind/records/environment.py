"""What times and checks depend on, apart from the problem and our own code."""

from __future__ import annotations

import contextlib
import re
from typing import Any, TypeAlias, cast

import torch

from ..core.device import Device
from ..runtime import compiler

Environment: TypeAlias = dict[str, str | int]


def cudnn_version() -> int | None:
    try:
        return torch.backends.cudnn.version()
    except Exception:  # torch finds fault with the library, once, and convolutions use it all the same
        with contextlib.suppress(Exception):
            return cast(Any, torch._C)._cudnn.getVersionInt()
        return None


def environment(device: Device) -> Environment:
    facts: Environment = {"device": device.name, "processors": device.processors, "torch": str(torch.__version__)}
    if device.type == "cpu":
        return facts | {"onednn": "on" if torch._C._get_mkldnn_enabled() else "off"}
    cudnn = str(cudnn_version()) if torch._C._get_cudnn_enabled() else "off"
    return facts | {"cudnn": cudnn, "nvrtc": ".".join(map(str, compiler.version() or ["none"]))}


def hardware(device_name: str) -> str:
    """Devices with the same answer share imported and shipped records. The H200 is an H100 with other memory."""
    return "H100" if re.search(r"\bH[12]00\b", device_name, re.IGNORECASE) else device_name


def parse_environment(data: Any) -> Environment:
    def is_plain(value: Any) -> bool:
        return type(value) is int or (isinstance(value, str) and value.isprintable())

    if not (isinstance(data, dict) and isinstance(data.get("device"), str) and all(map(is_plain, data.values()))):
        raise ValueError("its environment is malformed")
    return data
