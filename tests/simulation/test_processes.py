"""Run the tests that need the simulated GPU, each in a process of its own.

`make test-simulated` takes the whole contract suite, and `make test-simulated-model` a real model.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.gpu.running import THROUGH_PTX
from tests.models import tiny_causal_lm

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
FIRST_STEP = "simulation/test_gpu.py::test_the_first_steps_check_passes_in_any_order_of_the_warps"
SUBSETS = {
    "device": [
        "simulation/test_device.py",
        "torch/layerwise",
        "torch/muon/test_newton_schulz.py",
        "trainers/test_offload.py",
        "tools/fit/test_simulated.py",
        "tools/watch/test_simulated.py",
        "torch/test_contract.py",
        "kernels/test_oracle.py",
    ],
    "sm_75": [FIRST_STEP, f"kernels/{THROUGH_PTX['sm_75']}"],
    "sm_90": [
        "simulation/test_gpu.py",
        f"kernels/{THROUGH_PTX['sm_90']}",
        "tools/plan/test_layerwise.py",
    ],
}


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-4000:]
    return done


@pytest.mark.parametrize("name", SUBSETS)
def test_a_subset_of_the_contract_suite(name):
    files = [f"tests/{file}" for file in SUBSETS[name]]
    summary = python("-m", "pytest", "-q", "--simulate", name, *files).stdout.splitlines()[-1]
    assert " passed" in summary
    assert "skipped" not in summary


def assert_fine_tunes_alike(model, text, steps, *options, within, fall):
    """Once on the CPU kernels, and once through the PTX. The held-out loss must fall alike."""
    command = "run", "--optim", "adamw_factored", *options, "tests/simulation/finetune.py"
    losses = []
    for start, backend in ((["minimoment"], "numba"), (["tests.simulation", "sm_90"], "triton")):
        done = python("-m", *start, *command, MODEL=str(model), TEXT=str(text), STEPS=str(steps))
        assert done.stderr.count("Optimizer: minimoment.AdamFactored") == 1
        print(result := json.loads(done.stdout.splitlines()[-1]))
        assert result["backends"] == [backend]
        losses.append(result["losses"])
    assert losses[1] == pytest.approx(losses[0], abs=within)
    assert losses[0][0] - losses[0][1] > fall


def test_a_script_without_flags_fine_tunes_alike_on_the_cpu_and_through_the_ptx(tmp_path):
    from transformers import ByT5Tokenizer

    ByT5Tokenizer().save_pretrained(tmp_path)
    tiny_causal_lm("llama", num_hidden_layers=1, vocab_size=384).save_pretrained(tmp_path)
    assert_fine_tunes_alike(tmp_path, ROOT / "LICENSE", 3, within=1e-4, fall=1e-3)
