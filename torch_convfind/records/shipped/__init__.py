"""The winners that come with the package: each JSON file here was written by `convfind db export --winners`."""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any

from ..description import Place
from ..environment import hardware

FOLDER = Path(__file__).parent


@functools.cache
def families(hardware_name: str) -> dict[str, dict[str, tuple[Any, Any]]]:
    """By family and name, each record for this hardware and its environment, as JSON values."""
    filed: dict[str, dict[str, tuple[Any, Any]]] = {}
    for path in sorted(FOLDER.glob("*.json")):
        for group in json.loads(path.read_bytes())["groups"]:
            if hardware(group["environment"]["device"]) == hardware_name:
                for data in group["records"]:
                    family, name = Place.of(data["problem"])
                    filed.setdefault(family, {})[name] = data, group["environment"]
    return filed
