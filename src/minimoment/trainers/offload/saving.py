"""Makes Hugging Face's Trainer save an offloaded model without a second copy in host memory.

In one process, torch and safetensors write from the tensors' own memory. What would be copied is
the weights that transformers splits, and whatever is gathered from FSDP2's shards.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import trainer as trainer_module

from minimoment.torch import dispatch
from minimoment.torch.engines.dtensor import is_dtensor
from minimoment.trainers.offload import layouts
from minimoment.trainers.patching import temporarily_wrapped, wrap

Original = Callable[..., Any]


def install(trainer: Any) -> None:
    """Change `save_model`, which both the script and each checkpoint call."""

    def whole_weights(original: Original, model: nn.Module, *_: Any, **__: Any) -> Any:
        model = trainer.accelerator.unwrap_model(model, keep_torch_compile=False)
        return _gathered(model.state_dict(keep_vars=True), trainer.args)

    wrap(trainer, "save_model", layouts.save_from_views)
    if trainer.is_fsdp_enabled:
        wrap(trainer.accelerator, "get_state_dict", whole_weights)


@contextmanager
def ordinary_checkpoints(trainer: Any) -> Iterator[None]:
    """Under FSDP2, write the `optimizer.pt` of one process in place of Accelerate's own files.

    The weights are in the checkpoint already, from `save_model`:
    https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/trainer.py#L3610-L3617
    """

    def save_optimizer(
        original: Original, plugin: Any, accelerator: Any, optimizer: Any, model: Any, folder: str
    ) -> None:
        state_dict = _gathered(optimizer.state_dict(), trainer.args)
        if trainer.args.should_save:
            torch.save(state_dict, os.path.join(folder, trainer_module.OPTIMIZER_NAME))

    with (
        temporarily_wrapped(trainer_module, "save_fsdp_model", lambda *_, **__: None),
        temporarily_wrapped(trainer_module, "save_fsdp_optimizer", save_optimizer),
    ):
        yield


@torch.no_grad()
def _gathered(state_dict: dict[str, Any], args: Any) -> dict[str, Any]:
    """A state dict with whole tensors, on a rank that saves. Every rank must call this."""
    wholes: dict[int, Tensor | None] = {}  # By id, so that tied weights stay tied.

    def gather(tensor: Tensor) -> Tensor | None:
        if id(tensor) not in wholes:
            whole: Any = tensor.detach()
            if is_dtensor(whole):
                # The shards are on the host, and NCCL takes only tensors that are on the GPU.
                whole = whole.to(whole.device_mesh.device_type).full_tensor()
                whole = _on_disk(whole, args.output_dir) if args.should_save else None
            wholes[id(tensor)] = whole
        return wholes[id(tensor)]

    gathered = dispatch.map_tensors(Tensor, gather, state_dict)
    return gathered if args.should_save else {}


def _on_disk(tensor: Tensor, folder: str) -> Tensor:
    """A copy that is mapped from a deleted file, so that the system can drop it from memory."""
    os.makedirs(folder, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".gathered-") as file:
        file.write(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
        file.flush()
        flat = torch.from_file(file.name, size=tensor.numel(), dtype=tensor.dtype, device="cpu")
    return flat.view(tensor.shape)
