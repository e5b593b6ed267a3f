"""The Trainer on two real ranks: a bad row is found, and a resume is judged rightly."""

import json
import os
import subprocess
import sys

import pytest
import torch
from transformers import Trainer

from tests.ranks import ROOT, free_port
from tests.tools.watch import kit
from tests.trainers import common

BAD_ROW = 41


def train(folder, deepspeed, resume, only_model):
    model, rows = kit.build(), common.dataset(vocabulary=61, size=96)
    rows[BAD_ROW] = rows[BAD_ROW] | {"labels": torch.full((12,), -100)}
    options = {"optim": "adamw_torch", "max_steps": 24, "save_strategy": "steps", "save_steps": 4}
    options |= {"per_device_train_batch_size": 1, "save_only_model": only_model == "True"}
    args = common.arguments(folder, **options, deepspeed=deepspeed or None)
    trainer = Trainer(model, args, train_dataset=rows)
    trainer.model_accepts_loss_kwargs = False  # So a micro-batch with no labels has a NaN loss.
    trainer.train(resume or None)
    torch.distributed.destroy_process_group()  # Else gloo's threads may abort the exit.


def watch(folder, *arguments):
    path = os.pathsep.join(map(str, [ROOT / "integration/trainers/on_a_cpu", ROOT]))
    launcher = f"torchrun --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {free_port()}"
    command = [sys.executable, "-m", "minimoment", "run", "--watch", folder / "watch"]
    command += [*launcher.split(), __file__, folder, *map(str, arguments)]
    subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path, "DS_ACCELERATOR": "cpu"}, check=True
    )


@pytest.mark.parametrize(("stage", "only_model"), [(None, True), (2, False), (3, False)])
def test_the_row_the_checkpoint_and_the_resume(tmp_path, stage, only_model):
    config = ""
    if stage:
        (config := tmp_path / "ds.json").write_text(json.dumps(common.zero(stage)))
    watch(tmp_path, config, "", only_model)
    (finding,) = kit.findings(tmp_path / "watch")
    assert f"0 labels; row {BAD_ROW} of the data set" in finding["message"]
    assert f"checkpoint-{(finding['step'] - 1) // 4 * 4}, of step" in finding["fix"]

    watch(tmp_path, config, tmp_path / "checkpoint-4", only_model)
    found = kit.findings(tmp_path / "watch")
    assert [each["rule"] for each in found[:-1]] == ["resume-incomplete"] * only_model
    assert finding["message"] in found[-1]["message"]


if __name__ == "__main__":
    train(*sys.argv[1:])
