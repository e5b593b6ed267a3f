"""Every command ends on bad input with status 2 and the cause, and prints users' text as text."""

import json
import sys

import pytest
from rich.text import Text

from minimoment.cli import _output, main
from tests.models import TINY

CONFIG = {"model_type": "llama", **TINY}
ESCAPES = "\x1b]0;title\x07\x9b2J\u202e[/bold]"
SPELT = r"\x1b]0;title\x07\x9b2J\u202e[/bold]"


@pytest.fixture
def refusal(tmp_path, monkeypatch, capfd):
    """Run a command beside a file, and return its message."""
    monkeypatch.chdir(tmp_path)

    def run(command, content=CONFIG):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / "file.json").write_text(text)
        monkeypatch.setattr(sys, "argv", ["minimoment", *command.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capfd.readouterr()
        assert (ended.value.code, out) == (2, "")
        return err.splitlines()[-1]

    return run


@pytest.mark.parametrize(
    "command",
    ["blocks", "plan --model", "diff a.sh a.sh --model", "compare --model", "doctor a.sh --model"],
)
@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({**CONFIG, "torch_dtype": "int8"}, "torch_dtype = 'int8'"),
        ({**CONFIG, "num_hidden_layers": -1}, "num_hidden_layers = -1"),
        ({**CONFIG, "num_hidden_layers": 10**6}, "the limit is 1,000"),
        ({**CONFIG, "hidden_size": 0}, "hidden_size = 0"),
        ('{"a":' * 50_000, "more than 64 levels"),
        ({"base_model_name_or_path": ESCAPES}, SPELT),
    ],
    ids=["int8", "negative", "million", "empty", "nested", "escapes"],
)
def test_a_bad_model_config(refusal, tmp_path, command, config, cause):
    (tmp_path / "a.sh").write_text("python train.py --bf16 true")
    assert cause in refusal(f"{command} file.json", config)


def test_a_model_without_parameters(refusal):
    config = {"model_type": "resnet", "embedding_size": 0, "hidden_sizes": [0], "depths": [1]}
    assert "no parameters" in refusal("blocks file.json", config | {"layer_type": "basic"})


def test_weights_that_a_plan_cannot_count(refusal):
    assert "float64" in refusal("plan --model file.json", {**CONFIG, "torch_dtype": "float64"})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[" * 100_000, "more than 64 levels"),
        ('{"text": "a"}\n' + '{"data":[' * 40 + "]}" * 40, "line 2: the record is nested"),
        ('{"text": ' + "9" * 5000 + "}", "a number too long"),
        ({"\x1b[2J\x9b\n": 1}, r'"\u001b[2j\x9b"'),
    ],
    ids=["arrays", "wrappers", "digits", "escapes"],
)
def test_a_bad_data_file(refusal, content, cause):
    assert cause in refusal("compare --data file.json", content)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("compare --batch_size 1000000000", "limit of 65,536"),
        ("compare --steps 1000000000", "limit of 1,000,000"),
        ("compare --sequence_length 1000000000", "limit of 1,048,576"),
        ("compare --lora_rank 1000000000", "limit of 4,096"),
        ("compare --steps 1000000 --batch_size 1000", "limit of 1,000,000,000 tokens"),
        ("bench --rounds 1000000000", "limit of 10,000"),
        ("bench --shapes lora --size 100B", "Lower --size"),
        (f"bench --size {'9' * 400}", "from 100K to 100B"),
    ],
    ids=lambda value: value[:40],
)
def test_a_flag_past_its_limit(refusal, command, cause):
    assert cause in refusal(command)


def test_lines_and_tables_spell_out_control_characters(capsys):
    styled = Text.assemble(("a", "bold"), ESCAPES.replace("\x07", ""))  # Rich drops a bell.
    _output.say(ESCAPES)
    _output.say(styled)
    _output.print_table([ESCAPES], [[ESCAPES], [styled]])
    out = capsys.readouterr().out
    assert (out.count(SPELT), out.count("a" + SPELT.replace(r"\x07", ""))) == (3, 2)
    assert out.replace("\n", "").isprintable()
