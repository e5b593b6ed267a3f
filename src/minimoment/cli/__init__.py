"""The command line. It parses, calls `tools/` or `trainers/`, and prints.

Each file here whose name has no leading underscore is the command of that name. It defines the
function `command` and, if it needs them, Click's `CONTEXT_SETTINGS`. It imports its logic inside
the function, so that `--help` and the commands that need no framework start at once.

Read `main` below, then any one command (`convert.py` is the shortest), then `_output.py`. The other
files with an underscore hold what several commands share.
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


def _print_version(requested: bool) -> None:
    if requested:
        print(f"minimoment {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Print the version."
    ),
) -> None:
    """Typer takes the options that come before a command from this function's signature."""


def _register_commands() -> None:
    for module_info in pkgutil.iter_modules(__path__):
        if module_info.name.startswith("_"):
            continue
        module = import_module(f"{__name__}.{module_info.name}")
        settings = getattr(module, "CONTEXT_SETTINGS", None)
        app.command(module_info.name, context_settings=settings)(module.command)


_register_commands()


def main() -> None:
    """Run the command line. Bad input ends it with one message and exit status 2."""
    # DeepSpeed's launcher puts `--local_rank=N` first, so it arrives before `run`. See its `main`:
    # https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/launcher/launch.py#L235
    if sys.argv[2:3] == ["run"] and sys.argv[1].startswith(("--local_rank=", "--local-rank=")):
        sys.argv[1], sys.argv[2] = sys.argv[2], sys.argv[1]
    try:
        app(prog_name="minimoment")
    except (InputError, MissingExtraError) as error:
        say(f"error: {error}", stderr=True)
        sys.exit(2)
