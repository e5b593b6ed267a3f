"""Limits how deeply a user's JSON is nested, so that the code which walks it can use recursion."""

from typing import Any

MAX_DEPTH = 64
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep, which is the limit"


def check_nesting(value: Any) -> None:
    """Raise RecursionError past the limit, as Python's JSON parser does past its own limit."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    raise RecursionError(TOO_DEEP)
