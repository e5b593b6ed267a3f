"""Takes a live model's weights and most of its layers away, and notices a step that needs them."""

from typing import Any

import torch
from torch import Tensor, nn

from minimoment.tools.plan.from_trainer import weights
from minimoment.tools.plan.tracing import meta_model
from minimoment.tools.plan.tracing.meta_model import MetaModel, SkippedLayer
from minimoment.torch.dispatch import leaves_of
from minimoment.torch.layerwise.patching import drop_patches

#: A buffer up to this size keeps its values, which a model may read.
_MOST_REAL_BUFFER_BYTES = 2**20


class _NeedsEveryLayerError(Exception):
    """The loss uses something of each layer, so no layer can stand for another."""


def without_weights(model: nn.Module, every_layer: bool) -> MetaModel:
    """Shorten a model, and put meta tensors in the place of its weights."""
    for module in model.modules():
        drop_patches(module)
    weights.unpack_quantized(model)
    meta = meta_model.shorten(model, every_layer=every_layer)
    meta_model.connect_skipped_layers(meta)
    meta_model.replace_tensors(model, _meta_unless_small_buffer)
    if meta_model.attention_of(model) == "flash":
        meta_model.set_attention(model, "flash")
    return meta


def _meta_unless_small_buffer(tensor: Tensor) -> Tensor:
    is_buffer = not (isinstance(tensor, nn.Parameter) or tensor.is_meta)
    if is_buffer and tensor.nbytes <= _MOST_REAL_BUFFER_BYTES:
        return tensor.to("cpu", copy=True)
    return torch.empty(weights.full_shape(tensor), dtype=tensor.dtype, device="meta")


def watch_for_use_of_each_layer(shortened: list[MetaModel]) -> None:
    """Raise `_NeedsEveryLayerError` in a step for which the skipped layers would matter.

    The first of these models is the one that trains.
    """

    def check_outputs(module: nn.Module, args: Any, output: Any) -> None:
        for name in ("hidden_states", "decoder_hidden_states", "attentions"):
            if isinstance(getattr(output, name, None), tuple):
                raise _NeedsEveryLayerError

    def check_no_gradient(module: nn.Module, args: Any, output: Any) -> None:
        if any(getattr(each, "requires_grad", False) for each in leaves_of(output)):
            raise _NeedsEveryLayerError

    for each in shortened:
        for part in meta_model.pretrained_parts(each.model):
            part.register_forward_hook(check_outputs)
        if each.representatives and each is not shortened[0]:
            each.model.get_submodule(each.layers_name)[0].register_forward_hook(check_no_gradient)
        for module in each.model.modules():
            if isinstance(module, SkippedLayer):
                module._parameters = _MissingWeights()


class _MissingWeights(dict[str, Any]):
    """Notices a loss that goes through all the weights, such as a penalty on their change."""

    def items(self) -> Any:
        raise _NeedsEveryLayerError
