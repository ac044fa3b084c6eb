"""One JSON file a record: under `records` for each environment, and under `imported` for each kind of hardware."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..core.bounded import BoundedDict
from ..core.device import Device
from ..core.problem import Problem
from ..runtime import files
from . import shipped
from .description import Place, describe_problem, short_hash
from .environment import Environment, environment, hardware
from .record import FORMAT, Origin, Record, check_format, from_json, to_json

FOLDERS: dict[Origin, str] = {"recorded": "records", "imported": "imported"}
_LARGEST_RECORD_BYTES = 16 << 20
_HASH = "[0-9a-f]" * len(short_hash(None))

# By folder and file name. Also what keeps this process from searching twice when the folder cannot be written.
_found_here: BoundedDict[tuple[str, str], Record] = BoundedDict(4096)


def _folder(origin: Origin, facts: Environment, family: str) -> Path:
    owner = facts if origin == "recorded" else hardware(str(facts["device"]))
    return files.cache_folder().joinpath(FOLDERS[origin], short_hash(owner), family)


def _path(record: Record) -> Path:
    family, name = Place.of(describe_problem(record.problem))
    return _folder("recorded" if record.is_local else "imported", record.environment, family) / name


class Family:
    """The records that a device has for a problem and its other sizes: its own, then imported, then shipped ones."""

    def __init__(self, problem: Problem, device: Device) -> None:
        self.place = Place.of(describe_problem(problem))
        facts = environment(device)
        self._folders = {origin: _folder(origin, facts, self.place.family) for origin in FOLDERS}
        self._shipped = shipped.families(hardware(device.name)).get(self.place.family, {})

    def places(self) -> set[Place]:
        here = str(self._folders["recorded"])
        names = [name for folder, name in list(_found_here) if folder == here]
        names += [name for folder in self._folders.values() for name in files.names_in(folder)]
        return {Place(self.place.family, name) for name in (*names, *self._shipped)}

    def records(self, place: Place | None = None) -> Iterator[Record]:
        """Those for one size, by default the problem's own."""
        name = (place or self.place).name
        for origin, folder in self._folders.items():
            if record := _found_here.get((str(folder), name)) or read(folder / name, origin):
                yield record
        if name in self._shipped:
            yield from_json(*self._shipped[name], "shipped")


def load(problem: Problem, device: Device) -> Record | None:
    """The record whose times hold in this environment, if there is one."""
    facts, records = environment(device), Family(problem, device).records()
    return next((record for record in records if record.origin != "shipped" and record.environment == facts), None)


def parse(path: Path, contents: bytes, origin: Origin) -> Record:
    """Raises ValueError, naming the cause, unless this is the record that belongs at `path`."""
    data = files.parse_json(contents)
    check_format(data)
    record = from_json(data, data.get("environment"), origin)
    if _path(record) != path:
        raise ValueError("it describes another problem or environment")
    return record


def read(path: Path, origin: Origin) -> Record | None:
    """A record that is unusable costs a warning, and counts as missing."""
    if (contents := files.read(path, _LARGEST_RECORD_BYTES)) is None:
        return None
    try:
        return parse(path, contents, origin)
    except ValueError as error:
        files.warn_about_cache(f"ignoring {path}: {error}")
        return None


def serialised(record: Record) -> tuple[Path, bytes]:
    contents = {"format": FORMAT, "environment": record.environment, **to_json(record)}
    return _path(record), json.dumps(contents).encode()


def remember(record: Record) -> None:
    """Keeps a record for this process only."""
    path = _path(record)
    _found_here[str(path.parent), path.name] = record


def forget(path: Path) -> None:
    _found_here.pop((str(path.parent), path.name), None)


def save(record: Record) -> None:
    remember(record)
    files.write(*serialised(record))


def unpin(problem: Problem, device: Device) -> None:
    for record in Family(problem, device).records():
        if record.pinned:
            save(replace(record, pinned=None))


def _paths(origin: Origin, names: str) -> list[Path]:
    """The pattern is narrow, because the cache may be a folder that holds the user's own files too."""
    return sorted((files.cache_folder() / FOLDERS[origin]).glob(f"{_HASH}/{_HASH}/{names}"))


def stored_paths() -> Iterator[tuple[Path, Origin]]:
    """Every record file in the cache, whatever its environment."""
    return ((path, origin) for origin in FOLDERS for path in _paths(origin, f"*-{_HASH}.json"))


def stored() -> Iterator[Record]:
    return (record for path, origin in stored_paths() if (record := read(path, origin)))


def clean(only_damaged: bool = False) -> int:
    """Removes records and compiled kernels, and what killed writers left. Returns the number of files."""
    kernels, long_hash = files.cache_folder() / "kernels", "[0-9a-f]" * 32
    doomed = [path for path, origin in stored_paths() if not (only_damaged and read(path, origin))]
    doomed += [path for origin in FOLDERS for path in _paths(origin, f".{long_hash}.tmp")]
    doomed += [*kernels.glob(f".{long_hash}.tmp"), *(() if only_damaged else kernels.glob(f"{long_hash}.bin"))]
    for path in doomed:
        path.unlink(missing_ok=True)
        forget(path)
        for folder in path.relative_to(files.cache_folder()).parents[:-1]:
            with contextlib.suppress(OSError):  # it is not empty yet
                (files.cache_folder() / folder).rmdir()
    return len(doomed)
