"""A Trainer that was handed a finished optimizer. It tells that nothing of its own arguments."""

import warnings

from minimoment.torch.callers.stack import frames


def warn_of_idle_clipping() -> None:
    """Warn if a Trainer that clips is calling, while the gradients are gone before it can."""
    callers = (f.f_locals.get("self") for name, f in frames() if name == "transformers.trainer")
    if any(getattr(getattr(each, "args", None), "max_grad_norm", None) for each in callers):
        warnings.warn(
            "With step_in_backward(), the gradients are gone before the Trainer clips them: "
            "its max_grad_norm does nothing, and it logs a grad_norm of 0. Set max_grad_norm "
            "to 0, and give the optimizer max_grad_ratio=2 in its place.",
            stacklevel=2,
        )
