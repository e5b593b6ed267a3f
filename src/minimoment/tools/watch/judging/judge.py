"""Applies the rules to each reading, logs what they find, and passes both to the records."""

import logging
from collections import Counter
from typing import SupportsFloat

import numpy as np

from minimoment.tools.findings import Finding
from minimoment.tools.runconfig.origins import printable
from minimoment.tools.watch.judging.audit import audit
from minimoment.tools.watch.judging.rules import RULES, Evidence, GradientSpike, NoGradient
from minimoment.tools.watch.readings import Parameters, Reading
from minimoment.tools.watch.records import RecordWriter

_logger = logging.getLogger("minimoment.watch")
#: How many findings of one rule and severity are logged and recorded. Later ones are only counted.
_MAX_FINDINGS = {"error": 20, "warning": 20, "note": 1}


class Judge:
    """Reports a fault when it begins or changes severity, and not again while it lasts.

    Attributes:
        metrics: The latest value of each metric, for a Trainer's loggers.
    """

    def __init__(self, parameters: Parameters, writer: RecordWriter) -> None:
        self._parameters, self._writer = parameters, writer
        self._rules = [rule(parameters) for rule in RULES]
        self._previous_finding: dict[str, Finding | None] = {}
        self._counts: Counter[tuple[str, str]] = Counter()
        self.metrics: dict[str, float] = {"findings": 0, "skipped_steps": 0}

    @np.errstate(all="ignore")
    def process(self, reading: Reading) -> None:
        result = audit(reading, reading.check, self._parameters.numels) if reading.check else None
        evidence = Evidence(reading, result)
        fired_rules = []
        for rule in self._rules:
            if not rule.observe(evidence):
                continue
            finding = rule.find_fault(evidence)
            self._report_if_new(rule.id, finding)
            if finding and finding.severity != "note":
                fired_rules.append(rule.id)
        metrics = _step_metrics(evidence)
        self.metrics |= metrics
        self.metrics["skipped_steps"] += reading.skipped
        self._writer.add_step(reading, metrics, fired_rules)

    def _report_if_new(self, rule_id: str, finding: Finding | None) -> None:
        previous = self._previous_finding.get(rule_id)
        self._previous_finding[rule_id] = finding
        if finding and previous and _is_same_fault(finding, previous):
            return
        if previous and rule_id == NoGradient.id:  # The tensor has got a gradient after all.
            self._writer.withdraw(rule_id)
        if finding:
            self._report(finding)

    def _report(self, finding: Finding) -> None:
        rule, severity = finding.rule, finding.severity
        self._counts[rule, severity] += 1
        if severity != "note":
            self.metrics["findings"] += 1
        if self._counts[rule, severity] > _MAX_FINDINGS[severity]:
            return
        self._writer.add_finding(finding)
        if severity != "note":
            line = (
                f"minimoment: {severity} {rule} at {finding.where}: {finding.message} "
                f"See: {self._writer.report_command}"
            )
            _logger.log(logging.ERROR if severity == "error" else logging.WARNING, printable(line))


def _is_same_fault(finding: Finding, previous: Finding) -> bool:
    is_about_one_tensor = finding.rule in (NoGradient.id, GradientSpike.id)
    if is_about_one_tensor and finding.parameter != previous.parameter:
        return False
    return finding.severity == previous.severity


def _step_metrics(evidence: Evidence) -> dict[str, float]:
    """The metrics that this step has. docs/watching.md describes each."""
    reading, check = evidence.reading, evidence.reading.check
    metrics: dict[str, SupportsFloat] = {}
    metrics["backward_norm"] = np.linalg.norm(reading.backward_grad_norms)
    if not reading.skipped:
        metrics["optimizer_norm"] = np.linalg.norm(reading.optimizer_grad_norms)
    if reading.loss_scale:
        metrics["loss_scale"] = reading.loss_scale
    if evidence.audit:
        metrics["gradient_error"] = np.median(evidence.audit.errors)
        metrics["worst_gradient_error"] = evidence.audit.errors.max()
    if check and check.peak_memory:
        metrics["peak_memory"] = check.peak_memory
    if check and not reading.skipped:
        sampled = check.weight_squares > 0
        if sampled.any():
            ratios = np.sqrt(check.update_squares / check.weight_squares)
            metrics["update_ratio"] = np.median(ratios[sampled])
    return {name: float(value) for name, value in metrics.items()}
