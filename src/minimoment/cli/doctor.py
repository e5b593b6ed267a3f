"""`minimoment doctor`: prints the known faults of a training set-up."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from minimoment.cli._findings import count_by_severity, print_finding
from minimoment.cli._output import print_json, say, say_wrapped, stdout_to_stderr
from minimoment.cli._setup import (
    CONTEXT_SETTINGS,
    SetupArguments,
    print_notes,
    read_setup_arguments,
)
from minimoment.core.errors import InputError

if TYPE_CHECKING:
    from minimoment.tools.doctor import Report
    from minimoment.tools.runconfig import NotUnderstood

__all__ = ["CONTEXT_SETTINGS", "command"]

_FINDING_KEYS = ("rule", "severity", "where", "message", "fix", "evidence")


def command(
    words: SetupArguments = None,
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
    from minimoment.tools.doctor import examine

    if not words:
        raise InputError(
            "Name a config or a launch script, as in: minimoment doctor ds.json --bf16"
        )
    setup = read_setup_arguments(words)
    with stdout_to_stderr():
        ignored = re.findall(r"[^,\s]+", ",".join(ignore or ()))
        report = examine(setup, ",".join(versions or ()), ignored)
    if as_json:
        print_json(
            {
                "findings": [finding.as_json(_FINDING_KEYS) for finding in report.findings],
                "skipped": [{"rule": rule, "needs": flag} for rule, flag in report.skipped.items()],
                "versions": {name: release.text for name, release in report.releases.items()},
                "not_understood": [entry.as_json() for entry in setup.not_understood],
                "notes": setup.notes,
            }
        )
    else:
        print_notes(setup)
        _print_report(report, setup.not_understood)
    raise typer.Exit(int(report.failed))


def _print_report(report: "Report", not_understood: "Sequence[NotUnderstood]") -> None:
    for finding in report.findings:
        print_finding(finding)
    # A key that the rule unknown-key has reported is not listed a second time.
    reported = {finding.where for finding in report.findings if finding.rule == "unknown-key"}
    unchecked = [entry for entry in not_understood if str(entry.origin) not in reported]
    if unchecked:
        say("Not understood, and so not checked:", style="bold yellow")
        for entry in unchecked:
            say_wrapped(f"- {entry}", indent="  ", hanging="  ")
        say()

    counts = count_by_severity(report.findings)
    if unchecked:
        verdict = f"{counts or 'Nothing found'} in what was understood"
    else:
        verdict = counts or "No findings"
    releases = [
        f"{release} (installed)" if release.text and not release.given else str(release)
        for release in report.releases.values()
    ]
    say_wrapped(f"{verdict}, for {', '.join(releases[:-1])} and {releases[-1]}.", "bold")
    if not all(release.given for release in report.releases.values()):
        say("If the run uses other releases, name them with --versions.", style="dim")
    for rule, flag in report.skipped.items():
        say_wrapped(f"Skipped {rule}, which needs {flag}.", "dim")
