"""Which of a model's weights train: all but its frozen parts, or adapters beside them."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from minimoment.core.errors import InputError, nearest
from minimoment.core.extras import require
from minimoment.tools.plan.job import PassSpec
from minimoment.tools.runconfig.settings import PEFT_TARGETS
from minimoment.tools.runconfig.values import is_pattern

#: How transformers' multimodal models name their parts. A projector may lie inside its tower.
_PARTS = {
    "projector": re.compile(r"projector|merger|connector|aligner|resampler|embed_(vision|audio)"),
    "tower": re.compile(r"vision|visual|audio"),
}
_QKV = ("q_proj", "k_proj", "v_proj")
#: What the layers of remote-code models are called in the architectures that stand in for them.
_RENAMED = {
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


def part_of(name: str) -> str:
    """Whether a module or weight is of the "projector", a "tower" or the "language" model."""
    return next((part for part, pattern in _PARTS.items() if pattern.search(name)), "language")


def linear_layers(model: Any) -> dict[str, nn.Module]:
    """Every linear layer but the output head."""
    head = model.get_output_embeddings()
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head
    }


def choose_trained(model: Any, spec: PassSpec, in_chosen_layer: Callable[[str], bool]) -> None:
    """Freeze what does not train, and add the adapters to the rest."""
    multimodal = any(part_of(name) != "language" for name, _ in model.named_parameters())
    frozen = {
        "projector": spec.freeze_projector,
        "tower": spec.freeze_vision_tower,
        "language": spec.freeze_language_model and multimodal,
    }

    def trains(name: str) -> bool:
        part = part_of(name)
        return not frozen[part] and (part != "language" or in_chosen_layer(name))

    for name, tensor in model.named_parameters():
        tensor.requires_grad_(tensor.requires_grad and trains(name))
    if not any(tensor.requires_grad for tensor in model.parameters()):
        raise InputError(f"Every part of {spec.model} is frozen, so nothing would train.")
    if frozen["language"]:  # The gradients of what trains still come through it.
        model.enable_input_require_grads()
    if spec.lora_rank:
        _add_adapters(model, spec, [name for name, _ in model.named_modules() if not trains(name)])


def _add_adapters(model: Any, spec: PassSpec, left_out: list[str]) -> None:
    require("peft", extra="hf")
    import peft

    config = peft.LoraConfig(
        r=spec.lora_rank,
        target_modules=_targets(model, spec.lora_target),
        exclude_modules=left_out or None,
        lora_dropout=spec.lora_dropout,
        modules_to_save=_known(model, "modules_to_save", spec.modules_to_save) or None,
        init_lora_weights=False,
    )
    try:
        with torch.device("meta"):
            peft.inject_adapter_in_model(config, model)
    except (ValueError, TypeError, re.error) as error:
        cause = " ".join(str(error).split())[-300:]
        raise InputError(f"PEFT cannot put adapters on {spec.model}: {cause}") from error


def _targets(model: nn.Module, wanted: tuple[str, ...]) -> list[str] | str | None:
    if wanted == (PEFT_TARGETS,):
        return None
    if len(wanted) == 1 and is_pattern(wanted[0]):
        return wanted[0]
    return _known(model, "lora_target", wanted) or list(linear_layers(model))


def _known(model: nn.Module, option: str, wanted: tuple[str, ...]) -> list[str]:
    """The module names that the model has. Like PEFT, it takes a list in which some are not."""
    names = [f".{name}" for name, module in model.named_modules() if [*module.parameters(False)]]

    def exists(target: str) -> bool:
        return any(name.endswith(f".{target}") for name in names)

    options = (each for t in wanted for each in ([t] if exists(t) else _RENAMED.get(t, ())))
    found = list(filter(exists, dict.fromkeys(options)))
    if wanted and not found:
        leaves = dict.fromkeys(name.rpartition(".")[2] for name in names)
        raise InputError(
            f"{option} names no layer of the model: {', '.join(wanted)}. "
            f"{nearest(wanted[0], leaves)}"
        )
    return found
