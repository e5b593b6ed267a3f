"""How transformers stores a model's weights, where that differs from how the model holds them.

From release 5, a model may fuse what its checkpoints keep apart, such as the experts of a mixture,
or have other names for its weights. `revert_weight_conversion` gives the stored form:
https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/core_model_loading.py#L2024
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel, modeling_utils

from minimoment.trainers.patching import temporarily_wrapped

_REVERT = "revert_weight_conversion"


class _KeepViews(TorchFunctionMode):
    """Makes `.contiguous()` return its tensor as it is."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is Tensor.contiguous else func(*args, **(kwargs or {}))


def _as_views(revert: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _KeepViews():
        return revert(*args, **kwargs)


def save_from_views(save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `save`, in which `save_pretrained` then splits fused weights without copying them."""
    if not hasattr(modeling_utils, _REVERT):
        return save(*args, **kwargs)
    with temporarily_wrapped(modeling_utils, _REVERT, _as_views):
        return save(*args, **kwargs)


def stored_parts(model: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """For each weight, its parts by their names in a checkpoint.

    A part is a view of a contiguous meta tensor with the weight's shape. A weight is left out if
    what is stored is not a view of it.
    """
    wholes = {name: torch.empty(weight.shape, device="meta") for name, weight in weights.items()}
    names = {id(whole.untyped_storage()): name for name, whole in wholes.items()}
    stored = wholes
    if isinstance(model, PreTrainedModel) and hasattr(modeling_utils, _REVERT):
        stored = _as_views(getattr(modeling_utils, _REVERT), model, dict(wholes))
    parts = defaultdict[str, dict[str, Tensor]](dict)
    for key, part in stored.items():
        if name := names.get(id(part.untyped_storage())):
            parts[name][key] = part
    return dict(parts)
