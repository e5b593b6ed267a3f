"""`minimoment report`: prints what went wrong in a watched run, and where two runs diverge."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from minimoment.cli._findings import count_by_severity, print_finding
from minimoment.cli._output import print_json, print_table, say, say_wrapped, stdout_to_stderr
from minimoment.core.extras import require
from minimoment.core.sizes import format_bytes
from minimoment.tools.findings import Finding, has_error

if TYPE_CHECKING:
    from minimoment.tools.watch.reporting.reader import RecordedRun


def command(
    folder: Annotated[
        str, typer.Argument(metavar="DIR", help="What `run --watch` or minimoment.watch wrote.")
    ],
    other: Annotated[
        str | None, typer.Argument(metavar="[DIR]", help="Another run, to compare with.")
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw the loss and the gradients: .png, .svg or .pdf."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Say what went wrong in a watched run. Exits with 1 if any finding is an error."""
    from minimoment.tools.watch.records import FINDING_KEYS
    from minimoment.tools.watch.reporting.divergence import differing_settings, find_divergence
    from minimoment.tools.watch.reporting.reader import read_run
    from minimoment.tools.watch.reporting.summary import summarise

    if plot:
        require("matplotlib", extra="hf")
        from minimoment.tools.bench.plot import check_plot_path

        check_plot_path(plot)
    runs = [read_run(name) for name in (folder, other) if name is not None]
    comparing = len(runs) == 2
    divergence = find_divergence(*runs) if comparing else None
    findings = [divergence] if divergence else []
    with stdout_to_stderr():
        for run in runs:
            findings += _findings_of(run, name_the_run=comparing)
    settings = differing_settings(*runs) if comparing else {}
    summaries = [summarise(run) for run in runs]

    if as_json:
        results: dict[str, Any] = {
            "findings": [finding.as_json(FINDING_KEYS) for finding in findings],
            "runs": summaries,
        }
        if comparing:
            results["settings"] = settings
        print_json(results)
    else:
        for finding in findings:
            print_finding(finding)
        if comparing:
            _print_comparison(runs, settings, diverged=divergence is not None)
        _print_summaries(findings, summaries)
    if plot:
        from minimoment.tools.watch.reporting.plot import plot_runs

        plot_runs(runs, findings, plot)
    raise typer.Exit(1 if has_error(findings) else 0)


def _findings_of(run: "RecordedRun", *, name_the_run: bool) -> list[Finding]:
    """A run's findings. Each names its file or its run if the report covers more than one."""
    from minimoment.tools.watch.reporting.causes import explain

    findings = []
    for finding, start in explain(run):
        if len(run.starts) > 1:
            prefix = f"In {start.path}: "
        elif name_the_run:
            prefix = f"In {run.name}: "
        else:
            prefix = ""
        findings.append(replace(finding, message=prefix + finding.message))
    return findings


def _print_comparison(
    runs: "list[RecordedRun]", settings: dict[str, Any], *, diverged: bool
) -> None:
    if not diverged:
        say("The runs agree to rounding at every step that both have.", style="bold")
    if settings:
        rows = []
        for name, values in settings.items():
            cells = ["(none)" if value is None else json.dumps(value) for value in values]
            rows.append([name, *cells])
        print_table(["Setting", *(run.name for run in runs)], rows)
    else:
        say("Their recorded settings are the same.")
    say()


def _print_summaries(findings: list[Finding], summaries: list[dict[str, Any]]) -> None:
    say(f"{count_by_severity(findings) or 'No findings'}.", style="bold")
    for summary in summaries:
        _print_summary(summary)
    for summary in summaries:
        for note in summary["notes"]:
            say_wrapped(f"note: {note}", "yellow", hanging="  ")


def _print_summary(run: dict[str, Any]) -> None:
    if not run["steps"]:
        say(f"{run['name']}: no step has ended yet.")
        return
    ranks = f"{run['ranks']} ranks" if run["ranks"] > 1 else f"{run['ranks']} rank"
    starts = f" in {run['starts']} starts" if run["starts"] > 1 else ""
    say(f"{run['name']}: steps {run['first_step']} to {run['last_step']}{starts}, on {ranks}.")
    say(f"  Loss {run['first_loss']:.4g} to {run['last_loss']:.4g}; {run['skipped']} skipped.")
    if run["checks"]:
        checks = (
            f"Checks of the engine's gradients: {run['checks']}, with a largest error of "
            f"{run['worst_gradient_error']:.2g}."
        )
    else:
        checks = (
            "The engine's gradients have not been checked: that is done at every "
            f"{run['every']} steps, unless the step is skipped."
        )
    say_wrapped(checks, indent="  ")
    if run["peak_memory"]:
        say(f"  Peak memory of a rank: {format_bytes(run['peak_memory'])}.")
    releases = ", ".join(f"{name} {version}" for name, version in run["releases"].items())
    say_wrapped(releases, "dim", indent="  ")
