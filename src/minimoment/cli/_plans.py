"""What `plan` and `diff` print alike."""

from typing import TYPE_CHECKING, Any

from minimoment.cli._output import say, say_wrapped

if TYPE_CHECKING:
    from minimoment.tools.plan.planner import MemoryPlan
    from minimoment.tools.runconfig import Setup

_LABELS = {"cuda_context": "CUDA context", "allocator_slack": "allocator's slack"}
_LABELS |= {"nccl": "NCCL", "vllm": "vLLM"}


def label(line: str) -> str:
    return _LABELS.get(line) or line.replace("_", " ")


def shown(value: Any) -> str:
    """A setting's value as a flag would spell it."""
    if isinstance(value, tuple):
        return ",".join(value) or "none"
    return str(value).lower() if isinstance(value, bool) or value is None else str(value) or "none"


def verdict(plan: "MemoryPlan") -> bool | None:
    """A run does not fit a card by its size alone."""
    from minimoment.tools.runconfig.hardware import lacks

    return None if plan.fits and lacks(plan.job) else plan.fits


def print_remarks(report: dict[str, Any], prefix: str = "", said: bool = False) -> None:
    """Print the guesses, notes and what was not understood in a plan's JSON.

    `said` is whether the verdict has already named what could change memory.
    """
    remarks = [
        (f"not understood: {entry['origin']} {entry['why']}.", "yellow")
        for entry in report["not_understood"]
        if not (said and entry["could_change_memory"])
    ]
    remarks += [
        (f"assumed: {name} = {shown(guess['value'])} ({guess['why']})", "dim")
        for name, guess in report["assumed"].items()
    ]
    remarks += [(f"note: {note}", "yellow") for note in report["notes"]]
    if remarks:
        say()
    for remark, style in remarks:
        say_wrapped(prefix + remark, style, hanging="  ")


def plan_json(setup: "Setup", plan: "MemoryPlan") -> dict[str, Any]:
    from minimoment.tools.plan.difference import SETTINGS
    from minimoment.tools.runconfig.hardware import lacks

    return {
        "model": plan.job.model,
        "architecture": plan.architecture,
        "parameters": plan.parameters,
        "trainable_parameters": plan.trainable_parameters,
        "per_device": {**plan.lines, "peak": plan.peak},
        "peak_phase": plan.phase,
        "at_peak": plan.at_peak,
        "phases": plan.phases,
        "between_steps": plan.between_steps,
        "host": {**plan.host, "peak": plan.host_peak},
        "room": {name: allowance._asdict() for name, allowance in plan.room.items()},
        "needed": plan.needed,
        "fits": verdict(plan),
        "card_lacks": list(lacks(plan.job)),
        "not_understood": [entry.as_json() for entry in plan.not_understood],
        "settings": {name: getattr(plan.job, name) for name in SETTINGS},
        "assumed": {
            name: {"value": getattr(plan.job, name), "why": entry.origin.why}
            for name, entry in setup.assumed.items()
            if name in SETTINGS and name != "gpu_memory"
        },
        "notes": [*setup.notes, *plan.notes],
    }
