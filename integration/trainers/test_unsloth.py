"""Unsloth's models and trainers, on its CPU back end."""

from pathlib import Path

import torch

from integration.trainers.commands import STEPS, assert_ours_trained, optimizer_states, run

SCRIPT = Path(__file__).with_name("unsloth_script.py")


def test_lora_with_its_sft_trainer(tmp_path, model_folder):
    run(tmp_path, "python", SCRIPT, model_folder, "lora", "moments=fp8")
    assert_ours_trained(tmp_path / f"out/checkpoint-{STEPS}", torch.uint8)


def test_a_full_fine_tune_keeps_the_embeddings_rate(tmp_path, model_folder):
    run(tmp_path, "python", SCRIPT, model_folder, "full", "moments=bf16")
    checkpoint = tmp_path / f"out/checkpoint-{STEPS}"
    assert_ours_trained(checkpoint, torch.bfloat16)
    (saved,) = optimizer_states(checkpoint)
    assert {group["initial_lr"] for group in saved["param_groups"]} == {0.005, 0.001}
