"""Reads a user's text file, whichever editor or shell saved it. Every tool reads text with this."""

import json
from pathlib import Path

from minimoment.core.errors import InputError


def read_text(path: str | Path) -> str:
    """A file's text, with no byte-order mark and with every line ending as a line feed."""
    return decode_text(read_bytes(path), path)


def read_bytes(path: str | Path, limit: int = -1) -> bytes:
    """A file's first `limit` bytes, or all of them. A failure is raised as an `InputError`."""
    try:
        with Path(path).expanduser().open("rb") as stream:
            return stream.read(limit)
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Name a file in it.") from None
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", "its name is not valid")
        raise InputError(f"{path} cannot be read: {cause}.") from None


def decode_text(raw: bytes, path: str | Path) -> str:
    """Decode UTF-8, UTF-16 or UTF-32 as `json.loads` does. `path` names the file in errors."""
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        raise _not_text_error(path, f"it has invalid bytes at offset {error.start:,}") from None
    if "\0" in text:  # Valid Unicode, but the callers take text only, and reserve this character.
        raise _not_text_error(path, "it holds NUL characters, as a binary file does")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _not_text_error(path: str | Path, cause: str) -> InputError:
    return InputError(
        f"{path} is not UTF-8, UTF-16 or UTF-32 text: {cause}. Save the file as UTF-8, or unpack "
        "it if it is an archive."
    )


def line_at(text: str, position: int) -> int:
    """The number of the line that holds a position. The first line is 1."""
    return text.count("\n", 0, position) + 1
