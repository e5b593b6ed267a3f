"""Which of a script's assignments count, and when a value is doubted."""

import shutil
import subprocess

import pytest

from tests.tools.runconfig.reading import doubts, reading

TRAINS = "\npython t.py --max_length $N"
DECIDED = [
    ("N=3\nsmall() { N=1; }", 3),
    ("N=3\nsmall() { N=1; }\nsmall", 1),
    ("N=3\nsmall() { local N=1; }\nsmall", 3),
    ("use() { N=$1; }\nuse 5", 5),
    ("N=3\n(N=1)", 3),
    ("N=3\nX=$(N=1)", 3),
    ("N=3\necho | N=1", 3),
    ("N=3\n{ N=1; } | cat", 3),
    ("N=3\nN=1 &", 3),
    ("N=3\nN=1 true", 3),
    ('N=3\nX=yes\n[ -n "$X" ] && N=1', 1),
    ('N=3\nX=\n[ -n "$X" ] && N=1', 3),
    ("N=3\nX=2\n[[ $X -gt 4 ]] || N=1", 1),
    ('[ -z "$N" ] && N=6', 6),
    ("X=b\nif [ $X = a ]; then N=1; elif [ $X = b ]; then N=2; else N=3; fi", 2),
    ("X=13b\ncase $X in\n 7b) N=1 ;;\n *b) N=2 ;;\n *) N=3 ;;\nesac", 2),
    ("X=4\nN=$(expr 96 / $X)", 24),
    ("X=4\nN=$((X * 3 + 1))", 13),
]


@pytest.mark.parametrize(("script", "length"), DECIDED)
def test_what_the_text_decides_is_followed(script, length):
    setup = reading(script + TRAINS)
    assert (setup.settings.seq_len, doubts(setup)) == (length, [])


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_bash_decides_the_same():
    script = "".join(f"(unset N\n{lines}\necho $N) | tail -n 1\n" for lines, _ in DECIDED)
    printed = subprocess.check_output(["bash", "-c", script], text=True)
    assert printed.split() == [str(length) for _, length in DECIDED]


@pytest.mark.parametrize(
    "script",
    [
        'N=3\n[ -n "$QUICK" ] && N=1',
        "N=3\nif [ -f small ]; then N=1; fi",
        "if nvidia-smi; then N=3; else N=1; fi",
        "N=3\ncase $1 in\n --quick) N=1 ;;\nesac",
        "for N in 3 1; do echo; done",
        "M=3\n[ -f small ] && M=1\nN=$((M * 1))",
    ],
)
def test_what_only_a_run_decides_keeps_its_first_value_and_is_doubted(script):
    setup = reading(script + TRAINS)
    assert (setup.settings.seq_len, doubts(setup)) == (3, ["--max_length"])


def test_a_typed_flag_settles_the_doubt():
    setup = reading("N=3\n[ -f small ] && N=1" + TRAINS)
    assert doubts(setup.with_flags(["--seq_len", "3"])) == []


def test_a_flag_that_may_not_be_passed_is_left_out_and_doubted():
    setup = reading('A="--bf16"\n[ -f x ] && A="$A --gradient_checkpointing"\npython t.py $A')
    assert setup.settings.mixed_precision == "bfloat16"
    assert not setup.settings.gradient_checkpointing
    assert doubts(setup) == ["--gradient_checkpointing"]


def test_a_condition_on_what_leaves_memory_alone_raises_no_doubt():
    setup = reading("D=a\n[ -d b ] && D=b\npython t.py --bf16 --output_dir $D")
    assert setup.not_understood == ()


def test_a_condition_with_a_syntax_error_is_doubted():
    (doubt,) = reading("N=3\niff [ -f x ]; then N=1; fi" + TRAINS).not_understood
    assert "file:2 has a condition or loop that could not be parsed" in str(doubt)


def test_a_second_run_with_other_sizes_is_doubted():
    (doubt,) = reading("python t.py --max_length 3\npython t.py --max_length 9").not_understood
    assert "file:2 also runs t.py" in str(doubt)


def test_a_sourced_file_is_mentioned_unless_it_only_sets_paths():
    (note,) = reading("source venv/bin/activate\n. sizes.sh\npython t.py --bf16").notes
    assert note == "file:2 sources sizes.sh, whose variables were not read."
