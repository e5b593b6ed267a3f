"""Decides which weights train, their precision, the forward pass's options and the batch."""

from minimoment.core.integers import ceil_div
from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.arguments import ArgumentLayer, Arguments
from minimoment.tools.runconfig.frameworks import TRAINER
from minimoment.tools.runconfig.merge.resolution import Resolution
from minimoment.tools.runconfig.origins import Sourced, assumed, short_repr
from minimoment.tools.runconfig.values import UNDECIDED, when_on

_MIXED_PRECISION_NAMES = {
    **dict.fromkeys(("no", "none", "false")),
    "bf16": "bfloat16",
    "fp16": "float16",
    "bfloat16": "bfloat16",
    "float16": "float16",
    "fp8": "bfloat16",
}


def resolve_adapters(run: Resolution) -> None:
    """Decide the model, its LoRA adapters, its quantisation and its frozen parts."""
    run.decide_from_arguments("model")
    rank, tuner = run.stated("lora_rank"), run.stated("tuner")
    # In a framework's file, a rank has no effect unless LoRA is on. A typed rank turns LoRA on.
    rank_is_typed = (
        rank and rank.origin.kind == "flag" and not (tuner and tuner.origin.kind == "flag")
    )
    # A script may hold a rank, as a default or a constant, that it does not use.
    rank_is_passed = rank and rank.origin.stated and not rank.origin.in_code
    if rank and (rank_is_typed or (rank_is_passed and tuner is None and run.framework is TRAINER)):
        tuner = Sourced("lora", rank.origin)
    tuner = tuner or run.default("tuner")
    run.decide("lora_rank", rank if "lora" in tuner.value else Sourced(0, tuner.origin))
    for name in ("lora_target", "lora_dropout", "quantization_bit", "double_quantization"):
        run.decide_from_arguments(name)
    _keep_commas(run)
    run.decide_from_arguments("modules_to_save")
    for name in ("freeze_vision_tower", "freeze_projector", "freeze_language_model"):
        run.decide_from_arguments(name)
    if run.framework is TRAINER and run["lora_rank"]:
        _separate_adapters_from_freezing(run)
    layers = run.stated("trainable_layers")
    if tuner.value == "freeze" or (layers and layers.origin.key == "--trainable_layers"):
        run.decide("trainable_layers", layers)
    else:
        run.decide("trainable_layers", Sourced(0, tuner.origin))


def _separate_adapters_from_freezing(run: Resolution) -> None:
    """In a user's script, a part's switch is about its own weights, and not about its adapters."""
    language = run.decided["freeze_language_model"]
    if language.value and language.origin.kind == "file":
        why = f"{language.origin.key} freezes the base weights, and their adapters still train"
        run.decide("freeze_language_model", assumed(False, why))
    for name in ("freeze_vision_tower", "freeze_projector"):
        part = run.decided[name]
        if not part.value and part.origin.kind == "file":
            why = "may train that part in full beside the adapters, which is not modelled"
            run.report_not_understood(part.origin, why)


def _keep_commas(run: Resolution) -> None:
    """In a script, `--lora_target_modules q_proj, v_proj` really passes the name "q_proj,"."""
    origin = run.decided["lora_target"].origin
    given = run.arguments.get(origin.key.lstrip("-")) if origin.kind == "file" else None
    names = tuple(map(str, given.value)) if given and isinstance(given.value, list) else ()
    if with_commas := [name for name in names if name.endswith(",")]:
        run.decide("lora_target", Sourced(names, origin))
        run.notes.append(
            f"{origin} has {short_repr(with_commas[0])}, which names no module. Drop the commas."
        )


def resolve_precision(run: Resolution) -> None:
    stated_dtype = run.stated("dtype")
    if stated_dtype and not stated_dtype.value:  # "auto"
        stated_dtype = None
    pure_bf16 = run.arguments.on("pure_bf16")
    _resolve_mixed_precision(run, stated_dtype, pure_bf16)
    _resolve_weight_dtype(run, stated_dtype, pure_bf16)
    _resolve_master_weights(run)
    _resolve_trainable_dtype(run, stated_dtype, pure_bf16)
    accumulation_dtype = run.from_deepspeed(values.dtype, "data_types.grad_accum_dtype")
    run.decide_from_arguments("grad_dtype", accumulation_dtype)


def _resolve_mixed_precision(
    run: Resolution, stated_dtype: Sourced | None, pure_bf16: Sourced | None
) -> None:
    named = values.one_of(_MIXED_PRECISION_NAMES)
    switches = {"bf16": when_on("bfloat16"), "fp16": when_on("float16")}
    enabled: ArgumentLayer = {}
    for section in ("bf16", "fp16", "bfloat16"):
        if entry := run.from_deepspeed(values.switch, f"{section}.enabled"):
            enabled[section] = entry
    in_deepspeed = Arguments([enabled])

    # Where bf16 is the default, only `--bf16 false` turns it off, and `--fp16 false` does not.
    off_switches = ("bf16",) if run.default("mixed_precision").value else ("bf16", "fp16")
    turned_off = run.arguments.find(lambda _: None, *off_switches)

    follows_dtype = run.framework.precision_follows_dtype
    implied = None
    if stated_dtype and stated_dtype.value != "float32" and (run.deepspeed or follows_dtype):
        implied = stated_dtype
    elif pure_bf16 and run.deepspeed:
        implied = Sourced("bfloat16", pure_bf16.origin)
    elif follows_dtype and not turned_off:
        saved = stated_dtype.value if stated_dtype else run.model_dtype or "bfloat16"
        mixed = "bfloat16" if saved == "bfloat16" else "float16"
        implied = assumed(mixed, f"{run.framework.title} follows the dtype in the model's config")

    # Under a Trainer, Accelerate adds a "bf16" section, which overrides the old "bfloat16" one.
    old_section_applies = not run.sources.complete or run.no_trainer
    run.decide(
        "mixed_precision",
        run.arguments.choose(mixed_precision=named, **switches),
        run.launcher.find(lambda value: named(value) or UNDECIDED, "mixed_precision"),
        in_deepspeed.choose(**switches),
        in_deepspeed.choose(bfloat16=switches["bf16"]) if old_section_applies else None,
        implied,
        turned_off,
        run.assume_if_incomplete(None, "--bf16 or --fp16"),
    )


def _resolve_weight_dtype(
    run: Resolution, stated_dtype: Sourced | None, pure_bf16: Sourced | None
) -> None:
    mixed = run.decided["mixed_precision"] if run["mixed_precision"] else None
    if run.deepspeed:
        run.decide("dtype", mixed, run.derived_from("mixed_precision", "float32"))
        if stated_dtype and stated_dtype.value != run["dtype"]:
            run.notes.append(
                f"DeepSpeed casts the weights to {run['dtype']}, despite {stated_dtype.origin}."
            )
    elif run.framework.paddle:
        casts_weights = run.arguments.value(values.word, "fp16_opt_level") == "o2"
        run.decide("dtype", stated_dtype, mixed if casts_weights else None)
    else:
        run.decide("dtype", stated_dtype, pure_bf16 and Sourced("bfloat16", pure_bf16.origin))


def _resolve_master_weights(run: Resolution) -> None:
    is_16_bit = run["dtype"] not in (None, "float32")
    engine_keeps_master = run.framework.paddle or run.deepspeed is not None
    # With this key, DeepSpeed keeps its master copy in bf16, so there is no float32 one.
    key = "bf16.bf16_master_weights_and_grads"
    by_deepspeed = run.from_deepspeed(when_on(False, off=True), key)
    run.decide_from_arguments(
        "master_weights",
        by_deepspeed if run["dtype"] == "bfloat16" else None,
        run.as_default(is_16_bit and engine_keeps_master),
    )


def _resolve_trainable_dtype(
    run: Resolution, stated_dtype: Sourced | None, pure_bf16: Sourced | None
) -> None:
    mixed = run["mixed_precision"]
    is_upcast = (
        run["lora_rank"]
        or run.framework.upcasts
        or (run.fsdp is not None and mixed and not run.offload)
        # Loss scaling refuses fp16 gradients, so with --fp16 only float32 weights can train.
        or (mixed == "float16" and not stated_dtype)
    )
    keeps_dtype = (
        run.deepspeed
        or run.framework.paddle
        or (pure_bf16 and not run["lora_rank"])
        or run.arguments.on("use_badam")
    )
    framework_default = run.default("trainable_dtype")
    asked = run.stated("trainable_dtype")
    if not asked and framework_default.value:
        asked = framework_default
    run.decide(
        "trainable_dtype",
        None if run.deepspeed else asked,
        run.as_default("float32" if is_upcast and not keeps_dtype else None),
    )


def resolve_forward(run: Resolution) -> None:
    """Decide the checkpointing, the attention and how the loss is computed."""
    asked = run.stated("gradient_checkpointing")
    typed = asked if asked and asked.origin.kind == "flag" else None
    if run.framework.no_checkpointing and not (typed or (asked and asked.value)):
        asked = run.arguments.find(when_on(False, off=True), run.framework.no_checkpointing)
        typed = asked if asked and asked.origin.kind == "flag" else None
    by_fsdp = run.fsdp.on("activation_checkpointing") if run.fsdp is not None else None
    run.decide("gradient_checkpointing", typed, by_fsdp, asked)
    for name in ("attn_implementation", "logits_dtype", "chunked_loss"):
        run.decide_from_arguments(name)


def resolve_batch(run: Resolution) -> None:
    """Decide the batch size, the gradient accumulation and the sequence length."""
    count = values.integer(1)
    micro = run.from_deepspeed(count, "train_micro_batch_size_per_gpu")
    steps = run.from_deepspeed(count, "gradient_accumulation_steps")
    run.decide_from_arguments(
        "batch_size",
        micro,
        _share_of_total(run, run.stated("gradient_accumulation_steps") or steps),
        run.assume_if_incomplete(1, "--per_device_train_batch_size"),
    )
    run.decide_from_arguments("gradient_accumulation_steps", steps, _steps_to_total(run))
    _resolve_length(run)


def _share_of_total(run: Resolution, steps: Sourced | None) -> Sourced | None:
    """One GPU's batch, as DeepSpeed derives it from the total in its JSON."""
    total = run.from_deepspeed(values.integer(1), "train_batch_size")
    passes = max(run["gpus"] // run.ranks_per_batch, 1) * (steps.value if steps else 1)
    return total and Sourced(ceil_div(total.value, passes), total.origin)


def _steps_to_total(run: Resolution) -> Sourced | None:
    """The accumulation steps that reach a given total batch size, if one is given."""
    total = run.from_deepspeed(values.integer(1), "train_batch_size") if run.no_trainer else None
    total = total or run.stated("global_batch_size") or run.default("global_batch_size")
    per_micro_step = run["batch_size"] * max(run["gpus"] // run.ranks_per_batch, 1)
    return Sourced(max(total.value // per_micro_step, 1), total.origin) if total.value else None


def _resolve_length(run: Resolution) -> None:
    stated = run.stated("seq_len")
    typed = stated if stated and stated.origin.kind == "flag" else None
    prompt = run.stated("prompt_len") if run["objective"] == "grpo" else None
    names = ("max_source_length", "max_target_length")
    entries = [run.arguments.find(values.integer(1), name) for name in names]
    parts = [entry for entry in entries if entry]
    together = Sourced(sum(part.value for part in parts), parts[0].origin) if parts else None
    run.decide("seq_len", typed, prompt, stated, together)
