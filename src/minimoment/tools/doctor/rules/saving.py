"""Checkpoints that will not be saved."""

import re

from minimoment.tools.doctor.evidence import issues, source
from minimoment.tools.doctor.rule import Problem, Problems, RunCase, rule
from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.arguments import Unknown
from minimoment.tools.runconfig.translate.deepspeed import ZERO

_GATHER_KEYS = [
    f"{ZERO}.{prefix}_weights_on_model_save"
    for prefix in ("stage3_gather_16bit", "gather_16bit", "stage3_gather_fp16")
]


@rule(
    "At stage 3 without `stage3_gather_16bit_weights_on_model_save`, the run ends with a "
    "DeepSpeed checkpoint and no plain weights.",
    'Set "stage3_gather_16bit_weights_on_model_save": true (in Accelerate\'s config, '
    "zero3_save_16bit_model), or run the checkpoint's zero_to_fp32.py afterwards.",
    source("transformers", "trainer.py"),
    source("deepspeed", "zero/config.py"),
)
def zero3_saves_no_weights(case: RunCase) -> Problems:
    config = case.at_stage(3)
    gathers = config.find(values.switch, *_GATHER_KEYS) if config else None
    if not config or config.no_trainer or (gathers and gathers.value):
        return
    # Recent Trainers gather a PEFT model's adapters whatever the key says.
    if not (case.settings.lora_rank and case.transformers.within("5.0.0")):
        missing_key = (
            config.origin(_GATHER_KEYS[0]) if case.trainer_json else case.origin("zero_stage")
        )
        yield Problem(
            "warning",
            gathers.origin if gathers and gathers.origin.stated else missing_key,
            "The Trainer will save a DeepSpeed checkpoint but no weights that from_pretrained can "
            "load.",
        )


@rule(
    "FSDP has failed to save the state of 8-bit and 4-bit optimizers and of the adam-mini "
    "package. That depends on their releases.",
    "Try a save after the first step. If it fails, set save_only_model or use an optimizer whose "
    "state FSDP can save, such as --optim adamw_mini.",
    *issues("bitsandbytes-foundation/bitsandbytes", 89, 1732),
    *issues("pytorch/ao", 1185),
    *issues("zyushun/Adam-mini", 5),
)
def state_cannot_be_saved(case: RunCase) -> Problems:
    if case.settings.engine != "fsdp" or case.arguments.on("save_only_model"):
        return
    saves = case.arguments.value(values.word, "save_strategy") != "no"
    if saves and re.search("[48]bit|adam_mini_package", case.settings.optim):
        yield Problem(
            "warning",
            case.origin("optim"),
            "Under FSDP, some releases of this optimizer crash at the first checkpoint, when their "
            "state is saved.",
        )


@rule(
    "The Trainer refuses `save_only_model` with `load_best_model_at_end` under DeepSpeed or FSDP, "
    "or with `SHARDED_STATE_DICT`; and `load_best_model_at_end` unless saves fall on evaluations.",
    "Drop one of the options, or align the strategies.",
    source("transformers", "trainer.py"),
    source("transformers", "training_args.py"),
)
def saving_options_disagree(case: RunCase) -> Problems:
    model_only, load_best = (
        case.arguments.on("save_only_model"),
        case.arguments.on("load_best_model_at_end"),
    )
    if model_only and load_best and case.settings.engine in ("deepspeed", "fsdp"):
        message = "Under DeepSpeed and FSDP, the Trainer refuses this with load_best_model_at_end."
        yield Problem("error", model_only.origin, message, "Drop one of the two.")
    fsdp = case.setup.fsdp
    if model_only and fsdp and fsdp.value(values.word, "state_dict_type") == "sharded_state_dict":
        message = "The Trainer refuses this with FSDP's SHARDED_STATE_DICT."
        yield Problem("error", model_only.origin, message, "Drop it, or use FULL_STATE_DICT.")
    if load_best and (mismatch := _strategy_mismatch(case)):
        message = f"This needs every save to fall on an evaluation, but {mismatch}."
        yield Problem("error", load_best.origin, message, "Save and evaluate at the same moments.")


def _strategy_mismatch(case: RunCase) -> str | None:
    """Why the saves do not all fall on an evaluation, or None if they do or it is not known."""
    arguments, framework = case.arguments, case.setup.framework
    names = ("save_strategy", "eval_strategy", "evaluation_strategy", "save_steps", "eval_steps")
    if any(isinstance(arguments[name].value, Unknown) for name in names if name in arguments):
        return None
    complete = case.setup.complete
    save_strategy = arguments.value(
        values.word, "save_strategy", otherwise="steps" if complete else None
    )
    eval_strategy = arguments.value(values.word, "eval_strategy", "evaluation_strategy")
    if eval_strategy is None and complete:
        if framework == "swift":
            eval_strategy = save_strategy
        elif framework == "paddlenlp" and arguments.on("do_eval"):
            eval_strategy = "steps"
        else:
            eval_strategy = "no"
    if None in (save_strategy, eval_strategy) or save_strategy == "best":
        return None
    if save_strategy != eval_strategy:
        return (
            f"the save strategy is {save_strategy} and the evaluation strategy is {eval_strategy}"
        )
    save_steps = arguments.value(values.amount, "save_steps", otherwise=500 if complete else 0)
    eval_steps = arguments.value(values.amount, "eval_steps", otherwise=0)
    if not eval_steps and framework != "swift":
        eval_steps = arguments.value(values.amount, "logging_steps", otherwise=0)
    if save_strategy == "steps" and min(save_steps, eval_steps) >= 1 and save_steps % eval_steps:
        return f"it saves every {save_steps:g} steps and evaluates every {eval_steps:g}"
    return None
