"""The job that prepare.py makes and the ranks run, and the kinds of mismatch that they report."""

from dataclasses import dataclass, field
from typing import Any, Literal

from minimoment.tools.findings import Finding

HIDDEN_SIZE = 48
MICRO_BATCH = 2
#: The weights start at zero. At this rate and decay each update is as large as the weights, so it
#: can be read from their change even in 16 bits.
LEARNING_RATE = 1 / 64
WEIGHT_DECAY = 16.0

Cause = Literal[
    "averaging", "accumulation", "zeroing", "clipping", "optimizer", "weights", "gradients"
]


@dataclass
class VerifyJob:
    """The user's set-up, scaled down to the tiny model. It reaches the ranks as JSON.

    Attributes:
        config: For `deepspeed.initialize`.
        clip: The user's max_grad_norm. None leaves it to DeepSpeed's default.
        requested: The optimizer, as the user named it.
        algorithm: "adamw", "adam", "sgd" or one of our `--optim` names. None if there is no
            reference for it.
        options: The keyword arguments of that algorithm.
        overruled: Whether the config's "optimizer" section overrules `requested` with another kind.
        sharded_loading: Whether the model is built under `deepspeed.zero.Init`.
        reentrant: Gradient checkpointing's `use_reentrant`, or None for no checkpointing.
        adapted, not_exercised: For the report: what was changed, and what was left out.
    """

    config: dict[str, Any]
    clip: float | None
    requested: str
    algorithm: str | None
    options: dict[str, Any]
    overruled: bool = False
    sharded_loading: bool = False
    reentrant: bool | None = None
    use_cpu: bool = False
    compile_ops: bool = False
    adapted: list[str] = field(default_factory=list)
    not_exercised: list[str] = field(default_factory=list)

    @property
    def accumulation(self) -> int:
        return int(self.config["gradient_accumulation_steps"])


def mismatch(cause: Cause, message: str) -> Finding:
    """A finding of `verify`. Each is an error, and its rule is the "cause" of the report."""
    return Finding(rule=cause, severity="error", message=message)


class CouldNotRun(Exception):
    """The ranks could not be started, or failed before they had a report."""
