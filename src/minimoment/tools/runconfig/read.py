"""Stage 1: finding a file, and reading its text within a limit of size."""

import os
import sys
from pathlib import Path

from minimoment.core.errors import InputError
from minimoment.tools.runconfig.origins import Sourced
from minimoment.tools.text import decode_text, read_bytes

LARGEST = 1 << 20


def read_file(file: str) -> str:
    if os.path.isdir(os.path.expanduser(file.replace("\0", ""))):
        hint = "If it holds the model, pass it as --model."
        raise InputError(f"{file} is a folder. Name a file in it. {hint}")
    return decode(read_bytes(file, LARGEST + 1), file)  # A pipe tells no size, and may never end.


def read_stdin() -> str:
    return decode(sys.stdin.buffer.read(LARGEST + 1), "stdin")


def decode(raw: bytes, file: str) -> str:
    if len(raw) > LARGEST:
        raise InputError(f"{file} is over 1 MB, so it is not a config or a launch script.")
    return decode_text(raw, file)


def locate(reference: Sourced) -> str | None:
    """The file that a path in a config means.

    Such a path starts from wherever training is launched, so it is tried from here, from each
    folder above the config, and last by its name alone beside the config.
    """
    written = str(reference.value)
    tried = [written]
    if reference.origin.kind == "file" and os.path.isfile(reference.origin.file):
        folder = Path(reference.origin.file).parent
        written = written.replace("\\", "/")
        tried += [str(above / written) for above in (folder, *folder.resolve().parents)]
        tried.append(str(folder / written.rpartition("/")[2]))
    paths = (os.path.expanduser(path) for path in tried if path.isprintable())
    return next(filter(os.path.isfile, paths), None)
