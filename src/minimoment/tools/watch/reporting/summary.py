"""Summarises a run for the report, so that the user can tell how much "no findings" covers."""

import math
from typing import Any

from minimoment.tools.watch.runs import RecordedRun


def summarise(run: RecordedRun) -> dict[str, Any]:
    """One entry of "runs" in the output of `minimoment report --json`."""
    records = list(run.records().values())
    latest = run.starts[-1]

    def series(name: str) -> list[float]:
        return [record.metrics[name] for record in records if name in record.metrics]

    losses = series("loss") or [math.nan]
    finite = [record for record in records if math.isfinite(record["loss"])]
    lowest = min(finite, key=lambda record: record["loss"], default=None)
    highest = max(finite, key=lambda record: record["loss"], default=None)
    errors = series("worst_gradient_error")
    return {
        "name": run.name,
        "starts": len(run.starts),
        "ranks": latest.ranks,
        "every": latest.every,
        "releases": latest.releases,
        "steps": len(records),
        "first_step": records[0].step if records else None,
        "last_step": records[-1].step if records else None,
        "skipped": sum(record.skipped for record in records),
        "first_loss": losses[0],
        "last_loss": losses[-1],
        "lowest_loss": lowest and lowest["loss"],
        "lowest_loss_step": lowest and lowest.step,
        "highest_loss": highest and highest["loss"],
        "highest_loss_step": highest and highest.step,
        "non_finite_losses": len(series("loss")) - len(finite),
        "missing_losses": len(records) - len(series("loss")),
        "adversarial": any("adversarial" in record.flags for record in records),
        "checks": len(errors),
        "worst_gradient_error": max(errors, default=None),
        "peak_memory": max(series("peak_memory"), default=None),
        "notes": [note for start in run.starts for note in start.notes],
    }
