"""A Trainer that was handed a finished optimizer. It tells that nothing of its own arguments."""

import sys
import warnings
from typing import Any

from minimoment.core.introspection import calling_objects, frames

_TRAINERS = (
    "transformers.trainer",
    "lightning.pytorch.trainer.trainer",
    "pytorch_lightning.trainer.trainer",
)


def calling_trainer() -> Any:
    """The Hugging Face Trainer that is calling, or None."""
    cls = getattr(sys.modules.get(module := "transformers.trainer"), "Trainer", ())
    return next((each for each in calling_objects(module) if isinstance(each, cls)), None)


def warn_of_idle_clipping() -> None:
    """Warn if a Trainer that clips is calling, while the gradients are gone before it can."""
    for trainer in (f.f_locals.get("self") for name, f in frames() if name in _TRAINERS):
        if getattr(getattr(trainer, "args", None), "max_grad_norm", None):
            idle = "max_grad_norm does nothing, and it logs a grad_norm of 0. Set max_grad_norm"
        elif getattr(trainer, "gradient_clip_val", None):
            idle = "gradient_clip_val does nothing. Set gradient_clip_val"
        else:
            continue
        warnings.warn(
            "With step_in_backward(), the gradients are gone before the Trainer clips them: "
            f"its {idle} to 0, and give the optimizer max_grad_ratio=2 in its place.",
            stacklevel=2,
        )
        return
