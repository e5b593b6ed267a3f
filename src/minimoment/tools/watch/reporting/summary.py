"""Summarises a run for the report, so that the user can tell how much "no findings" covers."""

import math
from typing import Any

from minimoment.tools.watch.reporting.reader import RecordedRun


def summarise(run: RecordedRun) -> dict[str, Any]:
    """One entry of "runs" in the output of `minimoment report --json`."""
    records = [entry.record for entry in run.timeline().values()]
    latest = run.starts[-1]

    def series(name: str) -> list[float]:
        return [record.metrics[name] for record in records if name in record.metrics]

    losses = series("loss") or [math.nan]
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
        "checks": len(errors),
        "worst_gradient_error": max(errors, default=None),
        "peak_memory": max(series("peak_memory"), default=None),
        "notes": run.notes,
    }
