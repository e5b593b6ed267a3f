"""An unchanged Trainer script on two ranks, under DeepSpeed releases that drop micro-batches."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.ranks import ROOT, free_port
from tests.tools.watch import kit
from tests.trainers.common import zero

FOLDER = ROOT / "build/watch"
FLAGS = (
    "--use_cpu --output_dir out --max_steps 60 --learning_rate 3e-3 --logging_steps 10 "
    "--per_device_train_batch_size 1 --gradient_accumulation_steps 8 --optim adamw_torch "
    "--save_strategy no --disable_tqdm true"
)
OFFLOAD = zero(2, offload_optimizer={"device": "cpu"}) | {"zero_force_ds_cpu_optimizer": False}


def watch(name, config, release=None):
    """Train under `minimoment run --watch runs/NAME`, and return what the run has said."""
    shutil.rmtree(FOLDER / "runs" / name, ignore_errors=True)
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / f"{name}.json").write_text(json.dumps(config))
    path = [ROOT / "integration/trainers/on_a_cpu", ROOT / "src"]
    path += [ROOT / f".venv-deepspeed-{release}"] if release else []
    environment = {"PYTHONPATH": os.pathsep.join(map(str, path)), "DS_ACCELERATOR": "cpu"}
    launcher = f"torchrun --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {free_port()}"
    command = [
        *(sys.executable, *f"-m minimoment run --watch runs/{name} {launcher}".split()),
        *(ROOT / "examples/hf_trainer.py", *f"{FLAGS} --deepspeed {name}.json".split()),
    ]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(command, cwd=FOLDER, env=os.environ | environment, **output)
    (FOLDER / f"{name}.log").write_text(done.stdout)
    assert done.returncode == 0, done.stdout[-4000:]
    return done.stdout


@pytest.fixture(autouse=True)
def in_the_folder(monkeypatch):
    FOLDER.mkdir(parents=True, exist_ok=True)
    monkeypatch.chdir(FOLDER)


def assert_caught(name, log, weights, cause):
    print(f"\n$ minimoment report runs/{name}\n{kit.report(f'runs/{name}').stdout}")
    assert log.count("minimoment: error engine-gradients-wrong at step 10, ") == 1
    (finding,) = kit.findings(f"runs/{name}")
    assert (finding["rule"], finding["step"]) == ("engine-gradients-wrong", 10)
    assert f"weights {weights}" in finding["message"]
    assert f"Likely cause: In DeepSpeed {cause}" in finding["message"]


def test_0_18_0_keeps_the_last_micro_batch_at_stage_2_and_is_sound_at_stage_1():
    log = watch("zero2", zero(2), "0.18.0")
    assert_caught("zero2", log, "0, 0, 0, 0, 0, 0, 0, 1", "0.17.6 to 0.18.2")
    watch("zero1", zero(1), "0.18.0")
    assert kit.brief("runs/zero1") == []
    both = ("runs/zero2", "runs/zero1")
    print(kit.report(*both, "--plot", "zero2.png").stdout)
    assert kit.brief(*both, notes=True)[0][:2] == ("runs-part", 1)


def test_0_16_4_keeps_the_first_and_the_last_under_offload():
    log = watch("offload", OFFLOAD, "0.16.4")
    assert_caught("offload", log, "1, 0, 0, 0, 0, 0, 0, 1", "0.15.2 to 0.18.9")
