"""`minimoment blocks`: which elements of a model would share a second moment."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from minimoment.cli._output import format_bytes, print_json, print_table, say, stdout_to_stderr
from minimoment.core.algorithms import NAMES, OPTIMIZERS
from minimoment.core.dtypes import WEIGHT_DTYPES
from minimoment.core.errors import check_choice, some_of
from minimoment.core.extras import require
from minimoment.step.recipes import Recipe, parse_recipe

if TYPE_CHECKING:
    from minimoment.torch.roles.partition import Partition

_SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def command(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hub name, a folder or a config.json.")
    ],
    optim: Annotated[str, typer.Option(help=f"One of {', '.join(NAMES)}.")] = "adamw_mini",
    optim_args: Annotated[
        str | None, typer.Option("--optim_args", help="Such as moments=fp8,master_bits=24.")
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(help="The weights' dtype: fp32, bf16 or fp16.", show_default="the config's"),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON, with a row for every tensor.")
    ] = False,
) -> None:
    """Show each parameter's role, blocks and optimizer state, from a model's config alone."""
    recipe = parse_recipe(optim, optim_args)
    if dtype is not None:
        check_choice("dtype", dtype, [*_SHORT_DTYPES, *WEIGHT_DTYPES])
    require("torch", "transformers", extra="hf")
    with stdout_to_stderr():
        from minimoment.tools.hf.models import build_on_meta, load_config, weight_dtype
        from minimoment.torch.roles.partition import partition

        config = load_config(model)
        dtype = _SHORT_DTYPES.get(dtype, dtype) if dtype else weight_dtype(config)
        built = build_on_meta(config)
        found = partition(built, recipe, dtype)

    if as_json:
        print_json(
            {
                "model": model,
                "architecture": type(built).__name__,
                "optimizer": recipe.class_name,
                "dtype": dtype,
                "moments": found.form.moments,
                "momentum": found.form.has_momentum,
                "master_bits": found.form.master_bits,
                "parameters": found.parameters,
                "blocks": found.blocks,
                "state_bytes": found.rows.state_bytes,
                "adamw_state_bytes": found.adamw_state_bytes,
                "headless": found.headless,
                "tensors": [asdict(row) for row in found.rows],
            }
        )
    else:
        _print_report(type(built).__name__, recipe, found)
    if found.headless:
        say(
            f"warning: no attention heads were found in {some_of(found.headless)}. AdamMini "
            "keeps one v for each output neuron there.",
            style="yellow",
            stderr=True,
        )


def _print_report(architecture: str, recipe: Recipe, found: "Partition") -> None:
    from minimoment.torch.roles.partition import fold

    form, parameters = found.form, found.parameters
    say(f"{architecture}: {parameters:,} {form.weight} parameters", style="bold")
    say()
    tensors, muon = [], OPTIMIZERS[recipe.algorithm].muon
    for row, copies in fold(found.rows):
        shape, state = " x ".join(map(str, row.shape)) or "scalar", format_bytes(row.state_bytes)
        rule = row.update if muon else row.rule
        tensors.append((row.name, str(copies), shape, row.role, rule, f"{row.blocks:,}", state))
    about = "update" if muon else "one v for each"
    headings = ["parameter", "copies", "shape", "role", about, "blocks", "state"]
    print_table(headings, tensors, align="<><<<>>")
    say("Blocks and state are for one copy.", style="dim")
    say()
    moments = f"{form.moments} moments" if form.has_momentum else "no momentum"
    ours = f"{recipe.class_name}, {moments}"
    theirs = "torch.optim.AdamW"
    if form.weight != "float32":
        ours += f", master_bits={form.master_bits}"
        theirs += " with fp32 master weights"

    def total(name: str, blocks: int, size: int) -> tuple[str, ...]:
        each, share = size / parameters, size / found.adamw_state_bytes
        return name, f"{blocks:,}", format_bytes(size), f"{each:.2f}", f"{share:.0%}"

    totals = [
        total(ours, found.blocks, found.rows.state_bytes),
        total(theirs, parameters, found.adamw_state_bytes),
    ]
    headings = ["optimizer", "second moments", "state", "bytes a parameter", "of AdamW"]
    print_table(headings, totals, align="<>>>>")
