"""`convfind`: Find, its records and its kernels from the command line."""

from __future__ import annotations

import json
import os
import re
import sys
import warnings
from collections.abc import Sequence

from ..dispatch.controls import set_cache
from ..runtime.files import ConvfindWarning
from . import conv, db, doctor, flags, kernels, run, tune
from .options import Outcome, Parser

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def _parser() -> Parser:
    parser = Parser(prog="convfind", description="Times, checks and records convolution solvers.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for module in (conv, tune, run, db, doctor, kernels):
        module.add_commands(commands)
    return parser


def _execute(words: list[str]) -> Outcome:
    if words and words[0].endswith(("MIOpenDriver", "MIOpenDriver.exe")):
        words = words[1:]
    if words and re.fullmatch(flags.ANY_COMMAND, words[0]):
        flags.check_command(words[0])
    arguments = _parser().parse_args(words or ["--help"])
    if arguments.cache:
        set_cache(arguments.cache)
    outcome = arguments.handler(arguments)
    if arguments.json or outcome.text:
        print(json.dumps(outcome.data) if arguments.json else outcome.text, flush=True)
    return outcome


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns the exit status."""
    words, usual = list(sys.argv[1:] if argv is None else argv), warnings.formatwarning

    def fail(message: object, status: int) -> int:
        print(f"convfind: {message}", file=sys.stderr)
        if "--json" in words:
            print(json.dumps({"error": str(message)}))
        return status

    warnings.formatwarning = lambda message, category, *place, **line: (
        f"{message}\n" if category is ConvfindWarning else usual(message, category, *place, **line)
    )
    try:
        return _execute(words).status
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except KeyboardInterrupt:
        return fail("interrupted; what was finished is recorded", INTERRUPTED)
    except (ValueError, OSError) as error:
        return fail(error, BAD_INPUT)
    except RuntimeError as error:
        return fail(error, FAILED)
    finally:
        warnings.formatwarning = usual
