"""Finds the Trainer that is calling an optimizer which the user built.

A Trainer passes none of its settings to such an optimizer, so it is looked for on the call stack.
"""

import sys
import warnings
from typing import Any

from minimoment.core.introspection import calling_objects

_HUGGING_FACE = "transformers.trainer"
_LIGHTNING = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")


def calling_trainer() -> Any:
    """The Hugging Face Trainer that is calling, or None."""
    trainer_class = getattr(sys.modules.get(_HUGGING_FACE), "Trainer", None)
    if trainer_class is not None:
        for caller in calling_objects(_HUGGING_FACE):
            if isinstance(caller, trainer_class):
                return caller
    return None


def warn_if_trainer_clips() -> None:
    """Warn if the calling Trainer clips gradients, which `step_in_backward()` has already freed.

    Hugging Face's Trainer and Lightning both clip between the backward pass and `step()`:
    https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/trainer.py#L2835
    https://github.com/Lightning-AI/pytorch-lightning/blob/2.6.6/src/lightning/pytorch/plugins/precision/precision.py#L92
    """
    for trainer in calling_objects(_HUGGING_FACE, *_LIGHTNING):
        if getattr(getattr(trainer, "args", None), "max_grad_norm", None):
            setting, effect = "max_grad_norm", "does nothing, and it logs a grad_norm of 0"
        elif getattr(trainer, "gradient_clip_val", None):
            setting, effect = "gradient_clip_val", "does nothing"
        else:
            continue
        warnings.warn(
            "With step_in_backward(), the gradients are gone before the Trainer clips them: "
            f"its {setting} {effect}. Set {setting} to 0, and give the optimizer max_grad_ratio=2 "
            "in its place.",
            stacklevel=2,
        )
        return
