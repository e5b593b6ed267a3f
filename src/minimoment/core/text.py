"""Reading a user's text file, whichever editor or shell saved it."""

import codecs
from pathlib import Path

from minimoment.core.errors import InputError

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_PACKED = {
    b"\x1f\x8b": "gzip",
    b"PK\x03\x04": "zip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ": "xz",
}


def read_text(path: str | Path) -> str:
    """A file's text, with no byte-order mark and with every line ending as a line feed.

    The file is UTF-8, UTF-16 or UTF-32. Any other encoding would be a guess, so it is refused.
    """
    file = Path(path).expanduser()
    if file.is_dir():
        raise InputError(f"{path} is a folder. Name a file in it.")
    try:
        raw = file.read_bytes()
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    return decode_text(raw, path)


def decode_text(raw: bytes, path: str | Path) -> str:
    """The same for bytes that were already read. `path` names them in errors."""
    for start, kind in _PACKED.items():
        if raw.startswith(start):
            raise InputError(f"{path} is a {kind} archive. Unpack it first.")
    encoding, body = _encoding(raw)
    try:
        text = _line_feeds(body.decode(encoding))
    except UnicodeDecodeError as error:
        before = _line_feeds(body[: error.start].decode(encoding))
        raise InputError(
            f"{path}, line {line_at(before, len(before))}: byte 0x{body[error.start]:02x} is not "
            f"{encoding.upper()} text. Save the file as UTF-8."
        ) from None
    if "\0" in text:
        line = line_at(text, text.index("\0"))
        raise InputError(f"{path}, line {line}: this is binary data. Save the file as UTF-8 text.")
    return text


def line_at(text: str, position: int) -> int:
    """The number, from 1, of the line that holds a position."""
    return text.count("\n", 0, position) + 1


def _encoding(raw: bytes) -> tuple[str, bytes]:
    """The encoding, and the bytes that follow its mark."""
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return encoding, raw[len(mark) :]
    # Unmarked UTF-16 shows itself by a zero in every other byte, which UTF-8 text never has.
    even, odd = raw[0:512:2], raw[1:512:2]
    for zeros, rest, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if 2 * zeros.count(0) > len(zeros) and 10 * rest.count(0) < len(rest):
            return encoding, raw
    return "utf-8", raw


def _line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
