"""How every command prints.

Results go to stdout, and progress to stderr. What comes from a user's file stays text: brackets are
never read as Rich markup, and control characters are spelt out. For a style, pass a Rich `Text`.
"""

import io
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

#: The columns that an answer for people keeps to.
WIDTH = 80
#: A flag with its value, a size with its unit, or any other word.
_UNIT = re.compile(r"--[\w-]+ (?!--)\S+|\S+ [KMGT]?i?B\b\S*|\S+")
#: Off a terminal nothing is wrapped or cut, so that a log can be searched by line.
_UNBOUNDED = 10_000
#: What a terminal would obey, but for tabs and line feeds, and what reorders the text around it.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def console(*, stderr: bool = False) -> Console:
    """A console on the stream of this moment, which takes strings literally."""
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if isinstance(made.file, io.TextIOWrapper) and made.file.errors != "backslashreplace":
        made.file.reconfigure(errors="backslashreplace")  # A name that the locale cannot spell.
    if not made.is_terminal:
        made.width = _UNBOUNDED
    return made


def _literal(text: str | Text) -> str | Text:
    """The text with its control characters as Python escapes them."""
    if isinstance(text, str):
        return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
    parts = ((str(_literal(part.text)), part.style or "") for part in text.render(console()))
    return Text.assemble(*parts, style=text.style)


def say(text: str | Text = "", *, style: str | None = None, stderr: bool = False) -> None:
    """Print a line. The terminal wraps it, so paths and commands can be copied whole."""
    console(stderr=stderr).print(_literal(text), style=style, soft_wrap=True)


def units_of(text: str) -> list[str]:
    """The parts of a text between which a line may break."""
    return _UNIT.findall(str(_literal(text)))


def fill(units: Iterable[str], reserved: int = 0) -> list[str]:
    """Lines that leave `reserved` of the columns free. A unit that is too long has its own."""
    lines: list[str] = []
    width = min(console().width, WIDTH) - reserved
    for unit in units:
        if lines and cell_len(joined := f"{lines[-1]} {unit}") <= width:
            lines[-1] = joined
        else:
            lines.append(unit)
    return lines


def say_wrapped(
    text: str, style: str | None = None, *, indent: str = "", hanging: str = ""
) -> None:
    """Print a paragraph, and break no flag, size or path. `hanging` indents the later lines."""
    for at, line in enumerate(fill(units_of(text), len(indent + hanging))):
        say(indent + hanging * bool(at) + line, style=style)


def print_table(
    headings: Sequence[str],
    rows: Iterable[Sequence[str | Text]],
    *,
    align: str = "",
    width: int = _UNBOUNDED,
) -> None:
    """Print a table. `align` has "<" or ">" for each column; columns beyond it are "<"."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading, side in zip(headings, align.ljust(len(headings), "<"), strict=True):
        justify: Any = "right" if side == ">" else "left"
        table.add_column(_literal(heading), justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*map(_literal, row))
    out = console()
    for line in out.render_lines(table, out.options.update_width(min(width, out.width)), pad=False):
        text = Text.assemble(*((part.text, part.style or "") for part in line))
        text.rstrip()
        out.print(text, soft_wrap=True)


def print_json(value: Any) -> None:
    """Print strict JSON: a number that is not finite becomes null."""
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2))


def format_bytes(count: float) -> str:
    """A size in the largest binary unit that it fills, such as "1.50 GiB"."""
    unit, size = unit_for(count)
    return f"{count / size:.{2 * (size > 1)}f} {unit}"


def unit_for(count: float) -> tuple[str, int]:
    units = (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))
    return next((unit for unit in units if abs(count) >= unit[1]), ("B", 1))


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
