"""What the Python script that a command starts spells out in its code."""

from pathlib import Path

import pytest

from minimoment.tools.runconfig import edits_for_flags
from tests.tools.runconfig.reading import assert_settings, doubts, reading

FLAGS = "--max_length 64 --dtype bfloat16"
LOAD = "AutoModelForCausalLM.from_pretrained"


def running(code, flags=FLAGS):
    Path("mine.py").write_text(code)
    return reading(f"python mine.py {flags}")


def test_an_options_default_stands_in_for_a_flag():
    code = """
class Options:
    optim: str = field(default="adafactor")
    bf16: bool = True
    lora_r: int = 4
parser.add_argument("-b", "--per-device-train-batch-size", default=3)
parser.add_argument("--block_size", default=700)
cut(args.block_size)
"""
    setup = running(code, "--per_device_train_batch_size 5")
    assert_settings(setup, optim="adafactor", mixed_precision="bfloat16", lora_rank=0)
    assert_settings(setup, batch_size=5, seq_len=700)
    assert (str(setup.origins["seq_len"]), doubts(setup)) == (
        "the default at mine.py:7 (block_size)",
        [],
    )


def test_a_constant_overrides_the_commands_flags_and_not_ours():
    code = f"""
RANK = 12
model = {LOAD}(name, torch_dtype=torch.float16)
model.gradient_checkpointing_enable()
if args.use_lora:
    LoraConfig(r=RANK, target_modules=["q_proj"])
if args.tiny:
    TrainingArguments(optim="sgd")
TrainingArguments(per_device_train_batch_size=6)
rows.map(cut, batch_size=900)
"""
    setup = running(code, "--max_length 64 --use_lora --per_device_train_batch_size 2")
    assert_settings(setup, dtype="float16", gradient_checkpointing=True, batch_size=6)
    assert_settings(setup, lora_rank=12, lora_target=("q_proj",), optim="adamw_torch_fused")
    assert doubts(setup) == []
    assert_settings(setup.with_flags(["--batch_size", "1"]), batch_size=1)
    (edit,) = edits_for_flags(setup, ["--batch_size", "1"])
    assert (edit.file, edit.line, edit.syntax) == ("mine.py", 9, "words")


@pytest.mark.parametrize(
    ("code", "key"),
    [
        ("LoraConfig(r=4)", "LoraConfig"),
        ("BitsAndBytesConfig(load_in_4bit=True)", "BitsAndBytesConfig"),
        ("prepare_model_for_kbit_training(model)", "prepare_model_for_kbit_training"),
        ("for weight in stem:\n    weight.requires_grad = False", "requires_grad"),
        ("if big():\n    SFTConfig(max_length=99)", "max_length"),
        ("SFTConfig(optim='sgd')\nSFTConfig(optim='adafactor')", "optim"),
        ("class Mine(Trainer):\n    def compute_loss(self): ...", "compute_loss"),
        ("from loops import MyTrainer", "MyTrainer"),
        ("from scores import style_reward", "style_reward"),
        (f"{LOAD}(a)\n{LOAD}(b)", LOAD),
        ("from towers import MyModel\nMyModel.from_pretrained(a)", "MyModel.from_pretrained"),
        ("class Options:\n    max_length: int = 9", ""),  # It is never read.
        ("print 'old'", ""),
    ],
)
def test_what_no_setting_describes_is_doubted(code, key):
    assert doubts(running(code)) == [key]


def test_a_length_and_a_dtype_that_nothing_gives_are_asked_for():
    setup = running(f"{LOAD}(name)", "--bf16")
    assert doubts(setup) == [LOAD, ""]
    assert doubts(setup.with_flags(["--seq_len=64", "--dtype=float32"])) == []


def test_trls_model_options_make_it_a_script_of_any_trl():
    setup = running("from trl import ModelConfig, SFTTrainer", "--max_length 64 --bf16")
    assert_settings(setup, dtype="float32", logits_dtype="float32")
    assert setup.framework == "trl"


def test_the_script_is_never_run():
    running("open('ran', 'w')")
    assert not Path("ran").exists()
