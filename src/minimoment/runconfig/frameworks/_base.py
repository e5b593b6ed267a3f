"""What a framework's file declares, and how each setting is read under our own name for it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from minimoment.runconfig import values
from minimoment.runconfig.values import Converter

CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("model", "optim_args"), values.text),
    **dict.fromkeys(("dtype", "trainable_dtype", "grad_dtype", "logits_dtype"), values.dtype),
    **dict.fromkeys(("master_weights", "double_quantization", "chunked_loss"), values.switch),
    **dict.fromkeys(("sharded_loading", "step_in_backward"), values.switch),
    **dict.fromkeys(("tensor_parallel", "pipeline_parallel"), values.degree),
    **dict.fromkeys(("learning_rate", "adam_epsilon", "weight_decay"), values.amount),
    **dict.fromkeys(("adam_beta1", "adam_beta2", "lora_dropout"), values.fraction),
    **dict.fromkeys(("batch_size", "gradient_accumulation_steps"), values.whole(1)),
    **dict.fromkeys(("seq_len", "gpus"), values.whole(1)),
    "lora_rank": values.whole(0),
    "lora_target": values.targets,
    "modules_to_save": values.names,
    "quantization_bit": values.one_of({"0": 0, "4": 4, "8": 8, "16": 0, "32": 0}),
    "attn_implementation": values.attention,
    "max_grad_norm": lambda value: max(values.number(value), 0.0),
    "gpu_memory": values.memory,
}


@dataclass(frozen=True)
class TrainingFramework:
    #: As `--framework` takes it, and as messages spell it.
    name: str
    title: str
    #: Every name that it takes beyond the Trainer's. A switch, which needs no value, ends in ?.
    arguments: str
    #: The setting that a key states, with a converter if the value is spelt differently too.
    #: "tuner" (full, lora, ...) is not in `RunSettings`, but decides the rank.
    keys: Mapping[str, str | tuple[str, Converter]]
    #: Those that differ from the Trainer's. A function gets the `Resolution` so far.
    defaults: Mapping[str, Any]
    #: Where a file mixes two frameworks' keys, those of the lower number win.
    precedence: int = 100
    #: Keys that only it has: those that are enough as a lone flag, and those that need a file.
    sure_signs: Collection[str] = ()
    signs: Collection[str] = ()
    #: Its own commands with the subcommands that train, and a pattern for its scripts and modules.
    commands: Mapping[str, Collection[str]] = field(default_factory=dict)
    entry_points: str = ""
    #: Whether it starts a process on every visible GPU without a launcher.
    launches_itself: bool = False
    #: Whether it runs on Paddle, and so without DeepSpeed.
    paddle: bool = False
    #: Whether it lifts the weights that train to float32 in full training too.
    upcasts: bool = False
    #: The flags with which weights train in 16 bits. `switch` is bf16 or fp16.
    sixteen_bit_weights: str = "--dtype {dtype}"
    #: Whether the dtype of the weights turns mixed precision on.
    precision_follows_dtype: bool = False
    #: Its own switch to stop checkpointing, if the Trainer's `false` in a file does not.
    no_checkpointing: str = ""
