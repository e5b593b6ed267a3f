"""Settings that contradict each other."""

import json
import math
import re
from typing import Any

from minimoment.core.algorithms import OPTIM_NAMES
from minimoment.tools.doctor.evidence import DEEPSPEED, issues, source
from minimoment.tools.doctor.rule import MissingInput, Problem, Problems, RunCase, error_if, rule
from minimoment.tools.doctor.validation import ZERO_SIZE
from minimoment.tools.runconfig import DeepSpeedConfig, Sourced, values
from minimoment.tools.runconfig.backward import in_backward_obstacle, layerwise_obstacle
from minimoment.tools.runconfig.origins import default
from minimoment.tools.runconfig.translate.deepspeed import (
    TRAINER_CHECKED_KEYS,
    ZERO,
    from_arguments,
    get,
)
from minimoment.tools.runconfig.values import UNDECIDED

#: The options that Accelerate refuses in its own config when there is a DeepSpeed JSON.
_ONLY_IN_THE_JSON = (
    *("gradient_accumulation_steps", "gradient_clipping", "zero_stage", "zero3_save_16bit_model"),
    *("offload_optimizer_device", "offload_param_device", "mixed_precision"),
    *("offload_optimizer_nvme_path", "offload_param_nvme_path"),
)
_WITHOUT_BF16 = (
    "Load the weights in float32, use DeepSpeed, or use --optim adamw_factored with "
    "layerwise=true, which unscales by itself."
)


@rule(
    "A literal value in the DeepSpeed config differs from the Trainer's argument, or the batch "
    "sizes do not multiply. The run stops, but only after the model has loaded.",
    'Write "auto" in the DeepSpeed config, and set the value in the arguments.',
    source("transformers", "integrations/deepspeed.py"),
    source("deepspeed", "config.py"),
)
def json_disagrees_with_arguments(case: RunCase) -> Problems:
    config = case.setup.deepspeed
    if not config:
        return
    if not config.no_trainer:
        yield from _compare_values(case, config)
        yield from _compare_schedule(case, config)
        steps = case.settings.gradient_accumulation_steps
        if "gradient_accumulation_steps" not in config.written and steps > 1:
            yield Problem(
                "error",
                config.origin("gradient_accumulation_steps"),
                f"This key is missing, so Accelerate writes 1, but the arguments have {steps}. The "
                "run will stop on the mismatch or accumulate another batch than was asked for.",
                'Add "gradient_accumulation_steps": "auto".',
            )
    yield from _compare_total_batch(case, config)


def _compare_values(case: RunCase, config: DeepSpeedConfig) -> Problems:
    """Compare each value in the JSON that is not "auto" with the argument that it must match."""
    by_arguments = case.setup.without_deepspeed_values()
    wanted = from_arguments(by_arguments.settings)
    # A default is only known to hold if every argument was read.
    defaults_hold = by_arguments.complete and not by_arguments.arguments.unknown
    for key, settings in TRAINER_CHECKED_KEYS.items():
        literal = get(config.written, key, "auto")
        origins = [by_arguments.origins[name] for name in settings]
        stated = [origin for origin in origins if origin.stated]
        if literal in ("auto", wanted[key]) or _equal_as_text(literal, wanted[key]):
            continue
        if not stated and not (defaults_hold and origins[0].kind == "default"):
            continue
        if "batch" in key and case.arguments.on("auto_find_batch_size"):
            continue
        # A script of the user's own may have other defaults than the Trainer.
        is_certain = bool(stated) or by_arguments.framework != "trainer"
        yield Problem(
            error_if(is_certain),
            config.origin(key),
            f"This is {json.dumps(literal)[:80]}, but {(stated or origins)[0]} makes it "
            f"{json.dumps(wanted[key])}. The Trainer will stop on that once the model has loaded"
            + ("." if is_certain else ", unless the script sets the argument itself."),
        )


def _equal_as_text(literal: Any, wanted: Any) -> bool:
    """Accelerate's own files put numbers and booleans in quotes, and Accelerate converts them."""
    return isinstance(literal, str) and literal.lower() == str(wanted).lower()


def _compare_schedule(case: RunCase, config: DeepSpeedConfig) -> Problems:
    """The Trainer compares the schedule's length and its warm-up too."""

    def positive(name: str) -> Sourced | None:
        entry = case.arguments.find(values.number, name)
        return entry if entry and entry.value > 0 else None

    total, warmup = positive("max_steps"), positive("warmup_steps") or positive("warmup_ratio")
    if warmup and warmup.value < 1:  # A fraction of all steps
        warmup = Sourced(total and math.ceil(total.value * warmup.value), warmup.origin)
    elif not warmup and case.setup.complete and not case.arguments.unknown:
        warmup = default(0, "no warm-up argument")
    total = total or default(None, "the data set")
    for name, steps in (("total_num_steps", total), ("warmup_num_steps", warmup)):
        literal = config.find(values.number, f"scheduler.params.{name}")
        if not literal or not steps or literal.value == steps.value:
            continue
        if steps.value is None:
            if case.setup.complete:
                yield Problem(
                    "warning",
                    literal.origin,
                    f"This is {literal.value:g}. The Trainer will stop once the model has loaded, "
                    f"unless the steps that follow from {steps.origin} come to just that.",
                )
        elif steps.value or literal.value > 1:  # For no warm-up, some releases want 1.
            yield Problem(
                error_if(steps.origin.stated or case.setup.framework != "trainer"),
                literal.origin,
                f"This is {literal.value:g}, but {steps.origin} makes it {steps.value:g}. The "
                "Trainer will stop on that once the model has loaded.",
            )


def _compare_total_batch(case: RunCase, config: DeepSpeedConfig) -> Problems:
    """`train_batch_size` must be the micro-batch times the accumulation times the GPUs."""
    by_arguments = RunCase(case.setup.without_deepspeed_values(), case.releases, case.model_sizes)

    def factor(key: str, setting: str) -> int | None:
        if literal := config.find(values.integer(1), key):
            return literal.value
        is_known = by_arguments.knows(setting) and not config.no_trainer
        return getattr(by_arguments.settings, setting) if is_known else None

    total = config.find(values.integer(1), "train_batch_size")
    micro_batch = factor("train_micro_batch_size_per_gpu", "batch_size")
    steps = factor("gradient_accumulation_steps", "gradient_accumulation_steps")
    if not (total and micro_batch and steps) or case.arguments.on("auto_find_batch_size"):
        return
    per_gpu = micro_batch * steps
    product = f"{micro_batch} a GPU x {steps} accumulated"
    if case.origin("gpus").stated and total.value != per_gpu * case.settings.gpus:
        product += f" x {case.settings.gpus} GPUs is {per_gpu * case.settings.gpus}"
    elif total.value % per_gpu:
        product += " does not divide it"
    else:
        return
    yield Problem(
        "error",
        total.origin,
        f"This is {total.value}, but {product}. The run will stop once the model has loaded.",
        "Remove this key, and DeepSpeed will derive it." if config.no_trainer else "",
    )


@rule(
    "fp16 and bf16 are both on, across the arguments, the DeepSpeed JSON and Accelerate's config.",
    "Keep one of them.",
    source("transformers", "training_args.py"),
    source("accelerate", "utils/dataclasses.py"),
    source("deepspeed", "config.py"),
)
def two_precisions(case: RunCase) -> Problems:
    config = case.setup.deepspeed
    launcher = case.setup.launcher.find(values.word, "mixed_precision")

    def turns_on(name: str) -> Sourced | None:
        literal = config.find(values.switch, f"{name}.enabled") if config else None
        launched = launcher if launcher and launcher.value == name else None
        return case.arguments.on(name) or (literal if literal and literal.value else launched)

    fp16, bf16 = turns_on("fp16"), turns_on("bf16")
    if not fp16 or not bf16:
        return
    both = f"This turns fp16 on, and {bf16.origin} turns bf16 on."
    if launcher in (fp16, bf16) and case.arguments.on("fp16", "bf16") in (fp16, bf16):
        yield Problem("warning", fp16.origin, f"{both} The Trainer's argument wins.")
    else:
        yield Problem("error", fp16.origin, f"{both} The run will stop with an error.")


@rule(
    "FSDP's `activation_checkpointing` and the Trainer's `gradient_checkpointing` are both on. The "
    "Trainer refuses that.",
    "Set gradient_checkpointing to false, and keep FSDP's.",
    source("transformers", "trainer.py"),
)
def two_checkpointings(case: RunCase) -> Problems:
    fsdp = case.setup.fsdp
    by_fsdp = fsdp.on("activation_checkpointing") if fsdp is not None else None
    by_trainer = case.arguments.on("activation_checkpointing", "gradient_checkpointing")
    # ms-swift and axolotl turn the Trainer's checkpointing off themselves if they get this key.
    framework = case.setup.framework
    turns_it_off = {"swift": "fsdp", "axolotl": "activation_offloading"}.get(framework)
    if by_fsdp and by_trainer and turns_it_off not in case.arguments:
        yield Problem(
            error_if(framework != "axolotl"),  # Some of its own examples have both.
            by_trainer.origin,
            f"{by_fsdp.origin} turns FSDP's own checkpointing on, and the Trainer refuses both "
            "kinds together.",
        )


@rule(
    "Under DDP, reentrant checkpointing is on together with the search for unused parameters, "
    "which the Trainer turns on by itself for a PEFT model. The first backward pass stops.",
    'Set ddp_find_unused_parameters to false, or "use_reentrant" to false in '
    "gradient_checkpointing_kwargs.",
    *issues("huggingface/trl", 921),
    source("transformers", "trainer.py"),
)
def ddp_marks_ready_twice(case: RunCase) -> Problems:
    settings, arguments = case.settings, case.arguments
    if settings.engine != "ddp" or not settings.gradient_checkpointing or settings.layerwise:
        return
    searches = arguments.find(values.switch, "ddp_find_unused_parameters")
    if not searches and case.setup.framework in ("trainer", "trl"):
        searches = Sourced(bool(settings.lora_rank), case.origin("lora_rank"))
    reentrant = case.reentrant()
    if not (searches and searches.value) or arguments.on("ddp_static_graph"):
        return
    if reentrant.value is False:
        return
    message = "This has DDP search for unused parameters. With reentrant checkpointing"
    if not reentrant.origin.key.endswith(("use_reentrant", "use_reentrant_gc")):
        message += ", which is the default in LLaMA-Factory, axolotl and transformers before 5.0.0"
    message += ', the first backward pass stops: a parameter is "marked as ready twice".'
    # A script may set either option in its code.
    is_certain = "ddp_find_unused_parameters" in arguments and reentrant.value
    yield Problem(error_if(is_certain), searches.origin, message)


@rule(
    "Under GRPO, `num_generations` does not divide the completions that are generated at once: the "
    "batch on all GPUs, times the accumulation from TRL 0.17.0.",
    "Choose a num_generations that divides it, or change the batch size.",
    *issues("huggingface/open-r1", 249),
)
def generations_do_not_divide(case: RunCase) -> Problems:
    settings, arguments, count = case.settings, case.arguments, values.integer(1)
    if settings.objective != "grpo" or not case.knows("num_generations"):
        return
    trl = case.release("trl") if case.setup.framework != "swift" else None
    if trl and trl.within(fixed="0.15.0"):  # Its batch counts prompts.
        return
    total = arguments.value(count, "generation_batch_size", "trl.generation_batch_size")
    product = "generation_batch_size"
    if not total:
        if not case.origin("gpus").stated:
            raise MissingInput("--gpus")
        if not case.knows("batch_size"):
            raise MissingInput("--per_device_train_batch_size")
        steps = arguments.value(count, "steps_per_generation") or case.accumulation()
        if trl and trl.within(fixed="0.17.0"):
            steps = 1
        processes = 1 if settings.device_map else settings.gpus
        total = settings.batch_size * processes * steps
        product = f"{settings.batch_size} a GPU x {processes} GPUs x {steps} accumulated"
    if total % settings.num_generations:
        where = case.origin("num_generations")
        yield Problem(
            error_if(where.stated or case.setup.framework != "trainer"),
            where,
            f"{settings.num_generations} generations of a prompt do not divide the {total} "
            f"completions of a step ({product}). The run will stop with an error.",
        )


@rule(
    "fp16 mixed precision with weights that train in fp16. torch's loss scaler refuses to unscale "
    "fp16 gradients, at the first step.",
    f"{_WITHOUT_BF16} On a card that has bf16, use that instead.",
    *issues("modelscope/ms-swift", 4352),
)
def fp16_gradients_unscaled(case: RunCase) -> Problems:
    settings = case.settings
    unscales_itself = settings.keeps_no_gradients and settings.optim in OPTIM_NAMES
    if settings.master_weights or settings.engine == "fsdp" or unscales_itself:
        return
    setting = "trainable_dtype" if settings.trainable_dtype else "dtype"
    if settings.mixed_precision == getattr(settings, setting) == "float16":
        yield Problem(
            error_if(case.origin(setting).stated),
            case.origin(setting),
            "The weights train in fp16, so their gradients are fp16 too. The loss scaler will stop "
            'the first step with "Attempting to unscale FP16 gradients".',
            _WITHOUT_BF16 if case.card and not case.card.bf16 else "",
        )


@rule(
    "Accelerate's config sets the stage, an offload, the accumulation, the clipping or "
    "`mixed_precision` although there is a DeepSpeed JSON. Accelerate refuses that.",
    "Remove them from Accelerate's config, and keep them in the JSON or the arguments.",
    source("accelerate", "utils/dataclasses.py"),
    source("accelerate", "commands/launch.py"),
)
def accelerate_duplicates_json(case: RunCase) -> Problems:
    config, launcher = case.setup.deepspeed, case.setup.launcher
    kind = launcher.value(values.word, "distributed_type")
    if not config or config.source == "accelerate" or kind != "deepspeed":
        return
    entries = [launcher[name] for name in _ONLY_IN_THE_JSON if name in launcher]
    # The same names as flags of `accelerate launch` are allowed.
    duplicates = [
        entry.origin
        for entry in entries
        if entry.value is not None and not entry.origin.key.startswith("--")
    ]
    if duplicates:
        keys = ", ".join(origin.key.rpartition(".")[2] for origin in duplicates)
        yield Problem(
            "error",
            duplicates[0],
            f"With a DeepSpeed JSON, Accelerate refuses to start if its own config sets {keys}.",
        )


@rule(
    "Stage 3 is refused with `device_map` or `auto_find_batch_size`, and by LLaMA-Factory with "
    "`pure_bf16`, `pissa_init`, `use_unsloth` or `predict_with_generate`.",
    "Drop the option, or use stage 2.",
    source("transformers", "integrations/accelerate.py"),
    source("transformers", "trainer.py"),
    source("llamafactory", "hparams/parser.py"),
)
def zero3_incompatible_option(case: RunCase) -> Problems:
    if not case.at_stage(3):
        return
    names = ["auto_find_batch_size", "pure_bf16", "pissa_init", "use_unsloth"]
    names += ["predict_with_generate"] if case.setup.framework == "llamafactory" else []
    device_map = case.arguments.find(lambda value: value or UNDECIDED, "device_map")
    switches = [case.arguments.on(name) for name in names]
    for entry in (device_map, *switches):
        if entry:
            yield Problem("error", entry.origin, "The run will refuse this under ZeRO stage 3.")


@rule(
    "The adam-mini package, GaLore, APOLLO and a Muon that DeepSpeed did not build need each "
    "parameter's shape, and ZeRO hands them flat partitions.",
    "Use an optimizer that knows shards, such as minimoment's --optim adamw_mini, or train "
    "without ZeRO.",
    *issues("zyushun/Adam-mini", 15, 25),
    *issues("hiyouga/LlamaFactory", 5303, 6680),
    *issues("modelscope/ms-swift", 6953),
)
def optimizer_needs_shapes(case: RunCase) -> Problems:
    asked, where = case.settings.requested_optim, case.origin("requested_optim")
    is_low_rank = asked.startswith(("galore", "apollo"))
    if case.setup.deepspeed and is_low_rank and case.setup.framework == "llamafactory":
        yield Problem("error", where, "LLaMA-Factory refuses GaLore and APOLLO with DeepSpeed.")
    elif case.at_stage(1, 2, 3) and (is_low_rank or asked in ("adam_mini_package", "muon")):
        yield Problem(
            "error",
            where,
            "This optimizer needs each parameter's shape, and ZeRO hands it flat partitions. It "
            "will fail in its step, or run as another algorithm than its name says.",
        )


@rule(
    "`layerwise` runs the backward pass inside the optimizer's step. It is refused with DeepSpeed, "
    "FSDP1, Paddle, LLaMA-Factory's v1 trainer, `auto_find_batch_size` and any optimizer that is "
    "not minimoment's. Its `offload` is also refused with a quantised base and a `device_map`.",
    "Run one of minimoment's optimizers in one process, under DDP or under FSDP2, or use the "
    "ordinary step.",
    source("deepspeed", "zero/stage_1_and_2.py"),
)
def layerwise_refused(case: RunCase) -> Problems:
    if obstacle := layerwise_obstacle(case.settings, case.setup.framework):
        yield Problem(
            "error",
            case.origin("optim_args"),
            f"{case.settings.mode} cannot run with {obstacle.cause} "
            f"({case.origin(obstacle.setting)}).",
            f"{obstacle.fix}, or use the ordinary step.",
        )
    elif case.settings.layerwise and (retries := case.arguments.on("auto_find_batch_size")):
        message = f"{case.settings.mode} refuses this, as a failed try would change the weights."
        yield Problem("error", retries.origin, message, "Set the batch size yourself.")


@rule(
    "`step_in_backward` uses each gradient as soon as it exists. It is refused with DDP, FSDP1, "
    "DeepSpeed and several Paddle ranks, which reduce gradients later, and with `max_grad_norm` "
    "in `optim_args`.",
    "Run on one GPU or under FSDP2, or use the ordinary step.",
    source("deepspeed", "zero/stage_1_and_2.py"),
)
def step_in_backward_refused(case: RunCase) -> Problems:
    if obstacle := in_backward_obstacle(case.settings, case.setup.framework):
        yield Problem(
            "error",
            case.origin("step_in_backward"),
            f"step_in_backward cannot run with {obstacle.cause} ({case.origin(obstacle.setting)}).",
            f"{obstacle.fix}, or use the ordinary step.",
        )


@rule(
    "From 0.15.0 DeepSpeed refuses a size that is not whole, and transformers before 4.45.0 fills "
    '`"stage3_prefetch_bucket_size": "auto"` with a fraction.',
    "Write a whole number, or upgrade transformers to 4.45.0 or later.",
    *issues(DEEPSPEED, 6525),
    *issues("huggingface/transformers", 33402),
)
def fractional_bucket(case: RunCase) -> Problems:
    config, refuses_fraction = case.setup.deepspeed, case.deepspeed.within("0.15.0")
    if not config or refuses_fraction is False:
        return
    for name, size in get(config.written, ZERO, {}).items():
        is_size = ZERO_SIZE.fullmatch(f"{ZERO}.{name}")
        if is_size and isinstance(size, float) and not size.is_integer():
            message = f"DeepSpeed 0.15.0 and later refuse {size}, which is not a whole number."
            where = config.origin(f"{ZERO}.{name}")
            yield Problem(error_if(refuses_fraction), where, message, "Write a whole number.")
    key = f"{ZERO}.stage3_prefetch_bucket_size"
    leaves_fraction = case.transformers.within(fixed="4.45.0")
    if not case.at_stage(3) or get(config.written, key) != "auto" or leaves_fraction is False:
        return
    if (
        case.model_sizes is None
        or not (0.9 * case.model_sizes.hidden * case.model_sizes.hidden).is_integer()
    ):
        yield Problem(
            error_if(refuses_fraction and leaves_fraction),
            config.origin(key),
            "transformers before 4.45.0 fills this with 0.9 x hidden_size x hidden_size, which for "
            "most models is a fraction, and DeepSpeed 0.15.0 and later refuse that.",
        )


@rule(
    "PaddleNLP refuses `adamw_mini` with tensor parallelism, a pipeline with sharding stage 2 or "
    "3, and some overlaps without `amp_master_grad`. It does not support `offload`.",
    "Use adamw, stage1 or amp_master_grad, as the finding says.",
    source("paddlenlp", "trainer/training_args.py"),
)
def paddle_incompatible_option(case: RunCase) -> Problems:
    settings, arguments = case.settings, case.arguments
    # On one GPU, PaddleNLP turns all parallelism off before it checks anything.
    if case.setup.framework != "paddlenlp" or case.on_one_gpu:
        return
    has_pipeline, sharded = settings.pipeline_parallel > 1, settings.zero_stage > 0
    if settings.requested_optim == "adamw_mini" and settings.tensor_parallel > 1:
        message = "PaddleNLP refuses an optimizer of this name with tensor parallelism."
        yield Problem("error", case.origin("requested_optim"), message, "Use adamw.")
    if has_pipeline and settings.zero_stage > 1:
        message = "PaddleNLP refuses sharding stage 2 or 3 with pipeline parallelism."
        yield Problem("error", case.origin("zero_stage"), message, "Use stage1.")
    for name, options, applies in (
        ("pipeline_parallel_config", "enable_(sharding|dp)_comm_overlap", has_pipeline and sharded),
        ("sharding_parallel_config", "split_param", sharded),
    ):
        overlap = re.search(options, str(arguments[name].value)) if name in arguments else None
        if overlap and applies and not arguments.on("amp_master_grad"):
            message = f"With sharding, PaddleNLP refuses {overlap[0]} without amp_master_grad."
            yield Problem("error", arguments[name].origin, message, "Set amp_master_grad to true.")
    if "sharding" in arguments and "offload" in str(arguments["sharding"].value):
        effect = "warns that offload is not supported" if sharded else "refuses offload on its own"
        where = arguments["sharding"].origin
        yield Problem(error_if(not sharded), where, f"PaddleNLP {effect}.", 'Remove "offload".')
