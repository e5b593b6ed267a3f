"""How a command takes a set-up: `[FILE...] [FLAGS]`, with flags spelt as the Trainer's.

Such a command exports this `CONTEXT_SETTINGS`, has `words: Words = None` among its parameters, and
calls `read_words(words)`. Click takes out the command's own options and leaves the rest in order.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from minimoment.cli._output import say

if TYPE_CHECKING:
    from minimoment.runconfig import Setup

CONTEXT_SETTINGS = {"ignore_unknown_options": True}

Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[FILE...] [FLAGS]",
        show_default=False,
        help="DeepSpeed, LLaMA-Factory, Accelerate, PaddleNLP or Trainer files, launch scripts or "
        "a quoted command line; then any Trainer flags, and --model, --dtype, --lora_rank, "
        "--lora_target, --zero_stage, --seq_len, --gpus and --gpu_memory. Flags override files.",
    ),
]


def read_words(words: Sequence[str] | None) -> "Setup":
    """The set-up that a command's files and flags describe."""
    from minimoment.runconfig import read_setup, split_words

    return read_setup(*split_words(words or ()))


def print_notes(setup: "Setup") -> None:
    """Print what the reader could not follow, or read in a way that its author may not expect."""
    for note in setup.notes:
        say(f"note: {note}", style="yellow")
