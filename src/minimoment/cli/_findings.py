"""How `doctor` and `report` print what they have found."""

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from minimoment.cli._output import say, say_wrapped

if TYPE_CHECKING:
    from minimoment.tools import doctor
    from minimoment.tools.watch.findings import Finding

_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}


def print_finding(finding: "doctor.Finding | Finding", evidence: Iterable[str]) -> None:
    title = f"{finding.severity} {finding.rule}: {finding.where}"
    say_wrapped(title, _STYLES[finding.severity], hanging="  ")
    say_wrapped(finding.message, indent="  ")
    say_wrapped(f"Fix: {finding.fix}", "bold", indent="  ")
    for link in evidence:
        say(f"  {link}", style="dim")
    say()


def tally(findings: "Iterable[doctor.Finding | Finding]") -> str:
    """Such as "1 error, 2 notes". It is empty if there are none."""
    counts = Counter(finding.severity for finding in findings)
    return ", ".join(f"{count} {name}{'s' * (count > 1)}" for name, count in counts.items())
