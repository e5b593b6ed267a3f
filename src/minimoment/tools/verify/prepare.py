"""From a set-up to a job: the config, fitted to the tiny model and cut off from all paths."""

from typing import Any

from minimoment.core.algorithms import NAMES
from minimoment.core.errors import InputError
from minimoment.step.recipes import parse_recipe
from minimoment.tools.runconfig import Setup
from minimoment.tools.runconfig.translate.deepspeed import ADAM_DEFAULTS, COMPARED
from minimoment.tools.verify.job import (
    HIDDEN_SIZE,
    LEARNING_RATE,
    MICRO_BATCH,
    WEIGHT_DECAY,
    VerifyJob,
)

MOST_MICRO_BATCHES = 8

#: The sections that bear on the arithmetic. Any other could name a folder or a service.
_SECTIONS = (
    *("zero_optimization", "optimizer", "fp16", "bf16", "bfloat16", "torch_autocast"),
    "data_types",
)
#: Upper bounds in elements. The embedding is larger than a bucket, and the other tensors share one.
_SIZES = {
    "reduce_bucket_size": 6000,
    "allgather_bucket_size": 4000,
    "sub_group_size": 4000,
    "stage3_prefetch_bucket_size": 3000,
    "stage3_param_persistence_threshold": 10 * HIDDEN_SIZE,
    "stage3_max_live_parameters": 12000,
    "stage3_max_reuse_distance": 12000,
}
#: Modes that depart from plain training on purpose, or that run only on compiled ops.
_MODES = (
    *("zero_quantized_weights", "zero_quantized_nontrainable_weights", "zero_quantized_gradients"),
    *("zeropp_loco_param", "zenflow", "reflow"),
)
_ADAMW = ("adamw_torch", "adamw_torch_fused")
#: The same algorithm in other packages.
_OTHER_ADAMW = (
    *("adamw_hf", "adamw_apex_fused", "adamw_torch_xla", "adamw_torch_npu_fused"),
    "paged_adamw_32bit",
)
_ADAM_KEYS = {*ADAM_DEFAULTS, "adam_w_mode", "torch_adam", "fp32_optimizer_states"}


def prepare(setup: Setup, *, compile_ops: bool = False) -> VerifyJob:
    settings, asked = setup.settings, setup.settings.requested_optim
    ours = parse_recipe(asked, settings.optim_args) if asked in NAMES else None
    if settings.step_in_backward or (ours and ours.in_backward):
        raise InputError(
            "verify tests DeepSpeed, under which step_in_backward does not work. Run that mode in "
            "one process or under FSDP2, or take it out to verify the ordinary step."
        )
    if setup.deepspeed is None:
        raise InputError(
            "verify tests DeepSpeed, and this set-up does not use it. Give a DeepSpeed JSON, or "
            "--zero_stage."
        )
    config = setup.deepspeed.filled(hidden_size=HIDDEN_SIZE, total_steps=1000, gpus=settings.gpus)
    stated = setup.origins["max_grad_norm"].stated
    job = VerifyJob(
        config=config,
        clip=settings.max_grad_norm if stated else config.get("gradient_clipping"),
        asked=settings.requested_optim,
        algorithm=None,
        options={},
        sharded_loading=settings.zero_stage == 3 and settings.sharded_loading,
        reentrant=_reentrant(setup) if settings.gradient_checkpointing else None,
        use_cpu=_argument(setup, "use_cpu") is True,
        compile_ops=compile_ops,
    )
    _drop_sections(job)
    _set_batch(job, settings.gradient_accumulation_steps)
    _choose_optimizer(job, setup)
    zero = config.get("zero_optimization")
    if isinstance(zero, dict):
        _shrink(job, zero)
        _drop_modes(job, zero)
    if settings.lora_rank:
        job.not_exercised.append("LoRA: all of the tiny model's weights train")
    return job


def _argument(setup: Setup, name: str) -> Any:
    return setup.arguments[name].value if name in setup.arguments else None


def _reentrant(setup: Setup) -> bool:
    if setup.framework == "llamafactory":
        return _argument(setup, "use_reentrant_gc") is not False
    options = _argument(setup, "gradient_checkpointing_kwargs")
    return isinstance(options, dict) and options.get("use_reentrant") is True


def _drop_sections(job: VerifyJob) -> None:
    sections = [key for key, value in job.config.items() if isinstance(value, dict)]
    dropped = [key for key in sections if key not in _SECTIONS]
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
    job.config["gradient_accumulation_steps"] = min(accumulation, MOST_MICRO_BATCHES)
    if accumulation > MOST_MICRO_BATCHES:
        job.adapted.append(f"{MOST_MICRO_BATCHES} micro-batches a step, for {accumulation}")
    if accumulation == 1:
        job.not_exercised.append(
            "more than one micro-batch a step: give --gradient_accumulation_steps if the run has it"
        )


def _shrink(job: VerifyJob, zero: dict[str, Any]) -> None:
    stage = zero.get("stage", 0)
    if not stage:
        return
    for key, most in _SIZES.items():
        if stage == 3 or (key.endswith("bucket_size") and not key.startswith("stage3_")):
            size = zero.pop(key.removeprefix("stage3_"), most)
            size = zero.get(key, size)
            zero[key] = int(min(size, most)) if isinstance(size, int | float) else size
    what = "buckets, sub-groups and prefetching" if stage == 3 else "buckets"
    job.adapted.append(f"{what} scaled down, so that the tiny model fills several")


def _drop_modes(job: VerifyJob, zero: dict[str, Any]) -> None:
    dropped = [key for key in _MODES if zero.pop(key, None) not in (None, False)]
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
    """Say what the user expects to step. What does step is for the ranks to find."""
    settings, section = setup.settings, job.config.get("optimizer")
    arguments: dict[str, Any] = {
        "betas": [settings.adam_beta1, settings.adam_beta2],
        "eps": settings.adam_epsilon,
        "weight_decay": settings.weight_decay,
    }
    if job.asked in NAMES:
        options = parse_recipe(job.asked, settings.optim_args).arguments()
        job.algorithm, job.options = job.asked, arguments | options
        job.config.setdefault("zero_force_ds_cpu_optimizer", False)  # As `register()` does.
    elif job.asked in _ADAMW + _OTHER_ADAMW:
        job.algorithm, job.options = "adamw", arguments
        if job.asked in _OTHER_ADAMW and section is None:
            job.not_exercised.append(f"{job.asked}: torch's AdamW stood in")
    elif job.asked == "sgd":
        job.algorithm, job.options = "sgd", {"weight_decay": settings.weight_decay}

    if section is None:
        job.config["zero_allow_untested_optimizer"] = True  # As the Trainer does.
        written = {}
    else:
        written = _follow_section(job, setup, section)
    if job.algorithm is None and not job.replaced:
        job.not_exercised.append(f"the updates of {job.asked}, for which verify has no reference")
        return
    decay = max(options.get("weight_decay", 0) for options in (job.options, written))
    for options in (job.options, written):
        options["lr"] = LEARNING_RATE
        if options.get("weight_decay"):
            options["weight_decay"] *= WEIGHT_DECAY / decay
    fixed = "a fixed learning rate" + " and a large weight decay" * bool(decay)
    job.adapted.append(f"{fixed}, so that each update shows in the weights")


def _follow_section(job: VerifyJob, setup: Setup, section: Any) -> dict[str, Any]:
    """Take from the JSON's optimizer what the user has not said otherwise. Returns its params."""
    written = section.setdefault("params", {}) if isinstance(section, dict) else None
    if not isinstance(written, dict) or not isinstance(section.get("type"), str):
        raise InputError('The config\'s "optimizer" needs a "type", and its "params" as an object.')
    if not isinstance(written.get("weight_decay", 0), int | float):
        raise InputError('The config\'s "optimizer.params.weight_decay" must be a number.')
    kind: str | None = section["type"].lower()
    if kind in ("adam", "adamw") and written.keys() <= _ADAM_KEYS:
        kind = "adamw" if kind == "adamw" or written.get("adam_w_mode", True) else "adam"
        if written.get("torch_adam") and kind == "adamw":
            written.setdefault("weight_decay", 0.01)  # torch's default.
        options = {key: written.get(key, default) for key, default in ADAM_DEFAULTS.items()}
    elif kind == "sgd":
        options = dict(written)
    else:
        kind, options = None, {}

    def stated(*names: str) -> bool:
        return any(setup.origins[name].stated for name in names)

    if kind is not None and stated("requested_optim") and kind != job.algorithm:
        job.replaced = True
        return written
    for key in ("weight_decay",) if kind == "sgd" else ("betas", "eps", "weight_decay"):
        if key in job.options and stated(*COMPARED[f"optimizer.params.{key}"]):
            options[key] = job.options[key]
    job.asked, job.algorithm, job.options = f"the config's {section['type']}", kind, options
    return written
