"""`minimoment plan`: will a run fit, and where does its memory go?"""

from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text

from minimoment.cli._advice import edits_of, print_last_resort, print_mildest, print_verdict
from minimoment.cli._output import (
    WIDTH,
    console,
    fill,
    format_bytes,
    print_json,
    print_table,
    say,
    say_wrapped,
    stdout_to_stderr,
    units_of,
)
from minimoment.cli._plans import label, plan_json, print_remarks
from minimoment.cli._setup import CONTEXT_SETTINGS, Words, read_words
from minimoment.core.extras import require

if TYPE_CHECKING:
    from minimoment.tools.plan.changes import Change, Changes
    from minimoment.tools.plan.job import TrainingJob
    from minimoment.tools.plan.planner import MemoryPlan
    from minimoment.tools.runconfig import Setup

__all__ = ["CONTEXT_SETTINGS", "command"]

_BAR = 20
#: Below this part of the peak, the choice of an optimizer hardly matters.
_SLIGHT = 0.05


def command(
    words: Words = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, in bytes.")] = False,
) -> None:
    """Say whether a training run fits and what would make it, with no GPU and no weights."""
    setup = read_words(words)
    require("torch", "transformers", extra="hf")
    with stdout_to_stderr():
        from minimoment.tools.doctor import blocking_errors
        from minimoment.tools.plan.changes import Changes
        from minimoment.tools.plan.job import job_of
        from minimoment.tools.plan.planner import make_plan

        plan = make_plan(job_of(setup))
        report = plan_json(setup, plan) | {"doctor_errors": blocking_errors(setup)}
        # The edits of a change bring along the values that a DeepSpeed JSON repeats.
        allowed = {*report["doctor_errors"], "json-disagrees-with-arguments", "two-precisions"}
        search = Changes(setup, plan, lambda changed: allowed.issuperset(blocking_errors(changed)))
        if as_json:
            report |= _changes_json(setup, search)
    if as_json:
        print_json(report)
    else:
        _print_answer(setup, plan, search, report)


def _print_answer(
    setup: "Setup", plan: "MemoryPlan", search: "Changes", report: dict[str, Any]
) -> None:
    """Each part as soon as it is known, since the changes take much longer than the plan."""
    print_verdict(plan)
    _print_errors(report["doctor_errors"])
    with stdout_to_stderr():
        mildest, small_steps = search.mildest, search.small_steps
    if search.wanted:
        print_mildest(setup, mildest)
    if small_steps and not (mildest and mildest.flags == small_steps.flags):
        print_last_resort(setup, small_steps)
    _print_heading(plan)
    _print_lines(plan)
    _print_room(plan)
    with stdout_to_stderr():
        changes, full = search.ranked(), search.full_training()
    _print_changes(changes)
    _print_optimizers(plan, full)
    print_remarks(report, said=plan.fits is None)


def _changes_json(setup: "Setup", search: "Changes") -> dict[str, Any]:
    mildest = search.mildest
    listed = sorted(filter(None, [*search.ranked(), search.small_steps]), key=lambda c: -c.saves)
    combined = mildest if mildest and mildest.flags not in [c.flags for c in listed] else None
    return {
        "mildest_change": mildest and _change_json(setup, mildest),
        "changes": [_change_json(setup, change) for change in listed],
        "combined_change": combined and _change_json(setup, combined),
        "full_training": [_change_json(setup, change) for change in search.full_training()],
    }


def _print_errors(rules: list[str]) -> None:
    if rules:
        say_wrapped(f"Run minimoment doctor too. It finds errors: {', '.join(rules)}.", "bold red")


def _change_json(setup: "Setup", change: "Change") -> dict[str, Any]:
    plan = change.plan
    return {
        "flags": change.flags,
        "edits": [edit._asdict() for edit in edits_of(setup, change)],
        "cost": change.cost,
        "saves": change.saves,
        "peak": plan.peak,
        "needed": plan.needed,
        "fits": plan.fits,
        "notes": list(plan.notes),
    }


def _engine(job: "TrainingJob") -> list[str]:
    device = ("GPU" if job.device == "gpu" else "CPU rank") + "s" * (job.gpus > 1)
    names = {
        "ddp": "DDP",
        "deepspeed": f"ZeRO-{job.zero_stage}",
        "fsdp": f"FSDP{job.fsdp_version}",
        "paddle_sharding": f"sharding stage {job.zero_stage}",
    }
    return [
        f"{job.gpus} x {job.card.name}" if job.card else f"{job.gpus} {device}",
        names.get(job.engine, ""),
        "layers split over them" * (job.device_map and job.gpus > 1),
        f"tensors split in {job.tensor_parallel}" * (job.tensor_parallel > 1),
        f"sequences split in {job.context_parallel}" * (job.context_parallel > 1),
    ]


def _print_heading(plan: "MemoryPlan") -> None:
    from minimoment.tools.runconfig.settings import ON_PAIRS

    job = plan.job
    dtype = job.dtype if job.lora_rank else job.trained_dtype
    method = f"LoRA of rank {job.lora_rank}" if job.lora_rank else "Full training"
    if plan.trainable_parameters != plan.parameters:
        method += f" ({plan.trainable_parameters:,} train)"
    objective = "a reward model" if job.objective == "reward" else job.objective.upper()
    pairs = " x 2" * (job.objective in ON_PAIRS)
    tokens = f"({job.seq_len} + {job.completion_len})" if job.completion_len else job.seq_len
    parts = [
        method + f" for {objective}" * (job.objective != "sft"),
        f"{f'{job.quantization_bit}-bit' if job.quantization_bit else dtype} weights",
        job.optim,
        f"{job.batch_size}{pairs} x {tokens} tokens",
        f"{job.attn_implementation} attention",
        f"{'' if job.gradient_checkpointing else 'no '}checkpointing",
        *_engine(job),
    ]
    *first, last = filter(None, parts)
    say()
    say_wrapped(f"{job.model}: {plan.architecture}, {plan.parameters:,} parameters", "bold")
    say("\n".join(fill([*(f"{part}," for part in first), last])))
    say()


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
    print_table(["One device", "Largest", "At the peak", "", ""], rows, align="<>>>", width=WIDTH)
    phases = ", ".join(f"{phase} {format_bytes(size)}" for phase, size in plan.phases.items())
    say()
    say_wrapped(f"The peak is in the {plan.phase} phase ({phases}).")
    say(f"Between steps: {format_bytes(plan.between_steps)}.")
    if plan.host_peak:
        lines = ", ".join(f"{label(k)} {format_bytes(v)}" for k, v in plan.host.items() if v)
        say_wrapped(
            f"Host memory: {format_bytes(plan.host_peak)} for each GPU ({lines}), "
            f"{format_bytes(plan.host_peak * plan.job.gpus)} in all."
        )


def _print_room(plan: "MemoryPlan") -> None:
    rows: list[list[str | Text]] = [
        [label(name), format_bytes(allowance.size), allowance.source]
        for name, allowance in plan.room.items()
    ]
    if rows:
        rows.append([Text("with the peak", "bold"), Text(format_bytes(plan.needed), "bold"), ""])
        say()
        print_table(["Beside the tensors", "Room", "Source"], rows, align="<>", width=WIDTH)


def _fits(plan: "MemoryPlan") -> str:
    return {True: "yes", False: "no", None: "?"}[plan.fits]


def _print_changes(changes: "list[Change]") -> None:
    rows = []
    for change in sorted(changes, key=lambda change: change.plan.needed):
        units = units_of(change.flags) + [f"({change.cost})"] * bool(change.cost)
        flags = "\n".join(fill(units, reserved=20))
        rows.append([format_bytes(change.plan.needed), _fits(change.plan), flags])
    if rows:
        say()
        print_table(["Needs", "Fit", "One change alone, as flags for plan"], rows, align=">")


def _print_optimizers(plan: "MemoryPlan", full: "list[Change]") -> None:
    if plan.job.lora_rank and plan.optimizer_share < _SLIGHT:
        say()
        say_wrapped(
            f"Under LoRA the optimizer is {plan.optimizer_share:.1%} of the peak, so no optimizer "
            "can help much."
        )
    rows = [
        [
            f"{other.job.optim} {other.job.optim_args}".strip(),
            format_bytes(other.lines["optimizer_state"] + other.lines["master_weights"]),
            format_bytes(other.needed),
            _fits(other) if plan.job.gpu_memory else "",
        ]
        for other in (change.plan for change in full)
        if other.lines["optimizer_state"]
    ]
    if rows:
        say()
        headings = ["Full training with", "State, master", "Needs", "Fit" * bool(rows[0][-1])]
        print_table(headings, rows, align="<>>", width=WIDTH)
