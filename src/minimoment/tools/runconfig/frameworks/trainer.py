"""The Trainer of transformers, and the arguments that widely copied training scripts add to it.

Its defaults and writers apply to every framework that does not override them.
"""

import re

from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.arguments import ArgumentLayer
from minimoment.tools.runconfig.frameworks._base import RunSoFar, TrainingFramework, renamed
from minimoment.tools.runconfig.frameworks._writers import switches
from minimoment.tools.runconfig.origins import Sourced, assumed, default
from minimoment.tools.runconfig.values import when_on
from minimoment.tools.runconfig.vocabulary import load_vocabulary

#: The arguments of `TrainingArguments` itself, without those that scripts add.
TRAINING_ARGUMENTS = load_vocabulary("trainer")
_SAME_NAME_AS_KEY = (
    *("gradient_checkpointing", "gradient_accumulation_steps", "optim_args", "learning_rate"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay", "max_grad_norm"),
)
_MODEL_NAME = re.compile(
    r"((base|pretrained|training)_)?model(_(name|path|name_or_path|id|dir))?|from_pretrained"
)
_LORA = when_on("lora", "full")
_ONLY_LORA = values.one_of_or_skip({"lora": "lora"})
_FROZEN_IF_OFF = when_on(False, off=True)


def _adapt(written: ArgumentLayer) -> ArgumentLayer:
    """Read two names that mean different things in different scripts."""
    models = [name for name in written if _MODEL_NAME.fullmatch(name)]
    if len(models) == 1:
        written = renamed(written, **{models[0]: "model_name_or_path"})
    # Beside a batch size for one GPU, `batch_size` is the total for a step.
    if "micro_batch_size" in written:
        return renamed(written, batch_size="global_batch_size")
    if "per_device_train_batch_size" in written:
        return {name: entry for name, entry in written.items() if name != "batch_size"}
    return written


def _lora_rank(run: RunSoFar) -> int:
    """64 is the default of Qwen's and LLaVA's scripts, 16 is TRL's, and 8 is PEFT's."""
    if run.arguments.on("use_lora", "lora_enable"):
        return 64
    return 16 if run.arguments.on("use_peft") else 8


def _dtype(run: RunSoFar) -> Sourced:
    if "use_peft" in run.arguments and not run.arguments.find(values.dtype, "dtype", "torch_dtype"):
        return assumed("float32", "a script that has use_peft may be TRL's, which loads float32")
    return run.saved_dtype


def _logits_dtype(run: RunSoFar) -> Sourced | None:
    """Only a recent TRL tiles the logits. A user's script may have any, or its own loss."""
    if run.own_script and run["objective"] != "sft":
        return assumed("float32", f"{run.program} may hold the logits whole, as an old TRL does")
    return None


def _kl_weight(run: RunSoFar) -> Sourced | float:
    if run.own_script:
        return assumed(0.04, f"{run.program} may have a KL term, as an old TRL has")
    return 0.0


def _lora_target(run: RunSoFar) -> Sourced | tuple[()]:
    return assumed((), "every linear layer but the output head") if run["lora_rank"] else ()


def _modules_to_save(run: RunSoFar) -> Sourced | tuple[()]:
    """The first Qwen's finetune.py trains both embeddings unless the model's path says "chat"."""
    model = (run["model"] or "").lower()
    use_lora = run.arguments.on("use_lora")
    is_base_qwen = re.search(r"qwen-\d", model) and "chat" not in model
    if use_lora and is_base_qwen and run.program == "finetune.py" and not run["quantization_bit"]:
        return Sourced(("embed_tokens", "lm_head"), use_lora.origin)
    return ()


def _has_expandable_segments(options: object) -> bool:
    return bool(re.search(r"expandable_segments\s*:\s*True", str(options)))


FRAMEWORK = TrainingFramework(
    name="trainer",
    title="the Trainer",
    precedence=3,
    vocabulary=TRAINING_ARGUMENTS | load_vocabulary("scripts"),
    adapt=_adapt,
    objective_by_command=True,
    keys={
        "model_name_or_path": "model",
        **dict.fromkeys(("lora", "use_lora", "lora_enable"), ("tuner", _LORA)),
        **dict.fromkeys(("adapter_name", "peft_type"), ("tuner", _ONLY_LORA)),
        "lora_r": "lora_rank",
        "lora_target_modules": "lora_target",
        "lora_modules_to_save": "modules_to_save",
        "bits": "quantization_bit",
        **dict.fromkeys(("load_in_4bit", "q_lora"), ("quantization_bit", when_on(4))),
        "load_in_8bit": ("quantization_bit", when_on(8)),
        "use_bnb_nested_quant": "double_quantization",
        "torch_dtype": "dtype",
        **dict.fromkeys(("tune_mm_vision", "tune_vision"), ("freeze_vision_tower", _FROZEN_IF_OFF)),
        "tune_mm_mlp": ("freeze_projector", _FROZEN_IF_OFF),
        **dict.fromkeys(("tune_mm_llm", "tune_llm"), ("freeze_language_model", _FROZEN_IF_OFF)),
        "fix_vit": "freeze_vision_tower",
        **dict.fromkeys(("freeze_merger", "freeze_mm_mlp_adapter"), "freeze_projector"),
        "activation_checkpointing": ("gradient_checkpointing", values.switch),
        "gradient_checkpointing": ("gradient_checkpointing", values.switch),
        "use_gradient_checkpointing": ("gradient_checkpointing", values.switch),
        **dict.fromkeys(("grad_accum_steps", "grad_accum"), "gradient_accumulation_steps"),
        "use_flash_attention_2": ("attn_implementation", when_on("flash")),
        "use_flash_attention": ("attn_implementation", when_on("flash", "eager")),
        "use_flash_attn": ("attn_implementation", when_on("flash", "eager")),
        "use_liger_kernel": ("chunked_loss", when_on(True)),
        "optim": ("requested_optim", values.word),
        **dict.fromkeys(("tp_size", "parallelism_config.tp_size"), "tensor_parallel"),
        "parallelism_config.cp_size": ("context_parallel", values.degree_above_one),
        "parallelism_config.sp_size": ("context_parallel", values.degree_above_one),
        "parallelism_config.dp_shard_size": "shard_group",
        "PYTORCH_ALLOC_CONF": ("expandable_segments", _has_expandable_segments),
        "PYTORCH_CUDA_ALLOC_CONF": ("expandable_segments", _has_expandable_segments),
        **dict.fromkeys(("per_device_train_batch_size", "per_gpu_train_batch_size"), "batch_size"),
        **dict.fromkeys(("max_seq_length", "model_max_length", "max_length"), "seq_len"),
        **dict.fromkeys(("block_size", "max_seq_len", "max_len"), "seq_len"),
    },
    defaults={
        **dict.fromkeys(("model", "gpu_memory", "host_memory", "gpu"), default(None, "not given")),
        **dict.fromkeys(("mixed_precision", "grad_dtype"), None),
        **dict.fromkeys(("double_quantization", "gradient_checkpointing"), False),
        **dict.fromkeys(("chunked_loss", "step_in_backward"), False),
        **dict.fromkeys(("tensor_parallel", "pipeline_parallel", "gradient_accumulation_steps"), 1),
        **dict.fromkeys(("freeze_vision_tower", "freeze_projector"), False),
        **dict.fromkeys(("freeze_language_model", "device_map", "expandable_segments"), False),
        "context_parallel": 1,
        "megatron": False,
        "global_batch_size": None,
        "fsdp_version": 2,
        "trainable_dtype": None,
        "trainable_layers": 2,  # Only the "freeze" tuner uses this default.
        "objective": "sft",
        "num_generations": 8,
        "completion_len": 512,
        "kl_weight": _kl_weight,
        "vllm_mode": "colocate",
        "vllm_utilization": 0.3,
        "vllm_sleeps": False,
        "tuner": "full",
        "lora_rank": _lora_rank,
        "lora_target": _lora_target,
        "lora_dropout": 0.0,
        "modules_to_save": _modules_to_save,
        "quantization_bit": 0,
        "dtype": _dtype,
        "logits_dtype": _logits_dtype,
        "attn_implementation": "sdpa",
        "requested_optim": "adamw_torch_fused",
        "optim_args": "",
        "learning_rate": 5e-5,
        "adam_beta1": 0.9,
        "adam_beta2": 0.999,
        "adam_epsilon": 1e-8,
        "weight_decay": 0.0,
        "max_grad_norm": 1.0,
        "batch_size": 8,
        "seq_len": assumed(2048, "no --seq_len was given"),
    },
    writers={
        "model": "model_name_or_path",
        "mixed_precision": switches("mixed_precision", bf16="bfloat16", fp16="float16"),
        "chunked_loss": "use_liger_kernel",
        "requested_optim": "optim",
        "batch_size": "per_device_train_batch_size",
        **{name: name for name in _SAME_NAME_AS_KEY},
    },
)
