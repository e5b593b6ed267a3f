"""A limit on how deep a user's JSON goes, so that code which walks it may recurse."""

from typing import Any

DEEPEST = 64
TOO_DEEP = f"is nested more than {DEEPEST} levels deep, which is the limit"


def check_nesting(value: Any) -> None:
    """Raise RecursionError past the limit, as Python's JSON parser does past its own."""
    level = [value]
    for _ in range(DEEPEST + 1):
        if not (level := [each for each in level if isinstance(each, dict | list)]):
            return
        level = [x for each in level for x in (each.values() if isinstance(each, dict) else each)]
    raise RecursionError(TOO_DEEP)
