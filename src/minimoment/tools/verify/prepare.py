"""Turns the user's set-up into a `VerifyJob`, for cli/verify.py.

The DeepSpeed config is scaled down to the tiny model, and loses everything that could name one of
the user's folders or services. Each change is noted in `job.adapted` or `job.not_exercised`.
"""

from typing import Any

from minimoment.core.algorithms import OPTIM_NAMES
from minimoment.core.errors import InputError
from minimoment.step.recipes import parse_recipe
from minimoment.tools.runconfig import Setup
from minimoment.tools.runconfig.translate.deepspeed import ADAM_DEFAULTS, TRAINER_CHECKED_KEYS
from minimoment.tools.verify.job import (
    HIDDEN_SIZE,
    LEARNING_RATE,
    MICRO_BATCH,
    WEIGHT_DECAY,
    VerifyJob,
)

MAX_MICRO_BATCHES = 8

#: The sections that affect the arithmetic. Any other could name a folder or a service.
_KEPT_SECTIONS = (
    "zero_optimization",
    "optimizer",
    "fp16",
    "bf16",
    "bfloat16",
    "torch_autocast",
    "data_types",
)
#: Upper bounds in elements. The embedding is larger than a bucket, and the other tensors share one.
_MAX_SIZES = {
    "reduce_bucket_size": 6000,
    "allgather_bucket_size": 4000,
    "sub_group_size": 4000,
    "stage3_prefetch_bucket_size": 3000,
    "stage3_param_persistence_threshold": 10 * HIDDEN_SIZE,
    "stage3_max_live_parameters": 12000,
    "stage3_max_reuse_distance": 12000,
}
#: Modes that depart from plain training on purpose, or that run only on compiled ops.
_DROPPED_MODES = (
    "zero_quantized_weights",
    "zero_quantized_nontrainable_weights",
    "zero_quantized_gradients",
    "zeropp_loco_param",
    "zenflow",
    "reflow",
)
_ADAMW = ("adamw_torch", "adamw_torch_fused")
#: The same algorithm in other packages.
_OTHER_ADAMW = (
    "adamw_hf",
    "adamw_apex_fused",
    "adamw_torch_xla",
    "adamw_torch_npu_fused",
    "paged_adamw_32bit",
)
_ADAM_KEYS = {*ADAM_DEFAULTS, "adam_w_mode", "torch_adam", "fp32_optimizer_states"}


def prepare(setup: Setup, *, compile_ops: bool = False) -> VerifyJob:
    settings, optim = setup.settings, setup.settings.requested_optim
    if settings.keeps_no_gradients:
        mode = settings.mode
        raise InputError(
            f"verify tests DeepSpeed, under which {mode} does not work. Run that mode in one "
            "process or under FSDP2, or take it out to verify the ordinary step."
        )
    if setup.deepspeed is None:
        raise InputError(
            "verify tests DeepSpeed, and this set-up does not use it. Give a DeepSpeed JSON, or "
            "--zero_stage."
        )
    config = setup.deepspeed.filled(hidden_size=HIDDEN_SIZE, total_steps=1000, gpus=settings.gpus)
    clip_is_stated = setup.origins["max_grad_norm"].stated
    job = VerifyJob(
        config=config,
        clip=settings.max_grad_norm if clip_is_stated else config.get("gradient_clipping"),
        requested=optim,
        algorithm=None,
        options={},
        sharded_loading=settings.zero_stage == 3 and settings.sharded_loading,
        reentrant=_uses_reentrant(setup) if settings.gradient_checkpointing else None,
        use_cpu=_argument(setup, "use_cpu") is True,
        compile_ops=compile_ops,
    )
    _drop_sections(job)
    _set_batch(job, settings.gradient_accumulation_steps)
    _choose_optimizer(job, setup)
    zero = config.get("zero_optimization")
    if isinstance(zero, dict):
        _shrink_buckets(job, zero)
        _drop_modes(job, zero)
    if settings.lora_rank:
        job.not_exercised.append("LoRA: all of the tiny model's weights train")
    return job


def _argument(setup: Setup, name: str) -> Any:
    return setup.arguments[name].value if name in setup.arguments else None


def _uses_reentrant(setup: Setup) -> bool:
    if setup.framework == "llamafactory":
        return _argument(setup, "use_reentrant_gc") is not False
    options = _argument(setup, "gradient_checkpointing_kwargs")
    return isinstance(options, dict) and options.get("use_reentrant") is True


def _drop_sections(job: VerifyJob) -> None:
    sections = [key for key, value in job.config.items() if isinstance(value, dict)]
    dropped = [key for key in sections if key not in _KEPT_SECTIONS]
    for key in dropped:
        del job.config[key]
    if dropped:
        job.not_exercised.append(f"these sections, which were left out: {', '.join(dropped)}")
    if "sequence_parallel_size" in job.config:
        job.config.pop("data_parallel_size", None)
        del job.config["sequence_parallel_size"]
        job.not_exercised.append("sequence parallelism")


def _set_batch(job: VerifyJob, accumulation: int) -> None:
    job.config.pop("train_batch_size", None)
    job.config["train_micro_batch_size_per_gpu"] = MICRO_BATCH
    job.config["gradient_accumulation_steps"] = min(accumulation, MAX_MICRO_BATCHES)
    if accumulation > MAX_MICRO_BATCHES:
        job.adapted.append(f"{MAX_MICRO_BATCHES} micro-batches a step, in place of {accumulation}")
    if accumulation == 1:
        job.not_exercised.append(
            "more than one micro-batch a step: give --gradient_accumulation_steps if the run has it"
        )


def _shrink_buckets(job: VerifyJob, zero: dict[str, Any]) -> None:
    stage = zero.get("stage", 0)
    if not stage:
        return
    keys = list(_MAX_SIZES) if stage == 3 else ["reduce_bucket_size", "allgather_bucket_size"]
    for key in keys:
        limit = _MAX_SIZES[key]
        # DeepSpeed also accepts these keys without "stage3_". The prefixed one wins.
        size = zero.pop(key.removeprefix("stage3_"), limit)
        size = zero.get(key, size)
        zero[key] = int(min(size, limit)) if isinstance(size, int | float) else size
    what = "buckets, sub-groups and prefetching" if stage == 3 else "buckets"
    job.adapted.append(f"{what} scaled down, so that the tiny model fills several")


def _drop_modes(job: VerifyJob, zero: dict[str, Any]) -> None:
    dropped = [key for key in _DROPPED_MODES if zero.pop(key, None) not in (None, False)]
    for key in ("offload_optimizer", "offload_param"):
        offload = zero.get(key)
        if not isinstance(offload, dict):
            continue
        offload.pop("nvme_path", None)
        if offload.get("device") == "nvme":
            offload["device"] = "cpu"
            job.not_exercised.append(f"NVMe: {key} went to the CPU's memory")
        if offload.pop("super_offload", False):
            dropped.append("super_offload")
        if offload.pop("ratio", 1) != 1:
            dropped.append(f"{key}.ratio")
    if dropped:
        job.not_exercised.append(f"these modes, which were turned off: {', '.join(dropped)}")


def _choose_optimizer(job: VerifyJob, setup: Setup) -> None:
    """Set the optimizer that the user expects. The ranks find out which one really steps."""
    settings, section = setup.settings, job.config.get("optimizer")
    arguments: dict[str, Any] = {
        "betas": [settings.adam_beta1, settings.adam_beta2],
        "eps": settings.adam_epsilon,
        "weight_decay": settings.weight_decay,
    }
    if job.requested in OPTIM_NAMES:
        options = parse_recipe(job.requested, settings.optim_args).arguments()
        job.algorithm, job.options = job.requested, arguments | options
        job.config.setdefault("zero_force_ds_cpu_optimizer", False)  # As `register()` does.
    elif job.requested in _ADAMW + _OTHER_ADAMW:
        job.algorithm, job.options = "adamw", arguments
        if job.requested in _OTHER_ADAMW and section is None:
            job.not_exercised.append(f"{job.requested}: torch's AdamW stood in")
    elif job.requested == "sgd":
        job.algorithm, job.options = "sgd", {"weight_decay": settings.weight_decay}

    if section is None:
        # The Trainer sets this too, in `deepspeed_optim_sched`:
        # https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/integrations/deepspeed.py#L591
        job.config["zero_allow_untested_optimizer"] = True
        section_params = {}
    else:
        section_params = _apply_optimizer_section(job, setup, section)
    if job.algorithm is None and not job.overruled:
        job.not_exercised.append(
            f"the updates of {job.requested}, for which verify has no reference"
        )
        return
    _enlarge_updates(job, section_params)


def _enlarge_updates(job: VerifyJob, section_params: dict[str, Any]) -> None:
    """Fix the rate, and scale both decays by one factor, so that a difference still shows."""
    decay = max(options.get("weight_decay", 0) for options in (job.options, section_params))
    for options in (job.options, section_params):
        options["lr"] = LEARNING_RATE
        if options.get("weight_decay"):
            options["weight_decay"] *= WEIGHT_DECAY / decay
    change = "a fixed learning rate and a large weight decay" if decay else "a fixed learning rate"
    job.adapted.append(f"{change}, so that each update shows in the weights")


def _apply_optimizer_section(job: VerifyJob, setup: Setup, section: Any) -> dict[str, Any]:
    """Expect the config's "optimizer", except where the user's arguments say something else.

    Returns the section's "params", which stay part of `job.config`.
    """
    section_params = section.setdefault("params", {}) if isinstance(section, dict) else None
    if not isinstance(section_params, dict) or not isinstance(section.get("type"), str):
        raise InputError('The config\'s "optimizer" needs a "type", and its "params" as an object.')
    if not isinstance(section_params.get("weight_decay", 0), int | float):
        raise InputError('The config\'s "optimizer.params.weight_decay" must be a number.')
    kind: str | None = section["type"].lower()
    if kind in ("adam", "adamw") and section_params.keys() <= _ADAM_KEYS:
        kind = "adamw" if kind == "adamw" or section_params.get("adam_w_mode", True) else "adam"
        if section_params.get("torch_adam") and kind == "adamw":
            section_params.setdefault("weight_decay", 0.01)  # torch's default.
        options = {key: section_params.get(key, default) for key, default in ADAM_DEFAULTS.items()}
    elif kind == "sgd":
        options = dict(section_params)
    else:
        kind, options = None, {}

    def is_stated(*names: str) -> bool:
        return any(setup.origins[name].stated for name in names)

    if kind is not None and is_stated("requested_optim") and kind != job.algorithm:
        job.overruled = True
        return section_params
    keys = ["weight_decay"] if kind == "sgd" else ["betas", "eps", "weight_decay"]
    for key in keys:
        if key in job.options and is_stated(*TRAINER_CHECKED_KEYS[f"optimizer.params.{key}"]):
            options[key] = job.options[key]
    job.requested = f"the config's {section['type']}"
    job.algorithm, job.options = kind, options
    return section_params
