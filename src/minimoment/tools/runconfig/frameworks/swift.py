"""The keys and defaults of ms-swift."""

import math
from typing import Any

from minimoment.core.algorithms import OPTIM_NAMES
from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.arguments import ArgumentLayer
from minimoment.tools.runconfig.frameworks._base import (
    RunSoFar,
    TrainingFramework,
    objective,
    renamed,
)
from minimoment.tools.runconfig.frameworks._writers import attention, tuner
from minimoment.tools.runconfig.origins import assumed
from minimoment.tools.runconfig.settings import RunSettings
from minimoment.tools.runconfig.vocabulary import Vocabulary, load_vocabulary

_OPTIMIZERS = {"muon": "muon", "muonclip": "muon", "galore": "galore_adamw"}


def _vocabulary() -> Vocabulary:
    """With minimoment's plugin, `--optimizer` also takes the names of our optimizers."""
    vocabulary = load_vocabulary("swift")
    optimizer = vocabulary["optimizer"]
    modelled = (*optimizer.harmless_values, *OPTIM_NAMES)
    return vocabulary | {"optimizer": optimizer._replace(harmless_values=modelled)}


def _adapt(written: ArgumentLayer) -> ArgumentLayer:
    # ms-swift's `offload_optimizer` applies only while GRPO generates, unlike DeepSpeed's.
    layer = renamed(written, offload_optimizer="offload_optimizer_to_generate")
    if "packing" not in layer or str(layer["packing"].value).lower() == "false":
        layer.pop("packing_length", None)
    return layer


def _accumulation(run: RunSoFar) -> int:
    """By default, ms-swift accumulates up to a total batch of 16, except under GRPO."""
    processes = 1 if run["device_map"] else run["gpus"]
    return 1 if run["objective"] == "grpo" else math.ceil(16 / run["batch_size"] / processes)


def _matches_fsdp2_preset(new: RunSettings) -> bool:
    return (new.fsdp_version, new.zero_stage, new.offload_param) == (2, 3, "none")


def _write_quantization(new: RunSettings) -> dict[str, Any]:
    bits = new.quantization_bit or None
    return {"quant_method": bits and "bnb", "quant_bits": bits}


FRAMEWORK = TrainingFramework(
    name="swift",
    title="ms-swift",
    precedence=2,
    vocabulary=_vocabulary(),
    adapt=_adapt,
    unique_keys={"train_type", "tuner_type", "sft_type", "rlhf_type"},
    typical_keys={
        "attn_impl",
        "model_id_or_path",
        "split_dataset_ratio",
        "quant_bits",
        "model_author",
    },
    commands={"swift": ("sft", "pt", "rlhf")},
    entry_points=r"swift[./]cli[./](sft|pt|rlhf)|llm_sft\.py$",
    single_rank_variable="NPROC_PER_NODE",
    rejects_unknown_keys=True,
    precision_follows_dtype=True,
    sixteen_bit_weights="--torch_dtype {dtype}",
    keys={
        "model_id_or_path": "model",
        "rlhf_type": ("objective", objective),
        **dict.fromkeys(("response_length", "max_new_tokens"), "completion_len"),
        "sleep_level": ("vllm_sleeps", lambda level: values.integer(0)(level) > 0),
        **dict.fromkeys(("tuner_type", "train_type", "sft_type"), "tuner"),
        "target_regex": ("lora_target", lambda pattern: (values.text(pattern),)),
        **dict.fromkeys(("lora_target_modules", "target_modules"), "lora_target"),
        "freeze_vit": "freeze_vision_tower",
        "freeze_aligner": "freeze_projector",
        "freeze_llm": "freeze_language_model",
        "quant_bits": "quantization_bit",
        "bnb_4bit_use_double_quant": "double_quantization",
        "lora_dtype": "trainable_dtype",
        "attn_impl": "attn_implementation",
        "optimizer": (
            "requested_optim",
            values.one_of_or_skip(_OPTIMIZERS | {name: name for name in OPTIM_NAMES}),
        ),
        "deepspeed_autotp_size": "tensor_parallel",
        "sequence_parallel_size": "context_parallel",
        "packing_length": "seq_len",
    },
    defaults={
        "objective": lambda run: "dpo" if "rlhf" in run.task else "sft",
        "kl_weight": 0.04,
        "vllm_utilization": 0.9,
        "tuner": "lora",
        "lora_target": (),
        "lora_dropout": 0.05,
        **dict.fromkeys(("freeze_vision_tower", "freeze_projector"), True),
        "double_quantization": True,
        "device_map": True,  # A process spreads the layers over the GPUs that it has to itself.
        "gradient_checkpointing": True,
        "learning_rate": lambda run: 1e-4 if run["lora_rank"] else 1e-5,
        "adam_beta2": 0.95,
        "weight_decay": 0.1,
        "batch_size": 1,
        "gradient_accumulation_steps": _accumulation,
        "seq_len": assumed(2048, "ms-swift cuts at the model's limit, and no --seq_len was given"),
    },
    writers={
        "model": "model",
        "lora_rank": tuner("tuner_type", "lora_rank"),
        "lora_target": lambda new: {"target_modules": new.lora_target or "all-linear"},
        "modules_to_save": "modules_to_save",
        "quantization_bit": _write_quantization,
        "freeze_vision_tower": "freeze_vit",
        "freeze_projector": "freeze_aligner",
        "freeze_language_model": "freeze_llm",
        "dtype": "torch_dtype",
        "attn_implementation": attention("attn_impl", flash="flash_attn"),
        "fsdp": lambda new: {"fsdp": "fsdp2"} if _matches_fsdp2_preset(new) else {},
        "tensor_parallel": "deepspeed_autotp_size",
        "context_parallel": "sequence_parallel_size",
        "num_generations": "num_generations",
        "completion_len": "max_completion_length",
        "vllm_share": "vllm_gpu_memory_utilization",
        "vllm_sleeps": lambda new: {"sleep_level": int(new.vllm_sleeps)},
        "seq_len": "max_length",
    },
)
