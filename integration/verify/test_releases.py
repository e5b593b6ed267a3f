"""`minimoment verify` on real DeepSpeed releases. Run with `make test-verify`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FAULTS = [
    (
        "0.18.0",
        "--zero_stage 2 --gradient_accumulation_steps 4",
        "in accumulation. In every tensor, the micro-batches count with weights 0, 0, 0, 1",
    ),
]
#: The slowest that gloo's threads may be: a gather's result arrives only when it is waited for.
LATE_GATHERS = """
import types
import torch

real = torch.distributed.all_gather_into_tensor

def gather(output_tensor, input_tensor, group=None, async_op=False):
    if not async_op:
        return real(output_tensor, input_tensor, group)
    result = torch.empty_like(output_tensor)
    real(result, input_tensor, group)
    return types.SimpleNamespace(wait=lambda: output_tensor.data.copy_(result))

torch.distributed.all_gather_into_tensor = gather
"""


def verify(words, release=None, *folders):
    folders = [*folders, ROOT / f".venv-deepspeed-{release}"]
    path = {"PYTHONPATH": os.pathsep.join(map(str, folders))} if release else {}
    command = [sys.executable, "-m", "minimoment", "verify", *words.split()]
    done = subprocess.run(command, env=os.environ | path, stdout=subprocess.PIPE, text=True)
    print(f"\n$ minimoment verify {words}\n{done.stdout}")
    return done


@pytest.mark.parametrize(("release", "words", "verdict"), FAULTS, ids=[case[0] for case in FAULTS])
def test_a_faulty_release_fails_where_the_current_one_passes(release, words, verdict):
    faulty = verify(words, release)
    assert faulty.returncode == 1
    assert faulty.stdout.startswith(f"DeepSpeed {release} ")
    assert faulty.stdout.count("Mismatch") == 1
    assert verdict in faulty.stdout
    assert verify(words).returncode == 0


def test_a_race_that_only_cpu_ranks_have_is_no_alarm(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(LATE_GATHERS)
    done = verify("--zero_stage 3", "0.18.0", tmp_path)
    assert done.stdout.startswith("DeepSpeed 0.18.0 ")
    assert done.returncode == 0
