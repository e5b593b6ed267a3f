"""LLaMA-Factory's own command line, with a YAML file."""

import json
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from integration.trainers.commands import (
    COMPARED,
    DRY_RUN,
    FIT,
    MODES,
    RUN,
    STEPS,
    assert_ours_trained,
    assert_overridden,
    assert_planned,
    assert_same_run,
    assert_stepped_in_backward,
    run,
)
from tests.trainers.common import IN_BACKWARD, zero

TWO_RANKS = {"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": "2"}


@pytest.fixture
def train(tmp_path, model_folder, sums):
    (tmp_path / "sums.json").write_text(json.dumps(sums))
    (tmp_path / "dataset_info.json").write_text(json.dumps({"sums": {"file_name": "sums.json"}}))

    def train(settings, prefix=("minimoment", "run"), **options):
        config = {
            "model_name_or_path": str(model_folder),
            "stage": "sft",
            "do_train": True,
            "finetuning_type": "full",
            "dataset_dir": ".",
            "dataset": "sums",
            "template": "empty",
            "output_dir": "out",
            "use_cpu": True,
            "max_steps": STEPS,
            "save_steps": STEPS // 2,
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 2,
            "learning_rate": 0.005,
            "logging_steps": 1,
            "report_to": "none",
            **settings,
        }
        (tmp_path / "train.yaml").write_text(yaml.safe_dump(config))
        return run(tmp_path, *prefix, "llamafactory-cli", "train", "train.yaml", **options)

    return train


def test_optim_in_the_yaml(train, tmp_path):
    output = train({"optim": "adamw_mini", "optim_args": "moments=fp8"})
    assert "Optimizer: minimoment.AdamMini, moments=fp8" in output
    assert_ours_trained(tmp_path / f"out/checkpoint-{STEPS}", torch.uint8)


@pytest.mark.parametrize(
    ("settings", "config"),
    [
        ({"optim": "adamw_mini"}, zero(2, offload_optimizer={"device": "cpu"})),
        ({"use_adam_mini": True}, zero(2)),
        ({"use_adam_mini": True, "finetuning_type": "lora", "lora_rank": 3}, zero(3)),
    ],
    ids=["optim-zero2-offload", "use_adam_mini-zero2", "use_adam_mini-lora-zero3"],
)
def test_ranks_that_it_starts_itself(train, tmp_path, settings, config):
    # On a CPU, zero.Init would check this key before DeepSpeed knows of the second rank.
    config = {key: value for key, value in config.items() if key != "train_batch_size"}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    train({**settings, "deepspeed": "ds.json"}, **TWO_RANKS)
    assert_ours_trained(tmp_path / f"out/checkpoint-{STEPS}", torch.bfloat16, ranks=2)


@pytest.fixture
def in_backward(tmp_path, model_folder):
    folder = shutil.copytree(model_folder, tmp_path / "bf16")
    AutoModelForCausalLM.from_pretrained(model_folder).bfloat16().save_pretrained(folder)
    return {**IN_BACKWARD, "model_name_or_path": str(folder)}


def test_it_steps_in_backward(train, in_backward, tmp_path):
    output = train({**in_backward, "pure_bf16": True}, AS_IF_BF16_GPU="1")
    assert output.count("minimoment steps in the backward pass") == 1
    assert "undoes" not in output
    assert_stepped_in_backward(tmp_path / f"out/checkpoint-{STEPS}")


@pytest.mark.parametrize("settings", [{}, {"finetuning_type": "lora"}], ids=["full", "lora"])
def test_layerwise_equals_the_ordinary_run(train, tmp_path, ragged_sums, settings):
    (tmp_path / "sums.json").write_text(json.dumps(ragged_sums))
    settings = {**COMPARED, **settings, "optim": "adamw_factored"}
    for name, options in MODES.items():
        output = train({**settings, "optim_args": options, "output_dir": name})
    assert output.count("minimoment steps layerwise") == 1
    assert_same_run(tmp_path)


def test_offload_on_the_ranks_that_it_starts(train, tmp_path):
    output = train({"optim": "adamw_factored", "optim_args": "offload=true"}, **TWO_RANKS)
    assert "turns on FSDP2" in output
    assert_ours_trained(tmp_path / f"out/checkpoint-{STEPS}", torch.bfloat16)


def test_its_cast_to_fp32_gets_a_warning(train, in_backward):
    assert "Set pure_bf16: true" in train({**in_backward, "bf16": True, "max_steps": 1})


def test_lora_plus_keeps_its_rates(train, tmp_path):
    train({"optim": "adamw_factored", "finetuning_type": "lora", "loraplus_lr_ratio": 4.0})
    checkpoint = tmp_path / f"out/checkpoint-{STEPS}"
    assert_ours_trained(checkpoint, torch.bfloat16)
    groups = torch.load(checkpoint / "optimizer.pt")["param_groups"]
    assert {group["initial_lr"] for group in groups if group["params"]} == {0.005, 0.02}


def test_a_run_of_the_adam_mini_package_goes_on(train, tmp_path):
    # The package is installed only here, so that the other tests show that it is not needed.
    run(tmp_path, "pip", "install", "-q", "--no-deps", "--target", "package", "adam-mini==1.1.1")
    last = tmp_path / f"out/checkpoint-{STEPS}"
    train({"use_adam_mini": True}, prefix=(), PYTHONPATH=str(tmp_path / "package"))
    theirs = {name: w.clone() for name, w in load_file(last / "model.safetensors").items()}
    shutil.rmtree(last)
    train({"use_adam_mini": True})
    assert_ours_trained(last, torch.float32)
    torch.testing.assert_close(load_file(last / "model.safetensors"), theirs, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_adam_mini": True, "optim_args": "moment=fp8"}, "Did you mean moments?"),
        ({"optim": "adamw_mini", "use_muon": True}, "use_muon would replace"),
    ],
)
def test_mistakes_fail_before_the_model_loads(train, settings, message):
    assert message in train({**settings, "model_name_or_path": "missing"}, succeeds=False)


def test_runs_options_override_the_yaml(train, tmp_path):
    output = train({"use_adam_mini": True}, (*RUN, "--dtype", "bfloat16"))
    assert_overridden(output, tmp_path / f"out/checkpoint-{STEPS}")
    assert "has cast most of them to float32" in output  # It does so without pure_bf16.


def test_fit_leaves_a_run_that_fits(train, tmp_path):
    train({"output_dir": "plain"})
    assert "--fit leaves this run as it is" in train({"output_dir": "fitted"}, FIT)
    ours, theirs = (load_file(tmp_path / x / "model.safetensors") for x in ("fitted", "plain"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_dry_run_of_qlora_on_the_ranks_that_it_starts(train):
    settings = {"finetuning_type": "lora", "quantization_bit": 4, "flash_attn": "fa2"}
    settings |= {"use_cpu": False, "bf16": True}
    output = train(settings, DRY_RUN, CUDA_VISIBLE_DEVICES="0,1,2")
    assert_planned(output, "4-bit weights", "flash attention, checkpointing, 3 x A100-80GB, DDP")
