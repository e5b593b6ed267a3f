"""Where a value came from."""

from dataclasses import dataclass
from typing import Any, Literal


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
            return f"{place} ({self.key})" if self.key else place
        if self.kind == "flag":
            return self.key
        return self.why if self.kind == "default" else f"assumed: {self.why}"


@dataclass(frozen=True)
class Entry:
    """A value with its origin."""

    value: Any
    origin: Origin


def default(value: Any, why: str) -> Entry:
    return Entry(value, Origin("default", why=why))


def assumed(value: Any, why: str) -> Entry:
    return Entry(value, Origin("assumed", why=why))
