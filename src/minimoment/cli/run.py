"""`minimoment run`: run an unchanged training script, with options that override its own.

The work is in `trainers/request.py` and `trainers/running.py`, and for `--dry-run` and `--fit` it
begins in `_planned_run.py`.
"""

import os
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from minimoment.core.errors import InputError

if TYPE_CHECKING:
    from minimoment.tools.dry_run.supervisor import Options

# Every argument after PROGRAM belongs to the program, even `--help`.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def _dry(name: str, metavar: str, text: str) -> Any:
    spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
    return typer.Option(*spellings, metavar=metavar, help=f"With --dry-run: {text}.")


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
    fit: Annotated[
        bool,
        typer.Option("--fit", help="Turn on the least that makes the run fit. It trains the same."),
    ] = False,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run",
            "--dry_run",
            help="Run PROGRAM as far as train(), with no GPU and no weights, and print its plan.",
        ),
    ] = False,
    gpu: Annotated[str | None, _dry("gpu", "NAME", "the card, such as RTX4090")] = None,
    gpu_memory: Annotated[str | None, _dry("gpu_memory", "GIB", "or the size of one GPU")] = None,
    gpus: Annotated[int | None, _dry("gpus", "N", "the GPUs that PROGRAM sees")] = None,
    host_memory: Annotated[str | None, _dry("host_memory", "GIB", "the host's memory")] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="With --dry-run: print the plan as JSON, in bytes.")
    ] = False,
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
    """Run your own training script: make it fit, ask whether it would, or change its optimizer.

    minimoment run --fit train.py

    minimoment run --dry-run --gpu RTX4090 train.py

    minimoment run --optim adamw_factored --dtype bfloat16 train.py

    Options before PROGRAM override what it sets. All that follows PROGRAM is its own.
    """
    from minimoment.cli._planned_run import start_dry_run, start_fit
    from minimoment.tools.dry_run import supervisor
    from minimoment.trainers import request
    from minimoment.trainers.children import call_in_children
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
    request.store(request.Request(optim, optim_args, dtype, words, fit or None, dry_run or None))
    options = supervisor.Options(gpu, gpu_memory, host_memory, gpus, as_json, sys.stdout.isatty())
    _check_options(options, dry_run=dry_run, fit=fit)
    if watch is None and every is not None:
        raise InputError("--every needs --watch DIR. Put the script's own flags after its name.")
    if local_rank is not None:
        arguments = [f"--local_rank={local_rank}", *arguments]

    if supervisor.current():  # This is the process that a dry run has started, just below.
        call_in_children(start_dry_run)
        start_dry_run()
    elif dry_run:
        # A launcher may have started this command for each rank.
        if "LOCAL_RANK" not in os.environ or os.environ.get("RANK", "0") == "0":
            again = [sys.executable, "-m", "minimoment", "run", *(["-m"] if module else [])]
            supervisor.supervise([*again, program, *arguments], options)
        return
    else:
        if fit:
            call_in_children(start_fit)
            start_fit()
        if watch is not None:
            from minimoment.tools.watch.request import request_watch

            request_watch(watch, 10 if every is None else every)
    if module:
        run_module(program, arguments)
    else:
        run_program(program, arguments)


def _check_options(options: "Options", *, dry_run: bool, fit: bool) -> None:
    """Refuse a wrong card or size now, and not after the script has prepared its data."""
    if not dry_run:
        if options.flags or options.gpus is not None or options.as_json:
            raise InputError(
                "--gpu, --gpu_memory, --gpus, --host_memory and --json are for --dry-run. A real "
                "run finds its own hardware. Put the script's own flags after its name."
            )
        return
    from minimoment.tools.runconfig import read_setup

    count = [] if options.gpus is None else [f"--gpus={options.gpus}"]
    if read_setup(flags=[*options.flags, *count]).settings.gpu_memory is None and fit:
        raise InputError("--dry-run --fit needs the card to fit. Add --gpu or --gpu_memory.")
