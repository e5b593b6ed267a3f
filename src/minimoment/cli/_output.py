"""The functions with which every command prints lines, tables, JSON and progress.

Results go to stdout, and progress to stderr. A string may come from a user's file, so brackets are
never read as Rich markup, and control characters are escaped. To style a part, pass a Rich `Text`.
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

#: The width in columns to which paragraphs are wrapped.
WIDTH = 80
#: A line never breaks inside one of these: a flag with its value, a size with its unit, or a word.
_UNBREAKABLE = re.compile(r"--[\w-]+ (?!--)\S+|\S+ [KMGT]?i?B\b\S*|\S+")
#: The console's width when output is redirected. Rich then wraps nothing, so a log can be searched.
_UNLIMITED_WIDTH = 10_000
#: Control characters other than tab and line feed, and those that change the direction of text.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def console(*, stderr: bool = False) -> Console:
    """Make a console without markup. It is not cached, because the streams may be replaced."""
    result = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if isinstance(result.file, io.TextIOWrapper) and result.file.errors != "backslashreplace":
        # A name may have characters that the locale's encoding lacks.
        result.file.reconfigure(errors="backslashreplace")
    if not result.is_terminal:
        result.width = _UNLIMITED_WIDTH
    return result


def _escape_controls(text: str | Text) -> str | Text:
    """Replace each control character by its Python escape sequence."""
    if isinstance(text, str):
        return _CONTROL_CHARACTERS.sub(lambda match: ascii(match.group()).strip("'"), text)
    segments = text.render(console())
    parts = [(str(_escape_controls(segment.text)), segment.style or "") for segment in segments]
    return Text.assemble(*parts, style=text.style)


def say(text: str | Text = "", *, style: str | None = None, stderr: bool = False) -> None:
    """Print a line. The terminal wraps it, so paths and commands can be copied whole."""
    console(stderr=stderr).print(_escape_controls(text), style=style, soft_wrap=True)


def unbreakable_parts(text: str) -> list[str]:
    """Split a text at the places where a line may break."""
    return _UNBREAKABLE.findall(str(_escape_controls(text)))


def wrap_lines(parts: Iterable[str], reserved: int = 0) -> list[str]:
    """Join parts into lines that leave `reserved` columns free. A long part gets its own line."""
    lines: list[str] = []
    width = min(console().width, WIDTH) - reserved
    for part in parts:
        if lines and cell_len(f"{lines[-1]} {part}") <= width:
            lines[-1] += f" {part}"
        else:
            lines.append(part)
    return lines


def say_wrapped(
    text: str, style: str | None = None, *, indent: str = "", hanging: str = ""
) -> None:
    """Print a paragraph without breaking a flag, a size or a path.

    `indent` goes before every line, and `hanging` is added to it after the first line.
    """
    prefix = indent
    for line in wrap_lines(unbreakable_parts(text), reserved=len(indent + hanging)):
        say(prefix + line, style=style)
        prefix = indent + hanging


def print_table(
    headings: Sequence[str],
    rows: Iterable[Sequence[str | Text]],
    *,
    align: str = "",
    width: int = _UNLIMITED_WIDTH,
) -> None:
    """Print a table. `align` has "<" or ">" for each column; columns beyond it are "<"."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading, side in zip(headings, align.ljust(len(headings), "<"), strict=True):
        justify: Any = "right" if side == ">" else "left"
        table.add_column(_escape_controls(heading), justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*(_escape_controls(cell) for cell in row))
    # Rich pads each cell with spaces, so the lines are printed one by one without the last ones.
    out = console()
    options = out.options.update_width(min(width, out.width))
    for line in out.render_lines(table, options, pad=False):
        text = Text.assemble(*((part.text, part.style or "") for part in line))
        text.rstrip()
        out.print(text, soft_wrap=True)


def print_json(value: Any) -> None:
    """Print strict JSON: a number that is not finite becomes null."""
    without_nan = json.loads(json.dumps(value), parse_constant=lambda _: None)
    print(json.dumps(without_nan, indent=2))


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Send all that libraries, C code and compilers print to stderr, so stdout has only results."""
    sys.stdout.flush()
    saved_stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved_stdout, 1)
        os.close(saved_stdout)


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Yield `report(label, done, total)`, which draws a bar on stderr.

    If stderr is not a terminal, it prints a line for each new label and each tenth of the work. The
    bar is redrawn only by `report`, so no thread runs beside the work that is being timed.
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
    last_printed = None

    def report(label: str, done: int, total: int) -> None:
        nonlocal last_printed
        if stderr.is_terminal:
            bar.start()
            bar.update(task, description=label, completed=done, total=total, refresh=True)
            return
        tenths_done = 10 * done // total
        if last_printed != (label, tenths_done):
            last_printed = label, tenths_done
            stderr.print(f"[{done}/{total}] {label}")

    try:
        yield report
    finally:
        if bar.live.is_started:
            bar.stop()
