"""Why two plans differ: one job becomes the other a setting at a time."""

from dataclasses import dataclass, fields, replace

from minimoment.core.errors import InputError
from minimoment.tools.plan.job import TrainingJob
from minimoment.tools.plan.planner import MemoryPlan, make_plan

_PRECISION = ("dtype", "trainable_dtype", "mixed_precision", "master_weights", "grad_dtype")
_SHARDING = ("zero_stage", "offload_optimizer", "offload_param")
_ENGINE = ("engine", "fsdp_version", "paddle")
_TUNING = (
    *("overlap_comm", "contiguous_gradients", "reduce_bucket_size", "prefetch_bucket_size"),
    *("param_persistence_threshold", "max_live_parameters", "max_reuse_distance"),
    *("sub_group_size", "sharded_loading"),
)
_OBJECTIVE = (
    *("objective", "reference_model", "num_generations", "completion_len", "vllm_share"),
    "vllm_sleeps",
)
_FIRST = (
    *("model", "device", "gpus", *_ENGINE, *_SHARDING, *_TUNING, *_PRECISION),
    *("bf16_master_weights_and_grads", "bf16_optimizer_states"),
    *("lora_rank", "lora_target", "lora_dropout", "modules_to_save"),
    *("quantization_bit", "double_quantization", "optim", "optim_args", "step_in_backward"),
    *("batch_size", "seq_len", "gradient_accumulation_steps", "gradient_checkpointing"),
    *("attn_implementation", "logits_dtype", "chunked_loss", "gpu_memory"),
)
_LEAVE_MEMORY_ALONE = (
    *("learning_rate", "adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay"),
    *("max_grad_norm", "requested_optim", "allgather_bucket_size", "not_understood"),
)
#: The settings that a plan depends on, in the order that they are changed.
SETTINGS = (
    *_FIRST,
    *(f.name for f in fields(TrainingJob) if f.name not in (*_FIRST, *_LEAVE_MEMORY_ALONE)),
)


@dataclass(frozen=True)
class Cause:
    """Settings that differ and go together, and what changing them from A to B does.

    Attributes:
        settings: Empty for what no setting explains.
        effects: The change of each line that moves, in the terms of `figures`.
    """

    settings: tuple[str, ...]
    effects: dict[str, int]


def figures(plan: MemoryPlan) -> dict[str, int]:
    """What is compared of a plan."""
    totals = {"peak": plan.peak, "load": plan.phases["load"], "host": plan.host_peak}
    return {**plan.lines, **totals, "needed": plan.needed}


def change_of(a: dict[str, int], b: dict[str, int]) -> dict[str, int]:
    """B less A. A line that one lacks is 0 there, but the first release saved no `needed`."""
    lines = sorted(a | b, key=lambda line: line in ("peak", "load", "host", "needed"))
    known = [line for line in lines if line != "needed" or (line in a and line in b)]
    return {line: b.get(line, 0) - a.get(line, 0) for line in known}


def with_the_rest(causes: list[Cause], difference: dict[str, int]) -> list[Cause]:
    """The causes, and one more if they do not add up, as they need not for a saved plan."""
    rest = {
        line: size - sum(cause.effects.get(line, 0) for cause in causes)
        for line, size in difference.items()
    }
    rest = {line: size for line, size in rest.items() if size}
    return [*causes, Cause((), rest)] if rest else causes


def _bundles(a: MemoryPlan, b: MemoryPlan) -> list[list[str]]:
    """The differing settings. One that makes no sense without another is put with it."""
    together = [_PRECISION, ("optim", "optim_args"), ("quantization_bit", "double_quantization")]
    if "step_in_backward" in a.job.optim_args + b.job.optim_args:
        together.insert(0, ("optim", "optim_args", "step_in_backward"))
    if a.job.objective != b.job.objective:
        together.append(_OBJECTIVE)
    engines = {a.job.engine, b.job.engine}
    if engines == {"single", "ddp"}:
        together.append(("gpus", "engine", "device_map"))
    elif len(engines) > 1:  # An engine brings its own defaults.
        together.insert(0, (*_ENGINE, *_SHARDING, *_TUNING, "master_weights"))
    if not (a.job.lora_rank and b.job.lora_rank):
        together.insert(0, ("lora_rank", "lora_target", "lora_dropout", "modules_to_save"))
    bundles: dict[object, list[str]] = {}
    for name in SETTINGS:
        if getattr(a.job, name) != getattr(b.job, name):
            key = next((group for group in together if name in group), name)
            bundles.setdefault(key, []).append(name)
    return list(bundles.values())


def explain(a: MemoryPlan, b: MemoryPlan) -> list[Cause]:
    """The causes of the difference from A to B. Their effects add up to it exactly."""
    causes: list[Cause] = []
    pending, current = _bundles(a, b), a
    while pending:
        names, plan = _next_step(pending, current, b)
        effects = change_of(figures(current), figures(plan))
        causes.append(Cause(tuple(names), {line: size for line, size in effects.items() if size}))
        pending, current = [bundle for bundle in pending if bundle[0] not in names], plan
    return causes


def _next_step(
    pending: list[list[str]], current: MemoryPlan, b: MemoryPlan
) -> tuple[list[str], MemoryPlan]:
    """The first change that leaves a job which can run, or else all that are left."""
    for names in pending if len(pending) > 1 else ():
        try:
            return names, make_plan(replace(current.job, **{n: getattr(b.job, n) for n in names}))
        except InputError:
            continue
    return [name for names in pending for name in names], b
