"""Run a framework's command line on the CPU, and read from its checkpoint what stepped."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.ranks import ROOT, free_port

BIN = Path(sys.executable).parent
STEPS = 6


def run(folder, program, *arguments, succeeds=True, **environment):
    """The output of one of this environment's commands."""
    paths = [str(Path(__file__).with_name("on_a_cpu")), str(ROOT), os.environ.get("PYTHONPATH")]
    shared = {
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(folder / "cache"),
        "MODELSCOPE_CACHE": str(folder / "cache"),
    }
    done = subprocess.run(
        [BIN / program, *map(str, arguments)],
        cwd=folder,
        env={**os.environ, **shared, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    (folder / "output.txt").write_text(done.stdout)
    assert (done.returncode == 0) == succeeds, done.stdout[-8000:]
    return done.stdout


def optimizer_states(checkpoint):
    """The innermost optimizer's state dict on each rank that saved one."""
    if (checkpoint / "optimizer.pt").exists():
        return [torch.load(checkpoint / "optimizer.pt")]
    files = sorted(checkpoint.glob("global_step*/*optim_states.pt"))
    zero = [torch.load(file, weights_only=False)["optimizer_state_dict"] for file in files]
    return [each.get("base_optimizer_state") or each["optimizer_state_dict"] for each in zero]


def assert_stepped_in_backward(checkpoint, passes=2):
    """Each batch was a step of ours on 20-bit weights with no momentum, and the loss fell."""
    (saved,) = optimizer_states(checkpoint)
    for state in saved["state"].values():
        assert int(state["step"]) == STEPS * passes
        assert "exp_avg" not in state
    kept = [state["remainder"] for state in saved["state"].values() if "remainder" in state]
    assert torch.uint8 in {remainder.dtype for remainder in kept}
    history = json.loads((checkpoint / "trainer_state.json").read_text())["log_history"]
    lines = [line for line in history if "loss" in line]
    assert lines[-1]["loss"] < lines[0]["loss"]
    assert all(line["grad_norm"] > 0 for line in lines)


def assert_ours_trained(checkpoint, momentum, ranks=1):
    """Every step was ours, with a shared v and momentum of that dtype, and the loss fell."""
    states = optimizer_states(checkpoint)
    assert len(states) == ranks
    for saved in states:
        assert all("minimoment_version" in group for group in saved["param_groups"])
        assert {state["exp_avg"].dtype for state in saved["state"].values()} == {momentum}
        flat = [r for group in saved["param_groups"] for r in group.get("records", {}).values()]
        records = flat or saved["state"].values()
        assert {int(record["step"]) for record in records} == {STEPS}
        assert any(record["shared_sq"].any() for record in records if "shared_sq" in record)
    history = json.loads((checkpoint / "trainer_state.json").read_text())["log_history"]
    losses = [line["loss"] for line in history if "loss" in line]
    assert losses[-1] < losses[0]


#: A clip that always binds, and an eps under which rounding in a tiny gradient stays tiny.
COMPARED = {"max_grad_norm": 0.05, "adam_epsilon": 1e-5}
#: The `optim_args` of the runs that `assert_same_run` compares, by their folders' names.
MODES = {
    "ordinary": "moments=fp32",
    "layerwise": "moments=fp32,layerwise=true",
    "offload": "moments=fp32,offload=true",
}


def assert_same_run(folder):
    """The last checkpoints of `MODES` have the same weights, losses and gradient norms."""

    def read(name):
        checkpoint = folder / name / f"checkpoint-{STEPS}"
        (file,) = checkpoint.glob("*model.safetensors")
        history = json.loads((checkpoint / "trainer_state.json").read_text())["log_history"]
        lines = [line for line in history if "grad_norm" in line]
        return load_file(file), [line["loss"] for line in lines], [x["grad_norm"] for x in lines]

    (theirs, losses, norms), *others = map(read, MODES)
    for ours, our_losses, our_norms in others:
        print("largest difference:", max(float((ours[k] - theirs[k]).abs().max()) for k in ours))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)
        assert our_losses + our_norms == pytest.approx(losses + norms, rel=1e-4, abs=1e-6)
    assert len(norms) == STEPS
    assert min(norms) > COMPARED["max_grad_norm"]


def small_gpu(model_folder):
    """The environment of a simulated GPU that cannot hold this model."""
    size = (model_folder / "model.safetensors").stat().st_size
    return {"SIMULATED_GPU_BYTES": str(int(0.8 * size))}


def assert_offloaded(output):
    assert output.count("offloads the blocks to the host, from where each visits sim") == 1


#: These override the optimizer of any framework's files.
RUN = ("minimoment", "run", "--optim", "adamw_factored", "--optim_args", "moments=fp8")


def assert_overridden(output, checkpoint):
    assert output.count("Optimizer: minimoment.AdamFactored, moments=fp8") == 1
    assert_ours_trained(checkpoint, torch.uint8)


FIT = ("minimoment", "run", "--fit")
DRY_RUN = ("minimoment", "run", "--dry-run", "--gpu", "A100-80GB")


def assert_fitted(output, folder, choice="offload"):
    """Two steps under `--fit`, saved in "fitted", gave the weights of those saved in "plain"."""
    assert output.count(f"minimoment --fit turns on {choice}") == 1
    ours, theirs = (
        load_file(folder / name / "checkpoint-2/model.safetensors") for name in ("fitted", "plain")
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-5)


def assert_planned(output, *phrases):
    text = " ".join(output.split())
    for phrase in ("It fits in 79.10 GiB", "The longest batch has", *phrases):
        assert phrase in text, text[-3000:]
