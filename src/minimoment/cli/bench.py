"""`minimoment bench`: time the optimizer step. The work is in `tools/bench/bench.py`."""

from typing import Annotated, Any

import typer

from minimoment.cli import _benchmark as shared
from minimoment.cli import _output
from minimoment.core.extras import require


def command(
    context: typer.Context,
    optim: shared.Optim = None,
    optim_args: shared.OptimArgs = None,
    peers: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="adam-mini, optimi, torchao, bitsandbytes, flashoptim, deepspeed, or none; "
            "repeat it or use commas.",
            show_default="all that are installed",
        ),
    ] = None,
    shapes: Annotated[
        str, typer.Option(help="llama, in_out (the same, stored as GPT-2 stores them) or lora.")
    ] = "llama",
    size: Annotated[
        str | None,
        typer.Option(
            help="Parameters, such as 500M.",
            show_default="50M, or up to 1B on a GPU; 448 tensors for lora",
        ),
    ] = None,
    dtype: Annotated[str, typer.Option(help="Weights and gradients: fp32, bf16 or fp16.")] = "fp32",
    max_grad_norm: Annotated[
        float | None,
        typer.Option(
            "--max_grad_norm",
            help="Clip to this norm: ours inside the step, others with clip_grad_norm_.",
        ),
    ] = None,
    rounds: Annotated[int, typer.Option(help="Timed steps of each optimizer.")] = 15,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    as_json: shared.Json = False,
) -> None:
    """Time the optimizer step beside torch's fused AdamW and the others that are installed."""
    require("torch", extra="torch")
    with _output.stdout_to_stderr(), _output.progress_bar() as report:
        from minimoment.tools.bench.bench import bench

        timings = bench(**shared.tool_arguments(context), report=report)
    if as_json:
        _output.print_json(timings)
    else:
        _print_results(timings)


def _print_results(timings: dict[str, Any]) -> None:
    settings, results, probe = timings["settings"], timings["results"], timings["bandwidth"]
    max_grad_norm = settings["max_grad_norm"]
    clipped = f", clipped at {max_grad_norm:g}" if max_grad_norm else ""
    _output.say(
        f"{settings['parameters']:,} {settings['dtype']} parameters in {settings['tensors']} "
        f"{settings['shapes']} tensors{clipped}{shared.options_suffix(results)}",
        style="bold",
    )
    _output.say(f"{shared.machine_line(timings['machine'])}\n")
    headings = ["optimizer", "step time", "speed", "state", "moved", "bandwidth", "back end"]
    rows = (
        [
            result["optimizer"],
            shared.format_milliseconds(result["step_seconds"]),
            f"{result['speedup']:.2f}x",
            f"{result['state_bytes'] / settings['parameters']:.1f} B",
            f"{result['moved_bytes'] / settings['parameters']:.1f} B",
            f"{result['bandwidth_share']:.0%}",
            result["backend"],
        ]
        for result in results
    )
    _output.print_table(headings, rows, align="<>>>>>")
    _output.say(
        f"\nMedians of {settings['rounds']} interleaved rounds. Bytes are for each parameter.\n"
        f"Bandwidth is a share of {probe['bytes_per_second'] / 1e9:.1f} GB/s "
        f"({probe['operation']}, in the same rounds).",
        style="dim",
    )
    for skipped in timings["skipped"]:
        _output.say(f"{skipped['optimizer']}: {skipped['reason']}")
