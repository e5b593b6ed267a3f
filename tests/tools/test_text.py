"""Bytes become the text that was saved, or are refused."""

import gzip
import lzma

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minimoment.core.errors import InputError
from minimoment.tools.text import decode_text

WIDE = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), max_size=30)


@pytest.mark.parametrize("encoding", ["utf-8", *WIDE])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize(
    "text", ["", "a", "{}", "a: 1\n", "café 语言 🙂 ok\n", pytest.param("a: 1\n" * 900, id="long")]
)
def test_a_unicode_file_of_any_size_reads_marked_or_not(text, mark, encoding):
    assert decode_text((mark + text.replace("\n", "\r\n")).encode(encoding), "file") == text


@given(TEXT, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
def test_odd_text_is_not_taken_for_another_encoding(text, encoding):
    assert decode_text(text.encode(encoding), "file") == text


@pytest.mark.parametrize("padding", [b"", b" "])
@pytest.mark.parametrize(
    "raw",
    [
        "model: café\n".encode("cp1252"),
        "# 全参数微调\nbf16: true\n".encode("gbk"),
        "モデル".encode("shift_jis"),
        b"a line\nof text\0\0\0\0",
        gzip.compress(b"bf16: true", mtime=0),
        lzma.compress(b"bf16: true"),
    ],
)
def test_other_bytes_are_refused_even_if_they_are_valid_utf_16(raw, padding):
    with pytest.raises(InputError, match="my-file is not UTF-8"):
        decode_text(raw + padding, "my-file")


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        ("model: café\n".encode("cp1252"), "invalid bytes at offset 10"),
        ("语言: 1\n".encode("utf-16-be"), "invalid bytes at offset 0"),
        ("中: 1\n".encode("utf-16-le"), "NUL characters"),
    ],
)
def test_a_refusal_names_its_cause(raw, cause):
    with pytest.raises(InputError, match=cause):
        decode_text(raw, "my-file")
