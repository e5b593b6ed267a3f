"""Users' own scripts and old recipes, whose framework and release are not certain."""

import pytest

from minimoment.core.errors import InputError
from tests.tools.runconfig.reading import assert_settings, doubts, read, reading

OLD_DEFAULTS = {"logits_dtype": "float32", "gradient_checkpointing": False}
GRPO = "dataset_name: d\nnum_generations: 4\nuse_vllm: true\nvllm_gpu_memory_utilization: 0.6\n"


@pytest.mark.parametrize(
    ("keys", "flags", "batch_size"),
    [
        ('"gradient_accumulation_steps": 3', "--gpus 4", 4),
        ('"gradient_accumulation_steps": "auto"', "--gpus 4 --gradient_accumulation_steps 2", 6),
        ('"steps_per_print": 1', "--gpus 2", 24),
        ('"train_micro_batch_size_per_gpu": 2', "--gpus 2", 2),
    ],
)
def test_deepspeeds_total_batch_is_divided_among_the_gpus(keys, flags, batch_size):
    reading(f'{{"train_batch_size": 48, {keys}}}')
    assert_settings(read("file", *flags.split()), batch_size=batch_size)


def test_trls_keys_in_a_script_give_the_defaults_that_need_more():
    setup = reading("python mine.py --use_peft --packing --dataset_name d")
    assert setup.framework == "trainer"
    assert_settings(setup, dtype="float32", lora_rank=16, gradient_checkpointing=False)
    assert_settings(read("file", "--framework", "trl"), gradient_checkpointing=True)


@pytest.mark.parametrize(
    "text",
    [
        "use_peft: true\nmax_seq_length: 64",
        "dataset_name: d\ntorch_dtype: bfloat16",
        "trl dpo --max_prompt_length 64",
        "python mine.py --config trl.yaml",
        "python my_dpo.py --bf16",
    ],
)
def test_a_trl_that_may_be_old_is_assumed_to_be(text):
    setup = reading(text)
    assert_settings(setup, **OLD_DEFAULTS)
    assert "logits_dtype" in setup.assumed


def test_a_switch_whose_default_has_changed_is_listed():
    listed = reading("use_peft: true\nmax_seq_length: 64").not_understood
    assert {item.origin.key: item.only_saves for item in listed} == {
        "--gradient_checkpointing": True,
        "--bf16": False,
    }


def test_a_typed_flag_does_not_date_a_recipe():
    assert_settings(read("trl.yaml", "--torch_dtype", "bfloat16"), logits_dtype=None)


def test_one_flag_of_a_framework_needs_others_to_bear_it_out():
    assert reading("python t.py --finetuning_type full --stage sft --bf16").framework != "trainer"
    assert reading("python t.py --train_type full --model_name_or_path m").framework == "trainer"
    with pytest.raises(InputError, match="--framework swift or --framework trainer"):
        reading("python t.py --train_type full --bf16")


@pytest.mark.parametrize(
    ("line", "gpus", "share"),
    [
        ("vllm_device: auto", 3, 0),
        ("vllm_device: cuda:3", 3, 0),
        ("vllm_device: cuda:2", 3, 0.6),
        ("vllm_device: auto", 1, 0.6),
        ("max_prompt_length: 64", 3, 0),  # A server was the default then.
        ("max_prompt_length: 64\nvllm_mode: colocate", 3, 0.6),
        ("", 3, 0.6),
    ],
)
def test_vllm_takes_a_share_only_of_a_card_that_trains(line, gpus, share):
    reading(GRPO + line)
    setup = read("file", f"--gpus={gpus}", "--gradient_checkpointing", "--bf16")
    assert (setup.settings.vllm_share, setup.not_understood) == (share, ())


def judged(flag):
    (item,) = reading(f"python t.py --bf16 {flag}").not_understood
    return "saves" if item.only_saves else "doubt" if item.could_change_memory else "harmless"


@pytest.mark.parametrize(
    ("expected", "flags"),
    [
        ("harmless", "--rows_file_path a|--system_prompt hi|--role_tag from|--template_kind chat"),
        ("harmless", "--use_slow_tokenizer|--ulysses_degree 1|--add_noise false|--eval_batch 4"),
        ("harmless", "--lora_output_dir a|--margin 0.3|--task chat_sft|--job_name a"),
        ("doubt", "--kd_weight 0.3|--task chat_dpo|--model_type distilled|--adapter_name dora"),
        ("saves", "--freeze_stem|--tune_stem false|--offload_grads true|--use_flash_attn_2"),
        ("saves", "--activation_offloading true|--lisa_activated_layers 2"),
        ("doubt", "--ulysses_degree 2|--reward_path a|--prompt_len 9|--method dpo|--data_batch 4"),
        ("doubt", "--enable_lora false|--no_flash true|--extra_config_file a|--num_layers 4"),
    ],
)
def test_an_own_flag_is_judged_by_its_name_and_value(expected, flags):
    assert {flag: judged(flag) for flag in flags.split("|")} == dict.fromkeys(
        flags.split("|"), expected
    )


def test_a_forks_degree_of_one_is_listed_without_a_doubt():
    setup = reading("finetuning_type: lora\nsequence_parallel_size: 1")
    assert (len(setup.not_understood), doubts(setup)) == (1, [])


@pytest.mark.parametrize("text", ["python t.py --use_liger", "swift sft --use_liger true"])
def test_ligers_old_name_is_planned(text):
    setup = reading(text)
    assert (setup.settings.chunked_loss, setup.not_understood) == (True, ())


def test_tune_flags_freeze_parts():
    setup = reading("python t.py --tune_mm_vision False --tune_mm_mlp True --tune_mm_llm False")
    assert_settings(
        setup, freeze_vision_tower=True, freeze_projector=False, freeze_language_model=True
    )
    assert setup.not_understood == ()


def test_a_script_that_freezes_its_base_keeps_its_adapters():
    setup = reading("python t.py --lora_enable --freeze_llm --freeze_vision_tower false")
    assert (setup.settings.freeze_language_model, doubts(setup)) == (
        False,
        ["--freeze_vision_tower"],
    )
    assert_settings(reading("swift sft --freeze_llm true"), freeze_language_model=True)


@pytest.mark.parametrize(
    ("text", "noted"),
    [
        ("NNODES=2\ntorchrun --nnodes $NNODES t.py --bf16", False),
        ("NNODES=2\necho $NNODES\nswift sft --model m", True),
        ("CUDA_VISIBLE_DEVICES=1\ntorchrun t.py --bf16", True),
    ],
)
def test_a_variable_need_not_be_exported_to_reach_a_launchers_flag(text, noted):
    assert any("not exported" in note for note in reading(text).notes) == noted


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("python t.py --model_path m --max_len 9 --grad_accum 3", {"model": "m", "seq_len": 9}),
        ("python t.py --batch_size 12 --micro_batch_size 2", {"gradient_accumulation_steps": 6}),
        ("python t.py --use_deepspeed true --deepspeed zero2.json", {"zero_stage": 2}),
        ("torchrun --nproc_per_node 2 t.py --device_map auto", {"engine": "ddp"}),
        ("swift sft --dataset zero2.json zero3.json --max_length 9", {"engine": "single"}),
        ("base_model: m\npush_to_hub: true", {"model": "m"}),
    ],
)
def test_common_spellings_leave_no_doubt(text, expected):
    setup = reading(text)
    assert_settings(setup, **expected)
    assert doubts(setup) == []
