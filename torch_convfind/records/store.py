"""One JSON file a record, in a folder for each environment."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..core.device import Device
from ..core.problem import Problem
from ..runtime import compiler, files
from .record import Result, describe_problem, from_json, ranked, to_json


class Record(NamedTuple):
    results: tuple[Result, ...] = ()
    found_here: bool = False


# Also what keeps this process from searching twice when the folder cannot be written.
_found_here: dict[Path, Record] = {}


def environment(device: Device) -> dict[str, Any]:
    """What times and checks depend on, apart from the problem and our own code."""
    facts = {"device": device.name, "processors": device.processors, "torch": str(torch.__version__)}
    if device.type == "cuda":
        facts |= {"cudnn": torch.backends.cudnn.version(), "nvrtc": compiler.version()}
    return facts


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def path_of(problem: Problem, device: Device) -> Path:
    return files.cache_folder() / "records" / _hash(environment(device)) / f"{_hash(describe_problem(problem))}.json"


def load(problem: Problem, device: Device) -> Record:
    """The ranked results. A record that is missing or unusable has none."""
    path = path_of(problem, device)
    if path in _found_here:
        return _found_here[path]
    if (data := files.read(path)) is None:
        return Record()
    try:
        return Record(from_json(json.loads(data), problem))
    except (ValueError, RecursionError) as error:
        files.warn_about_cache(f"ignoring {path}: {error}")
        return Record()


def save(problem: Problem, device: Device, results: Iterable[Result]) -> Record:
    path = path_of(problem, device)
    record = _found_here[path] = Record(ranked(results), found_here=True)
    contents = to_json(problem, record.results) | {"environment": environment(device)}
    files.write(path, json.dumps(contents, indent=1).encode())
    return record
