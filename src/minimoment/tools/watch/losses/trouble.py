"""A finding together with the steps that it covers."""

from typing import NamedTuple

from minimoment.tools.findings import Finding


class Trouble(NamedTuple):
    """A finding that begins at its `step`.

    Attributes:
        last_step: The last step at which it still showed.
        last_good_step: The last step whose checkpoint is free of it, or None if going back to one
            would not help.
        lead: How many steps earlier its cause may already have made other rules fire.
        may_be_mixture: It is a spike that a batch of another sound data set could cause.
    """

    finding: Finding
    last_step: int
    last_good_step: int | None = None
    lead: int = 0
    may_be_mixture: bool = False

    @property
    def step(self) -> int:
        return self.finding.step or 0
