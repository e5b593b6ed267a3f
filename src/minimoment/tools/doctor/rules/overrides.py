"""Settings that are overridden or ignored in silence."""

from minimoment.core.algorithms import OPTIM_NAMES
from minimoment.tools.doctor.evidence import DEEPSPEED, issues, source
from minimoment.tools.doctor.rule import Problem, Problems, RunCase, rule
from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.translate.deepspeed import (
    ADAM_DEFAULTS,
    TRAINER_CHECKED_KEYS,
    from_arguments,
    get,
)

_PLAIN_ADAMW = (
    "adamw_torch",
    "adamw_torch_fused",
    "adamw_hf",
    "adamw_apex_fused",
    "deepspeed_adam",
)
#: The `lr_scheduler_type` that each of DeepSpeed's schedules amounts to.
_SCHEDULES = {
    "WarmupLR": ("constant_with_warmup", "constant"),
    "WarmupDecayLR": ("linear",),
    "WarmupCosineLR": ("cosine", "cosine_with_min_lr"),
}


@rule(
    "The DeepSpeed JSON has an `optimizer` section, so the optimizer that was asked for is never "
    "built.",
    'Delete the "optimizer" section.',
    source("transformers", "integrations/deepspeed.py"),
)
def json_optimizer_wins(case: RunCase) -> Problems:
    config, asked = case.trainer_json, case.settings.requested_optim
    if not config or "optimizer" not in config.written or not case.origin("requested_optim").stated:
        return
    if asked not in _PLAIN_ADAMW or case.settings.optim != "deepspeed_adam":
        yield Problem(
            "error",
            config.origin("optimizer"),
            f"{case.origin('requested_optim')} asks for {_title(asked)}, but the run will use this "
            f"section's {get(config.written, 'optimizer.type', 'optimizer')} and not say so.",
        )


def _title(optim: str) -> str:
    return "Adam-mini" if optim == "adam_mini_package" else optim


@rule(
    "Under `offload_optimizer`, Accelerate replaces any optimizer by DeepSpeedCPUAdam, and for "
    "most of them turns decoupled weight decay into L2.",
    'Set "zero_force_ds_cpu_optimizer": false and use an optimizer that runs on the CPU, or drop '
    "the offload.",
    source("accelerate", "utils/deepspeed.py"),
)
def offload_swaps_optimizer(case: RunCase) -> Problems:
    config, settings = case.setup.deepspeed, case.settings
    asked = settings.requested_optim
    if not config or config.no_trainer or "optimizer" in config.written or asked in _PLAIN_ADAMW:
        return
    forced = config.find(values.switch, "zero_force_ds_cpu_optimizer")
    if settings.offload_optimizer == "none" or (forced and not forced.value):
        return
    where = case.origin("offload_optimizer")
    if asked in OPTIM_NAMES:
        yield Problem(
            "note",
            where,
            f"Accelerate would replace {asked} by DeepSpeedCPUAdam. `minimoment run` and "
            "minimoment.register() prevent that.",
            'To be safe without them, set "zero_force_ds_cpu_optimizer": false.',
        )
    elif settings.optim == "deepspeed_adam":
        becomes_l2 = settings.weight_decay and "32bit" not in asked
        decay = " Weight decay becomes L2." if becomes_l2 else ""
        yield Problem(
            "error" if where.stated and asked != "paged_adamw_32bit" else "warning",
            where,
            f"Accelerate will replace {_title(asked)} by DeepSpeedCPUAdam and not say so.{decay}",
        )


@rule(
    "The DeepSpeed JSON has a `scheduler` section of another shape than `lr_scheduler_type`, "
    "which is ignored.",
    'Delete the "scheduler" section.',
    source("transformers", "integrations/deepspeed.py"),
)
def json_scheduler_wins(case: RunCase) -> Problems:
    config, asked = case.trainer_json, case.arguments.find(values.word, "lr_scheduler_type")
    if not config or not asked or "scheduler" not in config.written:
        return
    kind = str(get(config.written, "scheduler.type", "scheduler"))
    if asked.value not in _SCHEDULES.get(kind, ()):
        shape = ", which never decays the learning rate" if kind == "WarmupLR" else ""
        yield Problem(
            "warning",
            config.origin("scheduler"),
            f"{asked.origin} asks for {asked.value}, but the run will follow this section's "
            f"{kind}{shape}.",
        )


@rule(
    "Without `gradient_clipping` in the JSON, `max_grad_norm` is ignored: DeepSpeed does not clip "
    "before 0.19.3, and clips at 1.0 from then on.",
    'Add "gradient_clipping": "auto".',
    source("transformers", "integrations/deepspeed.py"),
    *issues(DEEPSPEED, 8068),
)
def clipping_key_missing(case: RunCase) -> Problems:
    config, norm = case.trainer_json, case.settings.max_grad_norm
    clips = case.deepspeed.within("0.19.3")
    if not config or "gradient_clipping" in config.written or (clips is False and not norm):
        return
    if case.settings.keeps_no_gradients:  # DeepSpeed is refused, so the key would not help.
        return
    effect = {
        True: f"{case.deepspeed} clips at 1.0 whatever it says",
        False: f"{case.deepspeed} will not clip at all",
        None: "DeepSpeed does not clip before 0.19.3, and always clips at 1.0 from then on",
    }[clips]
    yield Problem(
        "note" if clips and norm == 1 else "warning",
        config.origin("gradient_clipping"),
        f"This key is missing, so max_grad_norm ({norm:g}) is ignored: {effect}.",
    )


@rule(
    "`optimizer.params` leaves out a setting that the arguments change, so DeepSpeed's default is "
    "used.",
    'Add it to "params" as "auto".',
    source("transformers", "integrations/deepspeed.py"),
    *issues("QwenLM/Qwen", 887),
)
def json_optimizer_omits_settings(case: RunCase) -> Problems:
    config = case.trainer_json
    if not config or "optimizer" not in config.written or case.settings.optim != "deepspeed_adam":
        return
    for name, deepspeed_default in ADAM_DEFAULTS.items():
        key = f"optimizer.params.{name}"
        wanted, settings = from_arguments(case.settings)[key], TRAINER_CHECKED_KEYS[key]
        if (
            get(config.written, key) is None
            and wanted != deepspeed_default
            and any(map(case.knows, settings))
        ):
            yield Problem(
                "warning",
                config.origin(key),
                f"This key is missing, so the run will use DeepSpeed's {deepspeed_default} and "
                f"not the arguments' {wanted}.",
                f'Add "{name}": "auto" to "params".',
            )


@rule(
    "The Trainer does not know the old `bfloat16` section, and the `bf16` section that Accelerate "
    "adds from `--bf16` wins over it.",
    'Replace the section by "bf16": {"enabled": "auto"}, and choose with --bf16.',
    source("deepspeed", "precision_config.py"),
    source("accelerate", "utils/dataclasses.py"),
)
def old_bfloat16_key(case: RunCase) -> Problems:
    config = case.trainer_json
    old_section = config.find(values.switch, "bfloat16.enabled") if config else None
    if not config or not old_section:
        return
    by_arguments = case.setup.without_deepspeed_values()
    new_section = config.find(values.switch, "bf16.enabled")
    uses_bf16 = (
        new_section.value if new_section else by_arguments.settings.mixed_precision == "bfloat16"
    )
    if old_section.value == uses_bf16:
        return
    if uses_bf16:
        yield Problem(
            "warning", old_section.origin, "This is ignored: the run will use bf16 all the same."
        )
    elif new_section or by_arguments.origins["mixed_precision"].kind != "assumed":
        yield Problem("error", old_section.origin, "This is ignored: the run will not use bf16.")
    else:
        yield Problem(
            "warning", old_section.origin, "Without --bf16 the Trainer will not use bf16."
        )


@rule(
    "`--bf16` with no `bf16` section. Accelerate adds one, so this is only a note, except at "
    "stage 3 and in a script that calls DeepSpeed itself.",
    'Add "bf16": {"enabled": "auto"}.',
    source("accelerate", "utils/dataclasses.py"),
)
def bf16_section_missing(case: RunCase) -> Problems:
    config = case.setup.deepspeed
    if not config or case.settings.mixed_precision != "bfloat16" or "bf16" in config.written:
        return
    where = config.origin("bf16")
    if get(config.written, "bfloat16.enabled") is True:
        return
    if config.no_trainer:
        yield Problem(
            "warning",
            where,
            "This section is missing. Unless the script adds it, DeepSpeed will train in fp32.",
            'Add "bf16": {"enabled": true}.',
        )
    elif case.settings.zero_stage == 3:
        yield Problem(
            "warning",
            where,
            "This section is missing. Accelerate adds it, but only after zero.Init has read the "
            "config to load the model, which may therefore load in another dtype.",
        )
    else:
        yield Problem(
            "note",
            where,
            "This section is missing, which is harmless: Accelerate adds it for --bf16.",
            'None is needed. To say so in the file, add "bf16": {"enabled": "auto"}.',
        )
