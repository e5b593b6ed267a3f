"""What the ranks are asked to do, and what they answer. Both travel as JSON."""

from dataclasses import dataclass, field
from typing import Any, Literal

HIDDEN_SIZE = 48
MICRO_BATCH = 2
#: The weights start at zero, so at this rate and decay each update is as large as the weights are,
#: and can be read from them even in 16 bits.
LEARNING_RATE = 1 / 64
WEIGHT_DECAY = 16.0

Cause = Literal[
    "averaging", "accumulation", "zeroing", "clipping", "optimizer", "weights", "gradients"
]


@dataclass
class VerifyJob:
    """A set-up, cut down to the tiny model.

    Attributes:
        config: For `deepspeed.initialize`.
        clip: The norm that the user clips at. None leaves it to DeepSpeed's default.
        asked: The optimizer, as the user named it.
        algorithm: "adamw", "adam", "sgd" or one of our `--optim` names. None if there is no
            reference for it.
        options: The keyword arguments of that algorithm.
        replaced: Whether the config's "optimizer" section overrules `asked` with another kind.
        reentrant: The kind of gradient checkpointing, or None for none.
    """

    config: dict[str, Any]
    clip: float | None
    asked: str
    algorithm: str | None
    options: dict[str, Any]
    replaced: bool = False
    sharded_loading: bool = False
    reentrant: bool | None = None
    use_cpu: bool = False
    compile_ops: bool = False
    adapted: list[str] = field(default_factory=list)
    not_exercised: list[str] = field(default_factory=list)

    @property
    def accumulation(self) -> int:
        return int(self.config["gradient_accumulation_steps"])


@dataclass(frozen=True)
class Mismatch:
    cause: Cause
    message: str


class CouldNotRun(Exception):
    """The ranks did not reach a verdict."""
