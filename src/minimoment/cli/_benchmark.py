"""The flags and wording that `compare` and `bench` share."""

from typing import Annotated, Any

import typer

from minimoment.core.algorithms import OUR_NAMES

Optim = Annotated[
    list[str] | None,
    typer.Option(
        "--optim",
        metavar="NAME",
        help=f"{', '.join(OUR_NAMES)}, muon_factored, or muon for torch's; repeat it or use "
        "commas. torch's AdamW always runs.",
        show_default="the first three",
    ),
]
OptimArgs = Annotated[
    str | None,
    typer.Option("--optim_args", help="Options for ours, such as moments=fp8,master_bits=24."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")]


def flags_of(context: typer.Context) -> dict[str, Any]:
    """The command's flags, less those that only choose the form of its output."""
    return {key: value for key, value in context.params.items() if key not in ("as_json", "plot")}


def machine_line(machine: dict[str, Any]) -> str:
    threads = f", {machine['threads']} thread(s)" if machine["device"] == "cpu" else ""
    return f"{machine['name']}{threads}, torch {machine['torch']}"


def options_line(results: list[dict[str, Any]]) -> str:
    """The options of our optimizers, to follow a list of settings."""
    options = {key: value for result in results for key, value in result["options"].items()}
    return "".join(f", {key}={value}" for key, value in options.items())


def milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{1000 * seconds:.2f} ms"
