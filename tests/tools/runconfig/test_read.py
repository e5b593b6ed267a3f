"""Files as people save them."""

import io
import sys
from pathlib import Path

import pytest

from tests.tools.runconfig.reading import NAMES, read, reading

SAVED = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "trailing spaces": lambda text: text.replace("\n", "  \n").encode(),
    "no last line feed": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("name", NAMES)
def test_how_a_file_was_saved_or_named_changes_nothing(name):
    clean, text = read(name), Path(name).read_text(encoding="utf-8")
    assert reading(text, "renamed.txt").settings == clean.settings
    for how, save in SAVED.items():
        Path(name).write_bytes(save(text))
        again = read(name)
        assert (again.settings, again.origins) == (clean.settings, clean.origins), how


def test_standard_input(monkeypatch):
    raw = Path("paddle.json").read_text().encode("utf-16")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(raw)))
    assert read("-").settings == read("paddle.json").settings
