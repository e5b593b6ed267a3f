"""`minimoment doctor`: finds the known faults of a training set-up before it runs.

Read in this order:

    report.py       `examine` applies every rule to a set-up, and returns the findings
    rule.py         how a rule is written, and what it can look at
    rules/          the rules, one file for each topic

The other files supply the rules with library releases and their names, model sizes and links to
evidence.
"""

from minimoment.tools.doctor.report import Report, blocking_errors, examine
from minimoment.tools.findings import Finding

__all__ = ["Finding", "Report", "blocking_errors", "examine"]
