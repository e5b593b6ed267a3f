"""How a command takes a set-up: `[FILE...] [FLAGS]`, with flags spelt as the Trainer's.

Such a command exports this `CONTEXT_SETTINGS`, has `words: Words = None` among its parameters, and
calls `read_words(words)`. Click takes out the command's own options and leaves the rest in order.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from minimoment.cli._output import say_wrapped
from minimoment.core.errors import InputError

if TYPE_CHECKING:
    from minimoment.tools.runconfig import Setup

CONTEXT_SETTINGS = {"ignore_unknown_options": True}

Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[FILE...] [FLAGS]",
        show_default=False,
        help="Files of LLaMA-Factory, ms-swift, axolotl, TRL, PaddleNLP, the Trainer, DeepSpeed or "
        "Accelerate, launch scripts or a quoted command line; then any of their flags, and "
        "--model, --gpus, --gpu (such as A100-80GB), --gpu_memory, --seq_len, --dtype, "
        "--lora_rank, --zero_stage and --framework. Flags override files.",
    ),
]


def read_words(words: Sequence[str] | None) -> "Setup":
    """The set-up that a command's files and flags describe."""
    from minimoment.tools.runconfig import read_setup, split_words

    return unless_saved(read_setup(*split_words(words or ())))


def unless_saved(setup: "Setup") -> "Setup":
    """A saved plan names a model, and so would pass for a file of arguments."""
    for file, document in setup.documents.items():
        if "peak_phase" in document.values:
            raise InputError(f"{file} is a saved plan. Only diff takes one, as a file on disk.")
    return setup


def print_notes(setup: "Setup") -> None:
    """Print what the reader could not follow, or read in a way that its author may not expect."""
    for note in setup.notes:
        say_wrapped(f"note: {note}", "yellow", hanging="  ")
