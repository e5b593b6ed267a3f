"""Tables for the docs."""

from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    """A Markdown table. The columns after the first `labels` hold figures."""
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    lines.insert(1, "|---" * labels + "|--:" * (len(header) - labels) + "|")
    return "\n".join(lines)
