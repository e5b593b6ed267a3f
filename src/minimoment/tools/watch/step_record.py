"""One step's line of the records, to and from JSON. docs/internals.md describes the keys.

The rules about the loss read nothing but these, so `report` can apply them again with hindsight.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, get_args

from minimoment.tools.watch import norm_codec
from minimoment.tools.watch.readings import MicroBatch

#: The keys that are written only where they are true.
FLAGS = (
    "skipped",
    "fresh_optimizer",
    "recounted",
    "weights_changed",
    "non_finite_weights",
    "adversarial",
    "fp16",
)
_FINGERPRINTS = ("weights_before", "weights", "data")
_BATCH_TYPES = {"rows": (list,)} | {
    each.name: get_args(each.type) or (each.type,)
    for each in fields(MicroBatch)
    if each.name != "rows"
}


@dataclass(frozen=True, slots=True)
class StepRecord:
    """What is kept of a `Reading`.

    Attributes:
        metrics: All its numbers, such as "loss". One that was not finite is NaN, and one that was
            not seen is absent.
        flags: Those of `FLAGS` that are true.
        fired_rules: The rules about gradients and weights that found an error or a warning here.
        encoded_norms: Each tensor's gradient norm at the optimizer, if the line has them.
        encoded_layers: Each layer's gradient norm before any clip.
        moved: The tensors that the update changed most, for their size.
        batch: The micro-batch with the highest loss. It is written only where the loss is unusual.
        weights_before, weights, data: As in `Reading`. The first is in a start's first step only.
    """

    step: int
    metrics: dict[str, float]
    flags: tuple[str, ...] = ()
    fired_rules: tuple[str, ...] = ()
    encoded_norms: str | None = None
    encoded_layers: str | None = None
    moved: tuple[str, ...] = ()
    batch: MicroBatch | None = None
    weights_before: str | None = None
    weights: str | None = None
    data: str | None = None

    @property
    def skipped(self) -> bool:
        return "skipped" in self.flags

    def __getitem__(self, metric: str) -> float:
        """The metric, or NaN if it is absent."""
        return self.metrics.get(metric, math.nan)


def to_json(record: StepRecord, row_of_name: Mapping[str, int]) -> dict[str, Any]:
    line: dict[str, Any] = {"step": record.step}
    for name, value in record.metrics.items():
        line[name] = value if math.isfinite(value) else None  # JSON has no NaN or inf.
    others = {
        **dict.fromkeys(record.flags, True),
        "seen": record.fired_rules,
        "moved": [row_of_name[name] for name in record.moved],
        "batch": record.batch and asdict(record.batch),
        **{name: getattr(record, name) for name in _FINGERPRINTS},
        "layers": record.encoded_layers,
        "sizes": record.encoded_norms,
    }
    return line | {key: value for key, value in others.items() if value}


def from_json(line: Any, parameters: Sequence[str], layer_count: int) -> StepRecord:
    """A damaged line raises a built-in exception. Keys that are not known are passed over."""
    step = require_type(line.pop("step"), int)
    flags = tuple(name for name in FLAGS if name in line and require_type(line.pop(name), bool))
    return StepRecord(
        step,
        flags=flags,
        fired_rules=tuple(line.pop("seen", ())),
        encoded_norms=_checked_norms(line.pop("sizes", None), len(parameters)),
        encoded_layers=_checked_norms(line.pop("layers", None), layer_count),
        moved=tuple(parameters[row] for row in line.pop("moved", ())),
        batch=_parse_batch(line.pop("batch")) if "batch" in line else None,
        **{name: require_type(line.pop(name), str) for name in _FINGERPRINTS if name in line},
        metrics={
            name: math.nan if value is None else float(value)
            for name, value in line.items()
            if isinstance(value, int | float | None)
        },
    )


def require_type(value: Any, *expected: Any) -> Any:
    if type(value) not in expected:
        raise TypeError(value)
    return value


def _checked_norms(text: str | None, count: int) -> str | None:
    if text is not None and not norm_codec.is_valid(text, count):
        raise ValueError(text)
    return text


def _parse_batch(values: Any) -> MicroBatch:
    batch = MicroBatch(
        **{key: require_type(values[key], *_BATCH_TYPES[key]) for key in _BATCH_TYPES}
    )
    for row in batch.rows:
        require_type(row, int)
    return batch
