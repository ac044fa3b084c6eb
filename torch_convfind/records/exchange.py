"""Files that travel between machines: a job's problems one way, and their records the other."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core.problem import Problem
from ..core.solver import STOCK
from ..runtime import files
from . import store
from .description import describe_problem, parse_problem
from .environment import hardware as hardware_of
from .record import FORMAT, Record, Result, check_format, from_json, ranked, superseded, to_json

LARGEST_FILE_BYTES = 256 << 20
PROBLEM_TAG = "convfind_problem"
"""The key that marks a line as a saved problem, among whatever else a file holds."""
_WINNER_MARGIN = 1.05
_WINNERS = 2


def read_text(path: str | os.PathLike[str]) -> str:
    """A file that a user hands over. Raises ValueError if it is beyond the limit."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size  # zero for a pipe
        if size > LARGEST_FILE_BYTES or len(data := file.read(LARGEST_FILE_BYTES + 1)) > LARGEST_FILE_BYTES:
            raise ValueError(f"{path} is larger than the limit of {LARGEST_FILE_BYTES >> 20} MiB")
    return data.decode("utf-8-sig", errors="replace")


def write_text(path: str | os.PathLike[str], text: str) -> None:
    target = Path(path)
    if target.is_symlink() or (target.exists() and not target.is_file()):  # such as /dev/stdout: not ours to replace
        target.write_bytes(text.encode())
    else:
        files.replace(target, text.encode())


def write_problems(path: str | os.PathLike[str], problems: Iterable[Problem]) -> int:
    """One JSON object a line, so that the files of several jobs can be concatenated."""
    lines = dict.fromkeys(json.dumps({PROBLEM_TAG: describe_problem(problem)}) + "\n" for problem in problems)
    write_text(path, "".join(lines))
    return len(lines)


def problem_on(line: str) -> Problem:
    data = files.parse_json(line.strip().lstrip("\ufeff"))  # concatenated files bring their byte-order marks along
    return parse_problem(data.get(PROBLEM_TAG) if isinstance(data, dict) else None)


def load_problems(path: str | os.PathLike[str]) -> list[Problem]:
    """What `save_problems` wrote, without repeats. Raises ValueError naming the first bad line."""
    problems = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        try:
            problems += [problem_on(line)] if line.strip() else []
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    return list(dict.fromkeys(problems))


def abridged(record: Record, or_best_rival: bool = False) -> Record | None:
    """Stock and what clearly beat it, if anything did. Without fingerprints, it outlives changes to the kernels."""
    rivals = [result for result in record.timed if result.solver != STOCK and or_best_rival and record.stock_us]
    if not (winners := record.faster_than_stock(_WINNER_MARGIN)[:_WINNERS] or rivals[:1]):
        return None
    kept = [*winners, *(result for result in record.timed if result.solver == STOCK)]
    brief = (Result(result.solver, result.config, "timed", round(result.time_us or 0, 1)) for result in kept)
    return replace(record, results=ranked(brief), pinned=None)


def export_records(path: str | os.PathLike[str], *, hardware: str | None = None, winners: bool = False) -> int:
    """Writes the cache's records to one file, and returns their number. Raises ValueError if there are none.

    `hardware` keeps those made on one kind of device, such as `"H100"`. `winners` keeps only the problems on which
    stock clearly lost, and of those only the best two candidates.
    """
    records = []
    for record in store.stored():
        wanted = hardware is None or hardware_of(hardware) == hardware_of(str(record.environment["device"]))
        if wanted and (kept := abridged(record) if winners else record):
            records.append(kept)
    if not records:
        raise ValueError(f"{files.cache_folder()} has no {'such ' if hardware or winners else ''}records to export")
    return write_records(path, records)


def write_records(path: str | os.PathLike[str], records: Iterable[Record]) -> int:
    """Returns their number, after a later record of a problem has superseded an earlier one."""
    groups: dict[str, dict[Problem, Record]] = {}
    for record in records:
        group = groups.setdefault(json.dumps(record.environment, sort_keys=True), {})
        group[record.problem] = superseded(group.get(record.problem), record)
    # A line a record, so that two exports can be compared.
    separator = ",\n"

    def line(record: Record) -> str:
        return json.dumps(to_json(record), separators=(",", ":"))

    bodies = (
        f'{{"environment": {facts}, "records": [\n{separator.join(sorted(map(line, group.values())))}\n]}}'
        for facts, group in groups.items()
    )
    write_text(path, f'{{"format": {FORMAT}, "groups": [\n{separator.join(bodies)}\n]}}\n')
    return sum(map(len, groups.values()))


def parse_export(data: Any) -> list[Record]:
    check_format(data)
    groups = data.get("groups")
    if not (
        isinstance(groups, list) and all(isinstance(g, dict) and isinstance(g.get("records"), list) for g in groups)
    ):
        raise ValueError("it has no groups of records, so `convfind db export` did not write it")
    records: list[Record] = []
    for group in groups:
        for fields in group["records"]:
            try:
                records.append(from_json(fields, group.get("environment"), "imported"))
            except ValueError as error:
                raise ValueError(f"record {len(records) + 1}: {error}") from None
    return records


def import_records(path: str | os.PathLike[str]) -> list[Record]:
    """Adds an exported file's records to the cache. A file with any fault raises ValueError, and changes nothing."""
    text = read_text(path)
    try:
        records = parse_export(files.parse_json(text))
    except ValueError as error:
        raise ValueError(f"cannot import {path}: {error}") from None
    for record in records:
        target = store.serialised(record)[0]
        contents = store.serialised(superseded(store.read(target, "imported"), record))[1]
        target.parent.mkdir(parents=True, exist_ok=True)
        files.replace(target, contents)
        store.forget(target)
    return records
