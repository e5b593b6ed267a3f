"""The start of `plan`'s answer: the verdict, and a change that is ready to paste."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from minimoment.cli._output import fill, format_bytes, say, say_wrapped
from minimoment.core.algorithms import NAMES

if TYPE_CHECKING:
    from minimoment.tools.plan.changes import Change
    from minimoment.tools.plan.planner import MemoryPlan
    from minimoment.tools.runconfig import Edit, Setup


def print_verdict(plan: "MemoryPlan") -> None:
    from minimoment.tools.runconfig.hardware import lacks

    job, needed = plan.job, format_bytes(plan.needed)
    unknown = [entry for entry in plan.not_understood if entry.could_change_memory]
    memory, lacking = job.gpu_memory or 0, lacks(job)
    gpu, gap = format_bytes(memory), format_bytes(abs(memory - plan.needed))
    if job.card and lacking:
        features = " and no ".join(lacking)
        say_wrapped(f"It must change: the {job.card.name} has no {features}.", "bold red")
    if plan.fits and not lacking:
        say_wrapped(f"It fits in {gpu}: it needs {needed}, with {gap} to spare.", "bold green")
    elif plan.fits is False:
        say_wrapped(f"It does not fit in {gpu}: it needs {needed}, {gap} too much.", "bold red")
    elif plan.fits is None and unknown:
        say_wrapped("No verdict: this was not understood, and could change memory.", "bold yellow")
        for entry in unknown:
            say_wrapped(f"- {entry}", indent="  ", hanging="  ")
        against = f", {gap} {'less' if plan.fits_as_read else 'more'} than {gpu}" if memory else ""
        say_wrapped(f"Without that, the run needs {needed}{against}.")
    elif not memory:
        say_wrapped(f"It needs {needed}. For a verdict, add --gpu or --gpu_memory.", "bold")


def print_mildest(setup: "Setup", change: "Change | None") -> None:
    say()
    if change is None:
        say_wrapped("No change that was tried is enough. It needs larger GPUs or a smaller model.")
        return
    fits = "fits" if change.plan.fits else "is enough for what was understood"
    say_wrapped(f"The mildest change that {fits}, at {format_bytes(change.plan.needed)}:", "bold")
    _print_change(setup, change)


def print_last_resort(setup: "Setup", change: "Change") -> None:
    say()
    needed = format_bytes(change.plan.needed)
    say_wrapped(f"Or, to train all the weights with nothing on the host, at {needed}:", "bold")
    _print_change(setup, change)


def edits_of(setup: "Setup", change: "Change") -> "list[Edit]":
    from minimoment.tools.runconfig import spell

    return spell(setup, change.flags.split())


def _print_change(setup: "Setup", change: "Change") -> None:
    from minimoment.tools.plan.small_steps import differences

    places: dict[tuple[str, str, str, bool], list[Edit]] = {}
    for edit in edits_of(setup, change):
        places.setdefault((edit.syntax, edit.file, edit.under, bool(edit.line)), []).append(edit)
    for edits in places.values():
        _print_edits(sorted(edits, key=lambda edit: edit.line))
    job = change.plan.job
    by_name = not (setup.deepspeed and setup.deepspeed.raw)
    if by_name and job.optim in NAMES and setup.settings.optim not in NAMES:
        say_wrapped('Put "minimoment run" before the command, for that optimizer.', indent="  ")
    host = format_bytes(change.plan.host_peak * job.gpus)
    if job.step_in_backward and not setup.settings.step_in_backward:
        say_wrapped(f"The training differs: {'; '.join(differences(job))}. See docs/one-card.md.")
    elif change.cost:
        more = f" It takes {host} on the host." if change.plan.host_peak else ""
        say_wrapped(f"Cost: {change.cost}.{more}")


def _print_edits(edits: "Sequence[Edit]") -> None:
    """Edits of one place. What is to be pasted is never wrapped within a flag or a line."""
    first, texts = edits[0], [edit.text for edit in edits]
    if first.syntax == "words":
        for edit in edits:
            place = f"In {edit.file}, line {edit.line}: " if edit.line else f"In {edit.file}: "
            say_wrapped(place * bool(edit.file) + edit.text, indent="  ", hanging="  ")
        return
    say_wrapped(f"{_instruction(edits)}:", indent="  ", hanging="  ")
    if first.syntax in ("flag", "env"):
        pasted = " \\\n".join(fill(texts, reserved=6))
    else:
        pasted = (",\n" if first.syntax == "json" else "\n").join(texts)
    for line in pasted.split("\n"):
        say(f"    {line}", style="cyan")


def _instruction(edits: "Sequence[Edit]") -> str:
    """A second key of one name is an error in some YAML readers, so it says what is replaced."""
    first, lines = edits[0], list(dict.fromkeys(str(edit.line) for edit in edits))
    if first.text.startswith("{"):
        return f"Save as {first.file}"
    if not first.file:
        return "Before the command, set" if first.syntax == "env" else "On the command line, set"
    where = f"In {first.file}, " + f"under {first.under}, " * bool(first.under)
    if first.line:
        return f"{where}change on line{'s' * (len(lines) > 1)} {', '.join(lines)}"
    to = {"env": " before the training command", "flag": " to the training command"}
    return f"{where}add{to.get(first.syntax, '')}"
