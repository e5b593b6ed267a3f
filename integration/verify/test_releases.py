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


def verify(words, release=None):
    path = {"PYTHONPATH": str(ROOT / f".venv-deepspeed-{release}")} if release else {}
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
