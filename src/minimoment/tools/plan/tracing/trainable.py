"""Freezes parts of the model and adds LoRA adapters, for `build_meta_model`."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from minimoment.core.errors import InputError, choices_hint
from minimoment.core.extras import require
from minimoment.tools.plan.job import PassSpec
from minimoment.tools.runconfig.settings import PEFT_TARGETS
from minimoment.tools.runconfig.values import is_pattern

#: How transformers' multimodal models name their parts. A projector may lie inside its tower.
_PART_PATTERNS = {
    "projector": re.compile(r"projector|merger|connector|aligner|resampler|embed_(vision|audio)"),
    "tower": re.compile(r"vision|visual|audio"),
}
#: The target with which PEFT itself picks every linear layer, and stacked experts too.
PEFT_ALL_LINEAR = "all-linear"
_QKV = ("q_proj", "k_proj", "v_proj")
#: A model that needs remote code is planned as a built-in architecture. This table gives that
#: architecture's names for the remote code's layers.
_BUILT_IN_NAMES = {
    **dict.fromkeys(("c_attn", "W_pack", "wqkv", "query_key_value"), _QKV),
    **dict.fromkeys(("wo", "dense"), ("o_proj",)),
    "c_proj": ("o_proj", "down_proj"),
    "w1": ("up_proj",),
    "w2": ("gate_proj",),
    "w3": ("down_proj",),
    "dense_h_to_4h": ("gate_up_proj",),
    "dense_4h_to_h": ("down_proj",),
    "wte": ("embed_tokens",),
}


def model_part(name: str) -> str:
    """Whether a module or weight is of the "projector", a "tower" or the "language" model."""
    for part, pattern in _PART_PATTERNS.items():
        if pattern.search(name):
            return part
    return "language"


def linear_layers(model: Any) -> dict[str, nn.Module]:
    """Every linear layer but the output head."""
    head = model.get_output_embeddings()
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head
    }


def set_trainable(model: Any, spec: PassSpec, in_trainable_layer: Callable[[str], bool]) -> None:
    """Freeze what does not train, and add the adapters to the rest."""
    multimodal = any(model_part(name) != "language" for name, _ in model.named_parameters())
    frozen = {
        "projector": spec.freeze_projector,
        "tower": spec.freeze_vision_tower,
        "language": spec.freeze_language_model and multimodal,
    }

    def is_trainable(name: str) -> bool:
        part = model_part(name)
        return not frozen[part] and (part != "language" or in_trainable_layer(name))

    for name, tensor in model.named_parameters():
        tensor.requires_grad_(tensor.requires_grad and is_trainable(name))
    if not any(tensor.requires_grad for tensor in model.parameters()):
        raise InputError(f"Every part of {spec.model} is frozen, so nothing would train.")
    if frozen["language"]:  # The other parts' gradients still flow through the language model.
        model.enable_input_require_grads()
    if spec.lora_rank:
        excluded = [name for name, _ in model.named_modules() if not is_trainable(name)]
        _add_adapters(model, spec, excluded)


def _add_adapters(model: Any, spec: PassSpec, excluded: list[str]) -> None:
    require("peft", extra="hf")
    import peft

    config = peft.LoraConfig(
        r=spec.lora_rank,
        target_modules=_lora_targets(model, spec.lora_target),
        exclude_modules=excluded or None,
        lora_dropout=spec.lora_dropout,
        modules_to_save=_existing_targets(model, "modules_to_save", spec.modules_to_save) or None,
        init_lora_weights=False,
    )
    try:
        with torch.device("meta"):
            peft.inject_adapter_in_model(config, model)
    except (ValueError, TypeError, re.error) as error:
        if spec.lora_target == (PEFT_TARGETS,) and "target_modules" in str(error):
            raise InputError(
                f"PEFT has no default layers for adapters on {model.config.model_type} models, so "
                "the run would stop too. Name the layers in its config, and here with "
                "--lora_target, as in --lora_target q_proj,v_proj."
            ) from error
        cause = " ".join(str(error).split())[-300:]
        raise InputError(
            f"PEFT cannot put adapters on {spec.model}: {cause} "
            f"{'Set --lora_dropout 0, or name' if 'lora_dropout' in cause else 'Name'} other "
            "layers with --lora_target."
        ) from error


def _lora_targets(model: nn.Module, requested: tuple[str, ...]) -> list[str] | str | None:
    """PEFT's `target_modules`: a list of names, a regular expression, or None for its default."""
    if requested == (PEFT_TARGETS,):
        return None
    has_stacked_experts = any(
        "expert" in name and tensor.ndim == 3 for name, tensor in model.named_parameters()
    )
    if requested == (PEFT_ALL_LINEAR,):
        return PEFT_ALL_LINEAR if has_stacked_experts else list(linear_layers(model))
    if len(requested) == 1 and is_pattern(requested[0]):
        return requested[0]
    if requested and has_stacked_experts:  # PEFT maps names such as `up_proj` to their weights.
        return list(requested)
    return _existing_targets(model, "lora_target", requested) or list(linear_layers(model))


def _existing_targets(model: nn.Module, option: str, requested: tuple[str, ...]) -> list[str]:
    """The requested names that match a module. As in PEFT, it is an error only if none does."""
    names = [
        f".{name}"
        for name, module in model.named_modules()
        if list(module.parameters(recurse=False))
    ]

    def exists(target: str) -> bool:
        return any(name.endswith(f".{target}") for name in names)

    candidates: list[str] = []
    for target in requested:
        candidates += [target] if exists(target) else _BUILT_IN_NAMES.get(target, ())
    targets = [target for target in dict.fromkeys(candidates) if exists(target)]
    if requested and not targets:
        leaves = dict.fromkeys(name.rpartition(".")[2] for name in names)
        raise InputError(
            f"{option} names no layer of the model: {', '.join(requested)}. "
            f"{choices_hint(requested[0], leaves)}"
        )
    return targets
