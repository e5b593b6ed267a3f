"""Compares two runs for `minimoment report`: where they diverge, and which settings differ."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from minimoment.core.errors import InputError
from minimoment.tools.findings import Finding, count_tensors
from minimoment.tools.watch import norm_codec
from minimoment.tools.watch.readings import Array
from minimoment.tools.watch.runs import RecordedRun, Start
from minimoment.tools.watch.step_record import StepRecord

#: The relative difference that rounding alone may cause in a gradient's norm.
_ROUNDING_FP32, _ROUNDING_16_BITS = 1e-3, 5e-2
#: Runs have also diverged once they differ by this many times as much as they ever did before.
_JUMP = 100


def differing_settings(a: RecordedRun, b: RecordedRun) -> dict[str, tuple[Any, Any]]:
    """The settings that differ between the runs' latest starts, by dotted name. None is absent."""
    settings_a, settings_b = _flat_settings(a.starts[-1]), _flat_settings(b.starts[-1])
    return {
        name: (settings_a.get(name), settings_b.get(name))
        for name in settings_a | settings_b
        if settings_a.get(name) != settings_b.get(name)
    }


def _flat_settings(start: Start) -> dict[str, Any]:
    return dict(_flatten({"ranks": start.ranks, "releases": start.releases, **start.settings}))


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


class _Difference(NamedTuple):
    """How the gradients of two runs differ at one step.

    Attributes:
        description: A sentence or two for the finding. Empty if they agree.
        parameter: The tensor to blame, if there is one.
        largest_gap: The largest relative difference between two norms.
    """

    description: str = ""
    parameter: str | None = None
    largest_gap: float = 0.0


class _SharedTensors(NamedTuple):
    """The tensors that two starts both train, and their rows in each."""

    names: list[str]
    rows_a: Array
    rows_b: Array


@np.errstate(all="ignore")
def find_divergence(a: RecordedRun, b: RecordedRun) -> Finding | None:
    """The first step at which the loss or a gradient differs by more than rounding explains."""
    gradients = _GradientComparison(a, b)
    timeline_a, timeline_b = gradients.timeline_a, gradients.timeline_b
    common_steps = [step for step in timeline_a if step in timeline_b]
    if not common_steps:
        raise InputError(f"{a.name} and {b.name} have no recorded step in common.")
    in_16_bits = any(_is_in_16_bits(start) for start in (*a.starts, *b.starts))
    rounding = _ROUNDING_16_BITS if in_16_bits else _ROUNDING_FP32
    tolerance, largest_gap = rounding, 0.0
    lr_differs_since = None

    for step in common_steps:
        metrics_a, metrics_b = timeline_a[step].record.metrics, timeline_b[step].record.metrics
        losses = metrics_a.get("loss", math.nan), metrics_b.get("loss", math.nan)
        loss_gap = _relative_gap(*losses)
        losses_agree = loss_gap <= tolerance + 1e-6
        difference = gradients.at(step, tolerance)
        if difference.description or not losses_agree:
            return _divergence_finding(
                step,
                difference,
                differing_losses=None if losses_agree else losses,
                is_first_step=step == common_steps[0],
                lr_differs_since=lr_differs_since,
            )
        if lr_differs_since is None and metrics_a.get("lr") != metrics_b.get("lr"):
            lr_differs_since = step
        # Runs that have agreed more closely than rounding requires get a tighter tolerance.
        largest_gap = max(largest_gap, difference.largest_gap, loss_gap)
        tolerance = min(rounding, _JUMP * largest_gap + 1e-5)
    return None


def _is_in_16_bits(start: Start) -> bool:
    trainer = start.settings.get("trainer")
    mixed_precision = isinstance(trainer, dict) and (trainer.get("bf16") or trainer.get("fp16"))
    return bool(mixed_precision) or "16" in str(start.settings.get("dtype"))


def _relative_gap(a: float, b: float) -> float:
    """Two NaNs agree. One NaN gives NaN, which passes no tolerance."""
    if math.isnan(a) and math.isnan(b):
        return 0.0
    return abs(a - b) / max(abs(a), abs(b), 1e-30)


class _GradientComparison:
    """Compares the recorded gradient norms of two runs, a step at a time."""

    def __init__(self, a: RecordedRun, b: RecordedRun) -> None:
        self._name_a, self._name_b = a.name, b.name
        self.timeline_a, self.timeline_b = a.timeline(), b.timeline()
        self._shared: dict[tuple[Start, Start], _SharedTensors] = {}

    def at(self, step: int, tolerance: float) -> _Difference:
        start_a, record_a = self.timeline_a[step]
        start_b, record_b = self.timeline_b[step]
        if record_a.skipped != record_b.skipped:
            name = self._name_a if record_a.skipped else self._name_b
            return _Difference(f"Only {name} skipped this step.")
        if not (record_a.encoded_norms and record_b.encoded_norms):
            return _Difference()

        shared = self._shared_tensors(start_a, start_b)
        norms_a = start_a.grad_norms(record_a)[shared.rows_a]
        norms_b = start_b.grad_norms(record_b)[shared.rows_b]
        digits = min(_digits(start_a, record_a), _digits(start_b, record_b))
        limit = tolerance + 2 * norm_codec.precision(digits)
        log_ratios = _log_ratios(norms_a, norms_b)
        gaps = abs(log_ratios)
        if gaps.max() <= limit:
            return _Difference(largest_gap=gaps.max())
        index = _tensor_to_blame(log_ratios, limit)
        description = (
            f"Its gradient's norm is {norms_a[index]:.6g} in {self._name_a} and "
            f"{norms_b[index]:.6g} in {self._name_b}. They differ in "
            f"{count_tensors((~(gaps <= limit)).sum(), len(shared.names))}."
        )
        return _Difference(description, shared.names[index], gaps.max())

    def _shared_tensors(self, a: Start, b: Start) -> _SharedTensors:
        if (a, b) not in self._shared:
            rows_a = {name: row for row, name in enumerate(a.parameters)}
            rows_b = {name: row for row, name in enumerate(b.parameters)}
            names = [name for name in rows_a if name in rows_b]
            if not names:
                raise InputError(
                    f"{self._name_a} and {self._name_b} train no tensor of the same name."
                )
            self._shared[a, b] = _SharedTensors(
                names,
                rows_a=np.array([rows_a[name] for name in names]),
                rows_b=np.array([rows_b[name] for name in names]),
            )
        return self._shared[a, b]


def _digits(start: Start, record: StepRecord) -> int:
    return len(record.encoded_norms or "") // len(start.parameters)


def _log_ratios(a: Array, b: Array) -> Array:
    """log(a / b). A floor is added to both, so that a gradient of mere rounding noise gives 0."""
    floor = 1e-4 * np.nan_to_num(np.fmax(a, b)).max() + 1e-30
    log_ratios = np.log((a + floor) / (b + floor))
    return np.where(np.isnan(a) & np.isnan(b), 0, np.nan_to_num(log_ratios, nan=np.inf))


def _tensor_to_blame(log_ratios: Array, limit: float) -> int:
    """A clip spreads one tensor's change over all, so prefer the one that stands out from them."""
    from_median = np.nan_to_num(abs(log_ratios - np.median(log_ratios)))
    if len(log_ratios) > 2 and from_median.max() > limit:
        return int(np.argmax(from_median))
    return int(np.argmax(abs(log_ratios)))


def _divergence_finding(
    step: int,
    difference: _Difference,
    *,
    differing_losses: tuple[float, float] | None,
    is_first_step: bool,
    lr_differs_since: int | None,
) -> Finding:
    if differing_losses is None:
        losses = "Their losses still agree."
        fix = (
            "The forward passes agree, so look at the settings of the engine, the clip and the "
            "loss."
        )
    else:
        loss_a, loss_b = differing_losses
        losses = f"Their losses are {loss_a:.7g} and {loss_b:.7g}."
        fix = "Look at the settings of the optimizer, and at whether this step's batch is the same."
        if is_first_step:
            fix = "They begin with other weights or batches. To compare them, use the same seeds."
    message = f"{difference.description} {losses}"
    if not is_first_step:
        message = f"The runs agree up to here. {message}"
    if lr_differs_since:
        message += f" Their learning rates have differed since step {lr_differs_since}."
    return Finding(
        rule="runs-part",
        severity="note",
        step=step,
        parameter=difference.parameter,
        message=message.strip(),
        fix=fix,
    )
