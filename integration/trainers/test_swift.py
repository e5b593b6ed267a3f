"""ms-swift's own command line, which always trains in new processes."""

import json

import pytest
import torch
from safetensors.torch import load_file

from integration.trainers.commands import (
    COMPARED,
    DRY_RUN,
    FIT,
    MODES,
    RUN,
    STEPS,
    assert_fitted,
    assert_offloaded,
    assert_ours_trained,
    assert_overridden,
    assert_planned,
    assert_same_run,
    assert_stepped_in_backward,
    run,
    small_gpu,
)
from tests.ranks import ROOT
from tests.trainers.common import IN_BACKWARD, zero

PLUGIN = ["--external_plugins", ROOT / "examples/swift_plugin.py"]


@pytest.fixture
def sft(tmp_path, model_folder, sums):
    (tmp_path / "sums.json").write_text(json.dumps(sums))
    flags = f"""
        --model_type qwen2 --template qwen --dataset sums.json --output_dir out --add_version false
        --use_cpu true --torch_dtype float32 --bf16 false --fp16 false --check_model false
        --max_steps {STEPS} --per_device_train_batch_size 2 --gradient_accumulation_steps 2
        --learning_rate 0.005 --logging_steps 1 --report_to none --dataloader_num_workers 0
    """
    return ["swift", "sft", "--model", model_folder, *flags.split()]


def test_the_plugin_hook(sft, tmp_path):
    ours = ["--optimizer", "adamw_mini", "--optim_args", "moments=fp8"]
    run(tmp_path, *sft, *PLUGIN, *ours, "--tuner_type", "lora")
    assert_ours_trained(tmp_path / f"out/checkpoint-{STEPS}", torch.uint8)


def test_minimoment_run_reaches_the_ranks_that_it_starts(sft, tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(zero(2)))
    flags = ["--optim", "adamw_mini", "--tuner_type", "full", "--deepspeed", "ds.json"]
    run(tmp_path, "minimoment", "run", *sft, *flags, NPROC_PER_NODE="2")
    assert_ours_trained(tmp_path / f"out/checkpoint-{STEPS}", torch.bfloat16, ranks=2)


def test_it_steps_in_backward(sft, tmp_path):
    flags = [word for key, value in IN_BACKWARD.items() for word in (f"--{key}", value)]
    flags += ["--tuner_type", "full", "--torch_dtype", "bfloat16"]
    output = run(tmp_path, "minimoment", "run", *sft, *flags)
    assert output.count("minimoment steps in the backward pass") == 1
    assert "undoes" not in output
    assert_stepped_in_backward(tmp_path / f"out/checkpoint-{STEPS}")


def test_layerwise_equals_the_ordinary_run(sft, tmp_path, ragged_sums):
    (tmp_path / "sums.json").write_text(json.dumps(ragged_sums))
    flags = [word for key, value in COMPARED.items() for word in (f"--{key}", value)]
    flags += ["--tuner_type", "full", "--optim", "adamw_factored"]
    for name, options in MODES.items():
        own = ["--optim_args", options, "--output_dir", name]
        output = run(tmp_path, "minimoment", "run", *sft, *flags, *own)
    assert output.count("minimoment steps layerwise") == 1
    assert_same_run(tmp_path)


def test_offload_on_a_gpu_that_is_too_small(sft, tmp_path, deep_model_folder):
    flags = f"""
        --model {deep_model_folder} --device_map auto --use_cpu false --dataloader_pin_memory false
        --tuner_type full --optim adamw_factored --optim_args offload=true --max_steps 2
        --per_device_train_batch_size 1
    """
    command = "minimoment", "run", *sft, *flags.split()
    assert_offloaded(run(tmp_path, *command, **small_gpu(deep_model_folder)))


def test_offload_on_the_ranks_that_it_starts(sft, tmp_path):
    flags = ["--tuner_type", "full", "--optim", "adamw_factored", "--optim_args", "offload=true"]
    assert "turns on FSDP2" in run(tmp_path, "minimoment", "run", *sft, *flags, NPROC_PER_NODE="2")
    assert_ours_trained(tmp_path / f"out/checkpoint-{STEPS}", torch.bfloat16)


def test_runs_options_override_its_flags(sft, tmp_path):
    flags = ["--tuner_type", "full", "--optim", "adafactor"]
    output = run(tmp_path, *RUN, "--dtype", "bfloat16", *sft, *flags)
    assert_overridden(output, checkpoint := tmp_path / f"out/checkpoint-{STEPS}")
    assert {w.dtype for w in load_file(checkpoint / "model.safetensors").values()} == {
        torch.bfloat16
    }


def test_fit(sft, tmp_path, deep_model_folder):
    flags = f"""
        --model {deep_model_folder} --tuner_type full --optim adamw_torch --max_steps 2
        --per_device_train_batch_size 1 --adam_epsilon 1e-5 --dataloader_pin_memory false
    """.split()
    run(tmp_path, *sft, *flags, "--output_dir", "plain")
    flags += ["--device_map", "auto", "--use_cpu", "false", "--output_dir", "fitted"]
    assert_fitted(run(tmp_path, *FIT, *sft, *flags, **small_gpu(deep_model_folder)), tmp_path)


def test_a_dry_run_on_the_ranks_that_it_starts(sft, tmp_path):
    flags = """
        --use_cpu false --torch_dtype bfloat16 --bf16 true --attn_impl flash_attn --deepspeed zero3
        --tuner_type lora --padding_free true
    """
    two = {"NPROC_PER_NODE": "2", "CUDA_VISIBLE_DEVICES": "0,1"}
    output = run(tmp_path, *DRY_RUN, *sft, *flags.split(), **two)
    assert_planned(output, "LoRA of rank 8", "flash attention", "2 x A100-80GB, ZeRO-3")
