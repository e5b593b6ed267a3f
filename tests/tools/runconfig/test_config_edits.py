"""Pasting the edits for some flags gives the run that the flags give."""

from dataclasses import asdict
from pathlib import Path

import pytest

from minimoment.tools.doctor import blocking_errors
from minimoment.tools.runconfig import Edit, edits_for_flags
from tests.tools.runconfig.pasting import paste
from tests.tools.runconfig.reading import read, reading

FILES = {
    "dense.yaml": "finetuning_type: full\nbf16: true\nuse_adam_mini: true\nflash_attn: disabled",
    "own.sh": "torchrun t.py \\\n --model_max_length 900 \\\n --lora_r 4 \\\n --fp16",
    "sharded.sh": """python t.py \\\n --fsdp full_shard \\\n --fsdp_config '{"version": 1}'""",
    "plain.sh": "swift sft \\\n --model m",
    "zero.yaml": "distributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: 2",
    "wrapped.yaml": "base_model: m\nfsdp_config:\n  fsdp_offload_params: false",
    "flash.yaml": "base_model: m\nflash_attention: true",
    "muon.sh": "swift sft --model m --optimizer muon",
    "literal.sh": "torchrun t.py --deepspeed literal.json --bf16 --per_device_train_batch_size 4",
    "raw.sh": "deepspeed t.py --deepspeed --deepspeed_config literal.json",
    "literal.json": """{"train_batch_size": 32, "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": "auto", "bf16": {"enabled": true},
        "zero_optimization": {"stage": 2}}""",
    "mixed.yaml": "distributed_type: DEEPSPEED\nmixed_precision: bf16\ndeepspeed_config:\n"
    "  gradient_accumulation_steps: 1",
}
ECHOING = ["literal.sh", "raw.sh", "trl.yaml mixed.yaml"]
RECIPES = ["factory.yaml", "dense.yaml", "axolotl.yaml", "trl.yaml", "swift.sh", "plain.sh"]
TORCH_TRAINERS = [*RECIPES, "factory_v1.yaml"]
EVERYWHERE = [*TORCH_TRAINERS, "paddle.json"]
CHANGES = {
    "--per_device_train_batch_size 7 --gradient_accumulation_steps 5": [*EVERYWHERE, "own.sh"],
    "--seq_len 321": [*EVERYWHERE, "own.sh"],
    "--gradient_checkpointing true": [*EVERYWHERE, "own.sh"],
    "--gradient_checkpointing false": EVERYWHERE,
    "--chunked_loss true": [*EVERYWHERE, "own.sh"],
    "--attn_implementation flash": EVERYWHERE,
    "--lora_rank 12": [*EVERYWHERE, "own.sh"],
    "--lora_rank 0": EVERYWHERE,
    "--lora_rank 12 --quantization_bit 4": EVERYWHERE,
    "--lora_rank 12 --lora_target up_proj o_proj": TORCH_TRAINERS,
    "--optim adamw_factored --optim_args moments=fp8,master_bits=24": [*TORCH_TRAINERS, "own.sh"],
    "--optim adamw_factored --optim_args momentum=false": ["factory_v1.yaml"],
    "--optim adamw_mini --deepspeed_optimizer false": ["factory.yaml"],
    "--dtype bfloat16 --trainable_dtype bfloat16 --bf16 true": ["dense.yaml", "trl.yaml"],
    "--bf16 true --fp16 false": ["own.sh"],
    "--bf16 false --fp16 true": ECHOING,
    "--per_device_train_batch_size 1 --gradient_accumulation_steps 4": ECHOING,
    "--attn_implementation sdpa": ["flash.yaml"],
    "--optim adamw_mini": ["muon.sh"],
    "--bf16 false": ["trl.yaml", "axolotl.yaml"],
    "--zero_stage 3": [*RECIPES, "paddle.json", "own.sh", "trl.yaml zero.yaml"],
    "--zero_stage 2 --offload_optimizer cpu": [*RECIPES, "trl.yaml zero.yaml", "pretrain.sh"],
    "--reduce_bucket_size 1e7": ["factory.yaml", "swift.sh", "pretrain.sh"],
    "--deepspeed None": ["factory.yaml", "swift.sh"],
    "--fsdp_version 2 --zero_stage 3": [*RECIPES, "sharded.sh", "trl.yaml accelerate.yaml"],
    "--offload_param cpu": ["sharded.sh", "wrapped.yaml", "factory_v1.yaml"],
    "--zero_stage 2": ["sharded.sh", "wrapped.yaml", "factory_v1.yaml"],
    "--completion_len 99 --vllm_share 0.2 --vllm_sleeps true": ["swift.sh"],
    "--expandable_segments true": ["swift.sh", "own.sh"],
}


def effect(setup):
    settings = asdict(setup.settings)
    return settings | {"trainable_dtype": settings["trainable_dtype"] or settings["dtype"]}


@pytest.mark.parametrize(
    ("files", "flags"), [(files, flags) for flags, each in CHANGES.items() for files in each]
)
def test_the_edits_do_what_the_flags_do(files, flags):
    for name, text in FILES.items():
        Path(name).write_text(text)
    words = [*files.split(), "--gpus", "8"]
    setup = read(*words)
    changed = setup.with_flags(flags.split())
    errors = {*blocking_errors(changed)} - {"json-disagrees-with-arguments", "two-precisions"}
    paste(edits_for_flags(setup, flags.split()))
    assert {*blocking_errors(read(*words))} <= errors
    assert effect(read(*words)) == effect(changed)


@pytest.mark.parametrize(
    ("file", "flags", "edits"),
    [
        ("factory.yaml", "--seq_len 512", [Edit("factory.yaml", "yaml", "cutoff_len: 512", 9)]),
        ("factory.yaml", "--gradient_checkpointing true --gpu_memory 80", []),
        ("factory.yaml", "--gpus 16", [Edit("", "words", "Run on 16 GPUs.")]),
        (
            "factory.yaml",
            "--zero_stage 2",
            [Edit("zero3.json", "json", '"stage": 2', 17, "zero_optimization")],
        ),
        ("swift.sh", "--zero_stage 3", [Edit("swift.sh", "flag", "--deepspeed zero3", 11)]),
        (
            "factory_v1.yaml",
            "--lora_rank 4",
            [Edit("factory_v1.yaml", "yaml", "r: 4", 5, "peft_config")],
        ),
        (
            "llamafactory-cli train factory.yaml cutoff_len=99",
            "--seq_len 50",
            [Edit("", "flag", "cutoff_len=50")],
        ),
        (
            "python t.py --bf16",
            "--optim_args a=$(b)",
            [Edit("", "flag", "--optim_args 'a=$(b)'")],
        ),
    ],
)
def test_edits(file, flags, edits):
    assert edits_for_flags(read(file), flags.split()) == edits


@pytest.mark.parametrize("files", ["literal.sh", "trl.yaml zero.yaml"])
def test_a_run_that_moves_to_stage_3_still_saves_its_weights(files):
    for name, text in FILES.items():
        Path(name).write_text(text)
    paste(edits_for_flags(read(*files.split()), ["--zero_stage", "3"]))
    zero = read(*files.split()).deepspeed.resolved["zero_optimization"]
    assert zero["stage3_gather_16bit_weights_on_model_save"] is True


def test_deepspeed_on_one_gpu_gets_a_launcher():
    assert (
        "torchrun" in edits_for_flags(reading("python t.py --bf16"), ["--zero_stage", "2"])[-1].text
    )


def test_what_a_framework_has_no_key_for_is_said_in_words():
    (edit,) = edits_for_flags(reading("python t.py --bf16"), ["--lora_rank", "8"])
    assert (edit.syntax, edit.text) == ("words", "Train LoRA adapters of rank 8.")
    (edit,) = edits_for_flags(read("factory_v1.yaml"), ["--optim", "adafactor"])
    assert edit.text.endswith("LLaMA-Factory v1 has no key for it.")
