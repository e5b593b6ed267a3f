"""The keys and defaults of PaddleNLP and PaddleFormers."""

from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.frameworks._base import TrainingFramework
from minimoment.tools.runconfig.frameworks._writers import switches
from minimoment.tools.runconfig.values import when_on
from minimoment.tools.runconfig.vocabulary import load_vocabulary

_QUANTIZATION_ALGORITHMS = {0: None, 4: "nf4", 8: "weight_only_int8"}

FRAMEWORK = TrainingFramework(
    name="paddlenlp",
    title="PaddleNLP",
    precedence=5,
    vocabulary=load_vocabulary("paddlenlp"),
    unique_keys={"sharding", "recompute", "tensor_parallel_degree", "pipeline_parallel_degree"},
    typical_keys={"unified_checkpoint", "amp_master_grad", "src_length", "zero_padding"},
    commands={"paddleformers-cli": ("train",)},
    entry_points=r"paddle\.distributed",
    paddle=True,
    sixteen_bit_weights="--{switch} true --fp16_opt_level O2",
    keys={
        "weight_quantize_algo": (
            "quantization_bit",
            lambda name: 4 if "4" in values.text(name) else 8,
        ),
        "weight_double_quant": "double_quantization",
        "amp_master_grad": ("grad_dtype", when_on("float32")),
        "tensor_parallel_degree": "tensor_parallel",
        "pipeline_parallel_degree": "pipeline_parallel",
        **dict.fromkeys(("context_parallel_degree", "sep_parallel_degree"), "context_parallel"),
        **dict.fromkeys(("sharding_parallel_degree", "sharding_degree"), "shard_group"),
        "recompute": ("gradient_checkpointing", values.switch),
        "use_fused_head_and_loss_fn": ("chunked_loss", when_on(True)),
        "use_fused_linear_cross_entropy": ("chunked_loss", when_on(True)),
    },
    defaults={
        "lora_target": (),
        "dtype": "float32",
        "attn_implementation": "eager",
        "requested_optim": "adamw",
        "learning_rate": 2e-5,
        "seq_len": 2048,
    },
    writers={
        "lora_rank": lambda new: {"lora": bool(new.lora_rank), "lora_rank": new.lora_rank or None},
        "quantization_bit": lambda new: {
            "weight_quantize_algo": _QUANTIZATION_ALGORITHMS[new.quantization_bit]
        },
        "dtype": lambda new: {"fp16_opt_level": "O1" if new.dtype == "float32" else "O2"},
        "grad_dtype": switches("grad_dtype", amp_master_grad="float32"),
        "gradient_checkpointing": "recompute",
        "attn_implementation": lambda new: {
            "use_flash_attention": new.attn_implementation != "eager"
        },
        "chunked_loss": "use_fused_linear_cross_entropy",
        "tensor_parallel": "tensor_parallel_degree",
        "pipeline_parallel": "pipeline_parallel_degree",
        "seq_len": "max_length",
    },
)
