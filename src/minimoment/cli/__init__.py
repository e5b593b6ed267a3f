"""The command line. It parses and prints; the logic lives in the layers below.

A command's file imports its logic inside the command, so that `--help` and the commands that
need no framework start at once.
"""

import sys

import typer

from minimoment import __version__
from minimoment.core.errors import InputError
from minimoment.core.extras import MissingExtraError

app = typer.Typer(
    help="Small, fast AdamW optimizers, and tools that explain a training run.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"minimoment {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Print the version."
    ),
) -> None:
    """Holds the options that come before a command."""


def main() -> None:
    """Run the command line. Input that cannot be used ends it with one message and status 2."""
    try:
        app(prog_name="minimoment")
    except (InputError, MissingExtraError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
