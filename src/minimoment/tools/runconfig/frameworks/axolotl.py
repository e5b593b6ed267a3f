"""The keys and defaults of axolotl."""

from typing import Any

from minimoment.tools.cards import find_card
from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.arguments import ArgumentLayer
from minimoment.tools.runconfig.frameworks._base import (
    RunSoFar,
    TrainingFramework,
    objective,
    renamed,
)
from minimoment.tools.runconfig.frameworks._writers import IfAbsent, attention, switches
from minimoment.tools.runconfig.origins import Sourced, short_repr, within
from minimoment.tools.runconfig.settings import PEFT_TARGETS, RunSettings
from minimoment.tools.runconfig.values import when_on
from minimoment.tools.runconfig.vocabulary import load_vocabulary

_LIGER = "axolotl.integrations.liger.LigerPlugin"


def _adapt(written: ArgumentLayer) -> ArgumentLayer:
    """Rewrite a file's entries as axolotl's own validation does before it trains."""
    # axolotl's batch_size is the total for a step, and the accumulation's default overrides it.
    layer = renamed(
        written, optimizer="optim", reward_model="trains_reward", batch_size="step_batch_size"
    )

    def value(name: str) -> Any:
        return layer[name].value if name in layer else None

    def change(name: str, new: Any, origin_of: str = "") -> None:
        layer[name] = Sourced(new, layer[origin_of or name].origin)

    if "plugins" in layer:
        plugins = layer.pop("plugins")
        for path in plugins.value if isinstance(plugins.value, list) else ():
            name = str(path).rpartition(".")[2]
            layer[name] = Sourced(True, within(plugins.origin, name))
    options = value("optim_args")
    if isinstance(options, dict):
        change("optim_args", ",".join(f"{key}={option}" for key, option in options.items()))
    if value("bf16") == "auto":
        del layer["bf16"]
    elif "bf16" in layer and value("bf16") is None:
        change("bf16", False)
    elif isinstance(given := value("bf16"), str) and not values.is_switch_word(given):
        raise layer["bf16"].origin.error(f"must be auto, true or false, not {short_repr(given)}.")
    if value("torch_compile") == "auto":
        change("torch_compile", True)
    if str(value("gradient_checkpointing")).startswith("offload"):
        change("activation_offloading", True, origin_of="gradient_checkpointing")
        change("gradient_checkpointing", True)
    if value("fsdp_config") and not value("fsdp"):
        change("fsdp", True, origin_of="fsdp_config")
    if value("lora_target_linear"):  # The named modules are then added to every linear layer.
        named = value("lora_target_modules")
        if "embed" in str(named) or "lm_head" in str(named):
            change("lora_target_embeddings", named, origin_of="lora_target_modules")
        layer.pop("lora_target_modules", None)
    if not value("fsdp"):
        layer.pop("fsdp_version", None)
    for key, adapter in (("load_in_4bit", "qlora"), ("load_in_8bit", "lora")):
        if value(key) and value("adapter") not in (adapter, None):
            del layer[key]  # With another kind of adapter, axolotl does not quantise the base.
    return layer


def _mixed_precision(run: RunSoFar) -> str:
    """axolotl's default is `bf16: auto`, which falls back to fp16 on a GPU without bf16."""
    return "float16" if run["gpu"] and not find_card(run["gpu"]).bf16 else "bfloat16"


def _dtype(run: RunSoFar) -> str:
    return run["mixed_precision"] or ("float16" if run["quantization_bit"] == 8 else "float32")


def _trainable_dtype(run: RunSoFar) -> str | None:
    """axolotl does not cast fp16 weights to float32, as loss scaling needs. PEFT and FSDP do."""
    is_upcast = run["lora_rank"] or run.uses_fsdp
    return "float16" if run["dtype"] == "float16" and not is_upcast else None


def _chunked_loss(run: RunSoFar) -> Sourced | bool:
    """A plugin's keys do nothing without the plugin."""
    on = run.arguments.on
    liger = on("LigerPlugin") and on("liger_fused_linear_cross_entropy")
    cut = run.arguments.value(values.switch, "cut_cross_entropy", otherwise=True)
    return liger or (cut and on("CutCrossEntropyPlugin")) or False


def _write_adapter(new: RunSettings) -> dict[str, Any]:
    adapter = "qlora" if new.quantization_bit == 4 else "lora"
    bits = switches("quantization_bit", load_in_4bit=4, load_in_8bit=8)(new)
    if not new.lora_rank:
        return {"adapter": None, **bits}
    return {
        "adapter": adapter,
        "lora_r": new.lora_rank,
        "lora_alpha": IfAbsent(2 * new.lora_rank),
        **bits,
    }


FRAMEWORK = TrainingFramework(
    name="axolotl",
    title="axolotl",
    precedence=6,
    vocabulary=load_vocabulary("axolotl"),
    extends_trainer=False,
    adapt=_adapt,
    typical_keys={
        "base_model",
        "sequence_len",
        "sample_packing",
        "lora_target_linear",
        "num_epochs",
    },
    reads_json=False,
    commands={"axolotl": ("train",)},
    entry_points=r"axolotl[./]cli[./]train",
    launches_itself=True,
    forwards_launcher_options=True,
    keys={
        "base_model": "model",
        "adapter": "tuner",
        "lora_target_linear": ("lora_target", when_on(())),
        "freeze_mm_modules": "freeze_vision_tower",
        "bfloat16": ("dtype", when_on("bfloat16")),
        "float16": ("dtype", when_on("float16")),
        **dict.fromkeys(
            ("flash_attention", "flex_attention", "xformers_attention"),
            ("attn_implementation", when_on("flash")),
        ),
        "eager_attention": ("attn_implementation", when_on("eager")),
        "chunked_cross_entropy": ("chunked_loss", when_on(True)),
        "rl": ("objective", objective),
        "trains_reward": ("objective", when_on("reward")),
        "trl.beta": "kl_weight",
        "trl.num_generations": "num_generations",
        "trl.max_completion_length": "completion_len",
        "trl.use_vllm": "use_vllm",
        "trl.vllm_mode": "vllm_mode",
        "trl.vllm_enable_sleep_mode": "vllm_sleeps",
        "vllm.gpu_memory_utilization": "vllm_utilization",
        "tensor_parallel_size": "tensor_parallel",
        **dict.fromkeys(("context_parallel_size", "sequence_parallel_degree"), "context_parallel"),
        "dp_shard_size": "shard_group",
        "micro_batch_size": "batch_size",
        "sequence_len": "seq_len",
    },
    defaults={
        "lora_target": (PEFT_TARGETS,),
        "double_quantization": True,
        "freeze_projector": lambda run: run.decided["freeze_vision_tower"],
        "mixed_precision": _mixed_precision,
        "dtype": _dtype,
        "trainable_dtype": _trainable_dtype,
        "chunked_loss": _chunked_loss,
        "fsdp_version": 1,
        "expandable_segments": True,
        "vllm_utilization": lambda run: 0.9 if "trl.vllm_mode" in run.arguments else 0.3,
        "batch_size": 1,
        "seq_len": 512,
    },
    writers={
        "model": "base_model",
        **dict.fromkeys(("lora_rank", "quantization_bit"), _write_adapter),
        "lora_target": lambda new: {
            "lora_target_linear": not new.lora_target,
            "lora_target_modules": new.lora_target or None,
        },
        "modules_to_save": "lora_modules_to_save",
        "freeze_vision_tower": "freeze_mm_modules",
        "dtype": switches("dtype", bfloat16="bfloat16", float16="float16"),
        "attn_implementation": attention("attn_implementation"),
        "chunked_loss": lambda new: {
            **({"plugins": [_LIGER]} if new.chunked_loss else {"cut_cross_entropy": False}),
            "liger_fused_linear_cross_entropy": new.chunked_loss,
        },
        "requested_optim": lambda new: {
            "optimizer": "ao_adamw_fp8" if "torchao" in new.requested_optim else new.requested_optim
        },
        "fsdp": lambda new: {
            "fsdp_version": new.fsdp_version,
            "fsdp_config.auto_wrap_policy": IfAbsent("TRANSFORMER_BASED_WRAP"),
            "fsdp_config.reshard_after_forward": new.zero_stage == 3,
            "fsdp_config.offload_params": new.offload_param != "none",
        },
        "tensor_parallel": "tensor_parallel_size",
        "context_parallel": "context_parallel_size",
        "num_generations": "trl.num_generations",
        "completion_len": "trl.max_completion_length",
        "vllm_share": "vllm.gpu_memory_utilization",
        "vllm_sleeps": "trl.vllm_enable_sleep_mode",
        "batch_size": "micro_batch_size",
        "seq_len": "sequence_len",
    },
)
