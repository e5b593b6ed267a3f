"""`minimoment blocks`: show which elements of a model's parameters would share a second moment."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from minimoment.cli._output import print_json, print_table, say, stdout_to_stderr
from minimoment.core.algorithms import OPTIM_NAMES, OPTIMIZERS
from minimoment.core.dtypes import WEIGHT_DTYPES
from minimoment.core.errors import check_choice, some_of
from minimoment.core.extras import require
from minimoment.core.sizes import format_bytes
from minimoment.step.recipes import Recipe, parse_recipe

if TYPE_CHECKING:
    from minimoment.torch.roles.preview import StatePreview

_SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def command(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hub name, a folder or a config.json.")
    ],
    optim: Annotated[str, typer.Option(help=f"One of {', '.join(OPTIM_NAMES)}.")] = "adamw_mini",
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
        from minimoment.torch.roles.preview import preview_state

        config = load_config(model)
        dtype = _SHORT_DTYPES.get(dtype, dtype) if dtype else weight_dtype(config)
        meta_model = build_on_meta(config)
        result = preview_state(meta_model, recipe, dtype)

    if as_json:
        print_json(
            {
                "model": model,
                "architecture": type(meta_model).__name__,
                "optimizer": recipe.class_name,
                "dtype": dtype,
                "moments": result.form.moments,
                "momentum": result.form.has_momentum,
                "master_bits": result.form.master_bits,
                "parameters": result.parameters,
                "blocks": result.blocks,
                "state_bytes": result.rows.state_bytes,
                "adamw_state_bytes": result.adamw_state_bytes,
                "headless": result.headless,
                "tensors": [asdict(row) for row in result.rows],
            }
        )
    else:
        _print_report(type(meta_model).__name__, recipe, result)
    if result.headless:
        say(
            f"warning: no attention heads were found in {some_of(result.headless)}. AdamMini "
            "keeps one v for each output neuron there.",
            style="yellow",
            stderr=True,
        )


def _print_report(architecture: str, recipe: Recipe, result: "StatePreview") -> None:
    say(f"{architecture}: {result.parameters:,} {result.form.weight} parameters", style="bold")
    say()
    _print_parameters(recipe, result)
    say()
    _print_totals(recipe, result)


def _print_parameters(recipe: Recipe, result: "StatePreview") -> None:
    from minimoment.torch.roles.preview import merge_repeated_rows

    is_muon = OPTIMIZERS[recipe.algorithm].muon
    rows = []
    for row, copies in merge_repeated_rows(result.rows):
        shape = " x ".join(str(size) for size in row.shape) or "scalar"
        rule = row.update if is_muon else row.rule
        state = format_bytes(row.state_bytes)
        rows.append((row.name, str(copies), shape, row.role, rule, f"{row.blocks:,}", state))
    rule_heading = "update" if is_muon else "one v for each"
    headings = ["parameter", "copies", "shape", "role", rule_heading, "blocks", "state"]
    print_table(headings, rows, align="<><<<>>")
    say("Blocks and state are for one copy.", style="dim")


def _print_totals(recipe: Recipe, result: "StatePreview") -> None:
    form = result.form
    moments = f"{form.moments} moments" if form.has_momentum else "no momentum"
    our_label = f"{recipe.class_name}, {moments}"
    adamw_label = "torch.optim.AdamW"
    if form.weight != "float32":
        our_label += f", master_bits={form.master_bits}"
        adamw_label += " with fp32 master weights"

    def total_row(label: str, *, second_moments: int, state_bytes: int) -> list[str]:
        return [
            label,
            f"{second_moments:,}",
            format_bytes(state_bytes),
            f"{state_bytes / result.parameters:.2f}",
            f"{state_bytes / result.adamw_state_bytes:.0%}",
        ]

    rows = [
        total_row(our_label, second_moments=result.blocks, state_bytes=result.rows.state_bytes),
        total_row(
            adamw_label, second_moments=result.parameters, state_bytes=result.adamw_state_bytes
        ),
    ]
    headings = ["optimizer", "second moments", "state", "bytes a parameter", "of AdamW"]
    print_table(headings, rows, align="<>>>>")
