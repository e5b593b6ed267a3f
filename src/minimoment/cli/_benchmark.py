"""The flags and the lines of output that `compare` and `bench` share."""

from typing import Annotated, Any

import typer

from minimoment.core.algorithms import DROP_IN_NAMES

Optim = Annotated[
    list[str] | None,
    typer.Option(
        "--optim",
        metavar="NAME",
        help=f"{', '.join(DROP_IN_NAMES)}, muon_factored, or muon for torch's; repeat it or use "
        "commas. torch's AdamW always runs.",
        show_default="the first three",
    ),
]
OptimArgs = Annotated[
    str | None,
    typer.Option(
        "--optim_args",
        help="Options for minimoment's optimizers, such as moments=fp8,master_bits=24.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")]


def tool_arguments(context: typer.Context) -> dict[str, Any]:
    """The command's flags as keywords for its tool, without those that only affect the output."""
    return {key: value for key, value in context.params.items() if key not in ("as_json", "plot")}


def machine_line(machine: dict[str, Any]) -> str:
    threads = f", {machine['threads']} thread(s)" if machine["device"] == "cpu" else ""
    return f"{machine['name']}{threads}, torch {machine['torch']}"


def options_suffix(results: list[dict[str, Any]]) -> str:
    """Our optimizers' options as ", key=value, ...", to append to a list of settings."""
    options = {key: value for result in results for key, value in result["options"].items()}
    return "".join(f", {key}={value}" for key, value in options.items())


def format_milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{1000 * seconds:.2f} ms"
