"""The JSON keys of a watch's findings, and a phrase that several of their messages use."""

#: The same in the records and in the output of `minimoment report --json`.
FINDING_KEYS = ("rule", "severity", "step", "parameter", "message", "fix")


def count_tensors(count: int, total: int) -> str:
    """A phrase such as "3 of 21 tensors" or "all 21 tensors"."""
    return f"all {total} tensors" if count == total > 1 else f"{count} of {total} tensors"
