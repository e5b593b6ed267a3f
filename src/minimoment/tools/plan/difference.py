"""Attributes the difference between two plans to settings, for `minimoment diff`.

`explain` turns job A into job B one setting at a time, and makes a plan after each change.
"""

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
_CHANGED_FIRST = (
    *("model", "device", "gpus", *_ENGINE, *_SHARDING, *_TUNING, *_PRECISION),
    *("bf16_master_weights_and_grads", "bf16_optimizer_states"),
    *("lora_rank", "lora_target", "lora_dropout", "modules_to_save"),
    *("quantization_bit", "double_quantization", "optim", "optim_args", "step_in_backward"),
    *("batch_size", "seq_len", "gradient_accumulation_steps", "gradient_checkpointing"),
    *("attn_implementation", "logits_dtype", "chunked_loss", "gpu_memory", "host_memory"),
)
_NO_EFFECT_ON_MEMORY = (
    *("learning_rate", "adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay"),
    *("requested_optim", "allgather_bucket_size", "not_understood", "live", "is_text_only"),
)
#: The settings that a plan depends on, in the order that they are changed.
SETTINGS = (
    *_CHANGED_FIRST,
    *(
        f.name
        for f in fields(TrainingJob)
        if f.name not in (*_CHANGED_FIRST, *_NO_EFFECT_ON_MEMORY)
    ),
)


@dataclass(frozen=True)
class Cause:
    """Settings that differ and go together, and what changing them from A to B does.

    Attributes:
        settings: Empty for what no setting explains.
        effects: The change in bytes of each of the `figures` that changes.
    """

    settings: tuple[str, ...]
    effects: dict[str, int]


def figures(plan: MemoryPlan) -> dict[str, int]:
    """The sizes that `diff` compares: each category's maximum, and four totals."""
    return {
        **plan.largest,
        "peak": plan.peak,
        "load": plan.phases["load"],
        "host": plan.host_peak,
        "needed": plan.needed,
    }


def subtract_figures(a: dict[str, int], b: dict[str, int]) -> dict[str, int]:
    """B minus A, with the totals last. A category that one side lacks counts as 0 there."""
    names = sorted(a | b, key=lambda name: name in ("peak", "load", "host", "needed"))
    if ("needed" in a) != ("needed" in b):  # A plan that the first release saved has no `needed`.
        names.remove("needed")
    return {name: b.get(name, 0) - a.get(name, 0) for name in names}


def with_unexplained(causes: list[Cause], difference: dict[str, int]) -> list[Cause]:
    """The causes, and one without settings for any remainder, which a saved plan can leave."""
    rest = {
        name: size - sum(cause.effects.get(name, 0) for cause in causes)
        for name, size in difference.items()
    }
    rest = {name: size for name, size in rest.items() if size}
    return [*causes, Cause((), rest)] if rest else causes


def _differing_settings(a: MemoryPlan, b: MemoryPlan) -> list[list[str]]:
    """The settings that differ, in bundles. Those that depend on each other share a bundle."""
    # A setting belongs to the first of these groups that has it.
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
        if name == "max_grad_norm" and not (a.job.layerwise or b.job.layerwise):
            continue  # It changes no other run's memory.
        if getattr(a.job, name) != getattr(b.job, name):
            key = next((group for group in together if name in group), name)
            bundles.setdefault(key, []).append(name)
    return list(bundles.values())


def explain(a: MemoryPlan, b: MemoryPlan) -> list[Cause]:
    """The causes of the difference from A to B. Their effects add up to it exactly."""
    causes: list[Cause] = []
    pending, current = _differing_settings(a, b), a
    while pending:
        names, plan = _next_step(pending, current, b)
        effects = subtract_figures(figures(current), figures(plan))
        causes.append(Cause(tuple(names), {name: size for name, size in effects.items() if size}))
        pending = [bundle for bundle in pending if bundle[0] not in names]
        current = plan
    return causes


def _next_step(
    pending: list[list[str]], current: MemoryPlan, b: MemoryPlan
) -> tuple[list[str], MemoryPlan]:
    """Take B's values for the first bundle that leaves a valid job, or else for all bundles.

    Returns:
        The settings that were changed, and the resulting plan.
    """
    if len(pending) > 1:
        for names in pending:
            values = {name: getattr(b.job, name) for name in names}
            try:
                return names, make_plan(replace(current.job, **values))
            except InputError:
                continue
    return [name for names in pending for name in names], b
