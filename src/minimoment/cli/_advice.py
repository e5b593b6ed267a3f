"""Prints the start of `minimoment plan`'s output: the verdict, and edits that make the run fit."""

import re
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from minimoment.cli._output import say, say_wrapped, wrap_lines
from minimoment.core.algorithms import OPTIM_NAMES
from minimoment.core.sizes import format_bytes
from minimoment.trainers import request

if TYPE_CHECKING:
    from minimoment.tools.plan.changes import Change, HostLimit
    from minimoment.tools.plan.planner import MemoryPlan
    from minimoment.tools.runconfig import Edit, Setup

_RUN_FLAGS = ("--optim", "--optim_args", "--dtype")


def print_verdict(plan: "MemoryPlan") -> None:
    from minimoment.tools.plan.job import DRY_RUN_HINT
    from minimoment.tools.runconfig.hardware import missing_features

    job = plan.job
    doubts = [entry for entry in plan.not_understood if entry.could_change_memory]
    lacking = missing_features(job)
    deciding, *others = _places(plan)
    memory, needed, gap = deciding.memory_text, format_bytes(deciding.needed), deciding.gap_text
    if job.card and lacking:
        features = " and no ".join(lacking)
        say_wrapped(f"It must change: the {job.card.name} has no {features}.", "bold red")
    if plan.fits and not lacking:
        say_wrapped(f"It fits in {memory}: it needs {needed}, with {gap} to spare.", "bold green")
    elif plan.fits is False:
        say_wrapped(f"It does not fit in {memory}: it needs {needed}, {gap} too much.", "bold red")
    elif (
        plan.fits is None and doubts and (deciding.memory or not all(x.only_saves for x in doubts))
    ):
        say_wrapped("No verdict: this was not understood, and could change memory.", "bold yellow")
        for entry in doubts:
            say_wrapped(f"- {entry}", indent="  ", hanging="  ")
        direction = "more" if deciding.is_too_small else "less"
        comparison = f", {gap} {direction} than {memory}" if deciding.memory else ""
        say_wrapped(f"Without that, the run needs {needed}{comparison}.")
        if not request.current():
            say_wrapped(DRY_RUN_HINT)
    elif not deciding.memory:
        say_wrapped(f"It needs {needed}. For a verdict, add {deciding.flags}.", "bold")
    for place in others:
        say_wrapped(place.summary, "bold red" if place.is_too_small else "")
    if not lacking:
        _print_thin_margin(plan)


def has_thin_margin(plan: "MemoryPlan") -> bool:
    """Whether the run fits, but on the GPU or the host by less than a plan can be off."""
    return bool(plan.fits) and any(place.is_thin for place in _places(plan))


def _print_thin_margin(plan: "MemoryPlan") -> None:
    from minimoment.tools.plan.overhead import PLANNING_ERROR

    if has_thin_margin(plan):
        where = " and the ".join(place.name for place in _places(plan) if place.is_thin)
        say_wrapped(
            f"The margin on the {where} is thin: it is under {PLANNING_ERROR:.0%}, and a plan can "
            "be that far off. Try a few steps with the longest examples first.",
            "yellow",
        )


class _Place(NamedTuple):
    """The GPU or the host: the bytes that the run needs there, and those that it has if known."""

    name: str
    flags: str
    needed: int
    memory: int | None

    @property
    def is_too_small(self) -> bool:
        return self.memory is not None and self.needed > self.memory

    @property
    def is_thin(self) -> bool:
        from minimoment.tools.plan.overhead import is_thin

        return self.memory is not None and is_thin(self.needed, self.memory)

    @property
    def memory_text(self) -> str:
        size = format_bytes(self.memory or 0)
        return f"the host's {size}" if self.name == "host" else size

    @property
    def gap_text(self) -> str:
        return format_bytes(abs((self.memory or 0) - self.needed))

    @property
    def summary(self) -> str:
        needs = f"On the {self.name} it needs {format_bytes(self.needed)}"
        if self.memory is None:
            return f"{needs}. To check that, add {self.flags}."
        outcome = "too much" if self.is_too_small else "to spare"
        return f"{needs} of {format_bytes(self.memory)}: {self.gap_text} {outcome}."


def _places(plan: "MemoryPlan") -> list[_Place]:
    """The places that the run uses. The first decides the verdict."""
    job = plan.job
    gpu = _Place("GPU", "--gpu or --gpu_memory", plan.needed, job.gpu_memory)
    host = _Place("host", "--host_memory", plan.host_needed, job.host_memory)
    if job.device == "cpu" and not job.gpu_memory:
        return [host]
    places = [gpu, host] if host.needed else [gpu]
    return sorted(places, key=lambda place: not place.is_too_small)


def print_mildest(setup: "Setup", change: "Change | None", host: "HostLimit | None" = None) -> None:
    """Print a `ChangeSearch`'s `mildest` change, and what its `host_limit` has to do with it."""
    say()
    if change:
        say_wrapped(f"The mildest change that {_fits_at(change)}:", "bold")
        _print_change(setup, change)
    elif host and host.least_needed:
        say_wrapped(
            f"No change that was tried is enough with {format_bytes(host.memory)} on the host. "
            f"Those that fit the GPU need {format_bytes(host.least_needed)} or more there."
        )
    else:
        more = "larger GPUs, more host memory" if setup.settings.host_memory else "larger GPUs"
        say_wrapped(f"No change that was tried is enough. It needs {more} or a smaller model.")
    if host and host.assumed:
        say_wrapped(
            f"That assumes {format_bytes(host.memory)} of host memory, which is {host.assumed}. "
            "For another size, add --host_memory."
        )
    if host and host.milder:
        say()
        other = "a milder change" if change else "this change"
        say_wrapped(f"On a larger host, {other} {_fits_at(host.milder)}:", "bold")
        _print_change(setup, host.milder)


def _fits_at(change: "Change") -> str:
    fits = "fits" if change.plan.fits else "is enough for what was understood"
    return f"{fits}, at {format_bytes(change.plan.needed)}"


def print_layerwise(setup: "Setup", change: "Change") -> None:
    say()
    needed = format_bytes(change.plan.needed)
    say_wrapped(f"Or, to keep the weights and their state on the GPU, at {needed}:", "bold")
    _print_change(setup, change)


def print_step_in_backward(setup: "Setup", change: "Change") -> None:
    say()
    needed = format_bytes(change.plan.needed)
    say_wrapped(f"Or, to train all the weights with nothing on the host, at {needed}:", "bold")
    _print_change(setup, change)


def config_edits_for(setup: "Setup", change: "Change") -> "list[Edit]":
    """A change's flags as edits to the user's own files, in their framework's keys."""
    from minimoment.tools.runconfig import edits_for_flags

    return edits_for_flags(setup, change.flags.split())


def _print_change(setup: "Setup", change: "Change") -> None:
    from minimoment.tools.plan.candidates import CostLevel
    from minimoment.tools.plan.notes import step_in_backward_differences

    requested = request.current()
    by_place: dict[tuple[str, str, str, bool], list[Edit]] = {}
    for edit in _edits_in_script(setup, change) if requested else config_edits_for(setup, change):
        replaces_a_line = bool(edit.line)
        by_place.setdefault((edit.syntax, edit.file, edit.under, replaces_a_line), []).append(edit)
    for edits in by_place.values():
        _print_edits(sorted(edits, key=lambda edit: edit.line))

    job = change.plan.job
    switches_to_minimoment = job.optim in OPTIM_NAMES and setup.settings.optim not in OPTIM_NAMES
    if requested:
        _print_command(requested, change)
    elif switches_to_minimoment and not (setup.deepspeed and setup.deepspeed.no_trainer):
        # A script that calls DeepSpeed itself does not pick its optimizer by name.
        say_wrapped('Put "minimoment run" before the command, for that optimizer.', indent="  ")
    if job.step_in_backward and not setup.settings.step_in_backward:
        differences = "; ".join(step_in_backward_differences(job))
        say_wrapped(f"The training differs: {differences}. See docs/one-card.md.")
    elif change.cost:
        cost = f"Cost: {change.cost}."
        if change.plan.host_peak:
            cost += f" It takes {format_bytes(change.plan.host_needed)} on the host."
        if change.plan.second_pass:
            cost += " With no room there for the gradients, each step takes a second pass."
        if job.layerwise and not setup.settings.layerwise:
            exact = "and clipping stay" if job.clip == "exact" else "stays"
            cost += f" Accumulation {exact} exact: see docs/one-card.md."
        say_wrapped(cost)
    if any(each.level == CostLevel.ROUNDING_NOISE for each in change.candidates):
        say_wrapped(
            "With master_bits=16, rounding noise costs loss over a long run: 0.011 in 3,000 steps "
            "of a small model in bf16, and 0.001 with 20 bits. See docs/quality.md."
        )
    _print_thin_margin(change.plan)


def _run_options(change: "Change") -> dict[str, str]:
    """The flags of a change that `minimoment run` itself takes."""
    words = [part for word in change.flags.split() for part in re.split("=$", word)]
    return {
        flag: value
        for flag, value in zip(words[::2], words[1::2], strict=True)
        if flag in _RUN_FLAGS
    }


def _edits_in_script(setup: "Setup", change: "Change") -> "list[Edit]":
    """What is left for the user to set, in the names of the script's own framework."""
    from minimoment.tools.runconfig import edits_for_flags

    by_run = [f"{flag}={value}" for flag, value in _run_options(change).items()]
    return edits_for_flags(setup.with_flags(by_run), change.flags.split())


def _print_command(requested: request.Request, change: "Change") -> None:
    if options := _run_options(change):
        given = {flag: getattr(requested, flag[2:]) for flag in _RUN_FLAGS} | options
        flags = [word for pair in given.items() if pair[1] for word in pair]
        say("  Run it as:")
        say(f"    {shlex.join(['minimoment', 'run', *flags, *requested.words])}", style="cyan")


def _print_edits(edits: "Sequence[Edit]") -> None:
    """Print the edits for one place. Text to paste is never wrapped within a flag or a line."""
    first = edits[0]
    texts = [edit.text for edit in edits]
    if first.syntax == "words":  # These are instructions in prose, with nothing to paste.
        for edit in edits:
            place = ""
            if edit.file:
                place = f"In {edit.file}, line {edit.line}: " if edit.line else f"In {edit.file}: "
            say_wrapped(place + edit.text, indent="  ", hanging="  ")
        return
    say_wrapped(f"{_instruction(edits)}:", indent="  ", hanging="  ")
    if first.syntax in ("flag", "env"):
        pasted = " \\\n".join(wrap_lines(texts, reserved=6))
    elif first.syntax == "json":
        pasted = ",\n".join(texts)
    else:
        pasted = "\n".join(texts)
    for line in pasted.split("\n"):
        say(f"    {line}", style="cyan")


def _instruction(edits: "Sequence[Edit]") -> str:
    """The words that introduce the edits for one place.

    They say whether to add or to change a line, since some YAML readers reject a repeated key.
    """
    first = edits[0]
    if first.text.startswith("{"):
        return f"Save as {first.file}"
    if not first.file:
        place = "In the script or its arguments" if request.current() else "On the command line"
        return "Before the command, set" if first.syntax == "env" else f"{place}, set"
    where = f"In {first.file}, under {first.under}," if first.under else f"In {first.file},"
    if first.line:
        lines = list(dict.fromkeys(str(edit.line) for edit in edits))
        return f"{where} change on {'lines' if len(lines) > 1 else 'line'} {', '.join(lines)}"
    if first.syntax == "env":
        return f"{where} add before the training command"
    if first.syntax == "flag":
        return f"{where} add to the training command"
    return f"{where} add"
