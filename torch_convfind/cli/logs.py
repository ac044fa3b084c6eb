"""Picks problems out of a file: lines that `save_problems` wrote, and driver commands among any other text."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable

from ..core.problem import Problem
from ..records import exchange
from . import flags, pasted
from .options import Arguments, Parser, add_find_options, add_general_options

# The flags that MIOpen's logger prints for every convolution, in its order. Those of depth and layout go between them.
_LOGGED_FLAGS = [f"-{letter}" for letter in "ncHWkyxpquvljmgFt"]


@functools.cache
def _parser(command: str) -> Parser:
    parser = Parser(prog=command, add_help=False)
    for add in (add_general_options, add_find_options):
        add(parser)
    flags.add_flags(parser, command, shape_only=True)
    return parser


def _check_whole(name: str, words: tuple[str, ...], logged: bool) -> None:
    """Logs are cut at both ends, by a job that is killed and by `tail`."""
    last_flags = {"-g"} if flags.is_fused(name) else {"-F", "-t"}
    if logged and last_flags.isdisjoint(words):
        raise ValueError("the logged command is cut short")
    if name == "conv" and words[:5:2] == ("-g", "-F", "-t") and "-n" not in words:
        raise ValueError("this is only the end of a logged command, from the `conv` of `-m conv`")


def _out_channels(arguments: Arguments, words: tuple[str, ...], logged: bool) -> int:
    """Of a transposed convolution, the logger prints those of one group, although the driver reads the total."""
    k, groups = arguments.out_channels, arguments.group_count
    if groups == 1 or flags.is_fused(arguments.driver) or arguments.mode != "trans":
        return k
    in_loggers_order = [word for word in words if word in _LOGGED_FLAGS] == _LOGGED_FLAGS
    if logged or (in_loggers_order and k % groups):
        return k * groups
    if in_loggers_order:
        raise ValueError(
            f"with -m trans -g {groups}, -k {k} means {k * groups} channels if MIOpen logged it, else {k}; "
            f"replace it with --out_channels {k * groups} or --out_channels {k}"
        )
    return k


@functools.lru_cache(maxsize=4096)
def _driver_problems(name: str, words: tuple[str, ...], logged: bool, device: str | None, tf32: bool) -> list[Problem]:
    flags.check_command(name)
    if flags.is_fused(name) and words[:2] in (("-J", "2"), ("-F", "2")):  # BatchNorm and activation, as it is logged
        return []
    _check_whole(name, words, logged)
    arguments = _parser(name).parse_args(words)
    arguments.device, arguments.tf32 = arguments.device or device, arguments.tf32 or tf32
    arguments.out_channels = _out_channels(arguments, words, logged)
    return flags.problems(arguments)


def read_problems(
    text: str, device: str | None = None, tf32: bool = False, vet: Callable[[Problem], object] = lambda problem: None
) -> tuple[list[Problem], dict[int, str]]:
    """The distinct problems in order, and what is wrong with each bad line. `vet` may refuse one with ValueError."""
    lines = list(enumerate(re.split(r"\r*\n|\r", text), 1))
    saved = [(number, line) for number, line in lines if exchange.PROBLEM_TAG in line]
    others = (numbered for numbered in lines if exchange.PROBLEM_TAG not in numbered[1])
    commands = pasted.commands(others, _parser("conv").flags | _parser("CBAInfer").flags)

    def read(entry: tuple[int, str] | pasted.Command) -> list[Problem]:
        if not isinstance(entry, pasted.Command):
            return [exchange.problem_on(entry[1])]
        if entry.fault:
            raise ValueError(entry.fault)
        return _driver_problems(entry.name, entry.words, entry.logged, device, tf32)

    problems: dict[Problem, None] = {}
    faults = {}
    entries: list[tuple[int, str] | pasted.Command] = [*saved, *commands]
    for entry in sorted(entries, key=lambda entry: entry[0]):
        try:
            found = [problem for problem in read(entry) if problem not in problems]
            for problem in found:
                vet(problem)
            problems |= dict.fromkeys(found)
        except ValueError as error:
            faults[entry[0]] = str(error)[:300]
    return list(problems), faults
