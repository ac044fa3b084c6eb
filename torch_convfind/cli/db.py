"""`db`: lists, exports, imports and removes records."""

from __future__ import annotations

import sys
from collections import Counter
from typing import Any

import torch

from ..dispatch.reporting import table
from ..records import exchange, store
from ..records.environment import hardware
from ..records.record import Record, to_json
from ..runtime import files
from ..runtime.driver import describe_device
from .options import Arguments, Outcome, add_command


def add_commands(commands: Any) -> None:
    summary = "list, export, import or remove records"
    actions = commands.add_parser("db", help=summary, description=summary).add_subparsers(required=True, dest="action")
    add_command(actions, "list", _list, "show each record's winner")
    parser = add_command(actions, "export", _export, "write the records to one file")
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--hardware", metavar="NAME", help="only those made on this device, such as H100")
    parser.add_argument("--winners", action="store_true", help="only clear wins over stock, without fingerprints")
    add_command(actions, "import", _import, "add the records of an exported file").add_argument("file", metavar="FILE")
    parser = add_command(actions, "clean", _clean, "remove every record, pin, check and compiled kernel")
    parser.add_argument("--damaged", action="store_true", help="remove only unreadable records and temporary files")


def _line(record: Record) -> tuple[object, ...]:
    pinned = [result for result in record.results if result.key == record.pinned]
    best = next(iter(pinned or record.timed), None)
    solver = f"{record.pinned[0]} (pinned)" if record.pinned else best.solver if best else "none"
    place = record.environment["device"], record.environment.get("torch"), record.origin
    return str(record.problem), record.problem.direction, solver, best and best.time_us, record.stock_us, *place


def _list(arguments: Arguments) -> Outcome:
    records = sorted(store.stored(), key=lambda r: (str(r.environment), str(r.problem), r.problem.output))
    header = ("problem", "direction", "solver", "time_us", "stock_time_us", "device", "torch", "origin")
    text = table(header, list(map(_line, records))) if records else f"{files.cache_folder()} has no records"
    return Outcome([{"environment": r.environment, "origin": r.origin, **to_json(r)} for r in records], text)


def _export(arguments: Arguments) -> Outcome:
    count = exchange.export_records(arguments.file, hardware=arguments.hardware, winners=arguments.winners)
    return Outcome({"exported": count}, f"exported {count} records to {arguments.file}")


def _import(arguments: Arguments) -> Outcome:
    made_on = Counter(hardware(str(record.environment["device"])) for record in exchange.import_records(arguments.file))
    places = [torch.device("cpu"), *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]
    for name in made_on.keys() - {hardware(describe_device(place).name) for place in places}:
        print(f"convfind: {made_on[name]} records are for {name}, which this machine lacks", file=sys.stderr)
    return Outcome({"imported": made_on.total()}, f"imported {made_on.total()} records into {files.cache_folder()}")


def _clean(arguments: Arguments) -> Outcome:
    count = store.clean(only_damaged=arguments.damaged)
    return Outcome({"removed": count}, f"removed {count} files from {files.cache_folder()}")
