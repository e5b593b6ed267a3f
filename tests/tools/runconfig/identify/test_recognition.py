"""Whose file it is, the question when that is not clear, and the frameworks that are refused."""

import pytest

from minimoment.core.errors import InputError
from tests.tools.runconfig.reading import assert_settings, read, reading


@pytest.mark.parametrize(
    ("file", "framework"),
    [
        ("factory.yaml", "llamafactory"),
        ("factory_v1.yaml", "llamafactory_v1"),
        ("axolotl.yaml", "axolotl"),
        ("trl.yaml", "trl"),
        ("swift.sh", "swift"),
        ("paddle.json", "paddlenlp"),
        ("pretrain.sh", "trainer"),
    ],
)
def test_each_sample_is_recognised(file, framework):
    assert read(file).framework == framework


@pytest.mark.parametrize("flag", ["--dataset_dir texts", "--template chat", "--cutoff_len 9"])
def test_a_name_that_any_script_may_define_does_not_make_it_a_frameworks(flag):
    setup = reading(f"torchrun --nproc_per_node 4 mine.py {flag} --bf16 --my_option 1")
    assert (setup.framework, setup.settings.lora_rank) == ("trainer", 0)


@pytest.mark.parametrize(
    ("text", "choices"),
    [
        ("model: m\ndataset: d\nlora_rank: 4", ["swift", "trainer"]),
        ("model_name_or_path: m\nstage: sft\ntemplate: t", ["llamafactory", "trainer"]),
        ("finetuning_type: lora\ntuner_type: full", ["llamafactory", "swift"]),
        ("python mine.py --cutoff_len 9 --bf16", ["llamafactory", "trainer"]),
    ],
)
def test_an_ambiguous_file_gets_a_question_that_framework_answers(text, choices):
    with pytest.raises(InputError, match=" or ".join(f"--framework {name}" for name in choices)):
        reading(text)
    assert [read("file", "--framework", name).framework for name in choices] == choices


def test_files_of_two_frameworks_are_refused():
    with pytest.raises(InputError, match="two frameworks, axolotl and trl"):
        read("axolotl.yaml", "trl.yaml")


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("python -m verl.trainer.main_ppo data.train_batch_size=8", "verl"),
        ("actor_rollout_ref:\n  hybrid_engine: true", "verl"),
        ("tune run lora_finetune_single_device --config 8B_lora batch_size=2", "torchtune"),
        ("batch_size: 2\nmodel:\n  _component_: models.tiny", "torchtune"),
        ("torchrun -m torchtitan.train --training.seq_len 8", "torchtitan"),
        ("deepspeed --module openrlhf.cli.train_dpo --zero_stage 2", "OpenRLHF"),
        ("read -d '' GO <<E\nopenrlhf.cli.train_sft --bf16\nE\ndeepspeed --module $GO", "OpenRLHF"),
        ("python fit.py +trainer.devices=2 --config-name big", "a Hydra program"),
        ("python fit.py batch_size=4", "a Hydra program"),
        ("batch_size: 2\nmodel:\n  _target_: models.Tiny", "a Hydra program"),
    ],
)
def test_what_is_not_read_is_refused_by_name(text, name):
    with pytest.raises(InputError, match=f"is for {name}, whose settings minimoment does not read"):
        reading(text)


@pytest.mark.parametrize(
    "text",
    [
        "finetuning_type: full\npipeline_model_parallel_size: 4",
        "megatron sft --model m --pipeline_model_parallel_size 4",
        "torchrun --nproc_per_node 8 pretrain_gpt.py --pipeline-model-parallel-size 4",
    ],
)
def test_megatron_is_named(text):
    setup = reading(text)
    assert_settings(setup, engine="megatron", pipeline_parallel=4)
    assert "runs Megatron" in str(setup.not_understood[0])
