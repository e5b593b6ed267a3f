"""What the rules find."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Finding:
    """`step` counts from 1. `parameter` is None where no tensor is to blame."""

    rule: str
    severity: Severity
    step: int
    parameter: str | None
    message: str
    fix: str

    @property
    def where(self) -> str:
        return f"step {self.step}" + (f", {self.parameter}" if self.parameter else "")


def tensors(count: int, total: int) -> str:
    """So many of the tensors, for a message."""
    return f"all {total} tensors" if count == total > 1 else f"{count} of {total} tensors"
