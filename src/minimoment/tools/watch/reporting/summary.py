"""How much of a run was seen, so that "no findings" can be judged."""

import math
from typing import Any

from minimoment.tools.watch.reporting.reader import RecordedRun


def summarise(run: RecordedRun) -> dict[str, Any]:
    records, latest = [record for _, record in run.timeline().values()], run.starts[-1]

    def series(name: str) -> list[float]:
        return [record.figures[name] for record in records if name in record.figures]

    losses, errors = series("loss") or [math.nan], series("worst_gradient_error")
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
