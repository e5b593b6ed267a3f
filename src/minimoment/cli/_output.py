"""How every command prints.

Results go to stdout, and progress to stderr. A string is always printed as it is: brackets from a
user's file are never read as Rich markup. To style one, pass a `rich.text.Text`.
"""

import io
import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

#: Off a terminal nothing is wrapped or cut, so that a log can be searched by line.
_UNBOUNDED = 10_000


def console(*, stderr: bool = False) -> Console:
    """A console on the stream of this moment, which takes strings literally."""
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if isinstance(made.file, io.TextIOWrapper) and made.file.errors != "backslashreplace":
        made.file.reconfigure(errors="backslashreplace")  # A name that the locale cannot spell.
    if not made.is_terminal:
        made.width = _UNBOUNDED
    return made


def say(text: str | Text = "", *, style: str | None = None, stderr: bool = False) -> None:
    """Print a line. The terminal wraps it, so paths and commands can be copied whole."""
    console(stderr=stderr).print(text, style=style, soft_wrap=True)


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str | Text]], *, align: str = ""
) -> None:
    """Print a table. `align` has "<" or ">" for each column; columns beyond it are "<"."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading, side in zip(headings, align.ljust(len(headings), "<"), strict=True):
        table.add_column(heading, justify="right" if side == ">" else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console().print(table)


def print_json(value: Any) -> None:
    """Print strict JSON: a number that is not finite becomes null."""
    print(json.dumps(_finite(value), indent=2, allow_nan=False))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def format_bytes(count: float) -> str:
    """A size in the largest binary unit that it fills, such as "1.50 GiB"."""
    for unit, size in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(count) >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count:.0f} B"


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keep stdout for the result while libraries, their C code and their compilers print."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Yield `report(label, done, total)`, which draws a bar on stderr.

    Off a terminal it prints a line for each new label and each tenth of the work instead. The bar
    is redrawn only when called, so no thread runs beside the work that is being timed.
    """
    stderr = console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
    )
    bar = Progress(*columns, console=stderr, auto_refresh=False, transient=True)
    task = bar.add_task("", total=None)
    shown = None

    def report(label: str, done: int, total: int) -> None:
        nonlocal shown
        if stderr.is_terminal:
            bar.start()
            bar.update(task, description=label, completed=done, total=total, refresh=True)
        elif shown != (shown := (label, 10 * done // total)):
            stderr.print(f"[{done}/{total}] {label}")

    try:
        yield report
    finally:
        if bar.live.is_started:
            bar.stop()
