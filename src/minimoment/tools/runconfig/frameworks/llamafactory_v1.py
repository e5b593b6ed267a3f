"""LLaMA-Factory's second trainer, which `USE_V1=1` selects. It does not build on the Trainer."""

from typing import TYPE_CHECKING, Any

from minimoment.core.algorithms import NAMES
from minimoment.step.recipes import OPTIONS, parse_options
from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.arguments import Layer
from minimoment.tools.runconfig.frameworks._base import TrainingFramework, renamed
from minimoment.tools.runconfig.frameworks._writers import NEW_JSON, attention, no_key
from minimoment.tools.runconfig.origins import Sourced
from minimoment.tools.runconfig.settings import RunSettings

if TYPE_CHECKING:
    from minimoment.tools.runconfig.merge.resolution import Resolution

ARGUMENTS = """
# LLaMA-Factory 0.9.6
batching_strategy batching_workers bf16? cp_mode cp_size custom_chat_template cutoff_len
dist_config.config_file dist_config.cp_mode dist_config.cp_size dist_config.dcp_path
dist_config.ep_dispatcher dist_config.offload_params? dist_config.pin_memory?
dist_config.reshard_after_forward? dist_timeout dp_size dpo_label_smoothing
enable_activation_checkpointing? eval_dataset flash_attn full_determinism? global_batch_size
init_config kernel_config.chunk_size kernel_config.include_kernels ld_alpha learning_rate
logging_steps lr_scheduler_config max_grad_norm max_new_tokens max_steps micro_batch_size model
mp_shard_size num_train_epochs optim_config.adamw_betas optim_config.adamw_eps optim_config.momentum
optim_config.name optim_config.nesterov? optim_config.ns_steps optim_config.wd output_dir
peft_config.freeze_trainable_layers peft_config.lora_alpha peft_config.lora_dropout
peft_config.modules_to_save peft_config.r peft_config.target_modules peft_config.use_rslora?
pref_beta pref_ftx pref_loss quant_config.compute_dtype quant_config.double_quantization?
quant_config.quantization_bit quant_config.quantization_type resume_from_checkpoint sample_backend
save_ckpt_as_hf? save_epochs save_steps save_total_limit seed simpo_gamma template train_dataset
trust_remote_code? USE_V1
# Our plugin's
optim_config.betas optim_config.eps optim_config.weight_decay
# What _adapt makes of dist_config and optim_config
deepspeed fsdp optim_args
"""
UNMODELLED = """
dist_config.ep_size=1 dist_config.name=fsdp2,deepspeed model_class=llm mp_replicate_size=1
peft_config.adapter_name_or_path peft_config.freeze_extra_modules peft_config.name=lora,freeze
peft_config.use_dora? quant_config.name=auto,bnb
"""
SAVERS = """
kernel_config.name=auto,liger_kernel peft_config.cast_trainable_params_to_fp32?=true
peft_config.freeze_trainable_modules=all
"""


def _adapt(written: Layer) -> Layer:
    layer = renamed(written, **{"dist_config.config_file": "deepspeed"})
    for name, entry in written.items() if "model" in written else ():  # Else they are overrides.
        section, dot, _ = name.partition("_config.")
        plugin = written.get(f"{section}_config.name")
        if dot and entry.origin.key == name and not (plugin and plugin.value):
            raise entry.origin.error(f"needs {section}_config.name beside it.")
    if (optimizer := layer.get("optim_config.name")) and str(optimizer.value) in NAMES:
        options = {key: layer.pop(f"optim_config.{key}", None) for key in OPTIONS}
        pairs = [f"{key}={entry.value}".lower() for key, entry in options.items() if entry]
        layer["optim_args"] = Sourced(",".join(pairs), optimizer.origin)
    engine = layer.get("dist_config.name")
    if engine and str(engine.value).startswith("fsdp"):
        keeps, offloads = (layer.get(f"dist_config.{key}") for key in _FSDP_KEYS)
        words = ["shard_grad_op" if keeps and keeps.value is False else "full_shard"]
        words += ["offload"] if offloads and offloads.value else []
        layer["fsdp"] = Sourced(words, engine.origin)
    elif not engine:
        layer.pop("bf16", None)  # Only the engines read it.
    return layer


def _dtype(run: "Resolution") -> Sourced | str:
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
    if new.requested_optim not in NAMES:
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
    chosen = (new.zero_stage == 3, new.offload_param != "none")
    options = zip(_FSDP_KEYS, chosen, strict=True)
    return {"dist_config.name": "fsdp2"} | {f"dist_config.{key}": on for key, on in options}


_FSDP_KEYS = ("reshard_after_forward", "offload_params")

FRAMEWORK = TrainingFramework(
    name="llamafactory_v1",
    title="LLaMA-Factory v1",
    precedence=7,
    arguments=ARGUMENTS + " ".join(f"optim_config.{key}" for key in OPTIONS),
    unmodelled=UNMODELLED,
    savers=SAVERS,
    extends_trainer=False,
    adapt=_adapt,
    sure_signs={"USE_V1"},
    signs={"dist_config", "kernel_config", "model_class", "batching_strategy", "train_dataset"},
    commands=dict.fromkeys(("llamafactory-cli", "lmf"), ("sft", "dpo", "rm")),
    launches_itself=True,
    objective_by_command=True,
    one_rank="FORCE_TORCHRUN",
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
            run.arguments.find(values.some_of({"bnb": 4}), "quant_config.name") or 0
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
    writes={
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
