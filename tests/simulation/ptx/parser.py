"""Read the one kernel of a PTX module."""

import re
from typing import NamedTuple

import numpy as np


class UnknownPtxError(NotImplementedError):
    """The interpreter does not know this instruction, operand or directive."""


class Statement(NamedTuple):
    """`@guard opcode operands`. An operand is a word, an `Address`, or a list for `{a, b}`."""

    guard: str | None
    opcode: str
    operands: list
    text: str


class Address(NamedTuple):
    base: str
    offset: int


class Source(NamedTuple):
    """`registers` has the dtype of each register's bits, and `labels` each one's statement."""

    parameters: list[str]
    registers: dict[str, np.dtype]
    statements: list[Statement]
    labels: dict[str, int]


def parse(ptx):
    text = re.sub(r"//.*|^\s*\.(?:loc|file)\b.*", "", ptx, flags=re.MULTILINE)
    entry = re.search(r"\.entry\s+\w+\s*\((.*?)\)[^{]*\{(.*?)\n\}", text, re.DOTALL)
    source = Source(re.findall(r"(\w+)\s*(?:,|$)", entry[1].strip()), {}, [], {})
    for piece in entry[2].split(";"):
        # Braces only limit the scope of an inline block's own registers.
        start = re.match(r"(?:[\s{}]|[$\w]+:(?!:))*", piece)
        labels = re.findall(r"[$\w]+", start[0])
        source.labels.update(dict.fromkeys(labels, len(source.statements)))
        line = " ".join(piece[start.end() :].split())
        if line.startswith("."):
            source.registers.update(_declared(line))
        elif line:
            source.statements.append(_statement(line))
    return source


def _declared(line):
    if line.startswith(".pragma"):  # a hint to ptxas
        return {}
    if not (found := re.fullmatch(r"\.reg \.(?:pred|[bsuf](16|32|64)) (.*)", line)):
        raise UnknownPtxError(line)
    names = []
    for name, count in re.findall(r"([%\w]+)(?:<(\d+)>)?", found[2]):
        names += [f"{name}{number}" for number in range(int(count))] if count else [name]
    return dict.fromkeys(names, np.dtype(f"uint{found[1]}" if found[1] else bool))


def _statement(line):
    guard, opcode, rest = re.fullmatch(r"(?:@(\S+) )?(\S+)(.*)", line).groups()
    words = re.findall(r"\{.*?\}|[^,]+", rest.replace(" ", ""))
    return Statement(guard, opcode, [*map(_operand, words)], line)


def _operand(word):
    if word.startswith("{"):
        return word[1:-1].split(",")
    if word.startswith("["):
        base, _, offset = word[1:-1].partition("+")
        return Address(base, int(offset or "0", 0))
    return word
