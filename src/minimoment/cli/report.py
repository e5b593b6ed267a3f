"""`minimoment report`: what went wrong in a watched run, and where two runs part."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from minimoment.cli._findings import print_finding, tally
from minimoment.cli._output import (
    format_bytes,
    print_json,
    print_table,
    say,
    say_wrapped,
    stdout_to_stderr,
)
from minimoment.core.extras import require

if TYPE_CHECKING:
    from minimoment.tools.watch.findings import Finding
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
    from minimoment.tools.watch.reporting.causes import explain
    from minimoment.tools.watch.reporting.divergence import differing_settings, find_parting
    from minimoment.tools.watch.reporting.reader import read_run
    from minimoment.tools.watch.reporting.summary import summarise

    if plot:
        require("matplotlib", extra="hf")
        from minimoment.tools.bench.plot import check_plot_path

        check_plot_path(plot)
    runs = [read_run(name) for name in (folder, other) if name is not None]
    found: list[tuple[Finding, tuple[str, ...]]] = []
    if other is not None and (parting := find_parting(*runs)):
        found.append((parting, ()))
    with stdout_to_stderr():
        for run in runs:
            for each in explain(run):
                source = str(each.start.path) if len(run.starts) > 1 else other and run.name
                message = f"In {source}: " * bool(source) + each.finding.message
                found.append((replace(each.finding, message=message), each.evidence))
    findings = [finding for finding, _ in found]
    settings = {} if other is None else differing_settings(*runs)
    summaries = [summarise(run) for run in runs]
    if as_json:
        results: dict[str, Any] = {"findings": [*map(asdict, findings)], "runs": summaries}
        print_json(results if other is None else {**results, "settings": settings})
    else:
        for finding, evidence in found:
            print_finding(finding, evidence)
        if other is not None:
            _print_comparison(runs, bool(parting), settings)
        _print_summaries(findings, summaries)
    if plot:
        from minimoment.tools.watch.reporting.plot import plot_runs

        plot_runs(runs, findings, plot)
    raise typer.Exit(int(any(finding.severity == "error" for finding in findings)))


def _print_comparison(runs: "list[RecordedRun]", parted: bool, settings: dict[str, Any]) -> None:
    if not parted:
        say("The runs agree to rounding at every step that both have.", style="bold")
    if settings:
        cells = {
            name: ["(none)" if each is None else json.dumps(each) for each in pair]
            for name, pair in settings.items()
        }
        print_table(["Setting", *(run.name for run in runs)], ([k, *v] for k, v in cells.items()))
    else:
        say("Their recorded settings are the same.")
    say()


def _print_summaries(findings: "list[Finding]", summaries: list[dict[str, Any]]) -> None:
    say(f"{tally(findings) or 'No findings'}.", style="bold")
    for run in summaries:
        if not run["steps"]:
            say(f"{run['name']}: no step has ended yet.")
            continue
        ranks = f"{run['ranks']} rank{'s' * (run['ranks'] > 1)}"
        releases = ", ".join(f"{name} {text}" for name, text in run["releases"].items())
        starts = f" in {run['starts']} starts" if run["starts"] > 1 else ""
        say(f"{run['name']}: steps {run['first_step']} to {run['last_step']}{starts}, on {ranks}.")
        say(f"  Loss {run['first_loss']:.4g} to {run['last_loss']:.4g}; {run['skipped']} skipped.")
        checks = "The engine's gradients have not been checked: that is done at every "
        checks += f"{run['every']} steps, unless the step is skipped."
        if run["checks"]:
            checks = f"Checks of the engine's gradients: {run['checks']}, with a largest error of "
            checks += f"{run['worst_gradient_error']:.2g}."
        say_wrapped(checks, indent="  ")
        if run["peak_memory"]:
            say(f"  Peak memory of a rank: {format_bytes(run['peak_memory'])}.")
        say_wrapped(releases, "dim", indent="  ")
    for note in (note for run in summaries for note in run["notes"]):
        say_wrapped(f"note: {note}", "yellow", hanging="  ")
