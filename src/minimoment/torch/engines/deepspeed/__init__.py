"""All that reads the internals of DeepSpeed. None of it imports DeepSpeed.

partitions.py    which part of which parameter each of ZeRO's flat partitions holds; start here
checkpoints.py   ZeRO's checkpoint files, for `load_zero_checkpoint` and `minimoment convert`
running.py       a running `DeepSpeedEngine`, for `watch`
errors.py        the error for a release whose internals differ
"""

from minimoment.torch.engines.deepspeed.checkpoints import (
    SavedRank,
    checkpoint_files,
    client_optimizer,
    is_plain_data,
    read_checkpoint,
    restore_engine,
    saved_rank,
    saved_shapes,
    saved_world_size,
    set_weight,
)
from minimoment.torch.engines.deepspeed.partitions import ENGINE, differs_by_rank
from minimoment.torch.engines.deepspeed.running import RunningEngine

__all__ = [
    "ENGINE",
    "RunningEngine",
    "SavedRank",
    "checkpoint_files",
    "client_optimizer",
    "differs_by_rank",
    "is_plain_data",
    "read_checkpoint",
    "restore_engine",
    "saved_rank",
    "saved_shapes",
    "saved_world_size",
    "set_weight",
]
