"""Where a value came from."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from minimoment.core.errors import InputError

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Origin:
    """A place in a file, a flag, a framework's default, or a guess of ours.

    Attributes:
        key: The key or flag as its author spelt it. A nested key is joined with dots.
        why: For a default or a guess, whose it is or what it rests on.
    """

    kind: Literal["file", "flag", "default", "assumed"]
    key: str = ""
    file: str = ""
    line: int = 0
    why: str = ""

    @property
    def stated(self) -> bool:
        """Whether the user wrote it."""
        return self.kind in ("file", "flag")

    def __str__(self) -> str:
        if self.kind == "file":
            place = f"{self.file}:{self.line}" if self.line else self.file
            return printable(f"{place} ({self.key})" if self.key else place)
        if self.kind == "flag":
            return printable(self.key)
        return printable(self.why if self.kind == "default" else f"assumed: {self.why}")

    def error(self, problem: str) -> InputError:
        """An error that begins with this place. `problem` goes on from the key."""
        line = f", line {self.line}" if self.line else ""
        place = f"{self.file}{line}: " if self.kind == "file" else ""
        return InputError(printable(f"{place}{self.key} {problem}"))


@dataclass(frozen=True)
class Sourced:
    """A value with its origin."""

    value: Any
    origin: Origin


def default(value: Any, why: str) -> Sourced:
    return Sourced(value, Origin("default", why=why))


def assumed(value: Any, why: str) -> Sourced:
    return Sourced(value, Origin("assumed", why=why))


def printable(text: str) -> str:
    """A user's text with its control characters spelt out, so that no terminal obeys them."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def brief(value: Any) -> str:
    """A user's value, short enough for a message."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
