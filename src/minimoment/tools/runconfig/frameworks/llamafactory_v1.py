"""LLaMA-Factory's second trainer, which `USE_V1=1` selects. It does not extend the Trainer."""

from typing import Any

from minimoment.core.algorithms import OPTIM_NAMES
from minimoment.step.recipes import OPTIONS, parse_options
from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.arguments import ArgumentLayer
from minimoment.tools.runconfig.frameworks._base import RunSoFar, TrainingFramework, renamed
from minimoment.tools.runconfig.frameworks._writers import NEW_JSON, attention, no_key
from minimoment.tools.runconfig.origins import Sourced
from minimoment.tools.runconfig.settings import RunSettings
from minimoment.tools.runconfig.vocabulary import ArgumentInfo, load_vocabulary

#: The options that minimoment's plugin adds to `optim_config`.
_PLUGIN_OPTIONS = {f"optim_config.{key}": ArgumentInfo(switch=False) for key in OPTIONS}


def _adapt(written: ArgumentLayer) -> ArgumentLayer:
    """Turn `dist_config` and `optim_config` into the Trainer's equivalent arguments."""
    if "model" in written:  # Without a model, the entries only override those of another file.
        _check_sections_have_names(written)
    layer = renamed(written, **{"dist_config.config_file": "deepspeed"})
    optimizer = layer.get("optim_config.name")
    if optimizer and str(optimizer.value) in OPTIM_NAMES:
        options = {key: layer.pop(f"optim_config.{key}", None) for key in OPTIONS}
        pairs = [f"{key}={entry.value}".lower() for key, entry in options.items() if entry]
        layer["optim_args"] = Sourced(",".join(pairs), optimizer.origin)
    engine = layer.get("dist_config.name")
    if engine and str(engine.value).startswith("fsdp"):
        reshard = layer.get("dist_config.reshard_after_forward")
        offload = layer.get("dist_config.offload_params")
        words = ["shard_grad_op" if reshard and reshard.value is False else "full_shard"]
        if offload and offload.value:
            words.append("offload")
        layer["fsdp"] = Sourced(words, engine.origin)
    elif not engine:
        layer.pop("bf16", None)  # Only FSDP and DeepSpeed read this key.
    return layer


def _check_sections_have_names(written: ArgumentLayer) -> None:
    """A section such as `peft_config` configures a plugin, which its `name` must select."""
    for name, entry in written.items():
        section, in_section, _ = name.partition("_config.")
        plugin = written.get(f"{section}_config.name")
        if in_section and entry.origin.key == name and not (plugin and plugin.value):
            raise entry.origin.error(f"needs {section}_config.name beside it.")


def _dtype(run: RunSoFar) -> Sourced | str:
    full = not (run["lora_rank"] or run["trainable_layers"])
    return "float32" if full else run.saved_dtype


def _write_adapter(new: RunSettings) -> dict[str, Any]:
    if not new.lora_rank:
        return {"peft_config": None}
    return {"peft_config.name": "lora", "peft_config.r": new.lora_rank}


def _write_quantization(new: RunSettings) -> dict[str, Any]:
    if not new.quantization_bit:
        return {"quant_config": None}
    return {"quant_config.name": "bnb", "quant_config.quantization_bit": new.quantization_bit}


def _write_optimizer(new: RunSettings) -> dict[str, Any]:
    if new.requested_optim not in OPTIM_NAMES:
        return {}
    chosen = {
        "name": new.requested_optim,
        **dict.fromkeys(OPTIONS),
        **parse_options(new.optim_args),
    }
    return {f"optim_config.{key}": value for key, value in chosen.items()}


def _write_fsdp(new: RunSettings) -> dict[str, Any]:
    if new.fsdp_version != 2:
        return {}
    return {
        "dist_config.name": "fsdp2",
        "dist_config.reshard_after_forward": new.zero_stage == 3,
        "dist_config.offload_params": new.offload_param != "none",
    }


FRAMEWORK = TrainingFramework(
    name="llamafactory_v1",
    title="LLaMA-Factory v1",
    precedence=7,
    vocabulary=load_vocabulary("llamafactory_v1") | _PLUGIN_OPTIONS,
    extends_trainer=False,
    adapt=_adapt,
    unique_keys={"USE_V1"},
    typical_keys={
        "dist_config",
        "kernel_config",
        "model_class",
        "batching_strategy",
        "train_dataset",
    },
    commands=dict.fromkeys(("llamafactory-cli", "lmf"), ("sft", "dpo", "rm")),
    launches_itself=True,
    objective_by_command=True,
    single_rank_variable="FORCE_TORCHRUN",
    upcasts=True,
    keys={
        "peft_config.name": "tuner",
        "peft_config.r": "lora_rank",
        "peft_config.target_modules": "lora_target",
        "peft_config.lora_dropout": "lora_dropout",
        "peft_config.modules_to_save": "modules_to_save",
        "peft_config.freeze_trainable_layers": "trainable_layers",
        "quant_config.quantization_bit": "quantization_bit",
        "quant_config.double_quantization": "double_quantization",
        "kernel_config.name": ("chunked_loss", lambda name: "liger_kernel" in str(name)),
        "optim_config.name": ("requested_optim", values.word),
        "optim_args": "optim_args",
        "enable_activation_checkpointing": ("gradient_checkpointing", values.switch),
        **dict.fromkeys(("cp_size", "dist_config.cp_size"), "context_parallel"),
        "mp_shard_size": "shard_group",
        "global_batch_size": "global_batch_size",
    },
    defaults={
        "lora_target": (),
        "lora_dropout": 0.05,
        "quantization_bit": lambda run: (
            run.arguments.find(values.one_of_or_skip({"bnb": 4}), "quant_config.name") or 0
        ),
        "double_quantization": True,
        "mixed_precision": lambda run: (
            "bfloat16" if run["engine"] in ("fsdp", "deepspeed") else None
        ),
        "dtype": _dtype,
        "gradient_checkpointing": True,
        "expandable_segments": lambda run: run["gpus"] > 1,
        "requested_optim": "adamw_torch",
        "learning_rate": 1e-4,
        "weight_decay": 0.01,
        "batch_size": 1,
        "seq_len": 2048,
    },
    writers={
        "model": "model",
        "lora_rank": _write_adapter,
        "lora_target": lambda new: {"peft_config.target_modules": new.lora_target or "all"},
        "quantization_bit": _write_quantization,
        "gradient_checkpointing": "enable_activation_checkpointing",
        "attn_implementation": attention("flash_attn"),
        "chunked_loss": lambda new: {
            "kernel_config.name": "liger_kernel" if new.chunked_loss else "auto"
        },
        "mixed_precision": lambda new: {"bf16": new.mixed_precision == "bfloat16"},
        **dict.fromkeys(("requested_optim", "optim_args"), _write_optimizer),
        "tensor_parallel": no_key,
        "fsdp": _write_fsdp,
        "deepspeed": lambda _: {
            "dist_config.name": "deepspeed",
            "dist_config.config_file": NEW_JSON,
        },
        "context_parallel": "cp_size",
        "batch_size": "micro_batch_size",
        "gradient_accumulation_steps": lambda new: {
            "global_batch_size": new.batch_size * new.gradient_accumulation_steps * new.replicas
        },
        "seq_len": "cutoff_len",
    },
)
