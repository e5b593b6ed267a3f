"""Broken files, and files that would do harm."""

import pytest

from minimoment.core.errors import InputError
from tests.tools.runconfig.reading import assert_settings, read, reading


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"a": 1,\n\n}', "line 2: this is a trailing comma"),
        ('{\n"a": [1,\n2,]}', "line 3: this is a trailing comma"),
        ('{\n"a": 1, // 注释\n"b": 2}', "line 2: this is a comment"),
        ('# about\n{"a": 1}', "line 1: this is a comment"),
        ('{\n"a": True}', "line 2: JSON spells True as true"),
        ("{\n'a': 1}", "line 2: JSON needs straight double quotes"),
        ('{\n"a": 1，\n"b": 2}', r"line 2: '，' \(U\+FF0C\)"),
        ('{\n"a": {\n"b": 1}\n', "line 3: the file ends"),
        ('{\n"zero_optimization": {\n"stage": 5}}', "line 3: zero_optimization.stage must be"),
        ('{\n"zero_optimization": [3]}', "line 2: zero_optimization must be a section"),
        ("bf16: true\n\tseed: 1", "line 2: .* spaces, not tabs"),
        ("bf16: true\nseed：1\nfp16: false", "line 2: .* ASCII colon"),
        ("bf16: true\ncutoff_len: long", "line 2: cutoff_len must be a whole number"),
        ("python t.py \\\n --model 'm", "line 2: this ' is never closed"),
        ("fsdp_config:\n\u00a0\u00a0version: 2", r"line 2: U\+00A0 only looks like a space"),
        ('{"zero_optimization":\n{"stage": null}}', "line 2: .* not null"),
        ('{"a": 1}\n```', "line 2: this is a Markdown fence"),
        ("# nothing\n", "empty"),
        ("colour: red", "has no key of"),
        ("Dear reader", "no line of it is a training command"),
    ],
)
def test_a_broken_file_gets_its_line(text, message):
    with pytest.raises(InputError, match=message):
        reading(text)


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("bf16: true\n" + "#" * 2**20, "over 1 MB", id="size"),
        pytest.param('{"a":' * 100_000, "32 nested levels", id="JSON depth"),
        pytest.param("a: " + "[" * 100_000, "32 nested levels", id="YAML depth"),
        pytest.param(LAUGHS, "100,000 values", id="expansion"),
        pytest.param("a: &a 1\nb: [" + "*a, " * 101 + "]", "100 aliases", id="aliases"),
        pytest.param("a: &a [*a]", "contains itself", id="cycle"),
        pytest.param("A=xx\n" + "A=$A$A\n" * 60, "limit of 4 MB", id="variables"),
        pytest.param("A=" + "${B:-" * 500 + "}" * 500, "32 nested levels", id="shell depth"),
        pytest.param("a|" * 20_000, "1,000 pipes", id="pipes"),
        pytest.param("a" + " <<E" * 400, "20 here-documents", id="here-documents"),
        pytest.param("a <<" + "E" * 1014, "32 letters", id="end marker"),
    ],
)
def test_limits(text, message):
    with pytest.raises(InputError, match=message):
        reading(text)


def test_aliases_within_the_limit_are_merged():
    setup = reading("base: &b {cutoff_len: 7, bf16: true}\n<<: *b\ncutoff_len: 9")
    assert_settings(setup, seq_len=9, mixed_precision="bfloat16")


def test_control_characters_are_spelt_out():
    with pytest.raises(InputError, match=r"\\x1b\[2J"):
        read("--\x1b[2J")
    (note,) = reading('deepspeed: "\\e[2Jzero3.json"').notes
    assert "\x1b" not in note
