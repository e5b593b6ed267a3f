"""Reading a user's text file, whichever editor or shell saved it."""

import math
from pathlib import Path

from minimoment.core.errors import InputError

#: Any other encoding would be a guess.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]


def read_text(path: str | Path) -> str:
    """A file's text, with no byte-order mark and with every line ending as a line feed."""
    return decode_text(read_bytes(path), path)


def read_bytes(path: str | Path, most: int = -1) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as stream:
            return stream.read(most)
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Name a file in it.") from None
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", "its name is not valid")
        raise InputError(f"{path} cannot be read: {cause}.") from None


def decode_text(raw: bytes, path: str | Path) -> str:
    """The text of UTF-8, UTF-16 or UTF-32 bytes. `path` names them in errors."""
    from charset_normalizer import from_bytes  # `make gpu-report` runs without it.

    # With no threshold, text is not turned down for looking odd, as a short config may.
    for match in from_bytes(raw, cp_isolation=_ENCODINGS, threshold=math.inf):
        text = str(match)
        # Nearly any bytes are valid UTF-16, so without a mark they must begin as Latin text.
        latin = 2 * len(text[:256].encode("latin-1", "ignore")) > len(text[:256])
        if "\0" not in text and (match.bom or match.encoding == "utf_8" or latin):
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise InputError(
        f"{path} is not UTF-8, UTF-16 or UTF-32 text. Save the file as UTF-8, or unpack it if it "
        "is an archive."
    )


def line_at(text: str, position: int) -> int:
    """The number, from 1, of the line that holds a position."""
    return text.count("\n", 0, position) + 1
