"""Checkpointing, `layerwise` and `offload`, in every framework's spelling."""

import pytest

from minimoment.tools.runconfig import edits_for_flags
from tests.tools.runconfig.reading import assert_settings, doubts, reading


@pytest.mark.parametrize(
    ("text", "on"),
    [
        ("python t.py --activation_checkpointing", True),
        ("python t.py --activation_checkpointing false --gradient_checkpointing true", False),
        ("trl sft --activation_checkpointing false", False),
        ("swift sft --activation_checkpointing false", False),
        ("finetuning_type: full\nactivation_checkpointing: false", True),  # It has its own switch.
    ],
)
def test_the_new_name_of_checkpointing(text, on):
    setup = reading(text)
    assert (setup.settings.gradient_checkpointing, setup.not_understood) == (on, ())


def test_an_edit_keeps_the_new_name():
    setup = reading("python t.py --activation_checkpointing false")
    (edit,) = edits_for_flags(setup, ["--gradient_checkpointing"])
    assert edit.text == "--activation_checkpointing true"


@pytest.mark.parametrize("name", ["activation", "gradient"])
@pytest.mark.parametrize(
    ("options", "only_saves"),
    [
        ('"use_reentrant": false, "every_n_layers": 1', []),
        ('"offload": true', [True]),
        ('"every_n_layers": 2', [False]),
        ('"selective": true', [False]),
    ],
)
def test_checkpointings_options_are_read_one_by_one(name, options, only_saves):
    setup = reading(f"python t.py --bf16 --{name}_checkpointing_kwargs '{{{options}}}'")
    assert [item.only_saves for item in setup.not_understood] == only_saves
    assert len(doubts(setup)) == len(only_saves)


@pytest.mark.parametrize("mode", ["layerwise", "offload"])
@pytest.mark.parametrize(
    "text",
    [
        "python t.py --optim adamw_mini --optim_args momentum=false,MODE=True",
        "minimoment run --optim adamw_mini --optim-args MODE=true t.py --optim adamw_torch",
        "minimoment run --dry-run --gpu T4 --optim adamw_mini --optim_args MODE=true trl sft",
        "use_peft: false\noptim: adamw_mini\noptim_args: MODE=true",
        "finetuning_type: full\noptim: adamw_mini\noptim_args: MODE=true",
        "finetuning_type: full\nuse_adam_mini: true\noptim_args: MODE=true",
        "train_dataset: d\noptim_config:\n  name: adamw_mini\n  MODE: true",
        "swift sft --external_plugins p.py --optimizer adamw_mini --optim_args MODE=true",
        "base_model: m\noptimizer: adamw_mini\noptim_args:\n  MODE: true",
        "base_model: m\noptimizer: adamw_mini\noptim_args: MODE=true",
    ],
)
def test_a_mode_is_read(text, mode):
    setup = reading(text.replace("MODE", mode))
    assert_settings(setup, mode=mode, layerwise=True, optim="adamw_mini")
    assert setup.not_understood == ()


def test_fit_can_only_save():
    (item,) = reading("minimoment run --fit torchrun t.py --bf16").not_understood
    assert (item.origin.key, item.only_saves) == ("--fit", True)


def test_a_dry_runs_machine_is_read():
    setup = reading("minimoment run --dry-run --gpus 4 --gpu_memory 1 trl sft --bf16")
    assert_settings(setup, gpus=4, gpu_memory=2**30)
