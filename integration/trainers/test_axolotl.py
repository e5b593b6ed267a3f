"""axolotl's own command line, with our plugin in its YAML file."""

import json

import pytest
import torch
import yaml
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
from tests.trainers.common import IN_BACKWARD


@pytest.fixture
def train(tmp_path, model_folder, sums):
    (tmp_path / "sums.json").write_text(json.dumps(sums))

    def train(settings, start=("axolotl",), **options):
        config = {
            "plugins": ["minimoment.trainers.axolotl.MinimomentPlugin"],
            "optimizer": "adamw_factored",
            "base_model": str(model_folder),
            "datasets": [{"path": "sums.json", "ds_type": "json", "type": "alpaca"}],
            "dataset_num_proc": 1,
            "output_dir": "out",
            "sequence_len": 256,
            "max_steps": STEPS,
            "save_steps": STEPS,
            "micro_batch_size": 2,
            "gradient_accumulation_steps": 2,
            "learning_rate": 0.005,
            "logging_steps": 1,
            "bf16": False,
            **settings,
        }
        (tmp_path / "train.yaml").write_text(yaml.safe_dump(config))
        command = ("train", "train.yaml", "--launcher", "python")
        return run(tmp_path, *start, *command, AXOLOTL_DO_NOT_TRACK="1", **options)

    return train


def test_lora_with_axolotls_own_groups(train, tmp_path):
    lora = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_target_linear": True}
    lora |= {f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o")}  # They need a GPU.
    train({"optim_args": {"moments": "fp8"}, **lora, "loraplus_lr_ratio": 2})
    assert_ours_trained(tmp_path / f"out/checkpoint-{STEPS}", torch.uint8)


def test_a_full_fine_tune_in_the_backward_pass_without_the_plugin(train, tmp_path):
    settings = {"plugins": None, "optim_args": IN_BACKWARD["optim_args"], "bf16": True}
    train(settings, ("minimoment", "run", "axolotl"), AS_IF_BF16_GPU="1")
    assert_stepped_in_backward(checkpoint := tmp_path / f"out/checkpoint-{STEPS}")
    for name, weight in load_file(checkpoint / "model.safetensors").items():  # As `plan` counts.
        assert (weight.dtype == torch.float32) == ("_proj" not in name)


def test_layerwise_equals_the_ordinary_run(train, tmp_path, ragged_sums):
    (tmp_path / "sums.json").write_text(json.dumps(ragged_sums))
    settings = {**COMPARED, "gradient_checkpointing": True, "num_epochs": 3, "seed": 1}
    for name, options in MODES.items():
        output = train({**settings, "optim_args": options, "output_dir": name})
    assert "minimoment steps layerwise" in output
    assert_same_run(tmp_path)


def test_offload_on_a_gpu_that_is_too_small(train, deep_model_folder):
    settings = {"base_model": str(deep_model_folder), "optim_args": {"offload": True}}
    settings |= {"max_steps": 2, "micro_batch_size": 1, "dataloader_pin_memory": False}
    assert_offloaded(train(settings, **small_gpu(deep_model_folder)))


def test_relora_is_refused(train):
    assert "Take out relora" in train({"relora": True}, succeeds=False)


def test_runs_options_override_the_yaml(train, tmp_path):
    output = train({"plugins": None, "optimizer": "adamw_torch"}, (*RUN, "axolotl"))
    assert_overridden(output, tmp_path / f"out/checkpoint-{STEPS}")


def test_fit(train, tmp_path, deep_model_folder):
    settings = {"base_model": str(deep_model_folder), "optimizer": "adamw_torch", **COMPARED}
    settings |= {"max_steps": 2, "micro_batch_size": 1, "dataloader_pin_memory": False, "seed": 1}
    train({**settings, "output_dir": "plain"})
    small = small_gpu(deep_model_folder)
    assert_fitted(train({**settings, "output_dir": "fitted"}, (*FIT, "axolotl"), **small), tmp_path)


def test_a_dry_run_of_packed_qlora(train):
    settings = {"adapter": "qlora", "load_in_4bit": True, "lora_r": 4, "lora_alpha": 8}
    settings |= {"lora_target_linear": True, "sample_packing": True, "flash_attention": True}
    output = train({**settings, "bf16": True}, (*DRY_RUN, "axolotl"), CUDA_VISIBLE_DEVICES="0")
    assert_planned(output, "LoRA of rank 4", "4-bit weights", "flash attention")
