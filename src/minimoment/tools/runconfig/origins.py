"""Records where each value came from, so that every message can name a file and a line."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from minimoment.core.errors import InputError

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Origin:
    """A place in a file, a flag, a framework's default, or a guess of ours.

    Attributes:
        key: The key or flag as its author spelt it. A nested key is joined with dots.
        why: For a default, whose default it is. For a guess, what the guess is based on.
        doubtful: Whether a script may give it another value, under a condition that is not known.
    """

    kind: Literal["file", "flag", "default", "assumed"]
    key: str = ""
    file: str = ""
    line: int = 0
    why: str = ""
    doubtful: bool = False

    @property
    def stated(self) -> bool:
        """Whether the user wrote the value, in a file or as a flag."""
        return self.kind in ("file", "flag")

    @property
    def in_code(self) -> bool:
        """Whether the value is a constant in a Python script."""
        return self.file.endswith(".py")

    def __str__(self) -> str:
        if self.kind == "file":
            place = f"{self.file}:{self.line}" if self.line else self.file
            return printable(f"{place} ({self.key})" if self.key else place)
        if self.kind == "flag":
            return printable(self.key)
        return printable(self.why if self.kind == "default" else f"assumed: {self.why}")

    def error(self, problem: str) -> InputError:
        """Build an error that reads "FILE, line N: KEY PROBLEM"."""
        line = f", line {self.line}" if self.line else ""
        place = f"{self.file}{line}: " if self.kind == "file" else ""
        return InputError(printable(f"{place}{self.key} {problem}"))


@dataclass(frozen=True)
class Sourced:
    """A value with its origin."""

    value: Any
    origin: Origin


@dataclass(frozen=True)
class NotUnderstood:
    """A key, flag or file of which minimoment cannot say what it does to the run.

    Attributes:
        why: The rest of a sentence that begins with the origin: "is not a known argument".
        could_change_memory: Whether it may affect memory. If so, `plan` cannot say "fits".
        only_saves: Whether it can only lower the peak. A run that fits without it then also fits
            with it.
    """

    origin: Origin
    why: str
    could_change_memory: bool = True
    only_saves: bool = False

    def __str__(self) -> str:
        return printable(f"{self.origin} {self.why}.")

    def as_json(self) -> dict[str, Any]:
        return {
            "key": self.origin.key,
            "origin": str(self.origin),
            "why": self.why,
            "could_change_memory": self.could_change_memory,
            "only_saves": self.only_saves,
        }


def default(value: Any, why: str) -> Sourced:
    return Sourced(value, Origin("default", why=why))


def assumed(value: Any, why: str) -> Sourced:
    return Sourced(value, Origin("assumed", why=why))


def within(section: Origin, key: str) -> Origin:
    """The origin of a key inside a section whose keys have no line numbers of their own."""
    return replace(section, key=f"{section.key}.{key}")


def printable(text: str) -> str:
    """Escape the control characters in a user's text, so that a terminal does not act on them."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def short_repr(value: Any, max_length: int = 80) -> str:
    """The `repr` of a user's value, shortened to fit into a message."""
    text = repr(value)
    return text if len(text) <= max_length else f"{text[: max_length - 3]}..."
