"""`minimoment run`: run an unchanged training script with one of our optimizers.

The work is in `trainers/request.py` and `trainers/running.py`.
"""

from typing import Annotated

import typer

from minimoment.core.errors import InputError

# Every argument after PROGRAM belongs to the program, even `--help`.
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
    optim: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The Trainer's optimizer, whatever the program sets. We recommend adamw_factored. "
            "Others: adamw_16bit_moment, adamw_mini, muon_factored, and the Trainer's own.",
        ),
    ] = None,
    optim_args: Annotated[
        str | None,
        typer.Option(
            "--optim_args",
            "--optim-args",
            metavar="OPTIONS",
            help="The optimizer's options, such as moments=fp8,master_bits=24.",
        ),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            "--dtype",
            metavar="DTYPE",
            help="The dtype that from_pretrained loads weights in: bfloat16, float16 or float32.",
        ),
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
    # DeepSpeed's launcher puts this before all other arguments. It is meant for the program.
    local_rank: Annotated[
        int | None, typer.Option("--local_rank", "--local-rank", hidden=True)
    ] = None,
) -> None:
    """Run your own training script with one of our optimizers, on every rank that it starts.

    minimoment run --optim adamw_factored --dtype bfloat16 train.py

    Options before PROGRAM override what it sets. All that follows PROGRAM is its own.
    """
    from minimoment.trainers import request
    from minimoment.trainers.running import run_module, run_program

    arguments = arguments or []
    # The rest of this command line, for messages that tell the user how to run it again.
    words = []
    if watch is not None:
        words += ["--watch", watch]
    if every is not None:
        words += ["--every", str(every)]
    if module:
        words.append("-m")
    words += [program, *arguments]
    request.store(request.Request(optim, optim_args, dtype, words))
    if watch is not None:
        from minimoment.tools.watch.request import request_watch

        request_watch(watch, 10 if every is None else every)
    elif every is not None:
        raise InputError("--every needs --watch DIR. Put the script's own flags after its name.")

    if local_rank is not None:
        arguments = [f"--local_rank={local_rank}", *arguments]
    if module:
        run_module(program, arguments)
    else:
        run_program(program, arguments)
