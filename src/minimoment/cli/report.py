"""`minimoment report`: prints what went wrong in a watched run, and where two runs diverge."""

import json
from collections.abc import Iterator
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
    from minimoment.tools.watch.reporting.story import Story
    from minimoment.tools.watch.runs import RecordedRun


def command(
    folder: Annotated[
        str, typer.Argument(metavar="DIR", help="What `run --watch` or minimoment.watch wrote.")
    ],
    other: Annotated[
        str | None, typer.Argument(metavar="[DIR]", help="Another run, to compare with.")
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Draw the loss, the rate and the gradients: .png, .svg or .pdf."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Say what went wrong in a watched run. Exits with 1 if any finding is an error."""
    from minimoment.tools.watch.reader import read_runs
    from minimoment.tools.watch.reporting.divergence import differing_settings, find_divergence
    from minimoment.tools.watch.reporting.story import Story
    from minimoment.tools.watch.reporting.summary import summarise

    if plot:
        require("matplotlib", extra="hf")
        from minimoment.tools.bench.plot import check_plot_path

        check_plot_path(plot)
    folders = [read_runs(name) for name in (folder, other) if name is not None]
    runs = [run for runs_of_folder in folders for run in runs_of_folder]
    # A folder may hold several runs. All are reported, and the latest is compared and drawn.
    latest = [runs_of_folder[-1] for runs_of_folder in folders]
    comparing = len(latest) == 2
    divergence = find_divergence(*latest) if comparing else None
    stories = [Story(divergence, latest[0].starts[-1])] if divergence else []
    with stdout_to_stderr():
        for run in runs:
            stories += _stories_of(run, name_the_run=len(runs) > 1)
    findings = [story.finding for story in stories]
    settings = differing_settings(*latest) if comparing else {}
    summaries = [summarise(run) for run in runs]

    if as_json:
        results: dict[str, Any] = {
            "findings": [finding for story in stories for finding in _as_json(story)],
            "runs": summaries,
        }
        if comparing:
            results["settings"] = settings
        print_json(results)
    else:
        for story in stories:
            _print_story(story)
        if comparing:
            _print_comparison(latest, settings, diverged=divergence is not None)
        _print_summaries(findings, summaries)
    if plot:
        from minimoment.tools.watch.reporting.plot import plot_runs

        drawn = {start for run in latest for start in run.starts}
        plot_runs(latest, [story for story in stories if story.start in drawn], plot)
    raise typer.Exit(1 if has_error(findings) else 0)


def _stories_of(run: "RecordedRun", *, name_the_run: bool) -> "list[Story]":
    """A run's stories. Each names its file or its run if the report covers more than one."""
    from minimoment.tools.watch.reporting.story import tell

    stories = tell(run)
    for story in stories:
        if len(run.starts) > 1 or name_the_run:
            place = story.start.path if len(run.starts) > 1 else run.name
            story.finding = replace(story.finding, message=f"In {place}: {story.finding.message}")
    return stories


def _as_json(story: "Story") -> list[dict[str, Any]]:
    from minimoment.tools.watch.records import FINDING_KEYS

    cause = {"rule": story.finding.rule, "step": story.finding.step}
    effects = [effect.as_json(FINDING_KEYS) | {"caused_by": cause} for effect in story.effects]
    return [story.finding.as_json(FINDING_KEYS), *effects]


def _print_story(story: "Story") -> None:
    effects = [f"{effect.rule} at {effect.where}" for effect in story.effects]
    sequel = f" With it came {'; '.join(effects)}." if effects else ""
    print_finding(replace(story.finding, message=story.finding.message + sequel))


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
    seen = "No findings" if all(run["steps"] for run in summaries) else "Nothing to judge yet"
    if any(run["steps"] and run["missing_losses"] == run["steps"] for run in summaries):
        seen += " in the gradients"
    say(f"{count_by_severity(findings) or seen}.", style="bold")
    for summary in summaries:
        _print_summary(summary)
    for summary in summaries:
        for note in summary["notes"]:
            say_wrapped(f"note: {note}", "yellow", hanging="  ")


def _print_summary(run: dict[str, Any]) -> None:
    if not run["steps"]:
        say_wrapped(
            f"{run['name']}: no step has ended. If the run has trained, it does so without calling "
            "the step() of the optimizer that was watched."
        )
        return
    ranks = {0: "", 1: ", on 1 rank"}.get(run["ranks"], f", on {run['ranks']} ranks")
    starts = f" in {run['starts']} starts" if run["starts"] > 1 else ""
    steps = f"steps {run['first_step']} to {run['last_step']}"
    say(f"{run['name']}: {steps}{starts}{ranks}; {run['skipped']} skipped.")
    say_wrapped(" ".join(_sentences_on_loss(run)), indent="  ")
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


def _sentences_on_loss(run: dict[str, Any]) -> Iterator[str]:
    if run["lowest_loss_step"]:
        yield (
            f"Loss {run['first_loss']:.4g} to {run['last_loss']:.4g}: lowest "
            f"{run['lowest_loss']:.4g} at step {run['lowest_loss_step']}, highest "
            f"{run['highest_loss']:.4g} at step {run['highest_loss_step']}."
        )
    if run["non_finite_losses"]:
        yield f"The loss was NaN or inf in {run['non_finite_losses']} of {run['steps']} steps."
    if run["missing_losses"]:
        yield (
            f"The loss is missing in {run['missing_losses']} of {run['steps']} steps, which have "
            "not been judged by it. It is seen only where backward() is called on a scalar."
        )
    if run["adversarial"]:
        yield "Two models train against each other, so a loss that rises is no finding."
