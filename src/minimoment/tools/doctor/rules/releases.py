"""Releases that do not go together."""

from minimoment.tools.doctor.evidence import DEEPSPEED, issues
from minimoment.tools.doctor.rule import Problem, Problems, RunCase, certain, rule
from minimoment.tools.runconfig import Sourced, values
from minimoment.tools.runconfig.arguments import Arguments
from minimoment.tools.runconfig.parse.documents import read_section


@rule(
    "From 0.16.0 DeepSpeed refuses `no_sync` at stages 2 and 3, and a Trainer before transformers "
    "4.47.1 accumulates with it, unless Accelerate is 1.9.0 or later.",
    "Upgrade transformers to 4.47.1 or later, or use DeepSpeed 0.15.4.",
    *issues(DEEPSPEED, 6793),
    *issues("huggingface/transformers", 35157),
)
def no_sync_refused(case: RunCase) -> Problems:
    config, refuses = case.at_stage(2, 3), case.deepspeed.within("0.16.0")
    if not config or config.raw or refuses is False or case.on_one_gpu:
        return
    # These two came out before the fix, so every transformers of their time has the fault.
    early = case.deepspeed.within("0.16.0", "0.16.2")
    transformers = case.release("transformers") if early else case.transformers
    calls = transformers.within(fixed="4.47.1")
    if calls is False or case.release("accelerate").within("1.9.0") or case.accumulation() == 1:
        return
    unnamed = early and calls is None and not transformers.given
    message = (
        "The Trainer of transformers before 4.47.1 accumulates under no_sync, which DeepSpeed "
        f"0.16.0 and later refuse at stage {case.settings.zero_stage}. The first step will stop."
    )
    if unnamed:
        message += " That DeepSpeed is older than the fix, so the run's transformers is taken to "
        message += "be too. If it is not, name it with --versions."
    where = case.origin("gradient_accumulation_steps")
    yield Problem(certain(refuses and (calls or unnamed)), where, message)


@rule(
    "Under LoRA the group without weight decay is empty, and DeepSpeed drops it. From torch 2.10 "
    "a scheduler that was built before that fails, as the Trainer's is before transformers 5.1.0.",
    'Upgrade transformers to 5.2.0 or later, use torch 2.9, or give the JSON a "scheduler".',
    *issues("hiyouga/LlamaFactory", 10144),
    *issues("modelscope/ms-swift", 8299),
)
def scheduler_loses_group(case: RunCase) -> Problems:
    config, settings = case.setup.deepspeed, case.settings
    if not config or config.raw or config.written.keys() & {"optimizer", "scheduler"}:
        return
    # Norms and biases would fill the group. ms-swift drops an empty one itself from 4.2.0.
    fills = any("norm" in name for name in settings.modules_to_save)
    mended = case.setup.framework == "swift" and case.release("ms-swift").within("4.2.0")
    if not settings.lora_rank or fills or mended:
        return
    torch = case.release("torch")
    strict = torch.within("2.10.0")
    transformers = case.release("transformers") if torch.given else case.transformers
    early = transformers.within(fixed="5.1.0")
    # A run that names only an old transformers is likely to have a torch of its time.
    if strict is False or early is False or not (strict or transformers.within("4.57.0")):
        return
    yield Problem(
        certain(strict and early),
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
    reentrant = _reentrant(case)
    by_trl = case.setup.framework == "trl" or "use_peft" in case.arguments
    avoided = case.release("trl").within("0.28.0") if by_trl else False
    if affected is False or reentrant.value or avoided:
        return
    yield Problem(
        certain(affected and reentrant.value is False and avoided is False),
        reentrant.origin,
        "In DeepSpeed before 0.19.3, non-reentrant checkpointing finds the frozen weights freed, "
        "and the first backward pass stops with a CheckpointError."
        + " It is the default from transformers 5.0.0." * (reentrant.value is None)
        + " TRL 0.28.0 and later switch to the reentrant kind by themselves." * (avoided is None),
        "Set use_reentrant_gc to true, or upgrade DeepSpeed to 0.19.3 or later."
        * (case.setup.framework == "llamafactory"),
    )


def _reentrant(case: RunCase) -> Sourced:
    """Whether checkpointing is of the reentrant kind. None if that follows an unknown release."""
    usual: bool | None = True
    if case.setup.framework == "llamafactory":
        stated = case.arguments.find(values.switch, "use_reentrant_gc")
    else:
        names = ("activation_checkpointing_kwargs", "gradient_checkpointing_kwargs")
        options = case.arguments.find(lambda value: value or ..., *names)
        document = read_section(options) if options else None
        stated = Arguments([document.entries()] if document else []).find(
            values.switch, "use_reentrant"
        )
        if case.setup.framework in ("trainer", "trl"):
            usual = case.transformers.within(fixed="5.0.0")
    return stated or Sourced(usual, case.origin("gradient_checkpointing"))
