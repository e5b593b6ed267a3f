"""Makes a hollow model look quantised, without packing any weight."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn


def take_switches(kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """transformers 4 also takes `load_in_4bit` and the like as arguments of `from_pretrained`."""
    names = [key for key in kwargs if key.startswith(("load_in_", "bnb_4bit_"))]
    options = {name: kwargs.pop(name) for name in names}
    return options if options.get("load_in_4bit") or options.get("load_in_8bit") else None


def quantize(model: Any, config: Any) -> None:
    """Give the linear layers bitsandbytes' classes, by which scripts and PEFT find them.

    A checkpoint of GPTQ or AWQ is about as large. Any other method keeps its whole weights.
    """
    import bitsandbytes

    options = config if isinstance(config, Mapping) else config.to_dict()
    if getattr(config, "dequantize", False):
        vars(model.config).pop("quantization_config", None)
    bits = 4 if options.get("load_in_4bit") else 8 if options.get("load_in_8bit") else None
    bits = bits or options.get("bits")
    if bits not in (4, 8):
        return
    base = bitsandbytes.nn.Linear4bit if bits == 4 else bitsandbytes.nn.Linear8bitLt
    cls = type(base.__name__, (base,), _PLAIN_METHODS)
    compute = options.get("bnb_4bit_compute_dtype") or "float32"
    compute = compute if bits == 4 and "bits" not in options else "float16"
    skipped = options.get("llm_int8_skip_modules") or ()
    head = model.get_output_embeddings() or list(model.children())[-1]
    for name, layer in model.named_modules():
        if type(layer) is nn.Linear and layer is not head and not any(x in name for x in skipped):
            layer.__class__ = cls
            layer.requires_grad_(False)
            vars(layer).update(
                compute_dtype=getattr(torch, str(compute).removeprefix("torch.")),
                state=type("State", (), {"has_fp16_weights": False, "threshold": 6.0}),
                index=None,
            )
            vars(layer.weight).update(
                compress_statistics=bool(options.get("bnb_4bit_use_double_quant")),
                quant_type=options.get("bnb_4bit_quant_type"),
            )
    vars(model)[f"is_loaded_in_{bits}bit"] = True


#: bitsandbytes' own would look for packed weights.
_PLAIN_METHODS = {
    name: getattr(nn.Linear, name) for name in ("forward", "to", "_save_to_state_dict")
}
