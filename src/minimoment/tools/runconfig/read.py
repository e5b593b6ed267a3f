"""Stage 1: finds the user's files and returns their text. It knows no training framework."""

import os
import re
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from minimoment.core.errors import InputError
from minimoment.tools.runconfig.origins import Sourced
from minimoment.tools.text import decode_text, read_bytes

MAX_BYTES = 1 << 20
#: The file name in messages about a command that was passed in quotes.
COMMAND_LINE = "the command line"


class InputText(NamedTuple):
    """The text of a file, of standard input, or of a command that was passed in quotes."""

    file: str
    text: str
    #: Whether the file's lines end in CR LF. Those of `text` never do.
    crlf: bool = False


def read_inputs(inputs: Sequence[str | Path], command_names: Collection[str]) -> list[InputText]:
    """Read each path, "-" or command line. A file that is named twice is read once.

    `command_names` are programs, beside the usual launchers, that a command line may start with.
    """
    texts = []
    seen: set[str] = set()
    for given in map(str, inputs):
        if _is_command_line(given, command_names):
            text = _decode(given.encode(errors="replace"), COMMAND_LINE)
            texts.append(InputText(COMMAND_LINE, text))
        elif given in seen:
            continue
        elif given == "-":
            text = _decode(sys.stdin.buffer.read(MAX_BYTES + 1), "stdin")
            texts.append(InputText("stdin", text))
        else:
            texts.append(read_input(given))
        seen.add(given)
    return texts


def _is_command_line(given: str, command_names: Collection[str]) -> bool:
    programs = "|".join([*command_names, r"python[\d.]*", "torchrun", "accelerate", "deepspeed"])
    has_flag = re.search(r"\s--?\w", given)
    starts_program = re.match(rf"(\w+=\S*\s+)*\S*({programs}) ", given)
    return bool(has_flag or starts_program) and not os.path.exists(given.replace("\0", ""))


def read_file(file: str) -> str:
    return read_input(file).text


def read_input(file: str) -> InputText:
    if os.path.isdir(os.path.expanduser(file.replace("\0", ""))):
        hint = "If it holds the model, pass it as --model."
        raise InputError(f"{file} is a folder. Name a file in it. {hint}")
    # The read itself is limited, because a pipe has no size to check and may never end.
    raw = read_bytes(file, MAX_BYTES + 1)
    return InputText(file, _decode(raw, file), crlf=b"\r\n" in raw)


def _decode(raw: bytes, file: str) -> str:
    if len(raw) > MAX_BYTES:
        raise InputError(f"{file} is over 1 MB, so it is not a config or a launch script.")
    return decode_text(raw, file)


def locate(reference: Sourced) -> str | None:
    """Find the file that a path inside a config refers to.

    Such a path is relative to wherever training is launched, which is not known. So it is tried
    from the current folder, then from each folder above the config, and last by its name alone
    beside the config.
    """
    written = str(reference.value)
    candidates = [written]
    if reference.origin.kind == "file" and os.path.isfile(reference.origin.file):
        folder = Path(reference.origin.file).parent
        written = written.replace("\\", "/")
        candidates += [str(above / written) for above in (folder, *folder.resolve().parents)]
        candidates.append(str(folder / written.rpartition("/")[2]))
    for candidate in candidates:
        if candidate.isprintable() and os.path.isfile(os.path.expanduser(candidate)):
            return os.path.expanduser(candidate)
    return None
