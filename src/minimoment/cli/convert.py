"""`minimoment convert`: rewrite a checkpoint for torch's AdamW. The work is in `tools/convert/`."""

from pathlib import Path
from typing import Annotated

import typer

from minimoment.cli._output import progress_bar, say, stdout_to_stderr
from minimoment.core.extras import require


def command(
    checkpoint: Annotated[
        Path, typer.Argument(metavar="CHECKPOINT", help="A Trainer's folder, which is only read.")
    ],
    output: Annotated[Path, typer.Option(help="The folder to write. It must not exist.")],
    to: Annotated[str, typer.Option(help="adamw_torch or adamw_torch_fused.")] = "adamw_torch",
) -> None:
    """Rewrite a checkpoint so that a Trainer resumes it with torch's AdamW, without minimoment."""
    require("torch", extra="torch")
    with stdout_to_stderr(), progress_bar() as report:
        from minimoment.tools.convert.folder import convert_checkpoint

        dropped_remainders = convert_checkpoint(
            checkpoint.expanduser(), output.expanduser(), to=to, report=report
        )
    say(f"Wrote {output}. Resume from it with --optim {to} and no --optim_args.")
    if dropped_remainders:
        say(
            "warning: the weights are 16-bit, and torch's AdamW keeps nothing below their last "
            "place. Load the model in fp32, or small updates will be lost.",
            style="yellow",
            stderr=True,
        )
