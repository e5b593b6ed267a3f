"""`minimoment demo`."""

from typing import TYPE_CHECKING

from minimoment.cli._benchmark import milliseconds
from minimoment.cli._output import format_bytes, print_table, progress_bar, say, stdout_to_stderr
from minimoment.core.extras import require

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
    for each in demo.CONTENDERS[1:]:
        flags = " ".join(("--dtype", "bfloat16", *each.flags))
        flags = flags.replace(" --optim_args", " \\\n      --optim_args")
        say(f"  # {each.label}\n  minimoment run {flags} train.py")


def _print_measured(results: "list[TrainingResult]") -> None:
    from minimoment.tools.demo import BATCH_SIZE, CONTENDERS, LENGTH, STEPS

    first = results[0]
    job = f"{STEPS} steps of {BATCH_SIZE * LENGTH} tokens, fp32 weights"
    say(f"Measured here: a Llama of {first.parameters / 1e6:.1f}M parameters, {job}", style="bold")
    rows = [
        [
            each.label,
            f"{result.curve[0][1]:.2f} -> {result.curve[-1][1]:.2f}",
            *_size_and_share(result.peak_bytes or 0, first.peak_bytes or 1),
            milliseconds(result.step_seconds),
        ]
        for each, result in zip(CONTENDERS, results, strict=True)
    ]
    print_table(["", "held-out loss", "peak memory", "", "clip and step"], rows, align="<>>>>")
    say(
        "In backward, it keeps no gradients and no momentum, and has no separate step.", style="dim"
    )


def _print_planned(plans: "list[MemoryPlan]") -> None:
    from minimoment.tools.demo import CARD_GIB, CONTENDERS, LARGE_LENGTH

    job = f"{LARGE_LENGTH:,} tokens, with checkpointing"
    say(f"\nPlanned: all of Llama-3-8B on one GPU, {job}", style="bold")
    rows = [
        [each.label, *_size_and_share(plan.peak, plans[0].peak), "yes" if plan.fits else "no"]
        for each, plan in zip(CONTENDERS, plans, strict=True)
    ]
    print_table(["", "peak memory", "", f"fits {CARD_GIB} GiB"], rows, align="<>>>")
    say("AdamW is in mixed precision. Ours keep small updates on bf16 weights.", style="dim")


def _size_and_share(size: int, whole: int) -> list[str]:
    return [format_bytes(size), f"{size / whole:.0%}"]
