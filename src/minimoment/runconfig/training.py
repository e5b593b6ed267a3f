"""What trains, in which precision and on which batches."""

import math
import re
from typing import Any

from minimoment.runconfig import values
from minimoment.runconfig.arguments import Arguments, when_on
from minimoment.runconfig.origins import Entry, assumed, default
from minimoment.runconfig.resolution import Resolution

_ATTENTION = {
    **dict.fromkeys(("eager", "disabled", "off", "false"), "eager"),
    **dict.fromkeys(("sdpa", "auto"), "sdpa"),
    **dict.fromkeys(("flash", "fa2", "fa3", "true"), "flash"),
}
_FUSED_LOSSES = (
    *("use_liger_kernel", "enable_liger_kernel", "use_unsloth"),
    *("use_fused_head_and_loss_fn", "use_fused_linear_cross_entropy"),
)
_BITS = values.one_of({"0": 0, "4": 4, "8": 8, "16": 0, "32": 0})


def resolve_adapters(run: Resolution) -> None:
    arguments = run.arguments
    run.decide(
        "model",
        arguments.find(values.text, "model", "model_name_or_path", "model_id_or_path"),
        default(None, "not given"),
    )
    rank = arguments.find(values.whole(0), "lora_rank", "lora_r")
    method = arguments.choose(
        **dict.fromkeys(("finetuning_type", "tuner_type", "train_type", "sft_type"), values.word),
        **dict.fromkeys(("lora", "use_lora", "use_peft", "lora_enable"), when_on("lora", "full")),
    )
    if rank and (method is None or (rank.origin.kind == "flag" != method.origin.kind)):
        # In Paddle's files a rank means nothing without `lora`, but our flag does.
        dormant = run.framework == "paddlenlp" and rank.origin.kind != "flag"
        method = Entry("full" if dormant else "lora", rank.origin)
    method = method or run.default("full", llamafactory="lora", swift="lora")
    if "lora" not in method.value:
        rank = Entry(0, method.origin)
        if method.value != "full":
            run.notes.append(f"{method.origin} is {method.value}, which was read as full training.")
    # The defaults of Qwen's and LLaVA's scripts, and of TRL.
    usual = 64 if arguments.on("use_lora", "lora_enable") else 16 if "use_peft" in arguments else 8
    run.decide("lora_rank", rank, run.default(usual))
    run.decide(
        "lora_target",
        arguments.find(_targets, "lora_target", "lora_target_modules", "target_modules"),
        assumed((), "every linear layer but the output head")
        if run["lora_rank"] and run.framework == "trainer"
        else run.default(()),
    )
    run.decide(
        "lora_dropout",
        arguments.find(values.fraction, "lora_dropout"),
        run.default(0.0, swift=0.05),
    )
    run.decide(
        "quantization_bit",
        arguments.choose(
            **dict.fromkeys(("quantization_bit", "quant_bits", "bits"), _BITS),
            **dict.fromkeys(("load_in_4bit", "q_lora"), when_on(4)),
            load_in_8bit=when_on(8),
            weight_quantize_algo=lambda name: 4 if "4" in values.text(name) else 8,
        ),
        run.default(0),
    )
    nested = ("bnb_4bit_use_double_quant", "use_bnb_nested_quant", "weight_double_quant")
    run.decide(
        "double_quantization",
        arguments.find(values.switch, "double_quantization", *nested),
        run.default(False, llamafactory=True, swift=True),
    )
    run.decide(
        "modules_to_save",
        arguments.find(
            values.names, "modules_to_save", "lora_modules_to_save", "additional_target"
        ),
        _qwen_embeddings(run),
        run.default(()),
    )


def _qwen_embeddings(run: Resolution) -> Entry | None:
    """The first Qwen's finetune.py trains both embeddings unless the model's path says "chat"."""
    model, switch = (run["model"] or "").lower(), run.arguments.on("use_lora")
    base = re.search(r"qwen-\d", model) and "chat" not in model
    if not (switch and base and run.sources.program == "finetune.py") or run["quantization_bit"]:
        return None
    return Entry(("embed_tokens", "lm_head"), switch.origin)


def _targets(value: Any) -> tuple[str, ...]:
    named = values.names(value)
    return () if {name.lower() for name in named} & {"all", "all-linear"} else named


def resolve_precision(run: Resolution) -> None:
    arguments, paddle = run.arguments, run.framework == "paddlenlp"
    stated = arguments.find(values.dtype, "dtype", "torch_dtype")
    stated = stated if stated and stated.value else None
    pure = arguments.on("pure_bf16")
    _resolve_mixed(run, stated, pure)
    mixed = run["mixed_precision"]
    half = run.following("mixed_precision", mixed) if mixed else None
    saved = assumed(run.model_dtype, "the dtype in the model's config")
    if run.deepspeed:
        run.decide("dtype", half, run.following("mixed_precision", "float32"))
        if stated and stated.value != run["dtype"]:
            run.notes.append(
                f"DeepSpeed casts the weights to {run['dtype']}, despite {stated.origin}."
            )
    elif paddle:
        level = arguments.find(values.word, "fp16_opt_level")
        cast = half if level and level.value == "o2" else None
        run.decide("dtype", stated, cast, run.default("float32"))
    else:
        run.decide("dtype", stated, pure and Entry("bfloat16", pure.origin), saved)

    narrow = run["dtype"] not in (None, "float32")
    bf16_master = run.in_json(when_on(False, True), "bf16.bf16_master_weights_and_grads")
    run.decide(
        "master_weights",
        arguments.find(values.switch, "master_weights"),
        bf16_master if run["dtype"] == "bfloat16" else None,
        run.default(narrow and (paddle or run.deepspeed is not None)),
    )
    lifts = run["lora_rank"] or run.framework == "llamafactory" or (run.fsdp is not None and mixed)
    keeps = run.deepspeed or paddle or (pure and not run["lora_rank"]) or arguments.on("use_badam")
    # Loss scaling refuses fp16 gradients, so with --fp16 only float32 weights can train.
    lifts = lifts or (mixed == "float16" and not stated)
    run.decide(
        "trainable_dtype",
        arguments.find(values.dtype, "trainable_dtype", "lora_dtype")
        if not run.deepspeed
        else None,
        run.default("float32" if lifts and not keeps else None),
    )
    run.decide(
        "grad_dtype",
        arguments.choose(grad_dtype=values.dtype, amp_master_grad=when_on("float32")),
        run.in_json(values.dtype, "data_types.grad_accum_dtype"),
        run.default(None),
    )


def _resolve_mixed(run: Resolution, stated: Entry | None, pure: Entry | None) -> None:
    spelt = {"no": None, "none": None, "false": None, "bf16": "bfloat16", "fp16": "float16"}
    named = values.one_of(spelt | {"bfloat16": "bfloat16", "float16": "float16", "fp8": "bfloat16"})
    in_json = Arguments(
        [
            {
                name: entry
                for name in ("bf16", "fp16", "bfloat16")
                if (entry := run.in_json(values.switch, f"{name}.enabled"))
            }
        ]
    )
    on = {"bf16": when_on("bfloat16"), "fp16": when_on("float16")}
    off = run.arguments.find(lambda _: None, "bf16", "fp16")
    implied = None
    if stated and stated.value != "float32" and (run.deepspeed or run.framework == "swift"):
        implied = Entry(stated.value, stated.origin)
    elif pure and run.deepspeed:
        implied = Entry("bfloat16", pure.origin)
    elif run.framework == "swift" and not off:
        saved = stated.value if stated else run.model_dtype or "bfloat16"
        mixed = "bfloat16" if saved == "bfloat16" else "float16"
        implied = assumed(mixed, "ms-swift follows the dtype in the model's config")
    run.decide(
        "mixed_precision",
        run.arguments.choose(mixed_precision=named, **on),
        run.launcher.find(lambda value: named(value) or ..., "mixed_precision"),
        in_json.choose(**on),
        # Accelerate hides the old key behind a section of its own, once the arguments are known.
        in_json.choose(bfloat16=on["bf16"]) if not run.sources.complete or _raw(run) else None,
        implied,
        off,
        run.default_or_guess(run.default(None), None, "--bf16 or --fp16"),
    )


def _raw(run: Resolution) -> bool:
    return run.deepspeed is not None and run.deepspeed.raw


def resolve_forward(run: Resolution) -> None:
    arguments = run.arguments
    switches = ("activation_checkpointing", "gradient_checkpointing", "recompute")
    if run.framework == "llamafactory":
        # It checkpoints unless it is told not to, and the Trainer's `false` does not tell it.
        typed = arguments.find(values.switch, *switches)
        asked = typed if typed and (typed.value or typed.origin.kind == "flag") else None
        asked = asked or arguments.find(when_on(False, True), "disable_gradient_checkpointing")
    else:
        asked = arguments.find(values.switch, *switches)
    by_fsdp = run.fsdp.on("activation_checkpointing") if run.fsdp is not None else None
    run.decide(
        "gradient_checkpointing",
        asked if asked and asked.origin.kind == "flag" else by_fsdp,
        asked,
        run.default(False, llamafactory=True, swift=True),
    )
    run.decide(
        "attn_implementation",
        arguments.choose(
            **dict.fromkeys(("attn_implementation", "attn_impl", "flash_attn"), _attention),
            **dict.fromkeys(("use_flash_attention", "use_flash_attn"), when_on("flash", "eager")),
        ),
        run.default("sdpa", paddlenlp="eager"),
    )
    early = run.sources.program == "train_bash.py"
    run.decide(
        "logits_dtype",
        arguments.choose(logits_dtype=values.dtype, upcast_lmhead_output=when_on("float32", None)),
        assumed("float32", "train_bash.py is early LLaMA-Factory, which before 0.5 cast them")
        if early
        else run.default(None),
    )
    run.decide(
        "chunked_loss",
        arguments.choose(
            chunked_loss=values.switch,
            **dict.fromkeys(_FUSED_LOSSES, when_on(True)),
            loss_type=lambda name: True if name == "chunked_nll" else ...,
        ),
        run.default(False),
    )
    _resolve_batch(run)


def _attention(value: Any) -> str:
    if re.search("flash|flex", str(value).lower()):
        return "flash"
    try:
        return values.one_of(_ATTENTION)(value)
    except ValueError:
        raise ValueError("eager, sdpa or flash") from None


def _resolve_batch(run: Resolution) -> None:
    arguments, count = run.arguments, values.whole(1)
    run.decide(
        "batch_size",
        arguments.find(count, "batch_size", "per_device_train_batch_size"),
        run.in_json(count, "train_micro_batch_size_per_gpu"),
        run.default_or_guess(run.default(8, swift=1), 1, "--per_device_train_batch_size"),
    )
    total, at_once = run.in_json(count, "train_batch_size"), run["batch_size"] * run["gpus"]
    run.decide(
        "gradient_accumulation_steps",
        arguments.find(count, "gradient_accumulation_steps"),
        run.in_json(count, "gradient_accumulation_steps"),
        Entry(max(total.value // at_once, 1), total.origin) if total and _raw(run) else None,
        run.default(1, swift=math.ceil(16 / at_once)),
    )
    lengths = ("cutoff_len", "max_seq_length", "model_max_length", "max_length", "block_size")
    has_default = run.framework in ("llamafactory", "paddlenlp")
    run.decide(
        "seq_len",
        arguments.find(count, "seq_len", *lengths),
        run.default(2048) if has_default else assumed(2048, "no --seq_len was given"),
    )
