"""Prints findings, for `minimoment doctor` and `minimoment report`."""

from collections import Counter
from collections.abc import Iterable

from minimoment.cli._output import say, say_wrapped
from minimoment.tools.findings import Finding

_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}


def print_finding(finding: Finding) -> None:
    title = f"{finding.severity} {finding.rule}: {finding.where}"
    say_wrapped(title, _STYLES[finding.severity], hanging="  ")
    say_wrapped(finding.message, indent="  ")
    say_wrapped(f"Fix: {finding.fix}", "bold", indent="  ")
    for link in finding.evidence:
        say(f"  {link}", style="dim")
    say()


def count_by_severity(findings: Iterable[Finding]) -> str:
    """A text such as "1 error, 2 notes", or an empty one if there are no findings."""
    counts = Counter(finding.severity for finding in findings)
    return ", ".join(
        f"{count} {severity}s" if count > 1 else f"1 {severity}"
        for severity, count in counts.items()
    )
