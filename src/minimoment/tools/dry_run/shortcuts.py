"""Cuts short the work that a script does with its model before it trains."""

from collections.abc import Callable
from types import ModuleType
from typing import Any
from uuid import uuid4

import torch

from minimoment.trainers.patching import require_attribute, wrap

Original = Callable[..., Any]


def patch_generation(module: ModuleType) -> None:
    """Hollow weights never end a text. A sample that is printed before training gets one token."""

    def generate(original: Original, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **{**kwargs, "max_new_tokens": 1, "min_new_tokens": None})

    wrap(require_attribute(module, "GenerationMixin"), "generate", generate)


def patch_trl_hash(module: ModuleType) -> None:
    """TRL reads all the weights for the name of its cache, which no real run may ever find."""
    vars(module)["hash_module"] = lambda _: uuid4().hex


def patch_dpo(module: ModuleType) -> None:
    """`precompute_ref_log_probs` would run the model on the whole data set."""

    def compute(_: Original, *args: Any) -> tuple[torch.Tensor, torch.Tensor]:
        prompts = args[-1].get("prompt_input_ids")
        pairs = len(args[-1]["input_ids"]) // 2 if prompts is None else len(prompts)
        return torch.zeros(pairs), torch.zeros(pairs)

    if hasattr(module.DPOTrainer, "compute_ref_log_probs"):
        wrap(module.DPOTrainer, "compute_ref_log_probs", compute)
