"""Finding the known faults of a training set-up before it runs. The rules are in `rules/`."""

from minimoment.tools.doctor.report import Finding, Report, blocking_errors, examine

__all__ = ["Finding", "Report", "blocking_errors", "examine"]
