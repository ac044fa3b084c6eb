"""What the passes are planned for, and what launches them."""

from __future__ import annotations

import functools

import torch

from ..core.device import Device
from ..runtime import compiler, driver


@functools.cache
def lacks_passes(device: torch.device) -> str | None:
    """Why the streaming passes cannot run on this device, if they cannot."""
    if device.type == "cuda":
        return compiler.unavailable(driver.describe_device(device))
    return None if device.type == "cpu" else f"the tensors are on {device.type}"


def target(device: torch.device) -> Device:
    return driver.describe_device(device)


def launcher(device: torch.device) -> driver.Gpu | None:
    return driver.gpu(device.index) if device.type == "cuda" else None
