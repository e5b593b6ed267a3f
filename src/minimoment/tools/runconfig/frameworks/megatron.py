"""Megatron-LM and ms-swift's `megatron` command. `doctor` reads such runs; `plan` refuses them."""

from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.frameworks._base import TrainingFramework
from minimoment.tools.runconfig.frameworks.swift import FRAMEWORK as SWIFT
from minimoment.tools.runconfig.vocabulary import load_vocabulary

FRAMEWORK = TrainingFramework(
    name="megatron",
    title="Megatron",
    precedence=8,
    vocabulary=load_vocabulary("megatron"),
    extends_trainer=False,
    # Under Ray, a section holds the arguments of the ranks that train.
    adapt=lambda layer: {name.removeprefix("train."): entry for name, entry in layer.items()},
    unique_keys={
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
