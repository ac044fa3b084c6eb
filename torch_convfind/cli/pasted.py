"""Finds where driver commands begin and end in text that terminals, mail programs and editors have handled.

A command that loses some of its flags still describes a layer, but the wrong one. So flags near a command either become
part of it or make it a fault.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from typing import NamedTuple

from . import flags

_LONGEST_COMMAND = 4096
_SIGN = "[A-Za-z!@$#^%_&~]"
_FLAG = rf"(?!-O\d)(?:-{_SIGN}(?![^\s\d=])|--[A-Za-z][\w-]*)"
_DASH = "[\u2010-\u2015\u2212]"
_CLEANING = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\x1b\[[0-9;?]*[A-Za-z]|[\0\xad\u200b-\u200d\u2060\ufeff]", ""),  # colours, and what cannot be seen
        (r"\\(?=[!@$#^%_&~])", ""),  # escaped for a shell or Markdown
        (r"\\[nrt]|\\(?=\s*\S)", " "),  # in a string literal
        (r"""["'\u2018\u2019\u201c\u201d()\[\]]|,(?!\d)""", " "),  # quoted, or printed as a list
        (rf"(?<!\S){_DASH}(?={_SIGN}\s|\d)", "-"),  # word processors make dashes of hyphens
        (rf"(?<!\S){_DASH}{{1,2}}(?=[a-z]+_|(?:batchsize|forw|mode|bias)\s)", "--"),
    )
]
_NAME = re.compile(
    rf"(?<![\w./-])({flags.ANY_COMMAND})(?=\s+(?:-{{1,2}}{_SIGN}|{_DASH}+\w|\$)|\s*[-\\]?$)"
    # The logger leaves out the name of some fused commands, and prints only their type.
    rf"|MIOpenDriver(?:\.exe)?\s+({flags.ANY_TYPE})\s*(?=-J\s)"
    # A name that is misspelt, a shell's variable or missing is found by the flags after it, so that it can be refused.
    r"|((?<![\w./-])(?i:conv|cb?ainfer)[\w${}:]*|(?<=MIOpenDriver )\$\S+|MIOpenDriver\w*)"
    r"(?=\s+-(?:.{0,400} -)?(?:H|-in_h)\s)"
)
_LOGGER_TAG = re.compile(r"LogCmd\w*(?:Convolution|Fusion)\s+(?:\S*\s*)?$")
_VALUES = {"conv", "trans", "same", "valid", "default", *flags.LAYOUTS[2], *flags.LAYOUTS[3]}

_WORD, _DIGITS, _COMMAND = re.compile(r"\S+"), re.compile(r"\d+"), re.compile(flags.ANY_COMMAND)
_FLAGS = re.compile(rf"(?<![^\s`>|*]){_FLAG}")
_LIKE_A_FLAG = re.compile(rf"(?<!\S)(?:-+|{_DASH}+)(?!(?:inf|nan)\b)(?:{_SIGN}| [A-Za-z] \d)\S*")
_ENDS_IN_FLAG = re.compile(rf"(?<!\S){_FLAG}\s*$")
_BEGINS_WITH_FLAGS = re.compile(
    rf"{_FLAG}(?:\s*$|\s+--?[A-Za-z]|(?:[\d=]\S*|\s+[^\s`|;]+)(?:\s+[-\\^#&>\d]|\s*[|;]|\s*`?$))"
)
_GEOMETRY = re.compile(r"-H \d+ -W |-y \d+ -x |-p \d+ -q |-u \d+ -v |-l \d+ -j |-m (?:conv|trans)|_layout ")
_PROGRAM = re.compile(r"(?<!\S)[./~]*[A-Za-z][\w./-]*\s+$")

_QUOTING = re.compile(r"[>`\s]*")
_GOES_ON = re.compile(r"(?:\\|`|\s\^)\s*$")  # in a shell, PowerShell and cmd
_END = re.compile(r"\s#|\s\d?>|(?<!\s-)&|[|;`<]|\*\*")  # what a shell or Markdown would not pass on
_VALUE = re.compile(r"(?:\s+(?![.$\u2026])[^\s,]+?(?=[.:]?(?:[\s,]|$))|\s+\.\d+)?")
_UNIT = r"\s*(?:[mun\u00b5\u03bc]?s|[GT]FLOP\S*|%)(?!\w)"
# Nothing that follows the value of one of these can have been meant to change the layer.
_CLOSING_FLAGS = ("-t", "--time", "-S", "--solution", "-V", "--verify", "-i", "--iter", "-w", "-M", "--math_type")


class Command(NamedTuple):
    """`logged` says that it bears the tag of MIOpen's logger, and `fault` why its words cannot be trusted."""

    line: int
    name: str
    words: tuple[str, ...]
    logged: bool
    fault: str | None


@dataclass
class _Statement:
    """A line with those that continue it. `lead` is the end of the text before it, where a wrapped tag may be."""

    line: int
    text: str
    lead: str
    fault: str | None = None


@functools.lru_cache(maxsize=4096)
def _cleaned(line: str) -> str:
    for pattern, replacement in _CLEANING:
        line = pattern.sub(replacement, line)
    return line.strip()


def _names(text: str) -> list[re.Match[str]]:
    """Where commands begin. After a flag, as in `-m conv`, the same word is a value."""
    names = [
        match
        for match in _NAME.finditer(text)
        if match[1] is None or not _ENDS_IN_FLAG.search(text, max(0, match.start() - 100), match.start())
    ]
    # A bare name at the end awaits its flags, unless it is a remark on the command before it.
    return names[:-1] if len(names) > 1 and names[-1].end() == len(text) else names


def _without_margin(line: str, first: str) -> str:
    """Drops quoting, and what the first line begins with too: a rank, a time, a line number or a comment sign."""
    end = 0
    for ours, theirs in zip(_WORD.finditer(line), _WORD.finditer(first), strict=False):
        if "MIOpen" in ours[0] or _DIGITS.sub("0", ours[0]) != _DIGITS.sub("0", theirs[0]):
            break
        if _FLAGS.match(ours[0]) or _COMMAND.fullmatch(ours[0]):
            break
        end = ours.end()
    if line[:end].isdigit() and re.match(" -|$", line[end:]):  # it may be a value, in a log that `uniq -c` has counted
        return line
    return _QUOTING.sub("", line[end:], count=1)


def _joined(text: str, rest: str, known: Set[str]) -> str | None:
    """`text` and the next line as one, if that continues it."""
    if text.endswith("\\"):
        return f"{text[:-1]} {rest}"
    text = _GOES_ON.sub("", text).rstrip()
    last, (first, *others) = "".join(text.rsplit(None, 1)[-1:]), rest.split(None, 1)
    # A terminal wraps in the middle of a word.
    is_number = re.fullmatch(r"-?[\d.]+|-", last) and re.match(r"[\d.]+ -(?!\d)", rest) and not re.match(r"\d+\s", text)
    if is_number or last + first in known or last + first in _VALUES or _COMMAND.fullmatch(last + first):
        return text + rest
    if "MIOpenDriver" in last or _COMMAND.fullmatch(last) or _FLAGS.search(text):
        is_value = (_ENDS_IN_FLAG.match(last) and "MIOpen" not in rest and not _names(rest)) or first.isdigit()
        is_alone = not others or _FLAGS.match(others[0]) or others[0] == "-"
        if _BEGINS_WITH_FLAGS.match(rest) or (is_value and is_alone) or (last in ("-m", "--mode") and first == "conv"):
            return f"{text} {rest}"
    return None


def _arguments(text: str) -> str | None:
    """What follows the name of the last command, if there is one."""
    lowered = text.lower()
    names = _names(text) if "conv" in lowered or "infer" in lowered or "miopendriver" in lowered else []
    return text[names[-1].end() :] if names else None


def _may_belong(line: str, arguments: str, known: Set[str]) -> bool:
    """Whether a line that does not continue a command has flags that the command lacks, and no program of its own."""
    found = list(_FLAGS.finditer(line))
    names = {match[0] for match in found}
    if not names or not names <= known or names.intersection(_FLAGS.findall(arguments)) or "MIOpenDriver" in line:
        return False
    return not _PROGRAM.search(line[: found[0].start()][-200:]) or bool(_GEOMETRY.search(line))


def _continue(statement: _Statement, number: int, text: str, rest: str) -> None:
    if not statement.text.endswith("\\") and (arguments := _arguments(statement.text)):
        if repeated := set(_FLAGS.findall(arguments)).intersection(_FLAGS.findall(_END.split(rest)[0])):
            statement.fault = f"line {number} seems to continue the command, but gives {min(repeated)} again"
        elif _END.search(_GOES_ON.sub("", arguments)) and _FLAGS.search(rest):
            statement.fault = f"line {number} has flags after the command's end; join the lines, or remove it"
    statement.text = text


def _statements(lines: Iterable[tuple[int, str]], known: Set[str]) -> Iterator[_Statement]:
    """Those that hold a command. Each is kept back until the next, since a stray line may yet make it a fault."""
    current, held, held_arguments = _Statement(0, "", ""), None, ""
    for number, raw in lines:
        line = _cleaned(raw)
        if not (rest := _without_margin(line, current.text)):
            continue
        is_open = current.text and len(current.text) < 4 * _LONGEST_COMMAND
        if is_open and (text := _joined(current.text, rest, known)):
            _continue(current, number, text, rest)
        else:
            current = _Statement(number, line, current.text[-100:])
        if (arguments := _arguments(current.text)) or (arguments == "" and "MIOpenDriver" in current.text):
            if held and held is not current:
                yield held
            held, held_arguments = current, arguments
        elif held and current.line == number and "LogCmd" not in held.text and _may_belong(line, held_arguments, known):
            held.fault = held.fault or f"line {number} has flags that may be this command's; join them, or remove it"
    if held:
        yield held


def _is_remark(text: str, flag: str) -> bool:
    """Whether what follows the last flag and its value is a note, such as a timing, and not part of the command."""
    if re.match(r"\s*(?:\.\.|[$\u2026{]|-$)", text):
        return False
    if flag in _CLOSING_FLAGS:
        return True
    if re.match(rf"[ ,]\d+(?!\d|\.\d|{_UNIT})", text):  # as in `-H 14 14` or `-c 1,024`
        return False
    return bool(re.search(rf"\d\.\d|\d{_UNIT}", text)) or not re.search(r"[^\W\d]", text)


@functools.lru_cache(maxsize=4096)
def _words(text: str) -> tuple[str, ...]:
    """The flags and values with which the text after a command's name begins."""
    if text.endswith("\\"):
        raise ValueError("the command ends in a backslash, but no line continues it")
    text = _GOES_ON.sub("", text)
    if end := _END.search(text):
        if "#" not in end[0] and _FLAGS.match(text[end.end() :].lstrip("|;&`*> ").removeprefix("br>").lstrip()):
            raise ValueError(f"flags follow the {end[0].strip()!r} that ends the command")
        text = text[: end.start()]
    if len(text) > _LONGEST_COMMAND:
        raise ValueError(f"the command is longer than {_LONGEST_COMMAND} characters")
    flag, stop = "", 0
    for match in _LIKE_A_FLAG.finditer(text):
        flag, stop = match[0], match.end()
    if flag and not re.match(r"-\w\d|.*=", flag) and (value := _VALUE.match(text, stop)):
        stop = value.end()
    if not _is_remark(text[stop:], flag):
        raise ValueError(f"cannot tell whether {text[stop:].strip()[:40]!r} is part of the command; a # would end it")
    return tuple(text[:stop].split())


def commands(lines: Iterable[tuple[int, str]], known: Set[str]) -> Iterator[Command]:
    """The convolution commands on some numbered lines. `known` has every flag that one may take."""
    for statement in _statements(lines, known):
        text, names = statement.text, _names(statement.text)
        for match, following in zip(names, [*names[1:], None], strict=True):
            before = f"{statement.lead} {text[max(0, match.start() - 100) : match.start()]}"
            logged = bool(_LOGGER_TAG.search(before))
            try:
                words, fault = _words(text[match.end() : following and following.start()]), None
            except ValueError as error:
                words, fault = (), str(error)
            fault = (None if following else statement.fault) or fault
            if words or fault or logged:
                yield Command(statement.line, match[1] or match[3] or f"CBAInfer{match[2]}", words, logged, fault)
