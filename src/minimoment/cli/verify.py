"""`minimoment verify`: runs tools/verify on a set-up, and prints its report."""

import time
from functools import partial
from typing import Annotated, Any

import typer
from rich.text import Text

from minimoment.cli._output import print_json, print_table, say
from minimoment.cli._setup import (
    CONTEXT_SETTINGS,
    SetupArguments,
    print_notes,
    read_setup_arguments,
)

__all__ = ["CONTEXT_SETTINGS", "command"]

#: A launcher ends every rank when one fails, so the others wait this long for rank 0 to print.
_LINGER_SECONDS = 3


def command(
    words: SetupArguments = None,
    timeout: Annotated[
        float,
        typer.Option(min=1, max=86400, metavar="SECONDS", help="End the ranks after this long."),
    ] = 600,
    compile_ops: Annotated[
        bool,
        typer.Option(
            "--compile_ops",
            help="Compile DeepSpeed's own Adam if it is not built, which takes minutes. "
            "Without this, torch's stands in for it.",
        ),
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Print the ranks' own output to stderr.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of text.")] = False,
) -> None:
    """Train a tiny model under your DeepSpeed config, and compare it with one plain process.

    Exit status: 0 if they agree, 1 on a mismatch, 2 if it could not run.
    """
    from minimoment.tools.verify.job import CouldNotRun
    from minimoment.tools.verify.launch import launch, launcher_rank
    from minimoment.tools.verify.prepare import prepare

    setup = read_setup_arguments(words)
    job = prepare(setup, compile_ops=compile_ops)
    prints = launcher_rank() in (None, 0)

    def announce(phase: str) -> None:
        if prints:
            say(f"{phase}...", style="dim", stderr=True)

    show_log = partial(say, stderr=True) if verbose else None
    try:
        report = launch(job, timeout, announce, show_log)
    except (CouldNotRun, OSError) as error:
        say(f"error: could not run. {error}", stderr=True)
        raise typer.Exit(2) from None
    if prints and as_json:
        print_json(report | {"notes": list(setup.notes)})
    elif prints:
        print_notes(setup)
        _print_report(report)
    elif not report["sound"]:
        time.sleep(_LINGER_SECONDS)
    raise typer.Exit(0 if report["sound"] else 1)


def _print_report(report: dict[str, Any]) -> None:
    run = report["run"]
    say(f"DeepSpeed {run['deepspeed']} on {run['ranks']} {run['device']} rank(s)", style="bold")
    clipping = f"clipping at {run['max_grad_norm']:g}" if run["max_grad_norm"] else "no clipping"
    optimizer = f", {run['optimizer']}" if run["optimizer"] else ""
    say(
        f"ZeRO stage {run['zero_stage']}, {run['dtype']}, {run['gradient_accumulation_steps']} "
        f"micro-batch(es) a step, {clipping}{optimizer}\n"
    )
    rows = [_check_row(check) for check in report["checks"]]
    print_table(["check", "error", "tolerance", "result"], rows, align="<>>")
    for title, key in (("Adapted", "adapted"), ("Not exercised", "not_exercised")):
        if report[key]:
            say(f"\n{title}:", style="bold")
        for line in report[key]:
            say(f"- {line}")
    say()
    for finding in report["findings"]:
        say(Text.assemble((f"Mismatch in {finding['cause']}. ", "bold red"), finding["message"]))
    if report["sound"]:
        say("Sound: all that was exercised agrees with one plain process.", style="bold green")


def _check_row(check: dict[str, Any]) -> list[str | Text]:
    tolerance = f"{check['tolerance']:.2g}"
    if check["error"] is None:
        return [check["name"], "-", tolerance, "not judged"]
    result = Text("differs", "red") if check["failed"] else Text("agrees", "green")
    return [check["name"], f"{check['error']:.2g}", tolerance, result]
