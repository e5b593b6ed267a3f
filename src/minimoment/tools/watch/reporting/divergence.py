"""Where two runs part, and which of their settings differ."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from minimoment.core.errors import InputError
from minimoment.tools.findings import Finding
from minimoment.tools.watch import sizes
from minimoment.tools.watch.findings import count_tensors
from minimoment.tools.watch.readings import Array
from minimoment.tools.watch.reporting.reader import RecordedRun, Start, StepRecord

#: What rounding alone may do to a gradient's norm, in fp32 and in 16 bits.
_ROUNDING, _ROUNDING_16 = 1e-3, 5e-2
#: Runs have parted once they differ by this many times as much as they ever did before.
_JUMP = 100


def differing_settings(a: RecordedRun, b: RecordedRun) -> dict[str, tuple[Any, Any]]:
    """Of their latest starts, by dotted name. None stands for a setting that one run lacks."""
    first, second = (
        dict(_flat({"ranks": start.ranks, "releases": start.releases, **start.settings}))
        for start in (a.starts[-1], b.starts[-1])
    )
    pairs = {name: (first.get(name), second.get(name)) for name in first | second}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


@np.errstate(all="ignore")
def find_divergence(a: RecordedRun, b: RecordedRun) -> Finding | None:
    """The first step at which the loss or a gradient differs by more than rounding explains."""
    first, second = a.timeline(), b.timeline()
    if not (common := [step for step in first if step in second]):
        raise InputError(f"{a.name} and {b.name} have no recorded step in common.")
    in_16_bits = any(map(_is_in_16_bits, (*a.starts, *b.starts)))
    tolerance = rounding = _ROUNDING_16 if in_16_bits else _ROUNDING
    greatest, other_rate = 0.0, None
    pairings: dict[tuple[Start, Start], tuple[list[str], Array, Array]] = {}
    for step in common:
        (x, one), (y, other) = first[step], second[step]
        losses = [each.figures.get("loss", math.nan) for each in (one, other)]
        gap = 0.0 if all(map(math.isnan, losses)) else abs(losses[0] - losses[1])
        gap /= max(*map(abs, losses), 1e-30) if gap else 1
        name, what = None, _skipped_alone(a, one, b, other)
        if not what and one.sizes and other.sizes:
            if (x, y) not in pairings:
                pairings[x, y] = _pair(a, x, b, y)
            names, rows, other_rows = pairings[x, y]
            norms = x.sizes(one)[rows], y.sizes(other)[other_rows]
            digits = min(len(one.sizes) // len(x.parameters), len(other.sizes) // len(y.parameters))
            limit = tolerance + 2 * sizes.precision(digits)
            gaps = _gaps(*norms)
            if (row := _culprit(gaps, limit)) is not None:
                name = names[row]
                what = (
                    f"Its gradient's norm is {norms[0][row]:.6g} in {a.name} and "
                    f"{norms[1][row]:.6g} in {b.name}. They differ in "
                    f"{count_tensors((~(abs(gaps) <= limit)).sum(), len(names))}."
                )
            greatest = max(greatest, abs(gaps).max())
        same_loss = gap <= tolerance + 1e-6
        if what or not same_loss:
            return _parting(step, name, what, losses, same_loss, step == common[0], other_rate)
        if other_rate is None and one.figures.get("lr") != other.figures.get("lr"):
            other_rate = step
        # Runs that have been closer than rounding allows are held to that.
        greatest = max(greatest, gap)
        tolerance = min(rounding, _JUMP * greatest + 1e-5)
    return None


def _is_in_16_bits(start: Start) -> bool:
    trainer = start.settings.get("trainer")
    mixed = isinstance(trainer, dict) and (trainer.get("bf16") or trainer.get("fp16"))
    return bool(mixed) or "16" in str(start.settings.get("dtype"))


def _skipped_alone(a: RecordedRun, one: StepRecord, b: RecordedRun, other: StepRecord) -> str:
    if one.skipped == other.skipped:
        return ""
    return f"Only {a.name if one.skipped else b.name} skipped this step."


def _pair(a: RecordedRun, x: Start, b: RecordedRun, y: Start) -> tuple[list[str], Array, Array]:
    """The names that both have, and their rows in each."""
    rows, other_rows = ({name: row for row, name in enumerate(each.parameters)} for each in (x, y))
    if not (names := [name for name in rows if name in other_rows]):
        raise InputError(f"{a.name} and {b.name} train no tensor of the same name.")
    return names, np.array([rows[n] for n in names]), np.array([other_rows[n] for n in names])


def _gaps(one: Array, other: Array) -> Array:
    """The logarithm of each ratio. A gradient that is only rounding noise has none to speak of."""
    floor = 1e-4 * np.nan_to_num(np.fmax(one, other)).max() + 1e-30
    gaps = np.log((one + floor) / (other + floor))
    return np.where(np.isnan(one) & np.isnan(other), 0, np.nan_to_num(gaps, nan=np.inf))


def _culprit(gaps: Array, limit: float) -> int | None:
    """A clip spreads one tensor's change over all, so it is the one that stands out from them."""
    if abs(gaps).max() <= limit:
        return None
    apart = np.nan_to_num(abs(gaps - np.median(gaps)))
    return int(np.argmax(apart if len(gaps) > 2 and apart.max() > limit else abs(gaps)))


def _parting(
    step: int,
    name: str | None,
    what: str,
    losses: list[float],
    same_loss: bool,
    at_once: bool,
    other_rate: int | None,
) -> Finding:
    loss = "Their losses still agree."
    fix = "The forward passes agree, so look at the settings of the engine, the clip and the loss."
    if not same_loss:
        loss = f"Their losses are {losses[0]:.7g} and {losses[1]:.7g}."
        fix = "Look at the settings of the optimizer, and at whether this step's batch is the same."
        if at_once:
            fix = "They begin with other weights or batches. To compare them, use the same seeds."
    if other_rate:
        loss += f" Their learning rates have differed since step {other_rate}."
    before = "" if at_once else "The runs agree up to here. "
    return Finding(
        rule="runs-part",
        severity="note",
        step=step,
        parameter=name,
        message=f"{before}{what} {loss}".strip(),
        fix=fix,
    )
