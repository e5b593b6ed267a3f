"""Finding the known faults of a training set-up before it runs. The rules are in `rules/`."""

from minimoment.doctor.report import Finding, Report, examine, stoppers

__all__ = ["Finding", "Report", "examine", "stoppers"]
