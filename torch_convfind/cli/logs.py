"""Picks problems out of a file: lines that `save_problems` wrote, and driver commands among any other text."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator

from ..core.problem import Problem
from ..records import exchange
from . import flags
from .options import Parser, add_find_options, add_general_options

# Word processors turn hyphens into dashes. Such a line is still a command, and is refused by number.
_FLAG = r"[-\u2010-\u2015\u2212]{1,2}[A-Za-z!@$#^%_]"
# Colour codes, and what surrounds the words of a command that is quoted or printed as a list.
_DECORATION = re.compile(r"""\x1b\[[0-9;]*[mK]|["'()\[\]]|,(?!\d)""")
_COMMAND = re.compile(rf"(?<![\w./-])(?<!-m\s)(?<!mode\s)({flags.ANY_COMMAND}) (?={_FLAG})")
_CONTINUATION = re.compile(rf"\s*{_FLAG}\w*\s+\w+(\s+-|\s*\\?$)")
_END = re.compile(r"\s#|\s\d?>|[|;&`]")  # what a shell or Markdown would not pass on
_LONGEST_COMMAND = 4096


@functools.cache
def _parser(command: str) -> Parser:
    parser = Parser(prog=command, add_help=False)
    for add in (add_general_options, add_find_options):
        add(parser)
    flags.add_flags(parser, command)
    return parser


@functools.lru_cache(maxsize=4096)
def _driver_problems(command: str, rest: str, device: str | None, tf32: bool) -> list[Problem]:
    if reason := flags.why_unsupported(command):
        raise ValueError(reason)
    if len(rest) > _LONGEST_COMMAND:
        raise ValueError(f"the command is longer than {_LONGEST_COMMAND} characters")
    arguments = _parser(command).parse_args(rest.split())
    arguments.device, arguments.tf32 = arguments.device or device, arguments.tf32 or tf32
    return flags.problems(arguments)


def _statements(text: str) -> Iterator[tuple[int, str | None, str]]:
    """The first line's number, the driver's command or None for a saved problem, and the rest of the text."""
    lines = re.split(r"\r\n|\r|\n", text)
    index = 0
    while index < len(lines):
        line, index = lines[index], index + 1
        if exchange.PROBLEM_TAG in line:
            yield index, None, line
            continue
        number, parts = index, [line]
        while index < len(lines) and len(parts) < 100 and _goes_on(parts[-1], lines[index]):
            parts, index = [*parts, lines[index]], index + 1
        whole = " ".join(part.rstrip().removesuffix("\\") for part in parts)
        if "conv" not in whole and "CBAInfer" not in whole:
            continue
        whole = " ".join(_DECORATION.sub(" ", whole).split())
        commands = list(_COMMAND.finditer(whole))
        for match, following in zip(commands, [*commands[1:], None], strict=False):
            yield number, match[1], _END.split(whole[match.end() : following and following.start()], maxsplit=1)[0]


def _goes_on(line: str, following: str) -> bool:
    """After a backslash, or where a mail program has wrapped a command before or after a flag."""
    line = line.rstrip()
    return line.endswith("\\") or bool(_CONTINUATION.match(following) or re.search(rf"\s{_FLAG}$", line[-4:]))


def read_problems(
    text: str, device: str | None = None, tf32: bool = False, vet: Callable[[Problem], object] = lambda problem: None
) -> tuple[list[Problem], dict[int, str]]:
    """The distinct problems in order, and what is wrong with each bad line. `vet` may refuse one with ValueError."""
    problems: dict[Problem, None] = {}
    faults = {}
    for number, command, rest in _statements(text):
        try:
            found = [exchange.problem_on(rest)] if command is None else _driver_problems(command, rest, device, tf32)
            for problem in found:
                if problem not in problems:
                    vet(problem)
            problems |= dict.fromkeys(found)
        except ValueError as error:
            faults[number] = str(error)[:300]
    return list(problems), faults
