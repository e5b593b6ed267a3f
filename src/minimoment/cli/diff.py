"""`minimoment diff`: why do two runs take different memory?

It plans both sides, A and B, and prints the causes that `tools/plan/difference.py` finds.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from minimoment.cli._output import (
    WIDTH,
    print_json,
    print_table,
    say,
    say_wrapped,
    stdout_to_stderr,
)
from minimoment.cli._plan_report import format_setting, label, plan_json, print_plan_notes
from minimoment.cli._setup import CONTEXT_SETTINGS, reject_saved_plan
from minimoment.core.errors import InputError
from minimoment.core.extras import require
from minimoment.core.sizes import byte_unit_for, format_bytes

if TYPE_CHECKING:
    from minimoment.tools.plan.planner import MemoryPlan
    from minimoment.tools.plan.saved import SavedPlan

__all__ = ["CONTEXT_SETTINGS", "command"]

_LABELS = {"load": "peak while loading", "host": "host memory", "needed": "needed on the GPU"}

#: An argument that begins with a flag but is a whole quoted set-up, such as "--gpus 2". One flag
#: whose value has a space, as in --a="b c", does not match.
_QUOTED_SETUP = re.compile(r"--[\w-]+(=\S*)?\s+-|--[\w-]+\s")


@dataclass
class _Side:
    """One of the two runs.

    Attributes:
        report: The plan's JSON.
        origins: The file or flag that each setting came from.
        plan: None for a saved plan that cannot be planned again on this machine.
    """

    report: dict[str, Any]
    figures: dict[str, int]
    settings: dict[str, Any]
    origins: dict[str, Any]
    plan: "MemoryPlan | None"


def command(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="A B [FLAGS]",
            show_default=False,
            help="Two set-ups, each a file or a quoted list of files and flags, as plan takes "
            "them, or a plan that was saved with --json. The flags that follow apply to each "
            "set-up.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, in bytes.")] = False,
) -> None:
    """Show where two memory plans differ, by how much, and which setting causes each difference."""
    files, flags = _split_arguments(words or [])
    require("torch", "transformers", extra="hf")
    with stdout_to_stderr():
        a, b = _read_sides(files, flags)
        report = _compare(a, b)
    if as_json:
        print_json(report)
        return
    _print_headline(a, b)
    for name, file in zip("AB", files, strict=True):
        say_wrapped(f"{name}: {file.strip()}", hanging="   ")
    _print_categories(a.figures, b.figures, report)
    _print_causes(report["causes"], explained=bool(a.plan and b.plan))
    for name in "ab":
        print_plan_notes(report[name], prefix=f"{name.upper()}: ")


def _split_arguments(words: list[str]) -> tuple[Sequence[str], Sequence[str]]:
    """The two set-ups, and the flags that apply to both."""
    from minimoment.tools.runconfig import split_words

    # With a space in front, `split_words` does not take a quoted set-up for a flag.
    quoted = [word for word in words[:2] if _QUOTED_SETUP.match(word)]
    files, flags = split_words([f" {word}" if word in quoted else word for word in words])
    if len(files) != 2:
        raise InputError(
            f"diff compares two set-ups, and got {len(files)}. Quote the files and flags of "
            'each: minimoment diff "a.yaml ds.json" "b.yaml --zero_stage 3".'
        )
    return files, flags


def _read_sides(files: Sequence[str], flags: Sequence[str]) -> list[_Side]:
    from minimoment.tools.plan.saved import read_saved

    saved_plans = [read_saved(file) for file in files]
    if flags and all(saved_plans):
        raise InputError(f"{flags[0]} cannot change a saved plan. Give it to plan, and save again.")
    return [
        _side_from_saved_plan(saved, file, flags) if saved else _side_from_setup(file, flags)
        for file, saved in zip(files, saved_plans, strict=True)
    ]


def _side_from_setup(file: str, flags: Sequence[str]) -> _Side:
    from minimoment.tools.plan.difference import figures
    from minimoment.tools.plan.job import build_job
    from minimoment.tools.plan.planner import make_plan
    from minimoment.tools.runconfig import read_setup

    setup = reject_saved_plan(read_setup([file], flags))
    plan = make_plan(build_job(setup))
    report = plan_json(setup, plan)
    return _Side(report, figures(plan), report["settings"], setup.origins, plan)


def _side_from_saved_plan(saved: "SavedPlan", file: str, flags: Sequence[str]) -> _Side:
    """The saved figures are the ones shown. The settings are planned again to find the causes."""
    from minimoment.tools.plan.difference import figures

    notes = list(saved.report["notes"])
    if flags:
        notes.append("The flags do not apply to a saved plan.")
    plan = None
    try:
        plan = saved.replan()
    except InputError as error:
        notes.append(f"It cannot be planned again here, so no cause can be told: {error}")
    else:
        if any(figures(plan).get(name, 0) != size for name, size in saved.figures.items()):
            notes.append(
                "Its settings give other figures here, with this release or this model's "
                "config. The saved figures are shown, and the gap is listed as unexplained."
            )
    origins = dict.fromkeys(saved.settings, file)
    return _Side(saved.report | {"notes": notes}, saved.figures, saved.settings, origins, plan)


def _compare(a: _Side, b: _Side) -> dict[str, Any]:
    """The report that `--json` prints."""
    from minimoment.tools.plan.difference import Cause, explain, subtract_figures, with_unexplained

    difference = subtract_figures(a.figures, b.figures)
    if a.plan and b.plan:
        causes = explain(a.plan, b.plan)
    else:  # Without both plans, the differing settings are listed with no effects.
        names = [name for name, value in a.settings.items() if b.settings.get(name, value) != value]
        causes = [Cause((name,), {}) for name in names]

    def setting(name: str, side: _Side) -> dict[str, Any]:
        value = getattr(side.plan.job, name) if side.plan else side.settings[name]
        return {"value": value, "origin": str(side.origins.get(name, ""))}

    return {
        "a": a.report,
        "b": b.report,
        "difference": difference,
        "causes": [
            {
                "settings": {n: {"a": setting(n, a), "b": setting(n, b)} for n in cause.settings},
                "effects": cause.effects,
            }
            for cause in with_unexplained(causes, difference)
        ],
    }


def _print_headline(a: _Side, b: _Side) -> None:
    figure = "needed" if "needed" in a.figures and "needed" in b.figures else "peak"
    verb = "needs" if figure == "needed" else "peaks at"
    gap = b.figures[figure] - a.figures[figure]
    comparison = "as much as"
    if gap:
        comparison = f"{format_bytes(abs(gap))} {'more' if gap > 0 else 'less'} than"
    not_understood = [*a.report["not_understood"], *b.report["not_understood"]]
    in_doubt = any(entry["could_change_memory"] for entry in not_understood)
    caveat = ", in what was understood" if in_doubt else ""
    say_wrapped(f"B {verb} {comparison} A{caveat}.", "bold")


def _effects_on(figure: str, causes: list[dict[str, Any]]) -> list[tuple[str, int]]:
    """The name of each cause that changes a figure, and its bytes, the largest effect first."""
    effects = [
        (next(iter(cause["settings"]), "unexplained"), cause["effects"][figure])
        for cause in causes
        if figure in cause["effects"]
    ]
    return sorted(effects, key=lambda effect: -abs(effect[1]))


def _print_categories(a: dict[str, int], b: dict[str, int], report: dict[str, Any]) -> None:
    unit, scale = byte_unit_for(max(a["peak"], b["peak"]))
    rows = []
    for figure, change in report["difference"].items():
        if figure == "host" and not a[figure] and not b[figure]:
            continue
        effects = _effects_on(figure, report["causes"])
        change_cell = f"{change / scale:+.2f}"
        if len(effects) > 1:
            cause_cell = "\n".join(f"{name} {size / scale:+.2f}" for name, size in effects)
        elif abs(change) >= scale / 200:
            cause_cell = "\n".join(name for name, _ in effects)
        else:  # The change would print as 0.00.
            change_cell = cause_cell = ""
        sizes = [f"{side.get(figure, 0) / scale:.2f}" for side in (a, b)]
        rows.append([_LABELS.get(figure) or label(figure), *sizes, change_cell, cause_cell])
    say()
    print_table(
        [f"One device, {unit}", "A", "B", "B - A", "Cause"], rows, align="<>>>", width=WIDTH
    )


def _print_causes(causes: list[dict[str, Any]], *, explained: bool) -> None:
    """Print each cause's settings. If the causes are not `explained`, no effect is known."""
    detailed = [cause for cause in causes if cause["effects"] or not explained]
    if any(cause["settings"] for cause in detailed):
        say()
    for cause in detailed:
        for index, (name, sides) in enumerate(cause["settings"].items()):
            say(f"with {name}" if index > 0 else name, style="bold")
            for side, setting in sides.items():
                origin = f" [{setting['origin']}]" if setting["origin"] else ""
                line = f"{side.upper()}: {format_setting(setting['value'])}{origin}"
                say_wrapped(line, indent="  ", hanging="   ")
    no_effect = [name for cause in causes if not cause["effects"] for name in cause["settings"]]
    if no_effect and explained:
        say()
        say_wrapped(f"These differ and change nothing: {', '.join(no_effect)}.")
