"""The JSON form of a plan, and the labels and notes that both `plan` and `diff` print."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from minimoment.cli._advice import has_thin_margin
from minimoment.cli._output import say, say_wrapped

if TYPE_CHECKING:
    from minimoment.tools.plan.planner import MemoryPlan
    from minimoment.tools.runconfig import Setup

_LABELS = {
    "cuda_context": "CUDA context",
    "cuda_libraries": "CUDA's libraries",
    "allocator_slack": "allocator's slack",
    "nccl": "NCCL",
    "vllm": "vLLM",
}


def label(name: str) -> str:
    """The printed name of a category or of an item of overhead."""
    return _LABELS.get(name) or name.replace("_", " ")


def format_setting(value: Any) -> str:
    """A setting's value as a flag would spell it."""
    if isinstance(value, tuple):
        return ",".join(value) or "none"
    if isinstance(value, bool) or value is None:
        return str(value).lower()
    return str(value) or "none"


def print_plan_notes(
    report: dict[str, Any], *, prefix: str = "", skip_doubts: bool = False
) -> None:
    """Print what a plan did not understand, what it assumed, and its notes.

    Args:
        report: The result of `plan_json`.
        skip_doubts: Leave out the entries that could change memory, if the verdict has named them.
    """
    messages = [
        (f"not understood: {entry['origin']} {entry['why']}.", "yellow")
        for entry in report["not_understood"]
        if not (skip_doubts and entry["could_change_memory"])
    ]
    messages += [
        (f"assumed: {name} = {format_setting(guess['value'])} ({guess['why']})", "dim")
        for name, guess in report["assumed"].items()
    ]
    messages += [(f"note: {note}", "yellow") for note in report["notes"]]
    if messages:
        say()
    for message, style in messages:
        say_wrapped(prefix + message, style, hanging="  ")


def plan_json(setup: "Setup", plan: "MemoryPlan") -> dict[str, Any]:
    """A plan as `--json` prints it. `tools/plan/saved.py` reads it back."""
    from minimoment.tools.plan.difference import SETTINGS
    from minimoment.tools.plan.overhead import host_overhead
    from minimoment.tools.runconfig.hardware import missing_features

    card_lacks = list(missing_features(plan.job))
    return {
        "model": plan.job.model,
        "architecture": plan.architecture,
        "parameters": plan.parameters,
        "trainable_parameters": plan.trainable_parameters,
        "per_device": {**plan.largest, "peak": plan.peak},  # each category at its own largest
        "peak_phase": plan.peak_phase,
        "at_peak": plan.at_peak,
        "phases": plan.phases,
        "between_steps": plan.between_steps,
        "host": {**plan.host, "peak": plan.host_peak},
        # The memory that is not tensors. It is no free memory.
        "room": {name: item._asdict() for name, item in plan.overhead.items()},
        "needed": plan.needed,
        "host_room": {name: item._asdict() for name, item in host_overhead(plan.job).items()},
        "host_needed": plan.host_needed,
        "fits_host": plan.fits_host,
        "second_pass": plan.second_pass,
        "bus": asdict(plan.bus) if plan.bus else None,
        # Enough memory is no "yes" while the run uses a feature that its card lacks.
        "fits": None if plan.fits and card_lacks else plan.fits,
        "thin_margin": has_thin_margin(plan) and not card_lacks,
        "card_lacks": card_lacks,
        "not_understood": [entry.as_json() for entry in plan.not_understood],
        "settings": {name: getattr(plan.job, name) for name in SETTINGS},
        "assumed": {
            name: {"value": getattr(plan.job, name), "why": entry.origin.why}
            for name, entry in setup.assumed.items()
            if name in SETTINGS and name not in ("gpu_memory", "host_memory", "max_grad_norm")
        },
        "notes": [*setup.notes, *plan.notes],
    }
