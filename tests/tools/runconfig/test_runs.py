"""The run that each framework's files describe."""

from pathlib import Path

import pytest

from minimoment.core.errors import InputError
from minimoment.tools.runconfig.settings import PEFT_TARGETS
from tests.tools.runconfig.reading import assert_settings, doubts, read, reading

AXOLOTL = "base_model: m\n"
ADAPTERS = AXOLOTL + "adapter: lora\nlora_r: 12\n"
V1 = "model: m\nmodel_class: llm\n"
FACTORY = "finetuning_type: full\n"
PARALLEL = "distributed_type: FSDP\nnum_processes: 8\nparallelism_config:\n  parallelism_config_"


def test_axolotl():
    assert_settings(
        read("axolotl.yaml"),
        model="acme/base-8b",
        lora_rank=0,
        batch_size=2,
        gradient_accumulation_steps=3,
        seq_len=6000,
        dtype="bfloat16",
        optim="adamw_torch",
    )


def test_axolotls_auto_is_fp16_on_a_card_without_bf16():
    setup = read("axolotl.yaml", "--gpu", "V100-32GB")
    assert_settings(setup, mixed_precision="float16", trainable_dtype="float16")
    assert_settings(setup.with_flags(["--lora_rank", "8"]), trainable_dtype="float32")


def test_a_section_can_be_typed_as_json():
    assert_settings(read("--parallelism_config", '{"tp_size": 2}'), tensor_parallel=2)
    loading = '{"attn_implementation": "eager", "torch_dtype": "bfloat16"}'
    for setup in (
        read("--model_init_kwargs", loading),
        reading(f"dataset_name: d\nmodel_init_kwargs: {loading}"),
    ):
        assert_settings(setup, attn_implementation="eager", dtype="bfloat16")


def test_trls_defaults():
    assert_settings(
        read("trl.yaml"),
        seq_len=1024,
        gradient_checkpointing=True,
        mixed_precision="bfloat16",
        dtype="float32",
        lora_rank=0,
    )


def test_llamafactory_v1():
    assert_settings(
        read("factory_v1.yaml", "--gpus", "4"),
        lora_rank=24,
        batch_size=2,
        gradient_accumulation_steps=4,
        seq_len=1536,
        fsdp_version=2,
        zero_stage=3,
    )


def test_swifts_grpo_under_slurm():
    assert_settings(
        read("swift.sh"),
        objective="grpo",
        reference_model=True,
        seq_len=640,
        completion_len=3000,
        vllm_share=0.45,
        gpus=8,
        gradient_accumulation_steps=3,
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (FACTORY + "stage: dpo", {"objective": "dpo", "reference_model": True}),
        ("finetuning_type: lora\nstage: kto", {"objective": "kto", "reference_model": False}),
        (FACTORY + "stage: dpo\npref_loss: simpo", {"objective": "orpo", "reference_model": False}),
        (FACTORY + "stage: rm", {"objective": "reward", "reference_model": False}),
        (FACTORY, {"freeze_vision_tower": True}),
        (FACTORY + "freeze_vision_tower: false", {"freeze_vision_tower": False}),
        ("finetuning_type: freeze\nfreeze_trainable_layers: 5", {"trainable_layers": 5}),
        ("swift rlhf --model m", {"objective": "dpo"}),
        (
            "swift rlhf --rlhf_type grpo --use_vllm true --vllm_mode server",
            {"vllm_share": 0, "num_generations": 8},
        ),
        (
            "NPROC_PER_NODE=6 swift sft --max_length 9000 --sequence_parallel_size 3",
            {"context_parallel": 3, "seq_len": 9000, "replicas": 2},
        ),
        (
            "CUDA_VISIBLE_DEVICES=1,2,3 swift sft --model m",
            {"device_map": True, "gpus": 3, "engine": "single", "replicas": 1},
        ),
        (
            "CUDA_VISIBLE_DEVICES=1,2 NPROC_PER_NODE=2 swift sft --model m",
            {"device_map": False, "engine": "ddp"},
        ),
        (
            AXOLOTL + "adapter: qlora\nload_in_4bit: true\nlora_r: 48\nbf16: auto",
            {"quantization_bit": 4, "lora_rank": 48, "batch_size": 1, "seq_len": 512},
        ),
        (ADAPTERS, {"lora_target": (PEFT_TARGETS,)}),
        (ADAPTERS + "lora_target_modules: [q_proj]", {"lora_target": ("q_proj",)}),
        (ADAPTERS + "lora_target_modules: [q_proj]\nlora_target_linear: true", {"lora_target": ()}),
        (AXOLOTL + "rl: ipo", {"objective": "dpo", "reference_model": True}),
        (AXOLOTL + "fsdp_version: 2\nfsdp_config:\n  offload_params: true", {"engine": "fsdp"}),
        (AXOLOTL + "optimizer: ao_adamw_8bit", {"optim": "adamw_torch_8bit"}),
        (AXOLOTL + "optimizer: muon", {"optim": "muon"}),
        (
            "axolotl train axolotl.yaml --micro-batch-size 5 -- --nproc_per_node=2",
            {"batch_size": 5, "gpus": 2},
        ),
        ("trl dpo --config trl.yaml", {"objective": "dpo", "batch_size": 4}),
        ("trl sft --config trl.yaml --use_peft", {"lora_rank": 16}),
        ("trl sft --config trl.yaml --accelerate_config zero2", {"zero_stage": 2, "gpus": 8}),
        ("trl grpo --config trl.yaml", {"reference_model": False, "num_generations": 8}),
        ("trl rloo --config trl.yaml", {"reference_model": True, "num_generations": 2}),
        (
            AXOLOTL + "plugins: [minimoment.trainers.axolotl.MinimomentPlugin]\n"
            "optimizer: adamw_factored\noptim_args:\n  moments: fp8\n  master_bits: 24",
            {"optim": "adamw_factored", "optim_args": "moments=fp8,master_bits=24"},
        ),
        (
            V1 + "optim_config:\n  name: adamw_factored\n  moments: fp8\n  weight_decay: 0.1",
            {"optim": "adamw_factored", "optim_args": "moments=fp8"},
        ),
        (V1 + "quant_config:\n  name: bnb", {"quantization_bit": 4}),
        (V1 + "dist_config:\n  name: deepspeed\n  config_file: zero2.json", {"zero_stage": 2}),
        (
            "llamafactory-cli dpo factory_v1.yaml peft_config.r=4",
            {"objective": "dpo", "lora_rank": 4},
        ),
        (PARALLEL + "tp_size: 2", {"tensor_parallel": 2, "replicas": 4}),
        (PARALLEL + "cp_size: 4", {"context_parallel": 4, "replicas": 2}),
    ],
)
def test_settings(text, expected):
    setup = reading(text)
    assert_settings(setup, **expected)
    assert doubts(setup) == []


def test_a_recipes_folder_tells_its_objective():
    Path("dpo").mkdir()
    setup = reading("dataset_name: d\nbeta: 0.1", "dpo/full.yaml")
    assert (setup.assumed["objective"].value, doubts(setup)) == ("dpo", [])
    assert doubts(reading("dataset_name: d\nbeta: 0.1")) == ["beta"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (AXOLOTL + "bf16: AUTO", "line 2: bf16 must be auto, true or false"),
        (V1 + "peft_config:\n  r: 8", "line 4: peft_config.r needs peft_config.name"),
    ],
)
def test_what_the_framework_would_refuse_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        reading(text)


RUN = "minimoment run --watch runs/a --optim adamw_factored --optim_args moments=fp8 --dtype bf16"


@pytest.mark.parametrize(
    "command",
    [
        f"{RUN} train.py",
        f"{RUN} torchrun --nproc_per_node 2 train.py --optim adafactor --torch_dtype float32",
        f"torchrun --nproc_per_node 2 -m {RUN} -m package.train --optim adafactor",
        f"{RUN} axolotl train axolotl.yaml",
        f"{RUN} swift sft --model m --tuner_type full --torch_dtype float16",
    ],
)
def test_the_options_of_minimoment_run_win_over_all_but_our_flags(command):
    setup = reading(command, "train.sh")
    assert_settings(setup, optim="adamw_factored", optim_args="moments=fp8", dtype="bfloat16")
    assert not doubts(setup)
    assert_settings(setup.with_flags(["--optim", "adamw_mini"]), optim="adamw_mini")
