"""What `plan` and `diff` print alike."""

from typing import TYPE_CHECKING, Any

from minimoment.cli._output import say

if TYPE_CHECKING:
    from minimoment.planner.planner import MemoryPlan
    from minimoment.runconfig import Setup


def label(line: str) -> str:
    return line.replace("_", " ")


def shown(value: Any) -> str:
    """A setting's value as a flag would spell it."""
    if isinstance(value, tuple):
        return ",".join(value) or "none"
    return str(value).lower() if isinstance(value, bool) or value is None else str(value) or "none"


def print_remarks(report: dict[str, Any], prefix: str = "") -> None:
    """Print the guesses and notes in a plan's JSON."""
    for name, guess in report["assumed"].items():
        say(f"{prefix}assumed: {name} = {shown(guess['value'])} ({guess['why']})", style="dim")
    for note in report["notes"]:
        say(f"{prefix}note: {note}", style="yellow")


def plan_json(setup: "Setup", plan: "MemoryPlan") -> dict[str, Any]:
    from minimoment.planner.difference import SETTINGS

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
        "fits": plan.fits,
        "settings": {name: getattr(plan.job, name) for name in SETTINGS},
        "assumed": {
            name: {"value": getattr(plan.job, name), "why": entry.origin.why}
            for name, entry in setup.assumed.items()
            if name in SETTINGS and name != "gpu_memory"
        },
        "notes": [*setup.notes, *plan.notes],
    }
