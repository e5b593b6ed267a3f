"""What `Layerwise(offload=True)` changes in Lightning's Trainer. This imports no Lightning."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path
from typing import Any

import torch

from minimoment.torch.engines import fsdp2
from minimoment.torch.layerwise.offload import offload
from minimoment.trainers.patching import temporarily_wrapped, wrap

Original = Callable[..., Any]


@contextmanager
def placement(strategy: Any) -> Iterator[None]:
    """Make a strategy offload the module where it would move it, and leave the state alone.

    https://github.com/Lightning-AI/pytorch-lightning/blob/2.6.6/src/lightning/pytorch/strategies/strategy.py#L141-L161
    https://github.com/Lightning-AI/pytorch-lightning/blob/2.6.6/src/lightning/pytorch/strategies/strategy.py#L374-L378
    """

    def place(original: Original) -> None:
        # `fully_shard` has put the shards on the host, and all else on the GPU.
        if not fsdp2.units_in(strategy.lightning_module):
            offload(strategy.lightning_module, strategy.root_device)
            original()

    modules = {sys.modules[cls.__module__] for cls in type(strategy).__mro__}
    with ExitStack() as stack:
        stack.enter_context(temporarily_wrapped(strategy, "model_to_device", place))
        for module, name in product(modules, ("_optimizers_to_device", "_optimizer_to_device")):
            if hasattr(module, name):
                stack.enter_context(temporarily_wrapped(module, name, lambda *_: None))
        yield


def stream_checkpoints(strategy: Any) -> None:
    """Make the default `CheckpointIO` write and map local files, for as long as the Trainer lives.

    It would build the whole file in memory to save it, and read all of it in to resume:
    https://github.com/Lightning-AI/pytorch-lightning/blob/2.6.6/src/lightning/fabric/utilities/cloud_io.py#L85
    """
    plugin = strategy.checkpoint_io
    if type(plugin).__name__ == "TorchCheckpointIO" and "save_checkpoint" not in vars(plugin):
        wrap(plugin, "save_checkpoint", _save)
        wrap(plugin, "load_checkpoint", _load)


def _save(original: Original, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
    if "://" in str(path) or storage_options is not None:
        original(checkpoint, path, storage_options)
        return
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    # A save that is interrupted must leave the earlier file whole.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        torch.save(checkpoint, unfinished := Path(folder, path.name))
        os.replace(unfinished, path)


def _load(original: Original, path: Any, **kwargs: Any) -> Any:
    if not os.path.isfile(path):
        return original(path, **kwargs)
    return torch.load(path, **{"map_location": "cpu", "mmap": True, **kwargs})
