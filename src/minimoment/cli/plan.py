"""`minimoment plan`: will a run fit, and where does its memory go?

The planner itself is in `tools/plan/`, which is imported late because it loads torch. Libraries
print while it works, so their output is sent to stderr. `run --dry-run` prints its plan here too.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text

from minimoment.cli._advice import (
    config_edits_for,
    has_thin_margin,
    print_layerwise,
    print_mildest,
    print_step_in_backward,
    print_verdict,
)
from minimoment.cli._output import (
    WIDTH,
    console,
    print_json,
    print_table,
    say,
    say_wrapped,
    stdout_to_stderr,
    unbreakable_parts,
    wrap_lines,
)
from minimoment.cli._plan_report import label, plan_json, print_plan_notes
from minimoment.cli._setup import CONTEXT_SETTINGS, SetupArguments, read_setup_arguments
from minimoment.core.errors import InputError
from minimoment.core.extras import require
from minimoment.core.sizes import format_bytes

if TYPE_CHECKING:
    from minimoment.tools.plan.changes import Change, ChangeSearch
    from minimoment.tools.plan.job import TrainingJob
    from minimoment.tools.plan.overhead import Overhead
    from minimoment.tools.plan.planner import MemoryPlan
    from minimoment.tools.runconfig import Setup

__all__ = ["CONTEXT_SETTINGS", "command"]

_BAR_WIDTH = 20
#: If the optimizer takes less than this fraction of the peak, the choice of one hardly matters.
_NEGLIGIBLE_SHARE = 0.05


def command(
    words: SetupArguments = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, in bytes.")] = False,
) -> None:
    """Say whether a training run fits and what would make it, with no GPU and no weights."""
    if words and words[0].lower().endswith((".py", ".ipynb")):
        raise InputError(
            f"{words[0]} is Python, which plan does not read. To plan what a script builds, run: "
            f"minimoment run --dry-run {words[0].rpartition('.')[0]}.py"
        )
    setup = read_setup_arguments(words)
    require("torch", "transformers", extra="hf")
    with stdout_to_stderr():
        from minimoment.tools.plan.job import build_job
        from minimoment.tools.plan.planner import make_plan

        # Read the model's config, trace one pass, and simulate a training step around it.
        plan = make_plan(build_job(setup))
    print_plan(setup, plan, build_job, as_json=as_json)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A search makes millions of tuples and few cycles. Scanning them takes a fifth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_garbage_collection()
def print_plan(
    setup: "Setup",
    plan: "MemoryPlan",
    build: "Callable[[Setup], TrainingJob]",
    *,
    as_json: bool,
    extra: dict[str, Any] | None = None,
) -> None:
    """Print the verdict, the changes and the tables. `build` makes the job of a changed set-up."""
    with stdout_to_stderr():
        from minimoment.tools.doctor import blocking_errors

        # Ask `doctor` for errors that would stop the run even if it fits.
        doctor_errors = blocking_errors(setup)
        # This also computes the overhead, which is slow. The text output reads from it too.
        report = plan_json(setup, plan) | {"doctor_errors": doctor_errors} | (extra or {})
        # The search runs as the output asks for its results.
        search = _search_for_changes(setup, plan, build, doctor_errors)
    if as_json:
        with stdout_to_stderr():
            report |= _changes_json(setup, search)
        print_json(report)
    else:
        _print_text(setup, plan, search, report)


def _search_for_changes(
    setup: "Setup",
    plan: "MemoryPlan",
    build: "Callable[[Setup], TrainingJob]",
    doctor_errors: list[str],
) -> "ChangeSearch":
    """A search that rejects every change in which `doctor` finds a new error."""
    from minimoment.tools.doctor import blocking_errors
    from minimoment.tools.plan.changes import ChangeSearch

    # We try a change as flags, which can contradict the DeepSpeed JSON. The edits that we print
    # update that JSON too, so these two rules are ignored.
    tolerated = {*doctor_errors, "json-disagrees-with-arguments", "two-precisions"}

    def can_run(changed: "Setup") -> bool:
        return tolerated.issuperset(blocking_errors(changed))

    return ChangeSearch(setup, plan, can_run, build)


def _print_text(
    setup: "Setup", plan: "MemoryPlan", search: "ChangeSearch", report: dict[str, Any]
) -> None:
    """Print each part as soon as it is known, since the search takes much longer than one plan."""
    print_verdict(plan)
    if batch := report.get("longest_batch"):
        say_wrapped(batch["description"])
    _print_doctor_errors(report["doctor_errors"])

    with stdout_to_stderr():
        mildest, host = search.mildest, search.host_limit
        layerwise = search.layerwise_change
        step_in_backward = search.in_backward_change
    if search.must_change:
        print_mildest(setup, mildest, host)
    if layerwise:
        print_layerwise(setup, layerwise)
    if step_in_backward and not (mildest and mildest.flags == step_in_backward.flags):
        print_step_in_backward(setup, step_in_backward)

    _print_heading(plan)
    _print_categories(plan)
    _print_overhead(plan)
    _print_host(plan)
    _print_bus(plan)

    with stdout_to_stderr():
        single_changes = search.ranked()
        full_training = search.full_training()
    _print_changes(single_changes)
    _print_optimizers(plan, full_training)
    print_plan_notes(report, skip_doubts=plan.fits is None)


def _changes_json(setup: "Setup", search: "ChangeSearch") -> dict[str, Any]:
    mildest = search.mildest
    offers = filter(None, (search.layerwise_change, search.in_backward_change))
    listed = sorted([*search.ranked(), *offers], key=lambda change: -change.saves)
    mildest_json = _change_json(setup, mildest) if mildest else None
    is_listed = mildest and any(change.flags == mildest.flags for change in listed)
    host = search.host_limit
    return {
        "mildest_change": mildest_json,
        "assumed_host_memory": host.memory if host and host.assumed else None,
        "on_a_larger_host": _change_json(setup, host.milder) if host and host.milder else None,
        "changes": [_change_json(setup, change) for change in listed],
        "combined_change": None if is_listed else mildest_json,
        "full_training": [_change_json(setup, change) for change in search.full_training()],
    }


def _print_doctor_errors(rules: list[str]) -> None:
    if rules:
        say_wrapped(f"Run minimoment doctor too. It finds errors: {', '.join(rules)}.", "bold red")


def _change_json(setup: "Setup", change: "Change") -> dict[str, Any]:
    plan = change.plan
    return {
        "flags": change.flags,
        "edits": [edit._asdict() for edit in config_edits_for(setup, change)],
        "cost": change.cost,
        "saves": change.saves,
        "peak": plan.peak,
        "needed": plan.needed,
        "host_needed": plan.host_needed,
        "fits": plan.fits,
        "thin_margin": has_thin_margin(plan),
        "notes": list(plan.notes),
    }


def _print_heading(plan: "MemoryPlan") -> None:
    """Print the model and the settings that were planned."""
    *others, last = _describe_training(plan) + _describe_devices(plan.job)
    say()
    say_wrapped(f"{plan.job.model}: {plan.architecture}, {plan.parameters:,} parameters", "bold")
    say("\n".join(wrap_lines([*(f"{phrase}," for phrase in others), last])))
    say()


def _describe_training(plan: "MemoryPlan") -> list[str]:
    from minimoment.tools.runconfig.settings import PAIRED_OBJECTIVES

    job = plan.job
    method = f"LoRA of rank {job.lora_rank}" if job.lora_rank else "Full training"
    if plan.trainable_parameters != plan.parameters:
        method += f" ({plan.trainable_parameters:,} train)"
    if job.objective == "reward":
        method += " for a reward model"
    elif job.objective != "sft":
        method += f" for {job.objective.upper()}"
    if job.quantization_bit:
        precision = f"{job.quantization_bit}-bit"
    else:
        precision = job.dtype if job.lora_rank else job.trained_dtype
    sequences = f"{job.batch_size} x 2" if job.objective in PAIRED_OBJECTIVES else job.batch_size
    tokens = f"({job.seq_len} + {job.completion_len})" if job.completion_len else job.seq_len
    checkpointing = "checkpointing" if job.gradient_checkpointing else "no checkpointing"
    # A live run's settings stand in no file where the user could look them up.
    autocast = [f"computed in {job.mixed_precision}"] if job.live and job.mixed_precision else []
    return [
        method,
        f"{precision} weights",
        *(autocast if job.mixed_precision != precision else ()),
        job.optim,
        f"{sequences} x {tokens} tokens",
        f"{job.attn_implementation} attention",
        job.mode if job.layerwise else checkpointing,
    ]


def _describe_devices(job: "TrainingJob") -> list[str]:
    if job.card:
        phrases = [f"{job.gpus} x {job.card.name}"]
    else:
        device = "GPU" if job.device == "gpu" else "CPU rank"
        phrases = [f"{job.gpus} {device}s" if job.gpus > 1 else f"{job.gpus} {device}"]
    engine_names = {
        "ddp": "DDP",
        "deepspeed": f"ZeRO-{job.zero_stage}",
        "fsdp": f"FSDP{job.fsdp_version}",
        "paddle_sharding": f"sharding stage {job.zero_stage}",
    }
    if job.engine in engine_names:
        phrases.append(engine_names[job.engine])
    if job.device_map and job.gpus > 1:
        phrases.append("layers split over them")
    if job.tensor_parallel > 1:
        phrases.append(f"tensors split in {job.tensor_parallel}")
    if job.context_parallel > 1:
        phrases.append(f"sequences split in {job.context_parallel}")
    return phrases


def _bar(*, at_peak: int, largest: int, peak: int) -> Text:
    """A bar that is solid up to a category's size at the peak, and faint up to its maximum."""
    solid, faint = "█░" if console().encoding.startswith("utf") else "#."
    solid_width = round(_BAR_WIDTH * at_peak / peak)
    full_width = round(_BAR_WIDTH * largest / peak)
    return Text(solid * solid_width + faint * (full_width - solid_width), style="cyan")


def _print_categories(plan: "MemoryPlan") -> None:
    """Print the main table, and below it the peak of each phase."""
    rows: list[list[str | Text]] = []
    for category, largest in plan.largest.items():
        at_peak = plan.at_peak[category]
        share = f"{at_peak / plan.peak:.0%}"
        bar = _bar(at_peak=at_peak, largest=largest, peak=plan.peak)
        rows.append([label(category), format_bytes(largest), format_bytes(at_peak), share, bar])
    rows.append([Text("peak", "bold"), "", Text(format_bytes(plan.peak), "bold"), "", ""])
    print_table(["One device", "Largest", "At the peak", "", ""], rows, align="<>>>", width=WIDTH)
    phases = ", ".join(f"{phase} {format_bytes(size)}" for phase, size in plan.phases.items())
    say()
    say_wrapped(f"The peak is in the {plan.peak_phase} phase ({phases}).")
    say(f"Between steps: {format_bytes(plan.between_steps)}.")


def _print_overhead(plan: "MemoryPlan") -> None:
    if plan.overhead:
        rows = [*_overhead_rows(plan.overhead), _total_row("with the peak", plan.needed)]
        say()
        print_table(["Overhead", "Size", "Source"], rows, align="<>", width=WIDTH)


def _overhead_rows(overhead: "dict[str, Overhead]") -> list[list[str | Text]]:
    return [[label(name), format_bytes(item.size), item.source] for name, item in overhead.items()]


def _total_row(name: str, size: int) -> list[str | Text]:
    return [Text(name, "bold"), Text(format_bytes(size), "bold"), ""]


def _print_host(plan: "MemoryPlan") -> None:
    """Print what one GPU's process takes on the host, and what all of them need."""
    from minimoment.tools.plan.overhead import host_overhead

    if not plan.host_peak:
        return
    rows: list[list[str | Text]] = [
        [label(category), format_bytes(size), ""] for category, size in plan.host.items() if size
    ]
    rows.append(["peak", format_bytes(plan.host_peak), "the largest sum of those at one time"])
    rows += _overhead_rows(host_overhead(plan.job))
    gpus = plan.job.gpus
    rows.append(_total_row(f"for all {gpus} GPUs" if gpus > 1 else "in all", plan.host_needed))
    say()
    heading = "Host, for each GPU" if gpus > 1 else "Host"
    print_table([heading, "Largest", ""], rows, align="<>", width=WIDTH)


def _print_bus(plan: "MemoryPlan") -> None:
    if plan.bus is None:
        return
    bus, assumed = plan.bus, plan.bus.assumed
    say()
    say_wrapped(
        f"In each step, {format_bytes(bus.to_gpu)} cross the bus to "
        f"{'each' if plan.job.gpus > 1 else 'the'} GPU, and {format_bytes(bus.to_host)} come back. "
        f"Computing would hide the weights' copies from {bus.tokens_to_hide:,} tokens in a "
        f"micro-batch (a batch size of {bus.batch_size_to_hide:,} at this length). That assumes "
        f"{assumed.bytes_per_second / 1e9:g} GB/s on the bus, and {assumed.share_reached:.0%} of "
        f"the {assumed.card}'s nominal {assumed.flops / 1e12:g} TFLOP/s. None of it was measured."
    )


def _fit_cell(plan: "MemoryPlan") -> str:
    return {True: "yes", False: "no", None: "?"}[plan.fits]


def _print_changes(changes: "list[Change]") -> None:
    rows = []
    for change in sorted(changes, key=lambda change: change.plan.needed):
        units = unbreakable_parts(change.flags)
        if change.cost:
            units += f"({change.cost})".split()
        if change.plan.host_peak:
            units.append(f"[{format_bytes(change.plan.host_needed)} on the host]")
        flags = "\n".join(wrap_lines(units, reserved=20))
        rows.append([format_bytes(change.plan.needed), _fit_cell(change.plan), flags])
    if rows:
        say()
        print_table(["Needs", "Fit", "One change alone, as flags for plan"], rows, align=">")


def _print_optimizers(plan: "MemoryPlan", full_training: "list[Change]") -> None:
    """Print what training all the weights would need with each optimizer."""
    if plan.job.lora_rank and plan.optimizer_share < _NEGLIGIBLE_SHARE:
        say()
        say_wrapped(
            f"Under LoRA the optimizer is {plan.optimizer_share:.1%} of the peak, so no optimizer "
            "can help much."
        )
    rows = []
    for change in full_training:
        other = change.plan
        places = [other.largest, other.host] if other.job.offload else [other.largest]
        if state := sum(place["optimizer_state"] for place in places):
            options = other.job.optim_args.replace(",offload", ", offload")  # It may wrap there.
            optimizer = f"{other.job.optim} {options}".strip()
            with_master = format_bytes(state + sum(place["master_weights"] for place in places))
            fit = _fit_cell(other) if plan.job.gpu_memory else ""
            host = [format_bytes(other.host_needed)] if plan.job.offload else []
            rows.append([optimizer, with_master, format_bytes(other.needed), *host, fit])
    if rows:
        say()
        fit_heading = "Fit" if plan.job.gpu_memory else ""
        sizes = ["State, master", "Needs", *(["Host"] if plan.job.offload else [])]
        headings = ["Full training with", *sizes, fit_heading]
        print_table(headings, rows, align="<" + ">" * len(sizes), width=WIDTH)
