"""`minimoment demo`: print the tables that `tools/demo.py` measures and plans."""

from typing import TYPE_CHECKING

from minimoment.cli._output import print_table, progress_bar, say, say_wrapped, stdout_to_stderr
from minimoment.core.extras import require
from minimoment.core.sizes import format_bytes

if TYPE_CHECKING:
    from minimoment.tools.demo import SmallRun
    from minimoment.tools.plan.planner import MemoryPlan


def command() -> None:
    """See in a minute what minimoment saves, offline and on a CPU."""
    require("torch", "transformers", extra="hf")
    with stdout_to_stderr(), progress_bar() as report:
        report("preparing", 0, 1)
        from minimoment.tools import demo

        runs = demo.train_small(report)
    _print_measured(runs)
    with stdout_to_stderr():
        plans = demo.plan_large()
    _print_planned(plans)
    say("\nIn your own Trainer script, with no edit:", style="bold")
    say("  minimoment run --fit train.py")
    say("  minimoment run --dry-run --gpu RTX4090 --fit train.py   # without the card")
    say(f"\n  # {demo.LEAST}\n  minimoment run --dtype bfloat16 --optim adamw_factored \\")
    say(f"    --optim_args offload=true,{demo.LEAST_OPTIONS} \\\n    train.py")


def _print_measured(runs: "dict[str, SmallRun]") -> None:
    from minimoment.tools.demo import AS_IT_IS, BATCH_SIZE, LENGTH, STEPS

    baseline = runs[AS_IT_IS].result
    job = f"{STEPS} steps of {BATCH_SIZE * LENGTH:,} tokens, fp32 weights"
    say(f"Measured here: a Llama of {baseline.parameters / 1e6:.1f}M, {job}", style="bold")
    rows = [
        [
            label,
            format_bytes(result.peak_bytes or 0),
            f"{(result.peak_bytes or 0) / (baseline.peak_bytes or 1):.0%}",
            f"{result.initial_loss:.4f} -> {result.final_loss:.4f}",
            "" if label == AS_IT_IS else f"{difference:.2g}",
        ]
        for label, (result, difference) in runs.items()
    ]
    print_table(["", "peak memory", "", "held-out loss", "weights differ"], rows, align="<>>>>")
    say_wrapped(
        "The second row has what --fit turns on when memory is short. It is still AdamW, and its "
        "weights differ only by rounding, here as a share of how far they moved. The smallest "
        "state is another optimizer: AdamFactored without momentum.",
        "dim",
    )


def _print_planned(plans: "dict[str, list[MemoryPlan]]") -> None:
    from minimoment.tools.demo import LARGE_ACCUMULATION, LARGE_LENGTH, LARGE_MODELS

    job = f"{LARGE_ACCUMULATION} x {LARGE_LENGTH:,} tokens, bf16, checkpointing"
    say(f"\nPlanned: a full fine-tune on one GPU, {job}", style="bold")
    header = ["GiB", *(cell for name in LARGE_MODELS for cell in (f"{name}: GPU", "host"))]
    rows = [
        [label, *(_gib(size) for plan in row for size in (plan.needed, plan.host_needed))]
        for label, row in plans.items()
    ]
    print_table(header, rows, align="<" + ">" * (len(header) - 1))


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f}" if size else ""
