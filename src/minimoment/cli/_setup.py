"""The `[FILE...] [FLAGS]` arguments of `plan`, `doctor` and `verify`, which describe a set-up.

A set-up is a training run's config files and flags. A command that takes one exports this
`CONTEXT_SETTINGS`, has a parameter of the type `SetupArguments`, and passes that to
`read_setup_arguments`. Click takes out the command's own options and leaves the rest in order.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from minimoment.cli._output import say_wrapped
from minimoment.core.errors import InputError

if TYPE_CHECKING:
    from minimoment.tools.runconfig import Setup

CONTEXT_SETTINGS = {"ignore_unknown_options": True}

SetupArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[FILE...] [FLAGS]",
        show_default=False,
        help="Files of LLaMA-Factory, ms-swift, axolotl, TRL, PaddleNLP, the Trainer, DeepSpeed or "
        "Accelerate, launch scripts or a quoted command line; then any of their flags, and "
        "--model, --gpus, --gpu (such as A100-80GB), --gpu_memory, --host_memory, --seq_len, "
        "--dtype, --lora_rank, --zero_stage and --framework. Flags override files.",
    ),
]


def read_setup_arguments(words: Sequence[str] | None) -> "Setup":
    """The set-up that a command's files and flags describe."""
    from minimoment.tools.runconfig import read_setup, split_words

    return reject_saved_plan(read_setup(*split_words(words or ())))


def reject_saved_plan(setup: "Setup") -> "Setup":
    """Return the set-up, unless one of its files is a saved plan.

    A saved plan names a model, so the config reader would take it for a file of arguments.
    """
    for file, document in setup.documents.items():
        if "peak_phase" in document.values:
            raise InputError(f"{file} is a saved plan. Only diff takes one, as a file on disk.")
    return setup


def print_notes(setup: "Setup") -> None:
    """Print the config reader's notes on what it could not follow, or read in a surprising way."""
    for note in setup.notes:
        say_wrapped(f"note: {note}", "yellow", hanging="  ")
