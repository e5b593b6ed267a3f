"""The command line. It parses and prints; the logic lives in the layers below.

Each file here whose name has no leading underscore is the command of that name. It defines the
function `command` and, if it needs them, Click's `CONTEXT_SETTINGS`. It imports its logic inside
the function, so that `--help` and the commands that need no framework start at once.
"""

import pkgutil
import sys
from importlib import import_module

import typer

from minimoment import __version__
from minimoment.cli._output import say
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


for _found in pkgutil.iter_modules(__path__):
    if not _found.name.startswith("_"):
        _module = import_module(f"{__name__}.{_found.name}")
        _settings = getattr(_module, "CONTEXT_SETTINGS", None)
        app.command(_found.name, context_settings=_settings)(_module.command)


def main() -> None:
    """Run the command line. Input that cannot be used ends it with one message and status 2."""
    # DeepSpeed's launcher puts the script's `--local_rank=N` before everything else.
    if sys.argv[2:3] == ["run"] and sys.argv[1].startswith(("--local_rank=", "--local-rank=")):
        sys.argv[1], sys.argv[2] = sys.argv[2], sys.argv[1]
    try:
        app(prog_name="minimoment")
    except (InputError, MissingExtraError) as error:
        say(f"error: {error}", stderr=True)
        sys.exit(2)
