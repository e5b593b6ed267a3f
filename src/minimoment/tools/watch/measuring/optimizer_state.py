"""Reads from any torch optimizer's state what optimizers share no interface for."""

import re
from typing import Any

from minimoment.step.state import records_of

#: An optimizer with an option or a state of such a name makes up for the rounding of its weights.
_COMPENSATION_NAMES = re.compile("kahan|compensat|stochastic|master|error|remainder")


def can_lose_updates(optimizer: Any, group: dict[str, Any]) -> bool:
    """Whether an update that leaves a weight's bits unchanged is lost for good.

    It is not if the learning rate is 0, or if the optimizer compensates for rounding. The names of
    its attributes, options and state are searched for that.
    """
    if not group.get("lr"):
        return False
    first_state: Any = next(iter(optimizer.state.values()), {})
    options = {**vars(optimizer), **group}
    if isinstance(first_state, dict):
        options.update(first_state)
    enabled = [key for key, value in options.items() if value is not None and value is not False]
    return not any(_COMPENSATION_NAMES.search(str(key)) for key in enabled)


def has_state(optimizer: Any) -> bool:
    return any(isinstance(state, dict) and state for state in optimizer.state.values())


def counted_steps(optimizer: Any) -> int | None:
    """The steps that went into the state. None for a state that has no count, as SGD's."""
    records = list(optimizer.param_groups)
    for state in optimizer.state.values():
        if isinstance(state, dict):
            records += records_of(state)
    # Under `step_in_backward(accumulate=N)`, "step" counts backward passes and "passes" is N.
    counts = [int(each["step"]) // each.get("passes", 1) for each in records if "step" in each]
    return max(counts, default=None if has_state(optimizer) else 0)
