"""`minimoment compare`: train with each optimizer. The work is in `tools/bench/compare.py`."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from minimoment.cli import _benchmark as shared
from minimoment.cli import _output
from minimoment.core.extras import require
from minimoment.core.sizes import format_bytes


def command(
    context: typer.Context,
    model: Annotated[
        str | None,
        typer.Option(
            help="A hub name or a folder. With weights it is fine-tuned; with only a config, "
            "pre-trained.",
            show_default="a small Llama",
        ),
    ] = None,
    data: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="Text, or JSON or JSON Lines with text, instructions or chat messages.",
            show_default="Python's reference",
        ),
    ] = None,
    optim: shared.Optim = None,
    optim_args: shared.OptimArgs = None,
    lora_rank: Annotated[
        int | None,
        typer.Option("--lora_rank", help="Train LoRA adapters of this rank on the linear layers."),
    ] = None,
    learning_rate: Annotated[
        float | None,
        typer.Option("--learning_rate", help="The peak rate.", show_default="suits the job"),
    ] = None,
    steps: Annotated[
        int | None, typer.Option(help="For each optimizer.", show_default="300; 30 with --model")
    ] = None,
    batch_size: Annotated[
        int | None,
        typer.Option("--batch_size", help="Sequences per pass.", show_default="16; 2 with --model"),
    ] = None,
    sequence_length: Annotated[
        int | None,
        typer.Option("--sequence_length", help="In tokens.", show_default="64"),
    ] = None,
    gradient_accumulation_steps: Annotated[
        int, typer.Option("--gradient_accumulation_steps", help="Backward passes per step.")
    ] = 1,
    seed: Annotated[
        int, typer.Option(min=0, max=2**32 - 1, help="For new weights, batch order and rounding.")
    ] = 0,
    dtype: Annotated[str, typer.Option(help="The weights: fp32 or bf16.")] = "fp32",
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw the loss curves to a .png, .svg or .pdf file."),
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Train one model with torch's AdamW and with ours: loss, memory and step time."""
    packages = ["torch", "transformers"]
    if lora_rank:
        packages.append("peft")
    if plot:
        packages.append("matplotlib")
    require(*packages, extra="hf")
    if plot:
        from minimoment.tools.bench.plot import check_plot_path, plot_curves

        check_plot_path(plot)
    with _output.stdout_to_stderr(), _output.progress_bar() as report:
        report("preparing", 0, 1)
        from minimoment.tools.bench.compare import compare

        comparison = compare(**shared.tool_arguments(context), report=report)
    if as_json:
        _output.print_json(comparison)
    else:
        _print_results(comparison)
    if plot:
        plot_curves(comparison, plot)
        _output.say(f"The loss curves are in {plot}", stderr=True)


def _print_results(comparison: dict[str, Any]) -> None:
    results = comparison["results"]
    _print_settings(comparison["settings"], options=shared.options_suffix(results))
    _output.say(f"{shared.machine_line(comparison['machine'])}\n")
    _output.print_table(
        ["optimizer", "held-out loss", "state", "peak memory", "step time", "back end"],
        (
            [
                result["optimizer"],
                f"{result['initial_loss']:.3f} -> {result['final_loss']:.3f}",
                format_bytes(result["state_bytes"]),
                format_bytes(result["peak_bytes"]) if result["peak_bytes"] else "-",
                shared.format_milliseconds(result["step_seconds"]),
                result["backend"],
            ]
            for result in results
        ),
        align="<>>>>",
    )
    _output.say("\nStep time is the median time to clip and update.", style="dim")
    not_improved = [
        result["optimizer"]
        for result in results
        if not math.isfinite(result["final_loss"]) or result["final_loss"] > result["initial_loss"]
    ]
    if not_improved:
        advice = "Try a lower --learning_rate, more --steps or more data."
        _output.say(
            f"The held-out loss rose with {', '.join(not_improved)}. {advice}", style="yellow"
        )


def _print_settings(settings: dict[str, Any], options: str) -> None:
    verb = "Fine-tuned" if settings["pretrained"] else "Pre-trained"
    model = settings["model"] or "a small Llama"
    data = settings["data"] or "Python's reference"
    lora = f" (LoRA, rank {settings['lora_rank']})" if settings["lora_rank"] else ""
    _output.say(
        f"{verb} {model} on {data}: {settings['trained_parameters']:,} parameters{lora}",
        style="bold",
    )
    batch = f"{settings['batch_size']} x {settings['sequence_length']}"
    if settings["gradient_accumulation_steps"] > 1:
        batch = f"{settings['gradient_accumulation_steps']} x {batch}"
    _output.say(
        f"{settings['steps']} steps of {batch} tokens, "
        f"learning rate {settings['learning_rate']:g}, {settings['dtype']} weights{options}"
    )
