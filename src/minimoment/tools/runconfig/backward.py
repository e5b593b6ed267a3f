"""Whether a run can use `layerwise` or `step_in_backward`, and which flags give it 16-bit weights.

`plan` and `doctor` both call these functions.
"""

from typing import NamedTuple

from minimoment.core.algorithms import OPTIM_NAMES
from minimoment.step.backward import clipping_fix
from minimoment.step.recipes import parse_options
from minimoment.tools.runconfig.frameworks import FRAMEWORKS
from minimoment.tools.runconfig.settings import RunSettings


class Obstacle(NamedTuple):
    """A setting that makes our optimizers refuse a mode, with texts for a message."""

    setting: str
    cause: str
    fix: str


def layerwise_obstacle(settings: RunSettings, framework: str) -> Obstacle | None:
    """The first reason why the run cannot use `layerwise` or its offload, if it asks for that."""
    if not settings.layerwise:
        return None
    if framework == "llamafactory_v1":
        return Obstacle("optim_args", "LLaMA-Factory's v1 trainer", "Run without USE_V1")
    if FRAMEWORKS[framework].paddle:
        return Obstacle("optim_args", "Paddle", "Put step_in_backward=true in its place")
    if settings.engine not in ("single", "ddp") and settings.fsdp_version != 2:
        name = {"deepspeed": "DeepSpeed", "megatron": "Megatron"}.get(settings.engine, "FSDP1")
        return Obstacle("engine", name, f"Run without {name}: in one process, DDP or FSDP2")
    if settings.optim not in OPTIM_NAMES:
        cause = f"the optimizer {settings.optim}"
        return Obstacle("optim", cause, "Use one of minimoment's, such as adamw_16bit_moment")
    if settings.step_in_backward:
        return Obstacle("step_in_backward", "step_in_backward as well", "Keep one of them")
    return _offload_obstacle(settings) if settings.offload else None


def _offload_obstacle(settings: RunSettings) -> Obstacle | None:
    instead = "Put layerwise=true in the place of offload=true"
    if settings.quantization_bit:
        return Obstacle("quantization_bit", "a quantised base", instead)
    if settings.device_map:
        return Obstacle("device_map", "a device_map", "Start one process for each GPU")
    if settings.engine == "ddp":  # A split model keeps the Trainer from turning FSDP2 on.
        return Obstacle("engine", "tensor or context parallelism without FSDP2", instead)
    return None


def in_backward_obstacle(settings: RunSettings, framework: str) -> Obstacle | None:
    """The first reason why the run cannot use `step_in_backward`, if it asks for that mode."""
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
    if settings.optim in OPTIM_NAMES and "max_grad_norm" in parse_options(settings.optim_args):
        cause = "max_grad_norm in optim_args, which needs all gradients at once"
        return Obstacle("optim_args", cause, clipping_fix(OPTIM_NAMES[settings.optim]))
    return None


def sixteen_bit_flags(settings: RunSettings, framework: str) -> str:
    """The framework's flags that keep the trainable weights in 16 bits."""
    template = FRAMEWORKS[framework].sixteen_bit_weights
    uses_fp16 = settings.mixed_precision == "float16"
    switch = "fp16" if uses_fp16 else "bf16"
    if settings.fsdp_upcasts:
        # Under mixed precision, Accelerate casts FSDP's weights to float32, so it is turned off.
        return f"{template.format(dtype='bfloat16')} --{switch} false --mixed_precision no"
    flags = template.format(dtype="float16" if uses_fp16 else "bfloat16", switch=switch)
    return f"{flags} --fp16 false" if uses_fp16 and "bf16" in flags else flags
