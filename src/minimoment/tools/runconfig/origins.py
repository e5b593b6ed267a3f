"""Where a value came from."""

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
        why: For a default or a guess, whose it is or what it rests on.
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


@dataclass(frozen=True)
class NotUnderstood:
    """A key, flag or file of which minimoment cannot say what it does to the run.

    Attributes:
        why: A phrase that goes on from the origin, such as "is not a known argument".
        could_change_memory: If so, no plan can say that the run fits.
        only_saves: Whether it is known to lower the peak, if anything. A run that fits without it
            then fits with it.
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
    """The place of a key in a section that has only one line of its own."""
    return replace(section, key=f"{section.key}.{key}")


def printable(text: str) -> str:
    """A user's text with its control characters spelt out, so that no terminal obeys them."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def brief(value: Any, most: int = 80) -> str:
    """A user's value, short enough for a message."""
    text = repr(value)
    return text if len(text) <= most else f"{text[: most - 3]}..."
