"""What a framework's file declares, and how each setting is read under our own name for it."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, get_args

from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.arguments import Layer
from minimoment.tools.runconfig.settings import Objective, RunSettings
from minimoment.tools.runconfig.values import Converter
from minimoment.tools.runconfig.vocabulary import Vocabulary, read_vocabulary

CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("model", "optim_args", "gpu"), values.text),
    **dict.fromkeys(("dtype", "trainable_dtype", "grad_dtype", "logits_dtype"), values.dtype),
    **dict.fromkeys(("master_weights", "double_quantization", "chunked_loss"), values.switch),
    **dict.fromkeys(("sharded_loading", "step_in_backward"), values.switch),
    **dict.fromkeys(("reference_model", "vllm_sleeps", "expandable_segments"), values.switch),
    **dict.fromkeys(("freeze_vision_tower", "freeze_projector"), values.switch),
    **dict.fromkeys(("tensor_parallel", "pipeline_parallel", "context_parallel"), values.degree),
    **dict.fromkeys(("learning_rate", "adam_epsilon", "weight_decay"), values.amount),
    **dict.fromkeys(("adam_beta1", "adam_beta2", "lora_dropout"), values.fraction),
    **dict.fromkeys(("batch_size", "gradient_accumulation_steps"), values.whole(1)),
    **dict.fromkeys(("seq_len", "gpus", "num_generations", "completion_len"), values.whole(1)),
    "objective": values.one_of({name: name for name in get_args(Objective)}),
    "vllm_share": values.fraction,
    "freeze_language_model": values.switch,
    "trainable_layers": values.whole(-(2**16)),
    "device_map": values.splits_layers,
    "lora_rank": values.whole(0),
    "lora_target": values.targets,
    "modules_to_save": values.names,
    "quantization_bit": values.one_of({"0": 0, "4": 4, "8": 8, "16": 0, "32": 0}),
    "attn_implementation": values.attention,
    "max_grad_norm": lambda value: max(values.number(value), 0.0),
    "gpu_memory": values.memory,
}
#: What keys state that is not in `RunSettings`, but goes into deciding it.
INGREDIENTS: dict[str, Converter] = {
    "tuner": values.word,  # full, lora, freeze, ...
    "megatron": values.switch,
    "global_batch_size": values.whole(1),
    "shard_group": values.degree,  # The ranks over which one copy of the model is sharded
    "reference_free": values.switch,  # Whether DPO's loss is one that needs no reference
    "kl_weight": values.amount,
    "prompt_len": values.whole(1),
    "use_vllm": values.switch,
    "vllm_mode": values.word,
    "vllm_utilization": values.fraction,
}

#: The keys and values that give a setting the value which it has in some settings. A key's value
#: is None if the key is to go. Nothing at all means that the framework cannot be told.
Writer = Callable[[RunSettings], dict[str, Any]]


@dataclass(frozen=True)
class TrainingFramework:
    #: As `--framework` takes it, and as messages spell it.
    name: str
    title: str
    #: The names that it takes beyond the Trainer's, which either state a setting or leave memory
    #: alone; those that change memory in a way that no plan models; and those that can only lower
    #: it. `vocabulary.py` has the notation.
    arguments: str
    #: The setting or ingredient that a key states, with a converter if it has values of its own.
    keys: Mapping[str, str | tuple[str, Converter]]
    #: Those that differ from the Trainer's. A function gets the `Resolution` so far.
    defaults: Mapping[str, Any]
    unmodelled: str = ""
    savers: str = ""
    #: How it is told a setting, where that differs from the Trainer: a key, or a `Writer`.
    writes: Mapping[str, str | Writer] = field(default_factory=dict)
    #: Rewrites a file's entries, where a name or a value would mean something else to others.
    adapt: Callable[[Layer], Layer] = dict
    #: Whether it takes the Trainer's arguments too. If not, only its own count in its files.
    extends_trainer: bool = True
    #: Where a file mixes two frameworks' keys, those of the lower number win.
    precedence: int = 100
    #: Keys that only it has: those that are enough in any script, and those that people's own
    #: scripts might define as well, which are enough only in a config file.
    sure_signs: Collection[str] = ()
    signs: Collection[str] = ()
    #: Whether its config files can be JSON as well as YAML.
    reads_json: bool = True
    #: Its own commands with the subcommands that train, and a pattern for its scripts and modules.
    commands: Mapping[str, Collection[str]] = field(default_factory=dict)
    entry_points: str = ""
    #: Whether its command starts a process on every visible GPU.
    launches_itself: bool = False
    #: Whether its command hands options such as `--num_processes` on to a launcher.
    passes_on: bool = False
    #: Whether it stops at an argument that it does not take, although others use that name.
    strict: bool = False
    #: The variable that has its command start one rank under torchrun, which DeepSpeed needs.
    one_rank: str = ""
    #: Whether the command decides the objective, so that a config file alone does not tell it.
    objective_by_command: bool = False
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

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return read_vocabulary(self.arguments, self.unmodelled, self.savers)

    @cached_property
    def names(self) -> set[str]:
        """Those of its vocabulary, and the sections that hold some of them."""
        return {*self.vocabulary, *(name.partition(".")[0] for name in self.vocabulary)}


def renamed(layer: Layer, **names: str) -> Layer:
    """A layer with some of its entries under other names. Their origins keep the written key."""
    return {names.get(name, name): entry for name, entry in layer.items()}


def objective_named(name: str) -> str | None:
    """The objective that a name such as "train_dpo.py" tells, if it tells exactly one."""
    told = {_OBJECTIVES.get(word) for word in re.findall("[a-z]+", name.lower())} - {None}
    return told.pop() if len(told) == 1 else None


_OBJECTIVES = {
    **dict.fromkeys(("sft", "pt"), "sft"),
    **dict.fromkeys(("dpo", "ipo", "mpo"), "dpo"),
    **dict.fromkeys(("orpo", "simpo", "cpo"), "orpo"),
    **dict.fromkeys(("reward", "rm"), "reward"),
    **dict.fromkeys(("grpo", "rloo", "gspo", "gdpo"), "grpo"),
    "kto": "kto",
}
#: The converter of a key whose values are such names.
objective = values.some_of(_OBJECTIVES)
