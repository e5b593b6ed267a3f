"""`minimoment diff`: why do two runs take different memory?"""

import re
from typing import TYPE_CHECKING, Annotated, Any

import typer

from minimoment.cli._output import format_bytes, print_json, print_table, say, stdout_to_stderr
from minimoment.cli._plans import label, plan_json, print_remarks, shown
from minimoment.cli._setup import CONTEXT_SETTINGS
from minimoment.core.errors import InputError
from minimoment.core.extras import require

if TYPE_CHECKING:
    from minimoment.planner.planner import MemoryPlan
    from minimoment.runconfig import Setup

__all__ = ["CONTEXT_SETTINGS", "command"]

_LABELS = {"load": "peak while loading", "host": "host memory"}


def command(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="A B [FLAGS]",
            show_default=False,
            help="Two set-ups, each a file or a quoted list of files and flags, as plan takes "
            "them. The flags that follow apply to both.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, in bytes.")] = False,
) -> None:
    """Show which lines of two memory plans differ, by how much, and which setting causes each."""
    from minimoment.runconfig import read_setup, split_words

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
    setups = [read_setup([file], flags) for file in files]
    require("torch", "transformers", extra="hf")
    with stdout_to_stderr():
        from minimoment.planner.difference import explain, figures
        from minimoment.planner.job import job_of
        from minimoment.planner.planner import make_plan

        a, b = plans = [make_plan(job_of(setup)) for setup in setups]
        causes = explain(a, b)

    sides = dict(zip("ab", zip(setups, plans, strict=True), strict=True))
    report: dict[str, Any] = {
        **{side: plan_json(*pair) for side, pair in sides.items()},
        "difference": {line: figures(b)[line] - size for line, size in figures(a).items()},
        "causes": [
            {
                "settings": {
                    name: {side: _setting(name, *pair) for side, pair in sides.items()}
                    for name in cause.settings
                },
                "effects": cause.effects,
            }
            for cause in causes
        ],
    }
    if as_json:
        print_json(report)
        return
    say(f"A: {files[0].strip()}\nB: {files[1].strip()}\n")
    _print_lines(figures(a), figures(b), report["causes"])
    _print_causes(report["causes"])
    say()
    for side in sides:
        print_remarks(report[side], prefix=f"{side.upper()}: ")


def _setting(name: str, setup: "Setup", plan: "MemoryPlan") -> dict[str, Any]:
    return {"value": getattr(plan.job, name), "origin": str(setup.origins.get(name, ""))}


def _signed(size: int) -> str:
    return f"{'+' if size > 0 else ''}{format_bytes(size)}" if size else ""


def _print_lines(a: dict[str, int], b: dict[str, int], causes: list[dict[str, Any]]) -> None:
    rows = []
    for line in a:
        moving = (cause for cause in causes if line in cause["effects"])
        found = [(cause["effects"][line], next(iter(cause["settings"]))) for cause in moving]
        found.sort(key=lambda pair: -abs(pair[0]))
        why = ", ".join(f"{name} {_signed(size)}" if found[1:] else name for size, name in found)
        sizes = format_bytes(a[line]), format_bytes(b[line]), _signed(b[line] - a[line])
        if a[line] or b[line] or line != "host":
            rows.append([_LABELS.get(line) or label(line), *sizes, why])
    print_table(["One device", "A", "B", "B - A", "Cause"], rows, align="<>>>")


def _print_causes(causes: list[dict[str, Any]]) -> None:
    def side(setting: dict[str, Any]) -> str:
        return shown(setting["value"]) + (f"  [{setting['origin']}]" if setting["origin"] else "")

    rows = [
        [f"  with {name}" if at else name, side(values["a"]), side(values["b"])]
        for cause in causes
        if cause["effects"]
        for at, (name, values) in enumerate(cause["settings"].items())
    ]
    say()
    if rows:
        print_table(["Setting", "A", "B"], rows)
    else:
        say("The two plans are the same.")
    if idle := [name for cause in causes if not cause["effects"] for name in cause["settings"]]:
        say(f"\nThese differ and change nothing: {', '.join(idle)}.")
