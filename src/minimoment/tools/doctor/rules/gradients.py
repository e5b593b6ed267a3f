"""Wrong gradients, updates or weights, with no error."""

from minimoment.core.algorithms import OPTIM_NAMES
from minimoment.tools.doctor.evidence import DEEPSPEED, issues, source
from minimoment.tools.doctor.rule import Problem, Problems, RunCase, error_if, rule
from minimoment.tools.runconfig import values


@rule(
    "At stage 1 or 2, `overlap_comm` races with the backward pass and can corrupt gradients. An "
    "error up to DeepSpeed 0.14.2 and in 0.17.2 to 0.17.4; a warning before 0.19.0, or before "
    "0.19.3 with `torch.compile`.",
    'Set "overlap_comm": false, or upgrade DeepSpeed to 0.19.3 or later.',
    *issues(DEEPSPEED, 4298, 5606, 7805, 7965, 8080),
)
def zero_overlap_comm_race(case: RunCase) -> Problems:
    settings, release = case.settings, case.deepspeed
    if not (case.at_stage(1, 2) and settings.overlap_comm and settings.contiguous_gradients):
        return
    where = case.origin("overlap_comm")
    race = (
        "a bucket of gradients can be overwritten while it is still being reduced, which shows as "
        "loss spikes or NaN"
    )
    if release.text is None:
        yield Problem(
            "warning",
            where,
            f"In DeepSpeed up to 0.14.2 (fixed in 0.14.3) and in 0.17.2 to 0.17.4, {race}. Rarer "
            "races remain before 0.19.0, and with torch.compile before 0.19.3.",
        )
    elif release.within(fixed="0.14.3") or release.within("0.17.2", "0.17.5"):
        fixed = "0.14.3" if release.within(fixed="0.14.3") else "0.17.5"
        yield Problem(
            "error",
            where,
            f"In {release}, {race}. {fixed} fixes this race, and 0.19.3 the last that is known.",
        )
    elif release.within(fixed="0.19.3" if _compiles(case) else "0.19.0"):
        cause = " under torch.compile" if release.within("0.19.0") else ""
        yield Problem(
            "warning",
            where,
            f"{release} has races between CUDA streams{cause} that later releases fix. They can "
            "corrupt gradients, though many runs never meet them.",
        )


def _compiles(case: RunCase) -> bool:
    backend = case.setup.launcher.value(values.word, "dynamo_backend", otherwise="no")
    implied = case.arguments.find(values.word, "torch_compile_backend", "torch_compile_mode")
    return bool(case.arguments.on("torch_compile") or implied) or backend != "no"


@rule(
    "At stage 2 without offload, DeepSpeed 0.17.6 to 0.18.2 keep only the last micro-batch of each "
    "step.",
    "Upgrade DeepSpeed to 0.18.3 or later, or use stage 1 or 3.",
    *issues(DEEPSPEED, 7718),
    *issues("huggingface/trl", 4540),
)
def zero2_drops_micro_batches(case: RunCase) -> Problems:
    affected = case.deepspeed.within("0.17.6", "0.18.3")
    if not case.at_stage(2) or case.settings.offload_optimizer != "none" or affected is False:
        return
    if (steps := case.accumulation()) > 1:
        yield Problem(
            error_if(affected),
            case.origin("zero_stage"),
            f"In DeepSpeed 0.17.6 to 0.18.2, only the last of each {steps} accumulated "
            "micro-batches reaches the optimizer.",
        )


@rule(
    "At stage 2 with `offload_optimizer`, DeepSpeed 0.15.2 to 0.18.9 keep only the first and the "
    "last micro-batch of each step. That matters from three on.",
    "Upgrade DeepSpeed to 0.19.0 or later, or use stage 3.",
    *issues(DEEPSPEED, 6550, 7967),
)
def offload_drops_micro_batches(case: RunCase) -> Problems:
    affected = case.deepspeed.within("0.15.2", "0.19.0")
    if not case.at_stage(2) or case.settings.offload_optimizer == "none" or affected is False:
        return
    if (steps := case.accumulation()) > 2:
        yield Problem(
            error_if(affected),
            case.origin("offload_optimizer"),
            f"In DeepSpeed 0.15.2 to 0.18.9, only the first and the last of each {steps} "
            "accumulated micro-batches reach the optimizer.",
        )


@rule(
    "At stage 1 in bf16 with `grad_accum_dtype` fp32 and no offload, DeepSpeed 0.18.3 to 0.18.9 "
    "do not average the last micro-batch over the ranks.",
    "Upgrade DeepSpeed to 0.19.0 or later.",
    *issues(DEEPSPEED, 7985),
)
def zero1_skips_last_reduce(case: RunCase) -> Problems:
    config, settings = case.at_stage(1), case.settings
    affected = case.deepspeed.within("0.18.3", "0.19.0")
    if not config or affected is False or case.on_one_gpu:
        return
    updates_immediately = config.find(values.switch, "bf16.immediate_grad_update")
    if settings.offload_optimizer != "none" or (updates_immediately and updates_immediately.value):
        return
    if (settings.dtype, settings.grad_dtype) == ("bfloat16", "float32"):
        yield Problem(
            error_if(affected),
            case.origin("grad_dtype"),
            "In DeepSpeed 0.18.3 to 0.18.9, the last micro-batch of each step is not averaged over "
            "the ranks, so the gradient is biased.",
        )


@rule(
    "At stage 0 in bf16, DeepSpeed 0.17.6 to 0.18.5 never zero the gradients, and mis-scale them. "
    "A warning for earlier releases.",
    "Upgrade DeepSpeed to 0.18.6 or later, or use stage 1.",
    *issues(DEEPSPEED, 7837, 7839),
)
def zero0_bf16_gradients(case: RunCase) -> Problems:
    release = case.deepspeed
    if not case.at_stage(0) or case.settings.dtype != "bfloat16" or release.within("0.18.6"):
        return
    message = "In DeepSpeed 0.17.6 to 0.18.5, bf16 gradients at stage 0 are mis-scaled and are "
    message += "never zeroed."
    if release.within(fixed="0.17.6"):
        message += f" {release} may have the fault too, or refuse this set-up."
    yield Problem(error_if(release.within("0.17.6")), case.origin("zero_stage"), message)


@rule(
    "At stage 3, transformers 4.52 to 5.2 skip the weight initialisation of a model that is "
    "trained from scratch.",
    "Upgrade transformers to 5.3.0 or later, or save an initialised model and load that.",
    *issues("huggingface/transformers", 43847, 44236),
)
def zero3_skips_weight_init(case: RunCase) -> Problems:
    affected = case.transformers.within("4.52.0", "5.3.0")
    if not case.at_stage(3) or not case.settings.sharded_loading or affected is False:
        return
    # The examples of transformers train from scratch when they get a config and no model.
    config_only = case.arguments.get("config_name") if case.settings.model is None else None
    if from_scratch := case.arguments.on("train_from_scratch") or config_only:
        yield Problem(
            error_if(affected),
            from_scratch.origin,
            "Under zero.Init, transformers 4.52 to 5.2 skip the model's own weight "
            "initialisation, so training starts from PyTorch's default one.",
        )


@rule(
    "At stage 1 or 2 in bf16, DeepSpeed 0.11.2 to 0.19.2 do not skip a step whose gradients are "
    "inf or NaN, unless `check_grad_overflow` is set.",
    'Set "check_grad_overflow": true in the "bf16" section (from DeepSpeed 0.17.1), or upgrade to '
    "0.19.3 or later.",
    *issues(DEEPSPEED, 4512, 6976, 8035),
)
def bf16_overflow_unchecked(case: RunCase) -> Problems:
    config, release = case.at_stage(1, 2), case.deepspeed
    if not config or case.settings.dtype != "bfloat16":
        return
    checked = config.find(values.switch, "bf16.check_grad_overflow")
    if checked and checked.value and release.within("0.17.1") is not False:
        return
    if release.within("0.11.2", "0.19.3") is not False:
        yield Problem(
            "warning",
            config.origin("bf16.check_grad_overflow"),
            "In bf16, DeepSpeed 0.11.2 to 0.19.2 do not check gradients for inf or NaN, so one bad "
            "batch can ruin the weights.",
        )


@rule(
    "bf16 weights train with no fp32 master and no stochastic rounding, so small updates and the "
    "weight decay are rounded away.",
    "Keep fp32 master weights, or use an optimizer that rounds stochastically or keeps a "
    "remainder, such as --optim adamw_16bit_moment.",
    *issues("meta-pytorch/torchtune", 2254),
    *issues("Nerogar/OneTrainer", 996),
    source("llamafactory", "model/adapter.py"),
)
def pure_bf16_updates(case: RunCase) -> Problems:
    settings = case.settings
    # These optimizers keep master weights or compensate for the rounding themselves.
    if settings.master_weights or settings.optim in (*OPTIM_NAMES, "badam", "adamw_anyprecision"):
        return
    dtype = settings.trainable_dtype or settings.dtype
    if dtype is None and case.setup.complete:
        dtype = case.model().dtype
    where = case.origin("trainable_dtype" if settings.trainable_dtype else "dtype")
    # A script of the user's own may load the model in another dtype than its config has.
    guessed = where.kind == "assumed"
    if dtype != "bfloat16" or (guessed and not case.setup.complete):
        return
    start = "If the weights stay in the bf16 that they were saved in, an" if guessed else "An"
    # In bf16, an update changes a weight w only if the update is above about w / 512.
    message = (
        f"{start} update of about the learning rate ({settings.learning_rate:g}) is rounded away "
        f"on any weight above about {512 * settings.learning_rate:.2g}, since bf16 has 8 "
        "significant bits."
    )
    if settings.adam_beta2 > 0.998 and "bit" not in settings.optim:
        message += " At this beta2, a bf16 second moment also stops decaying."
    if guessed:
        yield Problem("note", case.origin("model"), message)
    else:
        yield Problem("warning", where, message)
