"""The settings that a live model shows, and the changes to it that other settings amount to."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from minimoment.core.dtypes import WEIGHT_DTYPES, dtype_name
from minimoment.tools.plan.from_trainer.marks import SPLIT_OVER
from minimoment.tools.plan.tracing.gpu_ops import QuantizedLinear
from minimoment.tools.plan.tracing.meta_model import attention_of, config_of, pretrained_parts
from minimoment.torch.layerwise.blocks import inherits

#: The layers of bitsandbytes, and their bits.
_QUANTIZED_LAYERS = {"Linear4bit": 4, "Linear8bitLt": 8}


def settings_of(model: nn.Module) -> dict[str, Any]:
    """The flags of `minimoment plan` that describe this model."""
    config, weights = config_of(model), list(model.parameters())
    quantized = [each for each in model.modules() if bits_of(each)]
    trained = main_dtype(weight for weight in weights if weight.requires_grad)
    settings = {
        "model": getattr(config, "name_or_path", "") or type(model).__name__,
        "dtype": dtype_name(_compute_dtype(quantized[0])) if quantized else main_dtype(weights),
        "trainable_dtype": trained,
        "attn_implementation": attention_of(model),
        "quantization_bit": bits_of(quantized[0]) if quantized else 0,
        "double_quantization": any(
            getattr(each.weight, "compress_statistics", False) for each in quantized
        ),
        **_adapter_settings(model),
    }
    if any(vars(each).get("gradient_checkpointing") is True for each in model.modules()):
        settings["gradient_checkpointing"] = True
    if (gpus := _gpus_of_device_map(model)) > 1:
        settings |= {"device_map": "auto", "gpus": gpus}
    return settings


def _adapter_settings(model: nn.Module) -> dict[str, Any]:
    configs: Any = next(
        filter(None, (getattr(x, "peft_config", None) for x in model.modules())), {}
    )
    lora = next((each for each in configs.values() if hasattr(each, "r")), None)
    if lora is None:
        return {"lora_rank": 0}
    targets = lora.target_modules or ()
    if not isinstance(targets, str):
        targets = ",".join(sorted({name.rpartition(".")[2] for name in targets}))
    return {
        "lora_rank": lora.r,
        "lora_target": targets or None,
        "lora_dropout": getattr(lora, "lora_dropout", 0.0),
        "modules_to_save": ",".join(lora.modules_to_save or ()) or None,
    }


def _gpus_of_device_map(model: nn.Module) -> int:
    for part in pretrained_parts(model)[:1]:
        places = set(getattr(part, "hf_device_map", {}).values()) - {"cpu", "disk"}
        return int(getattr(part, SPLIT_OVER, len(places)))
    return 1


def bits_of(module: nn.Module) -> int:
    """PEFT's wrappers have the same names, but are no `nn.Linear`."""
    names = [name for name in _QUANTIZED_LAYERS if inherits(module, name)]
    return _QUANTIZED_LAYERS[names[0]] if names and isinstance(module, nn.Linear) else 0


def _compute_dtype(layer: nn.Module) -> torch.dtype:
    return getattr(layer, "compute_dtype", None) or torch.float16


def full_shape(tensor: Tensor) -> torch.Size:
    """ZeRO-3 leaves an empty tensor in the place of a weight."""
    return torch.Size(getattr(tensor, "ds_shape", tensor.shape))


def main_dtype(weights: Iterable[Tensor]) -> str:
    """The floating-point dtype that most of the elements have."""
    sizes = Counter[str]()
    for weight in weights:
        sizes[dtype_name(weight.dtype)] += full_shape(weight).numel()
    return max(WEIGHT_DTYPES, key=lambda name: sizes[name])


def unpack_quantized(model: nn.Module) -> None:
    """Replace bitsandbytes' layers by the planner's, whose weights have their whole shapes."""
    layer: Any
    for layer in filter(bits_of, model.modules()):
        shape, dtype = (layer.out_features, layer.in_features), _compute_dtype(layer)
        weight = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)
        layer.__class__ = QuantizedLinear
        layer._parameters["weight"] = weight
