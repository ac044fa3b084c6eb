"""One JSON file a record: under `records` for each environment, and under `imported` for each kind of hardware.

A pin is a file of its own under `pins`, which Find never writes, so that no race between processes can lose it.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core.bounded import BoundedDict
from ..core.device import Device
from ..core.problem import Problem
from ..runtime import files, shedding
from . import casualties, shipped
from .description import Place, describe_problem, short_hash
from .environment import Environment, environment, hardware
from .record import FORMAT, Key, Origin, Record, check_format, from_json, to_json

FOLDERS: dict[Origin, str] = {"imported": "imported", "recorded": "records", "pinned": "pins"}
_SOURCES: tuple[Origin, ...] = ("recorded", "imported")  # of results, best first
_LARGEST_RECORD_BYTES = 16 << 20
_HASH = "[0-9a-f]" * len(short_hash(None))

# By folder and file name. Also what keeps this process from searching twice when the folder cannot be written.
_found_here: BoundedDict[tuple[str, str], Record] = BoundedDict(4096)


def _folder(origin: Origin, facts: Environment) -> Path:
    owner = hardware(str(facts["device"])) if origin == "imported" else facts
    return files.cache_folder() / FOLDERS[origin] / short_hash(owner)


def _path(record: Record) -> Path:
    origin: Origin = "recorded" if record.is_local else record.origin
    return _folder(origin, record.environment).joinpath(*Place.of(describe_problem(record.problem)))


class Family:
    """The records that a device has for a problem and its other sizes: its own, then imported, then shipped ones.

    What beat stock with `cudnn.benchmark` on also beats it with that off, so such records come next. The reverse does
    not hold. Pins and failures hold either way.
    """

    def __init__(self, problem: Problem, device: Device) -> None:
        facts, description = environment(device), describe_problem(replace(problem, benchmark=False))
        flags: list[dict[str, bool]] = [{}, {"benchmark": True}] if problem.device == "cuda" else [{}]
        self._either = [Place.of(description | flag) for flag in flags]
        self.exact = self._either[-1:] if problem.benchmark else self._either
        """The places of the records for the problem's own size."""
        self._folders = {origin: _folder(origin, facts) for origin in FOLDERS}
        self._hardware = hardware(device.name)

    @property
    def _shipped(self) -> dict[str, dict[str, tuple[Any, Any]]]:
        """A process whose problems all have records of their own never reads these."""
        return shipped.families(self._hardware)

    def places(self) -> set[Place]:
        places = set()
        for family, _ in self.exact:
            here = str(self._folders["recorded"] / family)
            names = [name for folder, name in list(_found_here) if folder == here]
            names += [name for origin in _SOURCES for name in files.names_in(self._folders[origin] / family)]
            places |= {Place(family, name) for name in (*names, *self._shipped.get(family, ()))}
        return places

    def filed_pixels(self) -> set[int]:
        """Of each size that has a pin or a record of any kind."""
        folders = {self._folders[origin] / family for origin in FOLDERS for family, _ in self._either}
        here = set(map(str, folders))
        names = [name for folder, name in list(_found_here) if folder in here]
        names += [name for folder in folders for name in files.names_in(folder)]
        return {place.pixels for place in (*self.places(), *(Place("", name) for name in names))} - {0}

    def _filed(self, origin: Origin, place: Place) -> Iterator[Record]:
        path = self._folders[origin].joinpath(*place)
        if known := _found_here.get((str(path.parent), path.name)):
            yield known
        if (not known or known.doubt) and (record := read(path, origin)):
            yield record

    def records(self, *places: Place) -> Iterator[Record]:
        """Those at some places, by default the problem's own."""
        for place in places or self.exact:
            for origin in _SOURCES:
                yield from self._filed(origin, place)
            if entry := self._shipped.get(place.family, {}).get(place.name):
                yield from_json(*entry, "shipped")

    def related(self) -> Iterator[Record]:
        """The problem's pin, and its records under either setting of `cudnn.benchmark`."""
        yield from self._filed("pinned", self._either[0])
        for origin in _SOURCES:
            for place in self._either:
                yield from self._filed(origin, place)


def load(problem: Problem, device: Device, doubtful: bool = True) -> Record | None:
    """The record whose times hold in this environment, if there is one."""
    facts, family = environment(device), Family(problem, device)
    records = (record for record in family.records(family.exact[0]) if doubtful or not record.doubt)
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
    """Replaces a record's results. A pin that is inside its file stays there."""
    filed = read(_path(record), "recorded")
    record = replace(record, pinned=filed.pinned) if filed and filed.pinned else record
    remember(record)
    files.write(*serialised(record))


def pin(problem: Problem, device: Device, key: Key) -> None:
    record = Record(replace(problem, benchmark=False), environment(device), (), "pinned", key)
    forget(_path(record))
    if not files.write(*serialised(record)):
        remember(record)


def unpin(problem: Problem, device: Device) -> None:
    for record in list(Family(problem, device).related()):
        path = _path(record)
        if record.origin == "pinned":
            forget(path)
            files.remove(path)
        elif record.pinned:
            remember(unpinned := replace(record, pinned=None))
            files.write(*serialised(unpinned))


def _paths(origin: Origin, names: str) -> list[Path]:
    """The pattern is narrow, because the cache may be a folder that holds the user's own files too."""
    return sorted((files.cache_folder() / FOLDERS[origin]).glob(f"{_HASH}/{_HASH}/{names}"))


def stored_paths() -> Iterator[tuple[Path, Origin]]:
    """Every record file in the cache, whatever its environment."""
    return ((path, origin) for origin in FOLDERS for path in _paths(origin, f"*-{_HASH}.json"))


def stored() -> list[Record]:
    """Imported records and then local ones, each with its pin. A pin for which there is no record stands alone."""

    def subject(record: Record) -> Path:
        return _path(replace(record, problem=replace(record.problem, benchmark=False), origin="pinned"))

    records = [record for path, origin in stored_paths() if (record := read(path, origin))]
    pins = {subject(record): record for record in records if record.origin == "pinned"}
    listed, alone = [], dict(pins)
    for record in records:
        if record.origin != "pinned":
            own = pins.get(subject(record))
            listed.append(replace(record, pinned=own.pinned) if own else record)
            alone.pop(subject(record), None)
    return [*listed, *alone.values()]


def clean(only_damaged: bool = False) -> int:
    """Removes records, pins, notes of casualties, checks and compiled kernels, and what killed writers left.

    Returns the number of files.
    """
    long_hash, others = (
        "[0-9a-f]" * 32,
        [one for one in shedding.entries(files.cache_folder()) if one.kind != "records"],
    )
    doomed = [path for path, origin in stored_paths() if not (only_damaged and read(path, origin))]
    doomed += [path for origin in FOLDERS for path in _paths(origin, f".{long_hash}.tmp")]
    doomed += [Path(entry.path) for entry in others if entry.is_temporary or not only_damaged]
    doomed += () if only_damaged else (files.cache_folder() / casualties.FOLDER).glob(f"{_HASH}-{long_hash}.txt")
    for path in doomed:
        path.unlink(missing_ok=True)
        forget(path)
        for folder in path.relative_to(files.cache_folder()).parents[:-1]:
            with contextlib.suppress(OSError):  # it is not empty yet
                (files.cache_folder() / folder).rmdir()
    return len(doomed)
