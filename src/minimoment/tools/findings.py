"""The type in which `doctor`, `verify` and `watch` report a fault. cli/_findings.py prints it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, get_args

Severity = Literal["error", "warning", "note"]
#: From the most severe to the least.
SEVERITIES: tuple[Severity, ...] = get_args(Severity)


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One fault that a tool has found.

    Attributes:
        rule: The id of the rule that fired. For `verify`, the kind of mismatch.
        fix: What the user should do. `verify` has its advice in the message instead.
        origin: For `doctor`, the file and key, or the flag, that causes the fault.
        step: For `watch`, the optimizer step at which the fault showed, counted from 1.
        parameter: For `watch`, the name of the tensor at fault, if there is one.
        evidence: Links to public reports of the fault.
    """

    rule: str
    severity: Severity
    message: str
    fix: str = ""
    origin: str = ""
    step: int | None = None
    parameter: str | None = None
    evidence: tuple[str, ...] = ()

    @property
    def where(self) -> str:
        """The place of the fault: its origin in a config, or its step and tensor in a run."""
        if self.step is None:
            return self.origin
        if self.parameter:
            return f"step {self.step}, {self.parameter}"
        return f"step {self.step}"

    def as_json(self, keys: Iterable[str]) -> dict[str, Any]:
        """The attributes named in `keys`. Each tool documents its own set of JSON keys."""
        return {key: getattr(self, key) for key in keys}


def has_error(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def count_tensors(count: int, total: int) -> str:
    """A phrase for a finding's message, such as "3 of 21 tensors" or "all 21 tensors"."""
    return f"all {total} tensors" if count == total > 1 else f"{count} of {total} tensors"
