"""Applying the rules to each reading, and keeping and saying what they find."""

import logging
from collections import Counter
from typing import SupportsFloat

import numpy as np

from minimoment.tools.findings import Finding
from minimoment.tools.runconfig.origins import printable
from minimoment.tools.watch.judging.audit import audit
from minimoment.tools.watch.judging.rules import RULES, Evidence, GradientSpike, NoGradient
from minimoment.tools.watch.readings import Parameters, Reading
from minimoment.tools.watch.records import Journal

_logger = logging.getLogger("minimoment.watch")
#: The findings of one rule that are kept, for each severity. Later ones are only counted.
_MOST = {"error": 20, "warning": 20, "note": 1}


class Judge:
    """A fault is a finding when it begins or grows graver, and not again while it lasts.

    Attributes:
        figures: The latest main figures, for a Trainer's loggers.
    """

    def __init__(self, parameters: Parameters, journal: Journal) -> None:
        self._parameters, self._journal = parameters, journal
        self._rules = [rule(parameters) for rule in RULES]
        self._lasting: dict[str, Finding | None] = {}
        self._counts: Counter[tuple[str, str]] = Counter()
        self.figures: dict[str, float] = {"findings": 0, "skipped_steps": 0}

    @np.errstate(all="ignore")
    def consider(self, reading: Reading) -> None:
        check = reading.check
        outcome = audit(reading, check, self._parameters.numels) if check else None
        evidence = Evidence(reading, outcome)
        seen = []
        for rule in (rule for rule in self._rules if rule.applies(evidence)):
            finding, before = rule.judge(evidence), self._lasting.get(rule.id)
            self._lasting[rule.id] = finding
            seen += [rule.id] if finding and finding.severity != "note" else []
            if finding and before and _is_same_fault(finding, before):
                continue
            if before and rule.id == NoGradient.id:
                self._journal.withdraw(rule.id)
            if finding:
                self._announce(finding)
        figures = _figures(evidence)
        self.figures |= figures
        self.figures["skipped_steps"] += reading.skipped
        self._journal.add_step(reading, figures, seen)

    def _announce(self, finding: Finding) -> None:
        rule, severity = finding.rule, finding.severity
        self._counts[rule, severity] += 1
        self.figures["findings"] += severity != "note"
        if self._counts[rule, severity] > _MOST[severity]:
            return
        self._journal.add_finding(finding)
        if severity != "note":
            line = (
                f"minimoment: {severity} {rule} at {finding.where}: {finding.message} "
                f"See: {self._journal.command}"
            )
            _logger.log(logging.ERROR if severity == "error" else logging.WARNING, printable(line))


def _is_same_fault(now: Finding, before: Finding) -> bool:
    about_one_tensor = now.rule in (NoGradient.id, GradientSpike.id)
    moved = about_one_tensor and now.parameter != before.parameter
    return now.severity == before.severity and not moved


def _figures(evidence: Evidence) -> dict[str, float]:
    reading, check, outcome = evidence.reading, evidence.reading.check, evidence.audit
    figures: dict[str, SupportsFloat] = {"backward_norm": np.linalg.norm(reading.made)}
    if not reading.skipped:
        figures["optimizer_norm"] = np.linalg.norm(reading.received)
    if reading.loss_scale:
        figures["loss_scale"] = reading.loss_scale
    if outcome:
        figures["gradient_error"] = np.median(outcome.errors)
        figures["worst_gradient_error"] = outcome.errors.max()
    if check and check.peak_memory:
        figures["peak_memory"] = check.peak_memory
    if check and not reading.skipped and (sampled := check.weights > 0).any():
        figures["update_ratio"] = np.median(np.sqrt(check.updates / check.weights)[sampled])
    return {name: float(value) for name, value in figures.items()}
