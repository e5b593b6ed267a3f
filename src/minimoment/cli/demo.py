"""`minimoment demo`: print the tables that `tools/demo.py` measures and plans."""

from typing import TYPE_CHECKING

from minimoment.cli._benchmark import format_milliseconds
from minimoment.cli._output import print_table, progress_bar, say, stdout_to_stderr
from minimoment.core.extras import require
from minimoment.core.sizes import format_bytes

if TYPE_CHECKING:
    from minimoment.tools.bench.training import TrainingResult
    from minimoment.tools.plan.planner import MemoryPlan


def command() -> None:
    """See in a minute what minimoment saves, offline and on a CPU."""
    require("torch", "transformers", extra="hf")
    with stdout_to_stderr(), progress_bar() as report:
        report("preparing", 0, 1)
        from minimoment.tools import demo

        results = demo.train_small(report)
    _print_measured(results)
    with stdout_to_stderr():
        plans = demo.plan_large()
    _print_planned(plans)
    say("\nIn your own Trainer script, with no edit:", style="bold")
    for optimizer in demo.DEMO_OPTIMIZERS[1:]:  # The first is torch's AdamW.
        flags = " ".join(("--dtype", "bfloat16", *optimizer.flags))
        flags = flags.replace(" --optim_args", " \\\n      --optim_args")
        say(f"  # {optimizer.label}\n  minimoment run {flags} train.py")


def _print_measured(results: "list[TrainingResult]") -> None:
    from minimoment.tools.demo import BATCH_SIZE, DEMO_OPTIMIZERS, LENGTH, STEPS

    baseline = results[0]
    job = f"{STEPS} steps of {BATCH_SIZE * LENGTH} tokens, fp32 weights"
    millions = baseline.parameters / 1e6
    say(f"Measured here: a Llama of {millions:.1f}M parameters, {job}", style="bold")
    rows = [
        [
            optimizer.label,
            f"{result.initial_loss:.2f} -> {result.final_loss:.2f}",
            *_size_and_share(result.peak_bytes or 0, baseline.peak_bytes or 1),
            format_milliseconds(result.step_seconds),
        ]
        for optimizer, result in zip(DEMO_OPTIMIZERS, results, strict=True)
    ]
    print_table(["", "held-out loss", "peak memory", "", "clip and step"], rows, align="<>>>>")
    say(
        "In backward, it keeps no gradients and no momentum, and has no separate step.", style="dim"
    )


def _print_planned(plans: "list[MemoryPlan]") -> None:
    from minimoment.tools.demo import CARD_GIB, DEMO_OPTIMIZERS, LARGE_LENGTH

    job = f"{LARGE_LENGTH:,} tokens, with checkpointing"
    say(f"\nPlanned: all of Llama-3-8B on one GPU, {job}", style="bold")
    rows = [
        [optimizer.label, *_size_and_share(plan.peak, plans[0].peak), "yes" if plan.fits else "no"]
        for optimizer, plan in zip(DEMO_OPTIMIZERS, plans, strict=True)
    ]
    print_table(["", "peak memory", "", f"fits {CARD_GIB} GiB"], rows, align="<>>>")
    say("AdamW is in mixed precision. Ours keep small updates on bf16 weights.", style="dim")


def _size_and_share(size: int, baseline_size: int) -> list[str]:
    return [format_bytes(size), f"{size / baseline_size:.0%}"]
