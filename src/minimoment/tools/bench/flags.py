"""Check and split the values of the flags that `compare` and `bench` take."""

from collections.abc import Callable, Iterable
from math import inf

from minimoment.core.errors import InputError

#: Called as `report(label, done, total)` to show progress.
Report = Callable[[str, int, int], None]

_UPPER_LIMITS = {
    "steps": 10**6,
    "batch_size": 2**16,
    "sequence_length": 2**20,
    "lora_rank": 2**12,
    "gradient_accumulation_steps": 2**12,
    "rounds": 10**4,
}


def check_ranges(**flags: float | None) -> None:
    """Each flag that is not None must be above zero, finite and within its upper limit."""
    for flag, value in flags.items():
        if value is None:
            continue
        if not 0 < value < inf:
            raise InputError(f"{flag} must be above 0 and finite, not {value}.")
        limit = _UPPER_LIMITS.get(flag, inf)
        if value > limit:
            raise InputError(f"--{flag} {value} is above the limit of {limit:,}. Lower it.")


def split_names(values: Iterable[str] | None) -> list[str]:
    """The distinct names, in order, in a flag that may be repeated and may contain commas."""
    names = [name.strip() for value in values or () for name in value.split(",")]
    return list(dict.fromkeys(name for name in names if name))
