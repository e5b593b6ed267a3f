"""Batch scripts, and commands inside `srun` or `bash -c`."""

import pytest

from tests.tools.runconfig.reading import assert_settings, doubts, reading

COUNTED = "torchrun --nnodes $SLURM_NNODES --nproc_per_node $SLURM_GPUS_ON_NODE t.py --bf16"


def batch(options, command):
    return reading("\n".join(["#!/bin/bash", *(f"#SBATCH {each}" for each in options), command]))


@pytest.mark.parametrize(
    ("options", "command", "gpus"),
    [
        (["--nodes=3", "--gres=gpu:2"], f"srun {COUNTED}", 6),
        (["-N 3", "--gpus-per-node=2"], f"srun --label bash -c '{COUNTED}'", 6),
        (["-N3", "--gpus=6"], f'RUN="{COUNTED}"\nsrun bash -lc "$RUN"', 6),
        (["-N 2", "--ntasks-per-node=4", "--gpus-per-task=1"], "srun python t.py --bf16", 8),
        (["--ntasks=4", "--gres=gpu:4"], "srun -n 2 python t.py --bf16", 2),
        (["--gres=gpu:4"], "llamafactory-cli train factory.yaml", 4),
        (["--gres=gpu:4"], "torchrun --nproc_per_node $(nvidia-smi -L | wc -l) t.py --bf16", 4),
        (["--gres=gpu:8"], "torchrun --nproc_per_node 2 t.py --bf16", 2),
    ],
)
def test_the_count_of_gpus(options, command, gpus):
    setup = batch(options, command)
    assert (setup.settings.gpus, setup.not_understood, setup.notes) == (gpus, (), ())


def test_the_kind_of_gpu_names_the_card_if_it_is_one():
    assert_settings(batch(["--gres=gpu:h100:2"], "axolotl train axolotl.yaml"), gpu="H100-80GB")
    assert_settings(batch(["--gres=gpu:big:2"], "axolotl train axolotl.yaml"), gpu=None, gpus=2)


def test_slurm_stops_reading_at_the_first_command():
    assert_settings(batch([], "cd work\n#SBATCH --gres=gpu:4\naxolotl train axolotl.yaml"), gpus=1)


def test_nodes_that_the_command_is_not_told_of_are_mentioned():
    setup = batch(["-N 2", "--gres=gpu:4"], "srun axolotl train axolotl.yaml")
    assert setup.settings.gpus == 4
    assert "file:2 (-N) asks for 2 nodes" in setup.notes[0]


def test_a_command_in_bash_c_whose_nodes_only_slurm_knows():
    setup = reading(
        "SPARE=$((SLURM_JOB_NUM_NODES - 2))\n"
        'GO="torchrun --nnodes=$SPARE --nproc_per_node=3 fit.py --deepspeed zero3.json"\n'
        'srun bash -c "$GO"'
    )
    assert_settings(setup, gpus=3, zero_stage=3)
    assert doubts(setup) == ["--nnodes"]
    assert doubts(setup.with_flags(["--gpus", "12"])) == []
