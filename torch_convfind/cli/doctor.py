"""`doctor`: what is installed, and which solvers can run here."""

from __future__ import annotations

import os
import platform
from importlib import metadata
from typing import Any

import torch

from ..algorithms import registry
from ..core.device import Device
from ..core.policy import Policy
from ..core.problem import Problem
from ..dispatch.reporting import table
from ..records import shipped, store
from ..records.environment import hardware
from ..runtime import compiler, files
from ..runtime.driver import describe_device
from ..runtime.inspection import disassembler
from ..search.entrants import entrants
from .options import Arguments, Outcome, add_command

# Input, weight and groups of a dense, a stem, a thin, a depthwise and a grouped layer.
_LAYERS = [
    ((8, 64, 56, 56), (64, 64, 3, 3), 1),
    ((8, 3, 224, 224), (64, 3, 7, 7), 1),
    ((8, 16, 56, 56), (16, 16, 3, 3), 1),
    ((8, 64, 56, 56), (64, 1, 3, 3), 64),
    ((8, 128, 56, 56), (128, 4, 3, 3), 32),
]


def add_commands(commands: Any) -> None:
    add_command(commands, "doctor", _doctor, "show versions, the GPU, the cache, and why a solver is unavailable")


def _why_unavailable(name: str, devices: list[Device]) -> str | None:
    """None if the solver takes any of some ordinary layers on any device; else its reason on the last device."""
    reasons = []
    for device in devices:
        for dtype in (torch.float32, torch.bfloat16):
            for x, w, groups in reversed(_LAYERS):
                for epilogue in (("bias", "relu"), ()):
                    options = {"device": device.type, "dtype": dtype, "channels_last": dtype != torch.float32}
                    problem = Problem.create(x, w, padding=1, groups=groups, epilogue=epilogue, **options)  # type: ignore[arg-type]
                    candidates, declined = entrants(problem, device, Policy(), [name])
                    if candidates:
                        return None
                    reasons += [result.reason for result in declined]
    return reasons[-1]


def _installed(*names: str) -> str | None:
    for name in names:
        for distribution in metadata.distributions(name=name):
            return distribution.version
    return None


def _doctor(arguments: Arguments) -> Outcome:
    cpu = describe_device(torch.device("cpu"))
    gpus = [describe_device(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]
    folder = files.cache_folder().absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    faults = [f"the plug-in {name} did not load: {reason}" for name, reason in registry.plugin_failures().items()]
    faults += [f"{gpu.name} runs only stock PyTorch: {reason}" for gpu in gpus if (reason := compiler.unavailable(gpu))]
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        faults.append(f"{folder} cannot be written, so nothing that is found will be kept")
    facts = {
        "torch_convfind": _installed("torch_convfind"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
        "cupy": _installed("cupy-cuda13x", "cupy-cuda12x", "cupy"),
        "nvrtc": ".".join(map(str, compiler.version() or ())) or None,
        "nvdisasm": disassembler(),
        "cpu": f"{cpu.name}, {cpu.processors} threads",
        "gpu": "; ".join(f"{gpu.name}, sm_{gpu.arch}, {gpu.processors} SMs" for gpu in gpus) or None,
        "cache": str(folder),
        "records": sum(1 for _ in store.stored_paths()),
        "shipped_records": sum(len(f) for gpu in gpus[:1] for f in shipped.families(hardware(gpu.name)).values()),
    }
    solvers = {name: _why_unavailable(name, [cpu, *gpus[:1]]) for name in registry.solvers()}
    sections = [
        "\n".join(f"{name:<16} {'none' if value is None else value}" for name, value in facts.items()),
        table(("solver", "available"), [(name, f"no: {why}" if why else "yes") for name, why in solvers.items()]),
        "\n".join(faults) or "no faults found",
    ]
    available = {name: {"available": why is None, "reason": why} for name, why in solvers.items()}
    return Outcome(facts | {"solvers": available, "faults": faults}, "\n\n".join(sections), int(bool(faults)))
