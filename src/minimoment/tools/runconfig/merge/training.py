"""What trains, in which precision and on which batches."""

from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.arguments import Arguments
from minimoment.tools.runconfig.frameworks import TRAINER
from minimoment.tools.runconfig.merge.resolution import Resolution
from minimoment.tools.runconfig.origins import Sourced, assumed, brief
from minimoment.tools.runconfig.values import when_on


def resolve_adapters(run: Resolution) -> None:
    run.settle("model")
    rank, tuner = run.stated("lora_rank"), run.stated("tuner")
    # In a framework's files a rank means nothing without its switch, but our flag does.
    typed = rank and rank.origin.kind == "flag" and not (tuner and tuner.origin.kind == "flag")
    if rank and (typed or (tuner is None and run.framework is TRAINER)):
        tuner = Sourced("lora", rank.origin)
    tuner = tuner or run.default("tuner")
    run.decide("lora_rank", rank if "lora" in tuner.value else Sourced(0, tuner.origin))
    for name in ("lora_target", "lora_dropout", "quantization_bit", "double_quantization"):
        run.settle(name)
    _keep_commas(run)
    run.settle("modules_to_save")
    for name in ("freeze_vision_tower", "freeze_projector", "freeze_language_model"):
        run.settle(name)
    layers = run.stated("trainable_layers")
    if tuner.value == "freeze" or (layers and layers.origin.key == "--trainable_layers"):
        run.decide("trainable_layers", layers)
    else:
        run.decide("trainable_layers", Sourced(0, tuner.origin))


def _keep_commas(run: Resolution) -> None:
    """A script's `--lora_target_modules q_proj, v_proj` gives argparse the name "q_proj,"."""
    origin = run.decided["lora_target"].origin
    given = run.arguments.get(origin.key.lstrip("-")) if origin.kind == "file" else None
    names = tuple(map(str, given.value)) if given and isinstance(given.value, list) else ()
    if slips := [name for name in names if name.endswith(",")]:
        run.decide("lora_target", Sourced(names, origin))
        run.notes.append(f"{origin} has {brief(slips[0])}, which names no module. Drop the commas.")


def resolve_precision(run: Resolution) -> None:
    arguments, paddle = run.arguments, run.framework.paddle
    stated = run.stated("dtype")
    stated = stated if stated and stated.value else None
    pure = arguments.on("pure_bf16")
    _resolve_mixed(run, stated, pure)
    mixed = run["mixed_precision"]
    half = run.following("mixed_precision", mixed) if mixed else None
    if run.deepspeed:
        run.decide("dtype", half, run.following("mixed_precision", "float32"))
        if stated and stated.value != run["dtype"]:
            run.notes.append(
                f"DeepSpeed casts the weights to {run['dtype']}, despite {stated.origin}."
            )
    elif paddle:
        level = arguments.find(values.word, "fp16_opt_level")
        cast = half if level and level.value == "o2" else None
        run.decide("dtype", stated, cast)
    else:
        run.decide("dtype", stated, pure and Sourced("bfloat16", pure.origin))

    narrow = run["dtype"] not in (None, "float32")
    bf16_master = run.in_json(when_on(False, True), "bf16.bf16_master_weights_and_grads")
    run.settle(
        "master_weights",
        bf16_master if run["dtype"] == "bfloat16" else None,
        run.as_default(narrow and (paddle or run.deepspeed is not None)),
    )
    lifts = run["lora_rank"] or run.framework.upcasts or (run.fsdp is not None and mixed)
    keeps = run.deepspeed or paddle or (pure and not run["lora_rank"]) or arguments.on("use_badam")
    # Loss scaling refuses fp16 gradients, so with --fp16 only float32 weights can train.
    lifts = lifts or (mixed == "float16" and not stated)
    usual = run.as_default("float32" if lifts and not keeps else None)
    own = run.default("trainable_dtype")
    asked = run.stated("trainable_dtype") or (own if own.value else None)
    run.decide("trainable_dtype", None if run.deepspeed else asked, usual)
    run.settle("grad_dtype", run.in_json(values.dtype, "data_types.grad_accum_dtype"))


def _resolve_mixed(run: Resolution, stated: Sourced | None, pure: Sourced | None) -> None:
    spelt = {"no": None, "none": None, "false": None, "bf16": "bfloat16", "fp16": "float16"}
    named = values.one_of(spelt | {"bfloat16": "bfloat16", "float16": "float16", "fp8": "bfloat16"})
    sections = ("bf16", "fp16", "bfloat16")
    enabled = {name: run.in_json(values.switch, f"{name}.enabled") for name in sections}
    in_json = Arguments([{name: entry for name, entry in enabled.items() if entry}])
    on = {"bf16": when_on("bfloat16"), "fp16": when_on("float16")}
    usual = run.default("mixed_precision")
    # Where bf16 is the default, only its own switch turns it off.
    off = run.arguments.find(lambda _: None, "bf16", *(() if usual.value else ("fp16",)))
    implied, follows = None, run.framework.precision_follows_dtype
    if stated and stated.value != "float32" and (run.deepspeed or follows):
        implied = Sourced(stated.value, stated.origin)
    elif pure and run.deepspeed:
        implied = Sourced("bfloat16", pure.origin)
    elif follows and not off:
        saved = stated.value if stated else run.model_dtype or "bfloat16"
        mixed = "bfloat16" if saved == "bfloat16" else "float16"
        implied = assumed(mixed, f"{run.framework.title} follows the dtype in the model's config")
    # Accelerate hides the old key behind a section of its own, once the arguments are known.
    old_key_counts = not run.sources.complete or run.raw_deepspeed
    run.decide(
        "mixed_precision",
        run.arguments.choose(mixed_precision=named, **on),
        run.launcher.find(lambda value: named(value) or ..., "mixed_precision"),
        in_json.choose(**on),
        in_json.choose(bfloat16=on["bf16"]) if old_key_counts else None,
        implied,
        off,
        run.guess(None, "--bf16 or --fp16"),
    )


def resolve_forward(run: Resolution) -> None:
    asked = run.stated("gradient_checkpointing")
    typed = asked if asked and asked.origin.kind == "flag" else None
    if run.framework.no_checkpointing and not (typed or (asked and asked.value)):
        asked = run.arguments.find(when_on(False, True), run.framework.no_checkpointing)
        typed = asked if asked and asked.origin.kind == "flag" else None
    by_fsdp = run.fsdp.on("activation_checkpointing") if run.fsdp is not None else None
    run.decide("gradient_checkpointing", typed, by_fsdp, asked)
    for name in ("attn_implementation", "logits_dtype", "chunked_loss"):
        run.settle(name)

    count = values.whole(1)
    micro = run.in_json(count, "train_micro_batch_size_per_gpu")
    run.settle("batch_size", micro, run.guess(1, "--per_device_train_batch_size"))
    steps = run.in_json(count, "gradient_accumulation_steps")
    run.settle("gradient_accumulation_steps", steps, _steps_to_total(run))
    _resolve_length(run)


def _steps_to_total(run: Resolution) -> Sourced | None:
    """The accumulation that makes up a given batch on all GPUs together."""
    total = run.in_json(values.whole(1), "train_batch_size") if run.raw_deepspeed else None
    total = total or run.stated("global_batch_size") or run.default("global_batch_size")
    at_once = run["batch_size"] * max(run["gpus"] // run.ranks_per_batch, 1)
    return Sourced(max(total.value // at_once, 1), total.origin) if total.value else None


def _resolve_length(run: Resolution) -> None:
    stated = run.stated("seq_len")
    typed = stated if stated and stated.origin.kind == "flag" else None
    prompt = run.stated("prompt_len") if run["objective"] == "grpo" else None
    names = ("max_source_length", "max_target_length")
    parts = [part for name in names if (part := run.arguments.find(values.whole(1), name))]
    together = Sourced(sum(part.value for part in parts), parts[0].origin) if parts else None
    run.decide("seq_len", typed, prompt, stated, together)
