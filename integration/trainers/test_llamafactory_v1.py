"""LLaMA-Factory's v1 trainer, through its command line."""

import json

import pytest
import torch
import yaml
from safetensors.torch import load_file

from integration.trainers.commands import RUN, STEPS, run


@pytest.fixture
def train(tmp_path, model_folder, sums):
    (tmp_path / "sums.json").write_text(json.dumps(sums))
    data = {"sums": {"path": "sums.json", "source": "local", "converter": "alpaca"}}
    (tmp_path / "data.yaml").write_text(yaml.safe_dump(data))

    def train(optim_config, settings=(), start=RUN[:2], **options):
        config = {
            "model": str(model_folder),
            "train_dataset": "data.yaml",
            "output_dir": "out",
            "max_steps": STEPS,
            "save_steps": STEPS // 2,
            "micro_batch_size": 2,
            "batching_workers": 1,
            "learning_rate": 0.005,
            "optim_config": optim_config,
            **dict(settings),
        }
        (tmp_path / "train.yaml").write_text(yaml.safe_dump(config))
        return run(tmp_path, *start, "llamafactory-cli", "sft", "train.yaml", USE_V1="1", **options)

    return train


def weights(folder):
    return load_file(folder / "model.safetensors")


def test_it_trains_and_resumes(train, tmp_path):
    ours = {"name": "adamw_factored", "moments": "fp8", "weight_decay": 0.1}
    train(ours)
    saved = torch.load(tmp_path / f"out/checkpoint-{STEPS}/optimizer/state_dict.pt")
    (group,) = saved["param_groups"]
    assert (group["lr"], group["weight_decay"], group["moments"]) == (0.005, 0.1, "fp8")
    assert {int(state["step"]) for state in saved["state"].values()} == {STEPS}

    train(ours, {"output_dir": "again", "resume_from_checkpoint": f"out/checkpoint-{STEPS // 2}"})
    torch.testing.assert_close(
        weights(tmp_path / "again"), weights(tmp_path / "out"), rtol=0, atol=0
    )


def test_our_adamw_follows_the_trainers_own(train, tmp_path):
    train({"name": "adamw_16bit_moment", "moments": "fp32"}, {"bf16": False})
    train(None, {"bf16": False, "output_dir": "theirs"})
    torch.testing.assert_close(
        weights(tmp_path / "out"), weights(tmp_path / "theirs"), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step_in_backward": True}, "Run without USE_V1"),
        ({"layerwise": True}, "layerwise does not work with LLaMA-Factory's v1"),
        ({"moment": "fp8"}, "mean moments?"),
    ],
)
def test_a_bad_option_is_refused(train, options, message):
    assert message in train({"name": "adamw_factored", **options}, succeeds=False)


def test_runs_options_override_the_yaml(train):
    assert "Optimizer: minimoment.AdamFactored, moments=fp8" in train(None, start=RUN)
