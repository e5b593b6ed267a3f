"""Numbers of bytes, as a user reads them."""

_BYTE_UNITS = (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))


def format_bytes(count: float) -> str:
    """A size in the largest binary unit that it fills, such as "1.50 GiB"."""
    unit, unit_bytes = byte_unit_for(count)
    decimals = 2 if unit_bytes > 1 else 0
    return f"{count / unit_bytes:.{decimals}f} {unit}"


def byte_unit_for(count: float) -> tuple[str, int]:
    """The name and the size of the largest binary unit that `count` bytes fill."""
    for unit, unit_bytes in _BYTE_UNITS:
        if abs(count) >= unit_bytes:
            return unit, unit_bytes
    return "B", 1
