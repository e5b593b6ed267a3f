"""Exact arithmetic on integers of any size."""


def ceil_div(count: int, size: int) -> int:
    """`count / size`, rounded up."""
    return -(-count // size)
