"""One run: `python -m benchmarks.watching.train NAME MODEL SEED STEPS TEXT INSTRUCTIONS OUTPUT`."""

import sys
from pathlib import Path

import torch
import transformers

from benchmarks.watching.faults import FAULTS
from benchmarks.watching.language import Setup
from benchmarks.watching.sound import RUNS

if __name__ == "__main__":
    name, model, seed, steps, *paths = sys.argv[1:]
    torch.set_num_threads(1)
    transformers.set_seed(int(seed))
    train = FAULTS[name].train if name in FAULTS else RUNS[name]
    train(Setup(model, int(seed), int(steps), *map(Path, paths)))
