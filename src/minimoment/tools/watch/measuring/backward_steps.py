"""Tells when `step_in_backward()` has taken a step, since the loop need not call `step()`."""

from typing import Any


class BackwardStepCounter:
    """It asks the optimizer and not the meter, because a rank that has failed must count too.

    Attributes:
        has_ended_step: The latest pass was a step's last, so a call of `step()` adds nothing.
    """

    def __init__(self) -> None:
        self.has_ended_step = False
        self._passes_seen = self._passes_in_step = 0

    def count_pass(self, handle: Any) -> bool:
        """Returns whether the pass that has just run ends a step. `handle` is the optimizer's."""
        if handle._passes_ended == self._passes_seen:  # It was another model's pass.
            return False
        self._passes_seen = handle._passes_ended
        self._passes_in_step += 1
        # Under a loss scaler, the step ends in `scaler.step()`.
        self.has_ended_step = not handle._scaler and self._passes_in_step >= handle._accumulate
        return self.has_ended_step

    def end_step(self) -> None:
        self._passes_in_step = 0
