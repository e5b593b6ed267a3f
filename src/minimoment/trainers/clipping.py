"""Hands the clip of Accelerate, and so of Hugging Face's Trainer, or of Lightning to our step."""

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from minimoment.trainers.identify import is_ours, unwrap_optimizer
from minimoment.trainers.patching import require_attribute, wrap


def clip_in_accelerate(
    original: Callable[..., Any],
    accelerator: Any,
    parameters: Iterable[Any],
    max_norm: float,
    norm_type: float = 2,
) -> Any:
    """Wraps `Accelerator.clip_grad_norm_`. `_optimizers` has what `prepare` was given.

    https://github.com/huggingface/accelerate/blob/v1.16.0/src/accelerate/accelerator.py#L2892
    """
    optimizers = [each.optimizer for each in require_attribute(accelerator, "_optimizers")]
    ours = list(filter(is_ours, optimizers))
    is_plain = accelerator.distributed_type == "NO" and accelerator.scaler is None
    if ours and is_plain and accelerator.sync_gradients and norm_type == 2:
        import torch

        from minimoment.torch.deferred_clip import defer_clip

        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if (norm := defer_clip(ours[-1], parameters, max_norm)) is not None:
            return norm
    return original(accelerator, parameters, max_norm, norm_type)


def finish_clip(optimizer: Any) -> None:
    """Stop waiting for a use of the last step's gradients, which wraps `backward()`."""
    if optimizer._deferred_clip:
        optimizer._deferred_clip.catch_up()


def patch_lightning(module: ModuleType) -> None:
    """Lightning clips by norm through this method of its precision plugin.

    https://github.com/Lightning-AI/pytorch-lightning/blob/2.6.6/src/lightning/pytorch/plugins/precision/precision.py#L163
    """

    def clip(original: Callable[..., Any], plugin: Any, optimizer: Any, clip_val: float) -> None:
        if is_ours(optimizer) and getattr(plugin, "scaler", None) is None:
            from minimoment.torch.deferred_clip import defer_clip

            parameters = plugin.main_params(optimizer)
            if defer_clip(unwrap_optimizer(optimizer), parameters, clip_val) is not None:
                return
        original(plugin, optimizer, clip_val)

    wrap(require_attribute(module, "Precision"), "clip_grad_by_norm", clip)
