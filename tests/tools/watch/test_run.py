"""Under the Trainer, and `minimoment run --watch` on a script that knows nothing of it."""

import math
import subprocess
import sys

import pytest
from transformers import TrainerCallback

import minimoment as mm
from tests.tools.watch.kit import brief, effects, recorded
from tests.trainers import common

SCRIPT = """
import os, signal, subprocess, sys
if sys.argv[1] == "launcher":
    os.chdir("elsewhere")
    sys.exit(-subprocess.call([sys.executable, __file__, "rank"]))
import torch
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
teacher = torch.nn.Linear(4, 1)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(1, 6):
    inputs = torch.ones(4) * (float("inf") if step == 5 else 1)
    (model(inputs) - teacher(inputs)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_a_launchers_child_is_watched_until_it_is_killed(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "elsewhere").mkdir()
    words = ["-m", "minimoment", "run", "--watch", "runs/a", "--every", "2", "train.py", "launcher"]
    done = subprocess.run([sys.executable, *words], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 9, done.stderr
    assert "minimoment: error non-finite-gradient at step 5, 1.bias: " in done.stderr
    assert "non-finite-loss at step 5: The loss is NaN or inf. The batch has a NaN" in done.stderr
    assert brief(tmp_path / "runs/a") == [("non-finite-loss", 5, None)]
    assert effects(tmp_path / "runs/a") == [("non-finite-gradient", 5, "1.bias")]
    assert list(recorded(tmp_path / "runs/a", "gradient_error")) == [2, 4]


def test_the_trainers_loggers_get_the_figures_and_no_secret_is_recorded(tmp_path):
    class Watching(TrainerCallback):
        def on_train_begin(self, *_, model, optimizer, **__):
            mm.watch(model, optimizer, tmp_path / "watch", every=2)

    args = common.arguments(tmp_path, optim="adamw_torch", hub_token="hf_private")
    trainer = common.trainer_for(args, callbacks=[Watching()])
    trainer.train()
    logs = trainer.state.log_history[: common.STEPS]
    losses = recorded(tmp_path / "watch", "loss")
    assert losses == pytest.approx({log["step"]: log["loss"] for log in logs}, rel=1e-4)
    assert all(math.isclose(log["watch/optimizer_norm"], 0.25, rel_tol=1e-3) for log in logs)
    assert logs[-1]["watch/gradient_error"] < 1e-5
    assert logs[-1]["watch/findings"] == 0
    records = (tmp_path / "watch/start-0001.jsonl").read_text()
    assert '"max_grad_norm":0.25' in records
    assert "hf_private" not in records
