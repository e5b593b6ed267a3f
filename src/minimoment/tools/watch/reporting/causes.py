"""A run's findings, each with what `doctor` knows of the recorded releases and config."""

import json
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from minimoment.core.errors import InputError
from minimoment.tools import doctor
from minimoment.tools.doctor.rules import RULES
from minimoment.tools.runconfig import read_setup
from minimoment.tools.watch.findings import Finding
from minimoment.tools.watch.reporting.reader import RecordedRun, Start

_RACE = "zero-overlap-comm-race"
_MISCOUNTS = (
    *("zero2-drops-micro-batches", "offload-drops-micro-batches"),
    *("zero1-skips-last-reduce", "zero0-bf16-gradients"),
)
#: For a rule of ours, those of `doctor` whose fault would make it fire. The likeliest is first.
SUSPECTS = {
    "engine-gradients-wrong": (*_MISCOUNTS, _RACE),
    "non-finite-gradient": (_RACE, "bf16-overflow-unchecked"),
    "gradient-spike": (_RACE,),
    "steps-skipped": (_RACE,),
    "replicas-differ": (_RACE,),
}


@dataclass(frozen=True)
class Explained:
    """A finding, the start that made it, and links to the public evidence for its cause."""

    finding: Finding
    start: Start
    evidence: tuple[str, ...] = ()


def explain(run: RecordedRun) -> list[Explained]:
    """What went wrong first comes first, and notes last. What is unreadable joins `run.notes`."""
    explained: list[Explained] = []
    for index, start in enumerate(run.starts):
        try:
            known = _known_faults(start)
        except InputError as error:
            known = {}
            run.notes.append(f"{start.path}: doctor cannot read the recorded config: {error}")
        later = run.starts[index + 1 :]
        explained += (_unless_redone(each, later) for each in _explain_start(start, known))
    return sorted(explained, key=lambda each: each.finding.severity == "note")


def _unless_redone(explained: Explained, later: list[Start]) -> Explained:
    """What a resumed or repeated run has gone back before is no longer in the weights."""
    finding = explained.finding
    if not any(finding.step in start.steps for start in later):
        return explained
    message = f"{finding.message} A later start has redone this step."
    return replace(explained, finding=replace(finding, severity="note", message=message))


def _known_faults(start: Start) -> dict[str, doctor.Finding]:
    if not (config := start.settings.get("deepspeed")):
        return {}
    libraries = ("deepspeed", "transformers")
    versions = ",".join(f"{name}={start.releases.get(name, 'unknown')}" for name in libraries)
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "deepspeed.json")).write_text(json.dumps(config))
        setup = read_setup([file], [f"--gpus={start.ranks}"])
        report = doctor.examine(setup, versions, ignore=set(RULES).difference(*SUSPECTS.values()))
    return {finding.rule: finding for finding in report.findings}


def _explain_start(start: Start, known: dict[str, doctor.Finding]) -> list[Explained]:
    explained, counted, blamed = [], set(), set()
    release = f"This run has DeepSpeed {start.releases.get('deepspeed')}."
    for finding in start.findings:
        message, fix, evidence = finding.message, finding.fix, tuple[str, ...]()
        if finding.severity != "note":
            message += "" if finding.rule in counted else _how_often(start, finding.rule)
            counted.add(finding.rule)
            suspects = (known[rule] for rule in SUSPECTS.get(finding.rule, ()) if rule in known)
            if fault := next(suspects, None):
                likely = fault.severity == "error" and finding.rule == "engine-gradients-wrong"
                message += f" {'Likely' if likely else 'Possible'} cause: {fault.message} {release}"
                fix, evidence = fault.fix if likely else f"{fix} Also: {fault.fix}", fault.evidence
                blamed.add(fault.rule)
        explained.append(Explained(replace(finding, message=message, fix=fix), start, evidence))
    for fault in (known[rule] for rule in (*_MISCOUNTS, _RACE) if rule in known.keys() - blamed):
        message = f"{fault.message} {release} No check has shown the fault."
        note = Finding(fault.rule, "note", min(start.steps, default=1), None, message, fault.fix)
        explained.append(Explained(note, start, fault.evidence))
    return explained


def _how_often(start: Start, rule: str) -> str:
    steps = [step for step, record in start.steps.items() if rule in record.seen]
    return f" Seen {len(steps)} times, last at step {max(steps)}." if len(steps) > 1 else ""
