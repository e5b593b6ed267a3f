"""`minimoment run`: an unchanged training script, with our `--optim` names known."""

from typing import Annotated

import typer

from minimoment.core.errors import InputError

# All that follows the program is the program's, `--help` included.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def command(
    program: Annotated[
        str,
        typer.Argument(
            metavar="PROGRAM", help="A Python script, or a command such as llamafactory-cli."
        ),
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGS]...", help="The program's own arguments.")
    ] = None,
    module: Annotated[
        bool, typer.Option("-m", "--module", help="PROGRAM is a module, as with python -m.")
    ] = False,
    watch: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Watch the training, and keep records for `report` here."),
    ] = None,
    every: Annotated[
        int | None,
        typer.Option(
            metavar="STEPS", show_default="10", help="With --watch: the steps between full checks."
        ),
    ] = None,
    # DeepSpeed's launcher puts this before all other arguments.
    local_rank: Annotated[
        int | None, typer.Option("--local_rank", "--local-rank", hidden=True)
    ] = None,
) -> None:
    """Run a training script so that it, and every rank that it starts, takes --optim adamw_mini."""
    from minimoment.trainers.running import run_module, run_program

    if watch is not None:
        from minimoment.watching.request import request_watch

        request_watch(watch, 10 if every is None else every)
    elif every is not None:
        raise InputError("--every needs --watch DIR. Put the script's own flags after its name.")
    rank = [] if local_rank is None else [f"--local_rank={local_rank}"]
    (run_module if module else run_program)(program, [*rank, *(arguments or [])])
