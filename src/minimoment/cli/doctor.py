"""`minimoment doctor`: the known faults of a training set-up."""

import re
from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from minimoment.cli._output import print_json, say, stdout_to_stderr
from minimoment.cli._setup import CONTEXT_SETTINGS, Words, print_notes, read_words
from minimoment.core.errors import InputError

if TYPE_CHECKING:
    from minimoment.doctor import Report

__all__ = ["CONTEXT_SETTINGS", "command"]

_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}


def command(
    words: Words = None,
    versions: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=RELEASE,...",
            help="The run's libraries, as in deepspeed=0.12.6,transformers=4.36.2.",
            show_default="those installed",
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="RULE,...", help="Rules to leave out, by id.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Find known faults in a run's configs. Exits with 1 if any finding is an error."""
    from minimoment.doctor import examine

    if not words:
        raise InputError(
            "Name a config or a launch script, as in: minimoment doctor ds.json --bf16"
        )
    setup = read_words(words)
    with stdout_to_stderr():
        ignored = re.findall(r"[^,\s]+", ",".join(ignore or ()))
        report = examine(setup, ",".join(versions or ()), ignored)
    if as_json:
        print_json(
            {
                "findings": [asdict(finding) for finding in report.findings],
                "skipped": [{"rule": rule, "needs": flag} for rule, flag in report.skipped.items()],
                "versions": {name: release.text for name, release in report.releases.items()},
                "notes": setup.notes,
            }
        )
    else:
        print_notes(setup)
        _print_report(report)
    raise typer.Exit(int(report.failed))


def _print_report(report: "Report") -> None:
    for finding in report.findings:
        severity = finding.severity
        say(Text.assemble((f"{severity} {finding.rule}", _STYLES[severity]), f"  {finding.where}"))
        say(f"  {finding.message}")
        say(Text.assemble(("  Fix: ", "bold"), finding.fix))
        say(f"  Evidence: {' '.join(finding.evidence)}", style="dim")
        say()
    counts = Counter(finding.severity for finding in report.findings)
    found = ", ".join(f"{count} {name}{'s' * (count > 1)}" for name, count in counts.items())
    releases = [
        f"{release} (installed)" if release.text and not release.given else str(release)
        for release in report.releases.values()
    ]
    say(f"{found or 'No findings'}, for {' and '.join(releases)}.", style="bold")
    if not any(release.given for release in report.releases.values()):
        say("If the run uses other releases, name them with --versions.", style="dim")
    for rule, flag in report.skipped.items():
        say(f"Skipped {rule}, which needs {flag}.", style="dim")
