"""Megatron-LM and ms-swift's `megatron` command. Their runs are described, but not planned."""

from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.frameworks._base import TrainingFramework
from minimoment.tools.runconfig.frameworks.swift import FRAMEWORK as SWIFT

ARGUMENTS = """
# What describes the run. The rest is not looked at.
attention_backend attn_impl beta bf16? context_parallel_size expert_model_parallel_size fp16?
freeze_aligner? freeze_llm? freeze_vit? global_batch_size lora_rank lr lr_warmup_fraction
max_completion_length max_length micro_batch_size model model_author model_id_or_path
modules_to_save num_generations packing? packing_length pipeline_model_parallel_size quant_bits
recompute_granularity rlhf_type seq_length split_dataset_ratio target_modules
tensor_model_parallel_size torch_dtype train.gpus train.lora_rank train.tensor_model_parallel_size
train.tuner_type train_type tuner_type NNODES NPROC_PER_NODE
"""

FRAMEWORK = TrainingFramework(
    name="megatron",
    title="Megatron",
    precedence=8,
    arguments=ARGUMENTS,
    extends_trainer=False,
    # Under Ray, a section holds the arguments of the ranks that train.
    adapt=lambda layer: {name.removeprefix("train."): entry for name, entry in layer.items()},
    sure_signs={
        *("tensor_model_parallel_size", "pipeline_model_parallel_size"),
        *("expert_model_parallel_size", "recompute_granularity"),
        *("attention_backend", "lr_warmup_fraction"),
    },
    commands={"megatron": ("sft", "pt", "rlhf")},
    entry_points=r"pretrain_(gpt|mamba|vlm)\.py$",
    precision_follows_dtype=True,
    keys={
        "seq_length": "seq_len",
        "recompute_granularity": (
            "gradient_checkpointing",
            lambda kind: values.word(kind) == "full",
        ),
    },
    defaults={
        **SWIFT.defaults,
        "megatron": True,
        "device_map": False,
        "tuner": "full",
        "gradient_checkpointing": False,
        "global_batch_size": 16,
    },
)
