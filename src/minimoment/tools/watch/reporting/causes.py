"""Adds likely causes to a run's findings, for `minimoment report`.

It runs `doctor` on the DeepSpeed config and the releases that the run recorded. Where `doctor`
knows a fault that would make a rule of the watch fire, that fault's message and fix are added.
"""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

from minimoment.core.errors import InputError
from minimoment.tools import doctor
from minimoment.tools.doctor.rules import RULES
from minimoment.tools.findings import Finding
from minimoment.tools.runconfig import read_setup
from minimoment.tools.watch.runs import Start

_RACE = "zero-overlap-comm-race"
_WRONG_ACCUMULATION = (
    "zero2-drops-micro-batches",
    "offload-drops-micro-batches",
    "zero1-skips-last-reduce",
    "zero0-bf16-gradients",
)
#: For each rule of the watch, `doctor`'s rules whose fault would make it fire, likeliest first.
SUSPECTS = {
    "engine-gradients-wrong": (*_WRONG_ACCUMULATION, _RACE),
    "non-finite-gradient": (_RACE, "bf16-overflow-unchecked"),
    "gradient-spike": (_RACE,),
    "steps-skipped": (_RACE,),
    "replicas-differ": (_RACE,),
}


def with_known_causes(start: Start) -> list[Finding]:
    """A start's recorded findings. A config that `doctor` cannot read is added to its notes."""
    try:
        known_faults = _known_faults(start)
    except InputError as error:
        known_faults = {}
        start.notes.append(f"{start.path}: doctor cannot read the recorded config: {error}")
    return _explain_start(start, known_faults)


def _known_faults(start: Start) -> dict[str, Finding]:
    """What the rules in `SUSPECTS` find in the recorded DeepSpeed config, by rule id."""
    config = start.settings.get("deepspeed")
    if not config:
        return {}
    libraries = ("deepspeed", "transformers")
    versions = ",".join(f"{name}={start.releases.get(name, 'unknown')}" for name in libraries)
    other_rules = set(RULES).difference(*SUSPECTS.values())
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "deepspeed.json")
        file.write_text(json.dumps(config))
        setup = read_setup([file], [f"--gpus={start.ranks}"])
        report = doctor.examine(setup, versions, ignore=other_rules)
    return {finding.rule: finding for finding in report.findings}


def _explain_start(start: Start, known_faults: dict[str, Finding]) -> list[Finding]:
    """One start's findings with their causes, and a note for each known fault not seen."""
    findings = []
    counted_rules, blamed_rules = set(), set()
    release = f"This run has DeepSpeed {start.releases.get('deepspeed')}."
    for finding in start.findings:
        if finding.severity != "note":
            if finding.rule not in counted_rules:
                counted_rules.add(finding.rule)
                finding = _with_count(finding, start)
            suspects = [rule for rule in SUSPECTS.get(finding.rule, ()) if rule in known_faults]
            if suspects:
                blamed_rules.add(suspects[0])
                finding = _with_cause(finding, known_faults[suspects[0]], release)
        findings.append(finding)

    for rule in (*_WRONG_ACCUMULATION, _RACE):
        if rule in known_faults and rule not in blamed_rules:
            fault = known_faults[rule]
            message = f"{fault.message} {release} No check has shown the fault."
            first_step = min(start.steps, default=1)
            findings.append(replace(fault, severity="note", step=first_step, message=message))
    return findings


def _with_count(finding: Finding, start: Start) -> Finding:
    """Add how often the finding's rule fired, if it did so more than once."""
    steps = [step for step, record in start.steps.items() if finding.rule in record.fired_rules]
    if len(steps) <= 1:
        return finding
    message = f"{finding.message} Seen {len(steps)} times, last at step {max(steps)}."
    return replace(finding, message=message)


def _with_cause(finding: Finding, fault: Finding, release: str) -> Finding:
    """Add the message, the fix and the links of a fault that `doctor` has found."""
    if fault.severity == "error" and finding.rule == "engine-gradients-wrong":
        likelihood, fix = "Likely", fault.fix
    else:
        likelihood, fix = "Possible", f"{finding.fix} Also: {fault.fix}"
    message = f"{finding.message} {likelihood} cause: {fault.message} {release}"
    return replace(finding, message=message, fix=fix, evidence=fault.evidence)
