"""TRL's `SFTTrainer`."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import minimoment as mm
from integration.trainers.commands import STEPS, assert_ours_trained
from minimoment.trainers import use_optimizer
from tests.trainers.common import train


@pytest.mark.parametrize("route", ["use_optimizer", "flag", "flag with LoRA"])
def test_sft_trainer(tmp_path, model_folder, sums, route):
    if route != "use_optimizer":
        mm.register()
    args = SFTConfig(
        output_dir=str(tmp_path),
        optim="adamw_torch" if route == "use_optimizer" else "adamw_mini",
        optim_args="moments=fp8",
        use_cpu=True,
        bf16=False,
        max_steps=STEPS,
        learning_rate=0.005,
        logging_steps=1,
        report_to="none",
    )
    trainer = SFTTrainer(
        str(model_folder),
        args,
        train_dataset=Dataset.from_list([{"text": row["output"]} for row in sums]),
        peft_config=LoraConfig(target_modules="all-linear") if "LoRA" in route else None,
    )
    if route == "use_optimizer":
        use_optimizer(trainer, "adamw_mini")
    assert type(train(trainer)) is mm.AdamMini
    assert_ours_trained(tmp_path / f"checkpoint-{STEPS}", torch.uint8)
