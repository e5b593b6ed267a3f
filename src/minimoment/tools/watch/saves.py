"""Notices where a run saves its weights, so that a fix can name the checkpoint to go back to."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from minimoment.core.listeners import patch_call
from minimoment.torch.engines import dtensor

#: The functions that write a checkpoint: their module, their class if any, their name, and the
#: arguments that make up the path.
_SAVERS = (
    ("transformers.trainer", "Trainer", "save_model", ["output_dir"]),
    ("accelerate", "Accelerator", "save_state", ["output_dir"]),
    ("deepspeed.runtime.engine", "DeepSpeedEngine", "save_checkpoint", ["save_dir", "tag"]),
    ("lightning.pytorch", "Trainer", "save_checkpoint", ["filepath"]),
    ("pytorch_lightning", "Trainer", "save_checkpoint", ["filepath"]),
    ("torch.distributed.checkpoint", None, "save", ["checkpoint_id"]),
    ("torch", None, "save", ["f"]),
)


class Save(NamedTuple):
    """A call of a saver that has returned: its arguments by name, and those that give the path."""

    arguments: dict[str, Any]
    path_names: list[str]

    def checkpoint_of(self, model: nn.Module) -> str | None:
        """The path, unless it has none or something else than this model's weights was saved."""
        parts = [self.arguments.get(name) for name in self.path_names]
        if not isinstance(parts[0], str | os.PathLike):
            return None
        if "obj" in self.arguments and not _has_weights(self.arguments["obj"], model):
            return None
        if "save_directory" in self.arguments and not _has_weights(self.arguments["self"], model):
            return None
        return os.path.abspath(os.path.join(*(str(part) for part in parts if part is not None)))


@dataclass(eq=False)
class _Saver:
    """One patched function, with the names of its arguments."""

    names: list[str]
    path_names: list[str]
    around_save: Callable[[Save], AbstractContextManager[None]]

    def around_call(self, /, *args: Any, **kwargs: Any) -> AbstractContextManager[None]:
        arguments = dict(zip(self.names, args, strict=False)) | kwargs
        return self.around_save(Save(arguments, self.path_names))


class Saves:
    """Calls `on_save` after each save, until `remove()`. Of nested saves, only the outer counts."""

    def __init__(self, model: nn.Module, on_save: Callable[[Save], None]) -> None:
        self._on_save = on_save
        self._is_saving = False
        self._savers: list[_Saver] = []  # A patch refers to its listener only weakly.
        self._patches = ExitStack()
        for module, class_name, name, path_names in _SAVERS:
            owner = sys.modules.get(module)
            self._patch(getattr(owner, class_name, None) if class_name else owner, name, path_names)
        self._patch(type(model), "save_pretrained", ["save_directory"])

    def remove(self) -> None:
        self._patches.close()

    def _patch(self, owner: Any, name: str, path_names: list[str]) -> None:
        function = inspect.getattr_static(owner, name, None)
        if not inspect.isfunction(function):
            return
        saver = _Saver(list(inspect.signature(function).parameters), path_names, self._around_save)
        self._savers.append(saver)
        self._patches.callback(patch_call(owner, name, saver.around_call))

    @contextmanager
    def _around_save(self, save: Save) -> Iterator[None]:
        is_nested, self._is_saving = self._is_saving, True
        try:
            yield
        finally:
            self._is_saving = is_nested
        if not is_nested:
            self._on_save(save)


def _has_weights(saved: Any, model: nn.Module) -> bool:
    """Whether it holds the model or one of its weights. A copy of a weight is known by its name."""
    weights = dict(model.named_parameters())
    addresses = set(map(_address, weights.values())) - {0}

    def holds(value: Any, depth: int) -> bool:
        if isinstance(value, nn.Module):
            return value is model or any(holds(weight, 0) for weight in value.parameters())
        if isinstance(value, Tensor):
            return _address(value) in addresses
        if isinstance(value, Mapping):
            return not weights.keys().isdisjoint(value) or holds(list(value.values()), depth)
        is_sequence = isinstance(value, list | tuple)
        return is_sequence and depth > 0 and any(holds(item, depth - 1) for item in value)

    return holds(saved, depth=3)


def _address(tensor: Tensor) -> int:
    """0 for a tensor that has no memory of its own."""
    return dtensor.local(tensor).data_ptr() if tensor.layout is torch.strided else 0
