"""`TrainingFramework`, which each framework's module fills in, and each setting's converter."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, get_args

from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.arguments import ArgumentLayer, Arguments
from minimoment.tools.runconfig.origins import Sourced
from minimoment.tools.runconfig.settings import Objective, RunSettings
from minimoment.tools.runconfig.values import Converter
from minimoment.tools.runconfig.vocabulary import Vocabulary

#: The converter of each setting that a key can state directly.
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
    **dict.fromkeys(("batch_size", "gradient_accumulation_steps"), values.integer(1)),
    **dict.fromkeys(("seq_len", "gpus", "num_generations", "completion_len"), values.integer(1)),
    "objective": values.one_of({name: name for name in get_args(Objective)}),
    "vllm_share": values.fraction,
    "freeze_language_model": values.switch,
    "trainable_layers": values.integer(-(2**16)),
    "device_map": values.splits_layers,
    "lora_rank": values.integer(0),
    "lora_target": values.targets,
    "modules_to_save": values.names,
    "quantization_bit": values.one_of({"0": 0, "4": 4, "8": 8, "16": 0, "32": 0}),
    "attn_implementation": values.attention,
    "max_grad_norm": lambda value: max(values.number(value), 0.0),
    "gpu_memory": values.gpu_memory,
    "host_memory": values.host_memory,
}
#: The converters of values that are not in `RunSettings`, but from which a setting is derived.
INTERMEDIATE_CONVERTERS: dict[str, Converter] = {
    "tuner": values.word,  # full, lora, freeze, ...
    "megatron": values.switch,
    "global_batch_size": values.integer(1),
    "shard_group": values.degree,  # The ranks over which one copy of the model is sharded
    "reference_free": values.switch,  # Whether DPO's loss is one that needs no reference
    "kl_weight": values.amount,
    "prompt_len": values.integer(1),
    "use_vllm": values.switch,
    "vllm_mode": values.word,
    "vllm_device": values.word,
    "vllm_utilization": values.fraction,
}

#: Takes the wanted settings, and returns the framework's keys and values that give one of them.
#: A value of None removes its key. An empty result means that the framework has no such key.
Writer = Callable[[RunSettings], dict[str, Any]]


@dataclass(frozen=True)
class RunSoFar:
    """What a default can depend on. `merge/` passes it to each default that is a function.

    `run["gpus"]` is the value of a setting that has been decided.

    Attributes:
        arguments: The arguments as they were written.
        decided: The settings that have been decided so far.
        program: The training script or tool, such as "finetune.py" or "swift".
        task: The tool's subcommand, or else the script's name.
        own_script: Whether the program is the user's, and nothing has named its framework.
        launched_by: The launcher, such as "torchrun", if there is one.
        saved_dtype: The dtype in the model's config.
    """

    arguments: Arguments
    decided: Mapping[str, Sourced]
    program: str
    task: str
    own_script: bool
    launched_by: str
    saved_dtype: Sourced
    uses_fsdp: bool

    def __getitem__(self, setting: str) -> Any:
        return self.decided[setting].value


@dataclass(frozen=True)
class TrainingFramework:
    """How one framework is recognised, what its keys mean, and what it does by default."""

    #: The value of `--framework`.
    name: str
    #: The name in messages.
    title: str
    #: The arguments that it takes in addition to those that it inherits from the Trainer.
    vocabulary: Vocabulary
    #: The setting or intermediate value that each key states. A key whose values are not the
    #: setting's own also has a converter.
    keys: Mapping[str, str | tuple[str, Converter]]
    #: The defaults that differ from the Trainer's. Each is a value, or a function of a `RunSoFar`.
    defaults: Mapping[str, Any]
    #: How to write each setting, where that differs from the Trainer: a key's name, or a `Writer`.
    writers: Mapping[str, str | Writer] = field(default_factory=dict)
    #: Rewrites a file's entries whose name or value means something else in other frameworks.
    adapt: Callable[[ArgumentLayer], ArgumentLayer] = dict
    #: Whether it takes the Trainer's arguments too. If not, its files' other keys are ignored.
    extends_trainer: bool = True
    #: If a file mixes the keys of two frameworks, those of the lower number win.
    precedence: int = 100
    #: Keys that identify this framework wherever they appear.
    unique_keys: Collection[str] = ()
    #: Keys that identify it only in a config file, because a user's script may define them too.
    typical_keys: Collection[str] = ()
    #: Whether users' own scripts import it. Its keys in a script then do not show that its
    #: defaults apply, nor which release runs, so such a script is read as the Trainer's.
    is_library: bool = False
    #: Whether its config files can be JSON as well as YAML.
    reads_json: bool = True
    #: Its own commands, each with the subcommands that train.
    commands: Mapping[str, Collection[str]] = field(default_factory=dict)
    #: A regular expression that matches the paths of its training scripts and modules.
    entry_points: str = ""
    #: Whether its command starts a process on every visible GPU.
    launches_itself: bool = False
    #: Whether its command passes options such as `--num_processes` to a launcher.
    forwards_launcher_options: bool = False
    #: Whether its parser stops at an argument that it does not know.
    rejects_unknown_keys: bool = False
    #: The environment variable that makes its command use torchrun for one GPU, as DeepSpeed needs.
    single_rank_variable: str = ""
    #: Whether the command decides the objective, so that a config file alone does not tell it.
    objective_by_command: bool = False
    #: Whether it runs on Paddle, and so cannot use DeepSpeed.
    paddle: bool = False
    #: Whether it casts the trainable weights to float32 in full training, as well as under LoRA.
    upcasts: bool = False
    #: The flags that keep trainable weights in 16 bits. `{switch}` becomes bf16 or fp16.
    sixteen_bit_weights: str = "--dtype {dtype}"
    #: Whether a 16-bit dtype for the weights turns mixed precision on.
    precision_follows_dtype: bool = False
    #: The switch that turns checkpointing off, if `gradient_checkpointing: false` does not.
    no_checkpointing: str = ""

    @cached_property
    def names(self) -> set[str]:
        """The names in `vocabulary`, and the sections that hold its dotted names."""
        return {*self.vocabulary, *(name.partition(".")[0] for name in self.vocabulary)}


def renamed(layer: ArgumentLayer, **names: str) -> ArgumentLayer:
    """A layer with some of its entries under other names. Their origins keep the written key."""
    return {names.get(name, name): entry for name, entry in layer.items()}


def objective_from_name(name: str) -> str | None:
    """The objective in a name such as "train_dpo.py", or None unless it names exactly one."""
    objectives = {_OBJECTIVES.get(word) for word in re.findall("[a-z]+", name.lower())} - {None}
    return objectives.pop() if len(objectives) == 1 else None


_OBJECTIVES = {
    **dict.fromkeys(("sft", "pt"), "sft"),
    **dict.fromkeys(("dpo", "ipo", "mpo"), "dpo"),
    **dict.fromkeys(("orpo", "simpo", "cpo"), "orpo"),
    **dict.fromkeys(("reward", "rm"), "reward"),
    **dict.fromkeys(("grpo", "rloo", "gspo", "gdpo"), "grpo"),
    "kto": "kto",
}
#: The converter for a key whose value names an objective, such as `rlhf_type: simpo`.
objective = values.one_of_or_skip(_OBJECTIVES)
