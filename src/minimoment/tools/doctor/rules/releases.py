"""Releases that do not go together."""

from minimoment.tools.doctor.evidence import DEEPSPEED, issues
from minimoment.tools.doctor.rule import Problem, Problems, RunCase, error_if, rule


@rule(
    "From 0.16.0 DeepSpeed refuses `no_sync` at stages 2 and 3, and a Trainer before transformers "
    "4.47.1 accumulates with it, unless Accelerate is 1.9.0 or later.",
    "Upgrade transformers to 4.47.1 or later, or use DeepSpeed 0.15.4.",
    *issues(DEEPSPEED, 6793),
    *issues("huggingface/transformers", 35157),
)
def no_sync_refused(case: RunCase) -> Problems:
    config, refuses = case.at_stage(2, 3), case.deepspeed.within("0.16.0")
    if not config or config.no_trainer or refuses is False or case.on_one_gpu:
        return
    # DeepSpeed 0.16.0 and 0.16.1 predate the fix, so every transformers of their time is affected.
    predates_fix = case.deepspeed.within("0.16.0", "0.16.2")
    transformers = case.release("transformers") if predates_fix else case.transformers
    calls_no_sync = transformers.within(fixed="4.47.1")
    if calls_no_sync is False or case.release("accelerate").within("1.9.0"):
        return
    if case.accumulation() == 1:
        return
    assumed_old = predates_fix and calls_no_sync is None and not transformers.given
    message = (
        "The Trainer of transformers before 4.47.1 accumulates under no_sync, which DeepSpeed "
        f"0.16.0 and later refuse at stage {case.settings.zero_stage}. The first step will stop."
    )
    if assumed_old:
        message += " That DeepSpeed is older than the fix, so the run's transformers is taken to "
        message += "be too. If it is not, name it with --versions."
    where = case.origin("gradient_accumulation_steps")
    yield Problem(error_if(refuses and (calls_no_sync or assumed_old)), where, message)


@rule(
    "Under LoRA the group without weight decay is empty, and DeepSpeed drops it. From torch 2.10 "
    "a scheduler that was built before that fails, as the Trainer's is before transformers 5.1.0.",
    'Upgrade transformers to 5.2.0 or later, use torch 2.9, or give the JSON a "scheduler".',
    *issues("hiyouga/LlamaFactory", 10144),
    *issues("modelscope/ms-swift", 8299),
)
def scheduler_loses_group(case: RunCase) -> Problems:
    config, settings = case.setup.deepspeed, case.settings
    if not config or config.no_trainer or config.written.keys() & {"optimizer", "scheduler"}:
        return
    # Norms and biases would fill the group. ms-swift drops an empty one itself from 4.2.0.
    group_has_parameters = any("norm" in name for name in settings.modules_to_save)
    drops_empty_group = case.setup.framework == "swift" and case.release("ms-swift").within("4.2.0")
    if not settings.lora_rank or group_has_parameters or drops_empty_group:
        return
    torch = case.release("torch")
    checks_group_count = torch.within("2.10.0")
    transformers = case.release("transformers") if torch.given else case.transformers
    builds_scheduler_first = transformers.within(fixed="5.1.0")
    # A run that names only an old transformers is likely to have a torch of its time.
    if (
        checks_group_count is False
        or builds_scheduler_first is False
        or not (checks_group_count or transformers.within("4.57.0"))
    ):
        return
    yield Problem(
        error_if(checks_group_count and builds_scheduler_first),
        case.origin("lora_rank" if case.origin("lora_rank").stated else "zero_stage"),
        "With LoRA, DeepSpeed drops the optimizer's empty group without weight decay. With torch "
        "2.10 or later and transformers before 5.1.0, the scheduler then fails at the first step: "
        '"zip() argument 2 is longer than argument 1".',
    )


@rule(
    "At stage 3, DeepSpeed before 0.19.3 frees frozen weights while non-reentrant checkpointing "
    "recomputes, so LoRA stops with a `CheckpointError`. That kind is the Trainer's default from "
    "transformers 5.0.0. TRL avoids it from 0.28.0.",
    'Set "use_reentrant": true in gradient_checkpointing_kwargs, or upgrade DeepSpeed to 0.19.3 or '
    "later.",
    *issues("huggingface/transformers", 47254),
    *issues(DEEPSPEED, 8148),
)
def zero3_frees_frozen_weights(case: RunCase) -> Problems:
    settings, affected = case.settings, case.deepspeed.within(fixed="0.19.3")
    if not (case.at_stage(3) and settings.lora_rank and settings.gradient_checkpointing):
        return
    reentrant = case.reentrant()
    by_trl = case.setup.framework == "trl" or "use_peft" in case.arguments
    avoided = case.release("trl").within("0.28.0") if by_trl else False
    if affected is False or reentrant.value or avoided:
        return
    message = (
        "In DeepSpeed before 0.19.3, non-reentrant checkpointing finds the frozen weights freed, "
        "and the first backward pass stops with a CheckpointError."
    )
    if reentrant.value is None:
        message += " It is the default from transformers 5.0.0."
    if avoided is None:
        message += " TRL 0.28.0 and later switch to the reentrant kind by themselves."
    fix = ""
    if case.setup.framework == "llamafactory":
        fix = "Set use_reentrant_gc to true, or upgrade DeepSpeed to 0.19.3 or later."
    severity = error_if(affected and reentrant.value is False and avoided is False)
    yield Problem(severity, reentrant.origin, message, fix)
