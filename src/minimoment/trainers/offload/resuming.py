"""Makes Hugging Face's Trainer read a checkpoint without holding it beside the model or the state.

The Trainer reads a whole file, and then calls `load_state_dict`, which copies it:
https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/trainer.py#L3744-L3751
https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/trainer.py#L4037-L4041
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import trainer as trainer_module
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from minimoment.core.errors import InputError
from minimoment.torch.engines import dtensor
from minimoment.trainers.identify import unwrap_optimizer
from minimoment.trainers.offload import layouts
from minimoment.trainers.patching import temporarily_wrapped, temporary_attribute

Original = Callable[..., Any]
#: The Trainer's methods that load weights, to resume and for `load_best_model_at_end`.
_LOAD_WEIGHTS = ("_load_from_checkpoint", "_load_best_model")


@contextmanager
def in_place(trainer: Any) -> Iterator[None]:
    """Make the Trainer read weights into the model, and free a saved state as it is converted."""

    def read_file(original: Original, file: str, *_: Any, **__: Any) -> dict[str, Tensor]:
        return read_into(trainer.model, [Path(file)])

    def load_weights(original: Original, *args: Any, **kwargs: Any) -> Any:
        with (
            temporarily_wrapped(safetensors.torch, "load_file", read_file),
            temporarily_wrapped(trainer_module, "load_sharded_checkpoint", _load_shards),
        ):
            return original(*args, **kwargs)

    def load_state(original: Original, *args: Any, **kwargs: Any) -> Any:
        with unwrap_optimizer(trainer.optimizer).register_load_state_dict_pre_hook(_take_tensors):
            return original(*args, **kwargs)

    with ExitStack() as stack:
        for name in _LOAD_WEIGHTS:
            stack.enter_context(temporarily_wrapped(trainer, name, load_weights))
        with temporarily_wrapped(trainer, "_load_optimizer_and_scheduler", load_state):
            yield


def _take_tensors(optimizer: Any, state_dict: dict[str, Any]) -> None:
    """Take the state out of the caller's dict. Our `load_state_dict` then frees it bit by bit."""
    if isinstance(callers := state_dict.get("state"), dict):
        state_dict["state"] = dict(callers)
        callers.clear()


def _load_shards(original: Original, model: nn.Module, folder: str, **kwargs: Any) -> Any:
    index = Path(folder, SAFE_WEIGHTS_INDEX_NAME)
    if not index.is_file():
        return original(model, folder, **kwargs)
    names = set(json.loads(index.read_text("utf-8"))["weight_map"].values())
    return model.load_state_dict(read_into(model, [Path(folder, n) for n in names]), strict=False)


@torch.no_grad()
def read_into(model: nn.Module, files: Iterable[Path]) -> dict[str, Tensor]:
    """Copy safetensors files into a model's parameters, one at a time. A refusal changes nothing.

    Returns a state dict for `load_state_dict`, with the parameters themselves and the rest of what
    the files hold.
    """
    file_of, shapes = {}, {}
    for file in files:
        with safe_open(file, "pt") as opened:
            for key in opened.keys():  # noqa: SIM118 (it is not a dict)
                file_of[key], shapes[key] = file, tuple(opened.get_slice(key).get_shape())

    weights = dict(model.named_parameters(remove_duplicate=False))
    parts_of = layouts.stored_parts(model, weights)
    for name in weights.keys() & file_of.keys():  # It may be stored as the model holds it.
        parts_of[name] = {name: torch.empty(weights[name].shape, device="meta")}
    parts_of = {name: parts for name, parts in parts_of.items() if parts.keys() <= file_of.keys()}
    wanted = {key: part for parts in parts_of.values() for key, part in parts.items()}
    for key, part in wanted.items():
        if shapes[key] != part.shape:
            raise InputError(
                f"{file_of[key]} has {key} in the shape {shapes[key]}, and the model needs "
                f"{tuple(part.shape)}. Resume with the model that saved it."
            )

    for name, parts in parts_of.items():
        _fill(weights[name], parts, _read(parts, file_of))
    return {name: weights[name] for name in parts_of} | _read(file_of.keys() - wanted, file_of)


def _read(keys: Iterable[str], file_of: Mapping[str, Path]) -> dict[str, Tensor]:
    """These tensors, mapped from their files. What is read of them is in memory while they live."""
    with ExitStack() as stack:
        files = {file_of[key] for key in keys}
        opened = {file: stack.enter_context(safe_open(file, "pt")) for file in files}
        return {key: opened[file_of[key]].get_tensor(key) for key in keys}


def _fill(weight: Tensor, parts: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    is_direct = weight.is_contiguous() and not dtensor.is_dtensor(weight)
    whole = weight if is_direct else torch.empty(weight.shape, dtype=weight.dtype, device="cpu")
    for key, part in parts.items():
        offset = whole.storage_offset() + part.storage_offset()
        whole.as_strided(part.shape, part.stride(), offset).copy_(values[key])
    if not is_direct:
        weight.copy_(dtensor.cut_like(weight, whole))


@contextmanager
def from_ordinary_checkpoints(trainer: Any) -> Iterator[None]:
    """Under FSDP2, have each rank take its shards from the checkpoint of one process."""
    from torch.distributed.fsdp import FSDPModule

    def load_weights(original: Original, *args: Any, **kwargs: Any) -> Any:
        for module in trainer.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # After an evaluation, the head still has its whole weights.
        with (
            temporary_attribute(trainer, "is_fsdp_enabled", False),
            trainer.model.register_load_state_dict_pre_hook(_cut_to_shards),
        ):
            return original(*args, **kwargs)

    def load_optimizer(
        original: Original, plugin: Any, _: Any, optimizer: Any, model: Any, folder: str, **__: Any
    ) -> None:
        file = Path(folder, trainer_module.OPTIMIZER_NAME)
        optimizer.load_state_dict(torch.load(file, "cpu", weights_only=True, mmap=True))

    with ExitStack() as stack:
        for name in _LOAD_WEIGHTS:
            stack.enter_context(temporarily_wrapped(trainer, name, load_weights))
        with temporarily_wrapped(trainer_module, "load_fsdp_optimizer", load_optimizer):
            yield


def _cut_to_shards(model: nn.Module, state_dict: dict[str, Any], *_: Any) -> None:
    """For the whole tensors that do not pass through `read_into`, such as PEFT's adapters."""
    for name, weight in model.named_parameters(remove_duplicate=False):
        if name in state_dict and not dtensor.is_dtensor(state_dict[name]):
            state_dict[name] = dtensor.cut_like(weight, state_dict[name])
