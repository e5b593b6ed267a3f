"""`minimoment plan`: will a run fit, and where does its memory go?"""

from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text

from minimoment.cli._output import (
    console,
    format_bytes,
    print_json,
    print_table,
    say,
    stdout_to_stderr,
)
from minimoment.cli._plans import label, plan_json, print_remarks
from minimoment.cli._setup import CONTEXT_SETTINGS, Words, read_words
from minimoment.core.extras import require

if TYPE_CHECKING:
    from minimoment.planner.changes import Change
    from minimoment.planner.job import TrainingJob
    from minimoment.planner.planner import MemoryPlan

__all__ = ["CONTEXT_SETTINGS", "command"]

_BAR = 32
#: With less of a GPU to spare, its context and fragmentation may decide.
_TIGHT = 0.1
#: Below this part of the peak, the choice of an optimizer hardly matters.
_SLIGHT = 0.05


def command(
    words: Words = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, in bytes.")] = False,
) -> None:
    """Show where a training run's memory goes and whether it fits, with no GPU and no weights."""
    setup = read_words(words)
    require("torch", "transformers", extra="hf")
    with stdout_to_stderr():
        from minimoment.planner.changes import (
            combine_changes,
            full_training,
            rank_changes,
            step_in_backward,
        )
        from minimoment.planner.job import job_of
        from minimoment.planner.planner import make_plan

        plan = make_plan(job_of(setup))
        changes = rank_changes(setup, plan) if plan.fits is False else []
        together = combine_changes(setup, plan, changes) if plan.fits is False else None
        last_resort = step_in_backward(setup, plan) if plan.fits is False else None
        full = full_training(setup, plan)
    if last_resort:
        changes = sorted([*changes, last_resort], key=lambda change: -change.saves)

    report = plan_json(setup, plan) | {
        "changes": [_change_json(change) for change in changes],
        "combined_change": together and _change_json(together),
        "full_training": [_change_json(change) for change in full],
    }
    if as_json:
        print_json(report)
        return
    _print_heading(plan)
    _print_lines(plan)
    _print_verdict(plan)
    if plan.fits is False:
        _print_changes(changes, together)
    if last_resort:
        _print_last_resort(last_resort)
    _print_optimizers(plan, full)
    say()
    print_remarks(report)


def _change_json(change: "Change") -> dict[str, Any]:
    plan = change.plan
    figures = {"saves": change.saves, "peak": plan.peak, "fits": plan.fits}
    return {"flags": change.flags, **figures, "notes": list(plan.notes)}


def _engine(job: "TrainingJob") -> str:
    name = {
        "single": "",
        "ddp": ", DDP",
        "deepspeed": f", ZeRO-{job.zero_stage}",
        "fsdp": f", FSDP{job.fsdp_version}",
        "paddle_sharding": f", sharding stage {job.zero_stage}",
    }[job.engine]
    device = "GPU" if job.device == "gpu" else "CPU rank"
    return f"{job.gpus} {device}{'s' * (job.gpus > 1)}{name}"


def _print_heading(plan: "MemoryPlan") -> None:
    job = plan.job
    dtype = job.dtype if job.lora_rank else job.trained_dtype
    base = f"{job.quantization_bit}-bit" if job.quantization_bit else dtype
    method = f"LoRA of rank {job.lora_rank} ({plan.trainable_parameters:,} train)"
    say(f"{job.model}: {plan.architecture}, {plan.parameters:,} parameters", style="bold")
    say(
        f"{method if job.lora_rank else 'Full training'}, {base} weights, {job.optim}, "
        f"{job.batch_size} x {job.seq_len} tokens, {job.attn_implementation} attention, "
        f"{'' if job.gradient_checkpointing else 'no '}checkpointing, {_engine(job)}\n"
    )


def _print_lines(plan: "MemoryPlan") -> None:
    solid, faint = "█░" if console().encoding.startswith("utf") else "#."

    def bar(at_peak: int, largest: int) -> Text:
        now, most = (round(_BAR * size / plan.peak) for size in (at_peak, largest))
        return Text(solid * now + faint * (most - now), style="cyan")

    sizes = [(label(line), plan.at_peak[line], size) for line, size in plan.lines.items()]
    rows: list[list[str | Text]] = [
        [name, format_bytes(most), format_bytes(now), f"{now / plan.peak:.0%}", bar(now, most)]
        for name, now, most in sizes
    ]
    rows.append([Text("peak", "bold"), "", Text(format_bytes(plan.peak), "bold"), "", ""])
    print_table(["One device", "Largest", "At the peak", "", ""], rows, align="<>>>")
    phases = ", ".join(f"{phase} {format_bytes(size)}" for phase, size in plan.phases.items())
    say(f"\nThe peak is in the {plan.phase} phase ({phases}).")
    say(f"Between steps: {format_bytes(plan.between_steps)}.")
    if plan.host_peak:
        lines = ", ".join(f"{label(k)} {format_bytes(v)}" for k, v in plan.host.items() if v)
        say(
            f"Host memory: {format_bytes(plan.host_peak)} for each GPU ({lines}), "
            f"{format_bytes(plan.host_peak * plan.job.gpus)} in all."
        )


def _print_verdict(plan: "MemoryPlan") -> None:
    if (memory := plan.job.gpu_memory) is None:
        return
    room, gap = format_bytes(memory), format_bytes(abs(memory - plan.peak))
    if not plan.fits:
        say(f"\nIt does not fit in {room}: {gap} too much.", style="bold red")
    elif plan.peak > (1 - _TIGHT) * memory:
        say(
            f"\nIt fits in {room}, but with only {gap} for the CUDA context and fragmentation, "
            "which are not counted.",
            style="bold yellow",
        )
    else:
        say(f"\nIt fits in {room}, with {gap} to spare.", style="bold green")


def _fits(plan: "MemoryPlan") -> str:
    return {True: "fits", False: "no", None: ""}[plan.fits]


def _print_changes(changes: "list[Change]", together: "Change | None") -> None:
    rows = [
        [format_bytes(c.saves), format_bytes(c.plan.peak), _fits(c.plan), c.flags, c.cost]
        for c in changes
    ]
    say()
    print_table(["Saves", "Peak", "Fits", "Change", "Cost"], rows, align=">>")
    if together:
        say(f"\nTogether these fit, at {format_bytes(together.plan.peak)}: {together.flags}")
    elif not any(change.plan.fits for change in changes):
        say("\nNot even all of these together fit. It needs larger GPUs or a smaller model.")


def _print_last_resort(change: "Change") -> None:
    from minimoment.planner.small_steps import differences

    say(
        "\nNothing milder trains all the weights with nothing on the host. This does, at "
        f"{format_bytes(change.plan.peak)}:\n  {change.flags}\n"
        f"The training differs: {'; '.join(differences(change.plan.job))}. See docs/one-card.md."
    )


def _print_optimizers(plan: "MemoryPlan", full: "list[Change]") -> None:
    if plan.job.lora_rank and plan.optimizer_share < _SLIGHT:
        say(
            f"\nUnder LoRA the optimizer is {plan.optimizer_share:.1%} of the peak, so no "
            "optimizer can help much."
        )
    rows = [
        [
            f"{other.job.optim} {other.job.optim_args}".strip(),
            format_bytes(other.lines["optimizer_state"] + other.lines["master_weights"]),
            format_bytes(other.peak),
            _fits(other),
        ]
        for other in (change.plan for change in full)
        if other.lines["optimizer_state"]
    ]
    if rows:
        say()
        fits = "" if plan.fits is None else "Fits"
        print_table(["Full training with", "State and master", "Peak", fits], rows, align="<>>")
