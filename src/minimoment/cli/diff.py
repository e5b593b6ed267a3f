"""`minimoment diff`: why do two runs take different memory?"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from minimoment.cli._output import (
    WIDTH,
    format_bytes,
    print_json,
    print_table,
    say,
    say_wrapped,
    stdout_to_stderr,
    unit_for,
)
from minimoment.cli._plans import label, plan_json, print_remarks, shown
from minimoment.cli._setup import CONTEXT_SETTINGS, unless_saved
from minimoment.core.errors import InputError
from minimoment.core.extras import require

if TYPE_CHECKING:
    from minimoment.tools.plan.planner import MemoryPlan

__all__ = ["CONTEXT_SETTINGS", "command"]

_LABELS = {"load": "peak while loading", "host": "host memory", "needed": "needed on the GPU"}


@dataclass
class _Side:
    """`plan` is None for a saved plan that cannot be made again here."""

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
    """Show which lines of two memory plans differ, by how much, and which setting causes each."""
    from minimoment.tools.runconfig import split_words

    # A quoted set-up may begin with a flag. One flag with its value, as in --a="b c", is none.
    quoted = [
        word for word in (words or ())[:2] if re.match(r"--[\w-]+(=\S*)?\s+-|--[\w-]+\s", word)
    ]
    files, flags = split_words([f" {word}" if word in quoted else word for word in words or ()])
    if len(files) != 2:
        raise InputError(
            f"diff compares two set-ups, and got {len(files)}. Quote the files and flags of "
            'each: minimoment diff "a.yaml ds.json" "b.yaml --zero_stage 3".'
        )
    require("torch", "transformers", extra="hf")
    with stdout_to_stderr():
        a, b = _read_sides(files, flags)
        report = _compare(a, b)
    if as_json:
        print_json(report)
        return
    _print_gap(a, b)
    for name, file in zip("AB", files, strict=True):
        say_wrapped(f"{name}: {file.strip()}", hanging="   ")
    _print_lines(a.figures, b.figures, report)
    _print_causes(report["causes"], explained=bool(a.plan and b.plan))
    for name in "ab":
        print_remarks(report[name], prefix=f"{name.upper()}: ")


def _read_sides(files: Sequence[str], flags: Sequence[str]) -> list[_Side]:
    from minimoment.tools.plan.difference import figures
    from minimoment.tools.plan.job import job_of
    from minimoment.tools.plan.planner import make_plan
    from minimoment.tools.plan.saved import read_saved
    from minimoment.tools.runconfig import read_setup

    saved_plans = [read_saved(file) for file in files]
    if flags and all(saved_plans):
        raise InputError(f"{flags[0]} cannot change a saved plan. Give it to plan, and save again.")
    sides = []
    for file, saved in zip(files, saved_plans, strict=True):
        if saved is None:
            setup = unless_saved(read_setup([file], flags))
            plan = make_plan(job_of(setup))
            report = plan_json(setup, plan)
            sides.append(_Side(report, figures(plan), report["settings"], setup.origins, plan))
            continue
        notes, again = ["The flags do not apply to a saved plan."] * bool(flags), None
        try:
            again = saved.again()
        except InputError as error:
            notes.append(f"It cannot be planned again here, so no cause can be told: {error}")
        else:
            if any(figures(again).get(line, 0) != size for line, size in saved.figures.items()):
                notes.append(
                    "Its settings give other figures here, with this release or this model's "
                    "config. The saved ones are shown, and the gap as unexplained."
                )
        report = saved.report | {"notes": [*saved.report["notes"], *notes]}
        origins = dict.fromkeys(saved.settings, file)
        sides.append(_Side(report, saved.figures, saved.settings, origins, again))
    return sides


def _compare(a: _Side, b: _Side) -> dict[str, Any]:
    from minimoment.tools.plan.difference import Cause, change_of, explain, with_the_rest

    difference = change_of(a.figures, b.figures)
    if a.plan and b.plan:
        causes = explain(a.plan, b.plan)
    else:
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
            for cause in with_the_rest(causes, difference)
        ],
    }


def _print_gap(a: _Side, b: _Side) -> None:
    line = "needed" if "needed" in a.figures.keys() & b.figures.keys() else "peak"
    gap = b.figures[line] - a.figures[line]
    more = f"{format_bytes(abs(gap))} {'more' if gap > 0 else 'less'} than" if gap else "as much as"
    unknown = [entry for side in (a, b) for entry in side.report["not_understood"]]
    doubt = ", in what was understood" * any(entry["could_change_memory"] for entry in unknown)
    say_wrapped(f"B {'needs' if line == 'needed' else 'peaks at'} {more} A{doubt}.", "bold")


def _print_lines(a: dict[str, int], b: dict[str, int], report: dict[str, Any]) -> None:
    unit, scale = unit_for(max(a["peak"], b["peak"]))
    rows = []
    for line, change in report["difference"].items():
        found = [
            (cause["effects"][line], next(iter(cause["settings"]), "unexplained"))
            for cause in report["causes"]
            if line in cause["effects"]
        ]
        found.sort(key=lambda pair: -abs(pair[0]))
        why = [f"{name} {size / scale:+.2f}" if found[1:] else name for size, name in found]
        sizes = [f"{side.get(line, 0) / scale:.2f}" for side in (a, b)]
        if line != "host" or a[line] or b[line]:
            shows = abs(change) >= scale / 200 or found[1:]
            moved = [f"{change / scale:+.2f}", "\n".join(why)] if shows else ["", ""]
            rows.append([_LABELS.get(line) or label(line), *sizes, *moved])
    say()
    print_table(
        [f"One device, {unit}", "A", "B", "B - A", "Cause"], rows, align="<>>>", width=WIDTH
    )


def _print_causes(causes: list[dict[str, Any]], explained: bool) -> None:
    if any(cause["settings"] and (cause["effects"] or not explained) for cause in causes):
        say()
    for cause in causes:
        listed = cause["settings"].items() if cause["effects"] or not explained else ()
        for at, (name, sides) in enumerate(listed):
            say(f"with {name}" if at else name, style="bold")
            for side, setting in sides.items():
                origin = f" [{setting['origin']}]" if setting["origin"] else ""
                line = f"{side.upper()}: {shown(setting['value'])}{origin}"
                say_wrapped(line, indent="  ", hanging="   ")
    idle = [name for cause in causes if not cause["effects"] for name in cause["settings"]]
    if idle and explained:
        say()
        say_wrapped(f"These differ and change nothing: {', '.join(idle)}.")
