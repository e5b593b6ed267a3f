"""Applies the rules to each reading, logs what they find, and passes both to the records."""

import logging
import math
from collections import Counter
from dataclasses import replace
from typing import SupportsFloat

import numpy as np

from minimoment.tools.findings import Finding
from minimoment.tools.runconfig.origins import printable
from minimoment.tools.watch import norm_codec
from minimoment.tools.watch.judging.audit import audit
from minimoment.tools.watch.judging.history import History
from minimoment.tools.watch.judging.rules import (
    RULES,
    Evidence,
    GradientSpike,
    NoGradient,
    NonFiniteGradient,
)
from minimoment.tools.watch.layers import Layers
from minimoment.tools.watch.losses import non_finite
from minimoment.tools.watch.readings import Parameters, Reading
from minimoment.tools.watch.records import RecordWriter
from minimoment.tools.watch.step_record import StepRecord

_logger = logging.getLogger("minimoment.watch")
#: How many findings of one rule and severity are logged and recorded. Later ones are only counted.
_MAX_FINDINGS = {"error": 20, "warning": 20, "note": 1}
#: How many tensors a step names as those that moved most.
_MOVED = 3


class Judge:
    """Reports a fault when it begins or changes severity, and not again while it lasts.

    Args:
        history: That of the judge before this one. None begins one at the first reading.

    Attributes:
        metrics: The latest value of each metric, for a Trainer's loggers.
    """

    def __init__(
        self, parameters: Parameters, writer: RecordWriter, history: History | None = None
    ) -> None:
        self.history = history
        self.metrics: dict[str, float] = {"findings": 0, "skipped_steps": 0}
        self._parameters, self._writer = parameters, writer
        self._layers = Layers(parameters.names)
        self._rules = [rule(parameters) for rule in RULES]
        self._previous_finding: dict[str, Finding | None] = {}
        self._logged_of_loss: set[tuple[str, int]] = set()
        self._counts: Counter[tuple[str, str]] = Counter()
        self._weights: str | None = None  # the fingerprint after the last step
        self._began_at_zero = np.zeros(len(parameters.names), bool)

    @np.errstate(all="ignore")
    def process(self, reading: Reading) -> None:
        weights_changed = self._weights not in (None, reading.weights_before)
        self._weights = reading.weights
        if self.history is None:
            self.history = History(self._writer.folder, self._writer.path, reading)
        else:
            reading = replace(reading, weights_before=None)
        reading = replace(reading, step=reading.step + self.history.offset)
        result = audit(reading, reading.check, self._parameters.numels) if reading.check else None
        evidence = Evidence(reading, result)
        findings = {
            rule.id: rule.find_fault(evidence) for rule in self._rules if rule.observe(evidence)
        }
        fired_rules = [rule for rule, each in findings.items() if each and each.severity != "note"]
        metrics = _step_metrics(evidence)
        record = self._record_of(reading, metrics, fired_rules, weights_changed)

        loss_rules = self.history.loss_rules
        for trouble in (*loss_rules.add(record), *loss_rules.ongoing()):
            self._log_of_loss(trouble.finding)
        for rule_id, finding in findings.items():
            self._report_if_new(rule_id, finding)
        self.metrics |= metrics
        self.metrics["skipped_steps"] += reading.skipped
        self._writer.add_step(
            record if loss_rules.needs_batch(record) else replace(record, batch=None)
        )

    def add_checkpoint(self, path: str, steps_taken: int) -> None:
        if self.history:
            self._writer.add_checkpoint(path, steps_taken + self.history.offset)

    def _record_of(
        self,
        reading: Reading,
        metrics: dict[str, float],
        fired_rules: list[str],
        weights_changed: bool,
    ) -> StepRecord:
        numbers = {} if reading.loss is None else {"loss": _rounded(reading.loss, digits=7)}
        numbers["lr"] = _rounded(reading.lr, digits=5)
        numbers |= {name: _rounded(value, digits=4) for name, value in metrics.items()}
        exact = {"loss_scale": reading.loss_scale, "labels": reading.labels}
        exact["passes"] = reading.passes if reading.passes > 1 else None
        numbers |= {name: value for name, value in exact.items() if value is not None}
        flags = {
            "skipped": reading.skipped,
            "fresh_optimizer": reading.fresh_optimizer,
            "recounted": reading.weights_before and self.history and self.history.offset,
            "weights_changed": weights_changed,
            "non_finite_weights": not reading.weights_are_finite,
            "adversarial": reading.adversarial,
            "fp16": reading.uses_fp16 and not math.isfinite(reading.loss or 0),
        }
        norms = reading.optimizer_grad_norms
        digits = 0 if reading.skipped else norm_codec.digits_at(reading.step, len(norms))
        return StepRecord(
            step=reading.step,
            metrics=numbers,
            flags=tuple(name for name, is_set in flags.items() if is_set),
            fired_rules=tuple(fired_rules),
            encoded_norms=norm_codec.encode(norms, digits) if digits else None,
            encoded_layers=norm_codec.encode(self._layers.norms(reading.backward_grad_norms), 2),
            moved=self._moved_most(reading),
            batch=reading.highest_loss,
            weights_before=reading.weights_before,
            weights=reading.weights,
            data=reading.data,
        )

    def _moved_most(self, reading: Reading) -> tuple[str, ...]:
        """A tensor that began at zero, such as a bias, always moves far for its size."""
        self._began_at_zero |= np.isinf(reading.update_ratios)
        ratios = np.where(self._began_at_zero, 0, np.nan_to_num(reading.update_ratios))
        rows = np.argsort(-ratios, kind="stable")[:_MOVED]
        return tuple(self._parameters.names[row] for row in rows if ratios[row] > 0)

    def _log_of_loss(self, finding: Finding) -> None:
        """It is not recorded: `minimoment report` finds it again, and knows how it ended."""
        key = finding.rule, finding.step or 0
        if finding.severity != "note" and key not in self._logged_of_loss:
            self._logged_of_loss.add(key)
            # A NaN gradient at the step before has been logged, and this is its effect.
            gradient = self._previous_finding.get(NonFiniteGradient.id)
            is_told = finding.rule == non_finite.RULE and gradient and gradient.severity == "error"
            if not is_told and self._count(finding):
                self._log(finding)

    def _report_if_new(self, rule_id: str, finding: Finding | None) -> None:
        previous = self._previous_finding.get(rule_id)
        self._previous_finding[rule_id] = finding
        if finding and previous and _is_same_fault(finding, previous):
            return
        if previous and rule_id == NoGradient.id:  # The tensor has got a gradient after all.
            self._writer.withdraw(rule_id)
        if finding and self._count(finding):
            self._writer.add_finding(finding)
            if finding.severity != "note":
                self._log(finding)

    def _count(self, finding: Finding) -> bool:
        """Returns whether the finding is still among the first of its kind."""
        self._counts[finding.rule, finding.severity] += 1
        self.metrics["findings"] += finding.severity != "note"
        return self._counts[finding.rule, finding.severity] <= _MAX_FINDINGS[finding.severity]

    def _log(self, finding: Finding) -> None:
        line = (
            f"minimoment: {finding.severity} {finding.rule} at {finding.where}: {finding.message} "
            f"See: {self._writer.report_command}"
        )
        level = logging.ERROR if finding.severity == "error" else logging.WARNING
        _logger.log(level, printable(line))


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
        ratios = reading.update_ratios[~np.isinf(reading.update_ratios)]
        if len(ratios):
            metrics["update_ratio"] = np.median(ratios)
    if reading.loss_scale:
        metrics["loss_scale"] = reading.loss_scale
    if evidence.audit:
        metrics["gradient_error"] = np.median(evidence.audit.errors)
        metrics["worst_gradient_error"] = evidence.audit.errors.max()
    if check and check.peak_memory:
        metrics["peak_memory"] = check.peak_memory
    return {name: float(value) for name, value in metrics.items()}


def _rounded(value: float, *, digits: int) -> float:
    """The value with so many significant digits. An inf becomes NaN, as it does in the file."""
    return float(f"{value:.{digits}g}") if math.isfinite(value) else math.nan
