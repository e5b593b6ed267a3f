"""Runs `minimoment run --dry-run`, and measures the same script's real run."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers

from minimoment.tools.profiling.memory import PeakMeter
from tests.tools.plan.measure import forget_accelerate

BIN = Path(sys.executable).parent
SCRIPT = Path(__file__).with_name("script.py")


def dry_run(folder, *words, status=0):
    done = subprocess.run(
        [BIN / "minimoment", "run", "--dry-run", *map(str, words)],
        cwd=folder,
        env={**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == status, done.stderr[-4000:]
    return done


def planned(folder, *words):
    return json.loads(dry_run(folder, "--json", *words).stdout)


def real_peak(train):
    """The most bytes of tensors, in all of `train`, which loads its model too."""
    load = transformers.PreTrainedModel.from_pretrained.__func__

    def load_whole(cls, *args, **kwargs):
        model = load(cls, *args, **kwargs)
        for weight in model.parameters():  # The meter does not see what is mapped from a file.
            weight.data = torch.clone(weight.data)
        return model

    forget_accelerate()
    patch = mock.patch.object(
        transformers.PreTrainedModel, "from_pretrained", classmethod(load_whole)
    )
    with patch, PeakMeter("cpu") as meter:
        train()
    return meter.peak_bytes
