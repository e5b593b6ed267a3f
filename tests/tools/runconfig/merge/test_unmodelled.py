"""Each key is used, known to leave memory alone, or listed as not understood."""

from pathlib import Path

import pytest

from tests.tools.runconfig.reading import assert_settings, doubts, read, reading

CONFIGS = ["factory.yaml", "factory_v1.yaml", "axolotl.yaml", "trl.yaml", "accelerate.yaml"]


def with_line(file, line):
    return reading(f"{Path(file).read_text()}{line}\n")


@pytest.mark.parametrize("file", [*CONFIGS, "swift.sh", "paddle.json", "zero2.json", "zero3.json"])
def test_a_clean_file_is_understood_whole(file):
    assert read(file).not_understood == ()


@pytest.mark.parametrize("file", CONFIGS)
def test_an_unknown_key_is_listed_with_its_place(file):
    (item,) = with_line(file, "towers: 3").not_understood
    line = len(Path(file).read_text().splitlines()) + 1
    assert (str(item.origin), item.could_change_memory) == (f"file:{line} (towers)", True)


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("dist_config:\n  name: fsdp2\n  towers: 3", "dist_config.towers"),
        ("base_model: m\ntrl:\n  towers: 3", "trl.towers"),
        ("base_model: m\nplugins: [acme.TowerPlugin]", "plugins.TowerPlugin"),
        ("bf16: true\nfsdp: full_shard\nfsdp_config:\n  towers: 3", "fsdp_config.towers"),
        ('{"zero_optimization": {"offload_param": {"devise": "cpu"}}}', ".offload_param.devise"),
        ("torchrun --towers 3 t.py --bf16", "--towers"),
        ("finetuning_type: oft", "finetuning_type"),
        ("finetuning_type: lora\nstage: ppo", "stage"),
        ("swift rlhf --rlhf_type gkd", "--rlhf_type"),
        ("MAX_PIXELS=1000 swift sft --model m", "MAX_PIXELS"),
        ("python t.py --use_peft --use_dora", "--use_dora"),
        ("finetuning_type: lora\nlora_r: 64", "lora_r"),
        ("swift sft --model m --cutoff_len 99", "--cutoff_len"),
        ("python t.py --max_seq_length 99 --block_size 700", "--block_size"),
        ("base_model: m\nper_device_train_batch_size: 9", "per_device_train_batch_size"),
        ("base_model: m\nlora_target_linear: true\nlora_target_modules: [lm_head]", "_modules"),
    ],
)
def test_what_could_change_memory_is_doubted(text, key):
    (doubted,) = doubts(reading(text))
    assert doubted.endswith(key)


def test_what_is_switched_off_is_understood():
    assert with_line("factory.yaml", "use_llama_pro: false\nref_model:").not_understood == ()


def test_a_scripts_own_name_for_logs_or_data_is_listed_without_a_doubt():
    setup = reading("python t.py --bf16 --corpus_dir a --wandb_tag b --teacher_dir c")
    assert [item.could_change_memory for item in setup.not_understood] == [False, False, True]


def test_a_key_that_can_only_save_memory_is_marked():
    (item,) = with_line("axolotl.yaml", "activation_offloading: true").not_understood
    assert item.only_saves
    assert item.as_json()["key"] == "activation_offloading"


def test_a_batch_for_one_gpu_wins_over_a_scripts_total():
    setup = reading("python t.py --batch_size 96 --micro_batch_size 3 --rows_dir a")
    assert_settings(setup, batch_size=3)
    assert doubts(setup) == []


def test_an_unknown_trainer_of_trl_is_doubted():
    (item,) = reading("python examples/scripts/gkd.py --bf16").not_understood
    assert "a trainer that is not modelled" in item.why
