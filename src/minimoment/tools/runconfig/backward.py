"""What stands in the way of `step_in_backward`, or of its saving. `plan` and `doctor` both ask."""

from typing import NamedTuple

from minimoment.core.algorithms import NAMES
from minimoment.step.recipes import parse_options
from minimoment.tools.runconfig.frameworks import FRAMEWORKS
from minimoment.tools.runconfig.settings import RunSettings


class Obstacle(NamedTuple):
    """A setting for which our optimizers refuse the mode, and the words for it."""

    setting: str
    cause: str
    fix: str


def find_obstacle(settings: RunSettings, framework: str) -> Obstacle | None:
    if not settings.step_in_backward:
        return None
    if framework == "llamafactory_v1":
        return Obstacle("optim_args", "LLaMA-Factory's v1 trainer", "Run without USE_V1")
    if FRAMEWORKS[framework].paddle:
        if settings.gpus > 1:
            cause = "several Paddle ranks, which reduce gradients later"
            return Obstacle("gpus", cause, "Run on one GPU")
    elif settings.engine != "single" and settings.fsdp_version != 2:
        name = {"ddp": "DDP", "deepspeed": "DeepSpeed", "fsdp": "FSDP1"}.get(settings.engine)
        cause = f"{name or 'sharding'}, which reduces gradients later"
        return Obstacle("engine", cause, f"Run on one GPU without {name or 'it'} or under FSDP2")
    if settings.optim in NAMES and "max_grad_norm" in parse_options(settings.optim_args):
        cause = "max_grad_norm in optim_args, which needs all gradients at once"
        return Obstacle("optim_args", cause, "Use max_grad_ratio=2 in its place")
    return None


def sixteen_bit_flags(settings: RunSettings, framework: str) -> str:
    """The flags that keep the weights which train in 16 bits, as the framework spells them."""
    spelling, mixed = FRAMEWORKS[framework].sixteen_bit_weights, settings.mixed_precision
    if settings.engine == "fsdp" and mixed:  # With it, Accelerate lifts FSDP's weights to float32.
        off = "--fp16" if mixed == "float16" else "--bf16"
        return f"{spelling.format(dtype='bfloat16')} {off} false --mixed_precision no"
    dtype, switch = ("float16", "fp16") if mixed == "float16" else ("bfloat16", "bf16")
    flags = spelling.format(dtype=dtype, switch=switch)
    return f"{flags} --fp16 false" if mixed == "float16" and "bf16" in flags else flags
