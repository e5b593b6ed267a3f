"""What a set-up's files and flags resolve to, and where each value is said to come from."""

import json
import shutil
from dataclasses import fields
from pathlib import Path

import pytest

from minimoment.core.errors import InputError
from minimoment.tools.runconfig.settings import RunSettings
from tests.tools.runconfig.reading import assert_settings, read

OFFLOAD = "--optim adamw_mini --optim_args offload=true"


def test_a_factory_yaml_leads_to_its_deepspeed_json():
    setup = read("factory.yaml")
    assert setup.framework == "llamafactory"
    assert setup.files == {"factory.yaml": "llamafactory", "zero3.json": "deepspeed"}
    assert_settings(
        setup,
        model="acme/base-14b",
        lora_rank=64,
        lora_target=("q_proj", "v_proj"),
        learning_rate=1e-5,
        dtype="bfloat16",
        trainable_dtype=None,
        master_weights=True,
        zero_stage=3,
        offload_param="cpu",
        overlap_comm=True,
        max_live_parameters=200_000_000,
        sharded_loading=True,
        gradient_checkpointing=True,
        seq_len=6144,
        optim="deepspeed_adam",
        requested_optim="adamw_torch_fused",
    )
    assert str(setup.origins["seq_len"]) == "factory.yaml:9 (cutoff_len)"
    assert str(setup.origins["zero_stage"]) == "zero3.json:17 (zero_optimization.stage)"
    assert str(setup.origins["gradient_checkpointing"]) == "LLaMA-Factory's default"
    assert list(setup.assumed) == ["gpus"]
    assert setup.origins.keys() == {field.name for field in fields(RunSettings)}


def test_a_path_is_followed_from_the_folder_where_training_is_launched():
    Path("project/examples/train").mkdir(parents=True)
    Path("project/configs").mkdir()
    shutil.move("factory.yaml", "project/examples/train")
    shutil.copy("zero2.json", "project/configs/zero3.json")
    assert read("project/examples/train/factory.yaml").settings.zero_stage == 2


def test_a_json_that_is_passed_stands_for_the_path():
    assert read("factory.yaml", "zero2.json").settings.zero_stage == 2


def test_a_json_that_is_not_found_is_guessed_from_its_name_or_refused():
    Path("a.yaml").write_text("finetuning_type: full\ndeepspeed: gone/ds_z2_offload.json\n")
    setup = read("a.yaml")
    assert_settings(setup, zero_stage=2, offload_optimizer="cpu", offload_param="none")
    assert "zero_stage" in setup.assumed
    assert "a.yaml:2 (deepspeed) names gone/ds_z2_offload.json, which was not" in setup.notes[0]
    Path("a.yaml").write_text("finetuning_type: full\ndeepspeed: gone/ds_13b.json\n")
    with pytest.raises(InputError, match=r"a.yaml, line 2: deepspeed names .* not found"):
        read("a.yaml")
    with pytest.raises(InputError, match="not found"):
        read("--deepspeed", "gone/zero3.json")


def test_a_paddle_json():
    setup = read("paddle.json")
    assert setup.framework == "paddlenlp"
    assert_settings(
        setup,
        lora_rank=8,
        dtype="float16",
        master_weights=True,
        engine="paddle_sharding",
        zero_stage=1,
        gradient_checkpointing=True,
        attn_implementation="eager",
        optim="adamw_mini",
    )
    assert "built-in optimizer of that name differs" in setup.notes[0]
    assert_settings(
        read("paddle.json", "--optim", "adamw", "--lora_rank", "0", "--fp16_opt_level", "O1"),
        optim="paddle_adamw",
        lora_rank=0,
        dtype="float32",
        master_weights=False,
    )


def test_an_accelerate_yaml_with_fsdp():
    assert_settings(
        read("accelerate.yaml"),
        engine="fsdp",
        fsdp_version=2,
        zero_stage=2,
        offload_param="cpu",
        gpus=16,
        mixed_precision="bfloat16",
        trainable_dtype="float32",
    )


def test_an_accelerate_yaml_with_deepspeed():
    Path("a.yaml").write_text(
        "distributed_type: DEEPSPEED\nmixed_precision: 'no'\ndeepspeed_config:\n"
        "  zero_stage: 3\n  zero3_init_flag: false\n  gradient_accumulation_steps: 2\n"
    )
    setup = read("a.yaml")
    assert_settings(
        setup, zero_stage=3, sharded_loading=False, gradient_accumulation_steps=2, dtype="float32"
    )
    assert str(setup.origins["zero_stage"]) == "a.yaml:4 (deepspeed_config.zero_stage)"


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--model m", {"engine": "single", "lora_rank": 0, "dtype": None, "batch_size": 1}),
        ("--gpus=4 --lora-rank 16", {"engine": "ddp", "lora_rank": 16, "lora_target": ()}),
        ("--lora_rank 8 --dtype bf16", {"dtype": "bfloat16", "trainable_dtype": "float32"}),
        ("--lora_rank 8 --lora_target a b zero2.json", {"lora_target": ("a", "b")}),
        ("--bf16 zero2.json", {"dtype": "bfloat16", "zero_stage": 2}),
        ("--bf16 False zero2.json", {"dtype": "float32", "master_weights": False}),
        ("--zero_stage 3 --dtype bfloat16", {"engine": "deepspeed", "master_weights": True}),
        ("zero3.json --zero_stage 2", {"zero_stage": 2, "offload_param": "none"}),
        ("zero2.json --offload_optimizer cpu", {"optim": "deepspeed_adam"}),
        ("zero2.json --offload_optimizer cpu --optim adamw_mini", {"optim": "adamw_mini"}),
        ("zero2.json --fsdp full_shard auto_wrap", {"engine": "fsdp", "zero_stage": 3}),
        ("--fsdp_version 1 --zero_stage 2", {"engine": "fsdp", "fsdp_version": 1, "zero_stage": 2}),
        ("factory.yaml --no_gradient_checkpointing", {"gradient_checkpointing": False}),
        ("factory.yaml --seq_len 512 --finetuning_type full", {"seq_len": 512, "lora_rank": 0}),
        ("factory.yaml --upcast_lmhead_output", {"logits_dtype": "float32"}),
        ("factory.yaml --flash_attn disabled", {"attn_implementation": "eager"}),
        ("--finetuning_type full --bf16", {"trainable_dtype": "float32"}),
        ("--finetuning_type full --pure_bf16", {"dtype": "bfloat16", "trainable_dtype": None}),
        ("--load_in_4bit --use_peft", {"quantization_bit": 4, "lora_rank": 16}),
        ("--use_liger_kernel --logging_steps 5 --report_to none", {"chunked_loss": True}),
        ("--host_memory 2TB", {"host_memory": 2**41, "gpu_memory": None}),
        (f"{OFFLOAD} --gpus 2", {"engine": "fsdp", "fsdp_version": 2, "zero_stage": 3}),
        (f"{OFFLOAD} --fsdp shard_grad_op --bf16", {"zero_stage": 3, "trainable_dtype": None}),
        ("--gpu_memory 80GB", {"gpu_memory": 80 * 2**30}),
        ("--gpu_memory 24576MiB --max_grad_norm -1", {"gpu_memory": 24 << 30, "max_grad_norm": 0}),
    ],
)
def test_flags(words, expected):
    assert_settings(read(*words.split()), **expected)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--gradient_acumulation_steps 4", "Did you mean --gradient_accumulation_steps"),
        ("--optim adamw_minii", "Did you mean adamw_mini"),
        ("--optim adamw_mini --optim_args moments=fp4", "--optim_args is not valid"),
        ("--bf16 ture", "--bf16 must be true or false"),
        ("--gpus", "--gpus needs a value"),
        ("--gpus 0", "--gpus must be a whole number of 1 or more"),
        ("--batch_size 1e9", "batch_size is 1,000,000,000, past the limit of 65,536"),
        ("--seq_len 1e9", "limit of 16,777,216"),
        ("--gpus 1e9", "limit of 1,048,576"),
        ("--lora_rank 1e9", "limit of 65,536"),
        ("--seq_len 2.5", "whole number"),
        ("--dtype int8", "float32, bfloat16 or float16"),
        ("--gpu_memory 85899345920", "the memory of one GPU"),
        ("--host_memory 0", "the host's memory"),
        ("--offload_param cpu", "needs DeepSpeed"),
        ("—bf16", "two hyphens"),
        ("zero2.json zero3.json", "both DeepSpeed configs"),
        ("factory.yaml paddle.json", "two frameworks"),
        ("gone.json", "does not exist"),
    ],
)
def test_refusals(words, message):
    with pytest.raises(InputError, match=message):
        read(*words.split())


def test_defaults_hold_only_when_all_the_arguments_were_given():
    Path("args.json").write_text('{"model_name_or_path": "m", "output_dir": "out"}')
    assert (read("args.json").settings.batch_size, read().settings.batch_size) == (8, 1)
    assert "batch_size" not in read("args.json").assumed
    assert "batch_size" in read().assumed


def test_literals_in_the_json_stand_in_for_missing_arguments():
    config = {"train_batch_size": 64, "train_micro_batch_size_per_gpu": 4}
    config |= {"gradient_accumulation_steps": 2, "bf16": {"enabled": True}}
    Path("ds.json").write_text(json.dumps(config))
    assert_settings(read("ds.json"), batch_size=4, gpus=8, dtype="bfloat16", zero_stage=0)
    overridden = read("ds.json", "--batch_size", "2")
    assert overridden.settings.batch_size == 2
    assert overridden.deepspeed.resolved["train_micro_batch_size_per_gpu"] == 4


def test_the_model_and_more_flags_leave_the_first_set_up_alone():
    setup = read("factory.yaml")
    later = setup.with_model(4096).with_flags(["--gpus", "4", "--offload_param", "none"])
    assert_settings(later, reduce_bucket_size=4096**2, gpus=4, offload_param="none")
    assert_settings(setup.with_flags([]), reduce_bucket_size=None, gpus=1, offload_param="cpu")
    assert read().with_model(64, "float16").settings.dtype == "float16"
