"""`minimoment doctor` as a command, and the false alarms that it must not raise."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from minimoment.cli import main
from tests.tools.doctor.listing import with_current_rules

OLD = "deepspeed=0.12.6,transformers=4.36.2"
NEW = "deepspeed=0.20.3,transformers=5.27.1"
MODEL = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336}
MODEL |= {"num_hidden_layers": 32, "vocab_size": 128256, "torch_dtype": "bfloat16"}


@pytest.fixture
def doctor(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))

    def run(line):
        monkeypatch.setattr(sys, "argv", ["minimoment", "doctor", *line.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        return ended.value.code, json.loads(out) if "--json" in line else out + err

    return run


def severities(report):
    return {finding["rule"]: finding["severity"] for finding in report["findings"]}


def test_a_run_that_is_unstable_only_under_stage_2(doctor):
    status, report = doctor(f"pretrain.sh --json --versions {OLD}")
    assert status == 1
    assert severities(report) == {
        "zero-overlap-comm-race": "error",
        "bf16-overflow-unchecked": "warning",
        "bf16-section-missing": "note",
    }
    race = report["findings"][0]
    assert race["where"] == "zero2.json:9 (zero_optimization.overlap_comm)"
    assert "0.14.3" in race["message"] + race["fix"]
    assert '"overlap_comm": false' in race["fix"]
    assert "https://github.com/deepspeedai/DeepSpeed/issues/5606" in race["evidence"]
    status, report = doctor(f"pretrain.sh zero3.json --json --versions {OLD}")
    assert (status, report["findings"]) == (0, [])


def test_the_text_has_the_place_the_effect_the_fix_and_the_evidence(doctor):
    status, text = doctor(f"--bf16 zero2.json --versions={OLD}")
    assert status == 1
    assert text.startswith("error zero-overlap-comm-race: zero2.json:9 ")
    assert "\n  Fix: " in text
    assert "\n  https://" in text
    assert all(len(line) <= 80 or line.split()[0].startswith("https:") for line in text.split("\n"))
    assert "1 error, 1 warning, 1 note, for DeepSpeed 0.12.6 and transformers 4.36.2." in text
    assert "Skipped logits-dominate, which needs --model." in text


def test_an_unknown_release_is_told_which_are_affected(doctor):
    status, report = doctor("pretrain.sh --versions deepspeed=unknown --json")
    messages = {finding["rule"]: finding["message"] for finding in report["findings"]}
    assert (status, report["versions"]["deepspeed"]) == (0, None)
    assert "0.17.6 to 0.18.2" in messages["zero2-drops-micro-batches"]


def test_the_installed_releases_are_the_default(doctor):
    from importlib.metadata import version

    report = doctor("zero2.json --json --versions deepspeed=0.18.0+1a2b3c")[1]
    assert report["versions"]["transformers"] == version("transformers")
    assert {
        "rule": "zero2-drops-micro-batches",
        "needs": "--gradient_accumulation_steps",
    } in report["skipped"]


def test_what_was_not_understood_is_named_and_no_clean_bill_is_given(doctor):
    Path("run.sh").write_text("python train.py --bf16 --gradient_accumulation_steps $(nproc)")
    status, text = doctor("run.sh")
    assert (status, "No findings" in text) == (0, False)
    assert "not checked:\n  - run.sh:1 (--gradient_accumulation_steps)" in text
    (entry,) = doctor("run.sh --json")[1]["not_understood"]
    assert entry["key"] == "--gradient_accumulation_steps"
    assert doctor("zero3.json --bf16")[1].startswith("No findings")


def test_a_rule_can_be_ignored(doctor):
    ignoring = "--ignore zero-overlap-comm-race,bf16-overflow-unchecked"
    status, report = doctor(f"pretrain.sh {ignoring} --json --versions {OLD}")
    assert (status, list(severities(report))) == (0, ["bf16-section-missing"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Name a config"),
        ("gone.json", "does not exist"),
        ("zero2.json --ignore two-precision", "Did you mean two-precisions"),
        ("zero2.json --versions deepsped=0.1.0", "Did you mean deepspeed"),
        ("zero2.json --versions deepspeed", "has no release"),
        ("zero2.json --bf17", "Did you mean --bf16"),
        ("zero2.json --model ./gone", "does not exist"),
    ],
)
def test_unreadable_input_exits_with_2(doctor, line, message):
    status, text = doctor(line)
    assert status == 2
    assert message in text


def test_a_files_text_is_printed_as_text(doctor):
    Path("ds.json").write_text('{"train_batch_size": 1, "[bold]\\u001b[2J\\ud800": 1}')
    assert r"([bold]\x1b[2J\ud800)" in doctor("ds.json")[1]


def test_a_model_that_a_config_names_is_taken_from_the_cache(doctor):
    assert doctor("factory.yaml --json")[1]["skipped"]
    snapshot = Path("hub/models--acme--base-14b/snapshots/abc")
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").write_text(json.dumps(MODEL))
    (snapshot.parent.parent / "refs").mkdir()
    (snapshot.parent.parent / "refs/main").write_text("abc")
    report = doctor("factory.yaml --json")[1]
    assert (severities(report), report["skipped"]) == ({"logits-dominate": "warning"}, [])


def test_no_framework_is_imported_and_no_hub_is_asked():
    program = (
        "import atexit, sys; from minimoment.cli import main\n"
        "heavy = {'torch', 'transformers', 'deepspeed', 'paddle', 'numba', 'huggingface_hub'}\n"
        "atexit.register(lambda: print('imported:', heavy & sys.modules.keys())); main()"
    )
    command = [sys.executable, "-c", program, "doctor", "factory.yaml"]
    ran = subprocess.run(command, capture_output=True, text=True, check=True)
    assert ran.stdout.endswith("imported: set()\n")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        pytest.param("zero2.json --bf16", {"bf16-section-missing": "note"}, id="no bf16 section"),
        pytest.param("zero3.json --bf16", {}, id="fp16 on auto beside --bf16"),
        pytest.param("zero2.json --optim adamw_bnb_8bit", {}, id="no zero_allow_untested"),
        pytest.param(f"zero3.json --overlap_comm --versions {OLD}", {}, id="overlap at stage 3"),
        pytest.param("factory.yaml", {}, id="no gradient_checkpointing"),
        pytest.param("bare.json --gradient_accumulation_steps 1", {}, id="no accumulation key"),
    ],
)
def test_false_alarms(doctor, line, expected):
    Path("bare.json").write_text('{"gradient_clipping": "auto", "zero_optimization": {"stage": 2}}')
    status, report = doctor(f"--json --versions {NEW} {line}")
    assert (status, severities(report)) == (0, expected)


def test_the_list_of_rules_in_the_manual_is_current():
    page = (Path(__file__).parents[3] / "docs/doctor.md").read_text(encoding="utf-8")
    renew = "Run: python -m tests.tools.doctor.listing docs/doctor.md"
    assert page == with_current_rules(page), renew


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        pytest.param('{"a":' * 5000 + "1" + "}" * 5000, "32 nested levels", id="nested JSON"),
        pytest.param("a: " + "[" * 5000 + "]" * 5000, "32 nested levels", id="nested YAML"),
        ('{"train_micro_batch_size_per_gpu": 1e9}', "limit of 65,536"),
        ("per_device_train_batch_size: 1e9", "limit of 65,536"),
    ],
)
def test_an_absurd_config_is_refused_with_its_cause(doctor, text, cause):
    Path("file").write_text(text)
    status, output = doctor("file")
    assert status == 2
    assert cause in " ".join(output.split())


@pytest.mark.parametrize(
    "text",
    [
        r'{"zero_optimization": {"stage": 2, "\u001b[2Jstage": 1}}',
        r'{"zero_optimization": {"stage": "\u001b[2J"}}',
        r'finetuning_type: "\e[2J"',
        "python t.py --bf16 --max_length $(\x1b[2J)",
    ],
)
def test_a_terminal_escape_in_a_key_or_value_is_shown_as_text(doctor, text):
    Path("file").write_text(text)
    output = doctor("file")[1].lower()
    assert "\\x1b[2j" in output
    assert "\x1b" not in output
