"""The options that launchers such as Accelerate and torchrun take, and Accelerate's config file."""

from typing import Any

from minimoment.tools.runconfig.arguments import ArgumentLayer, Arguments
from minimoment.tools.runconfig.origins import Sourced
from minimoment.tools.runconfig.parse.documents import Document, read_section
from minimoment.tools.runconfig.vocabulary import load_vocabulary

LAUNCHER_OPTIONS = load_vocabulary("launcher")
#: FSDP's options, without their `fsdp_` prefix.
FSDP_OPTIONS = load_vocabulary("fsdp")
#: The options that TRL's and axolotl's commands pass to their launcher.
FORWARDED_OPTIONS = {
    name for name in LAUNCHER_OPTIONS if name.startswith(("num_", "rdzv_", "main_", "master_"))
}
FORWARDED_OPTIONS |= {
    "config_file",
    "machine_rank",
    "nnodes",
    "node_rank",
    "nproc_per_node",
    "gpu_ids",
}

_SECTIONS = ("deepspeed_config", "fsdp_config", "dynamo_config", "parallelism_config")
_EIGHT_GPUS = {"num_processes": 8, "mixed_precision": "bf16"}
#: The configs that TRL ships, by the name that `--accelerate_config` takes.
_PRESETS: dict[str, dict[str, Any]] = {
    "single_gpu": _EIGHT_GPUS | {"num_processes": 1},
    "multi_gpu": _EIGHT_GPUS,
    **{
        f"fsdp{number}": _EIGHT_GPUS | {"distributed_type": "FSDP", "fsdp_version": number}
        for number in (1, 2)
    },
    **{
        f"zero{number}": _EIGHT_GPUS | {"distributed_type": "DEEPSPEED", "zero_stage": number}
        for number in (1, 2, 3)
    },
}


def accelerate_layer(document: Document) -> ArgumentLayer:
    """Accelerate's config with its sections flattened. No two sections share a key."""
    layer = {name: entry for name, entry in document.entries().items() if name not in _SECTIONS}
    for section in _SECTIONS:
        layer |= document.entries(section)
    return layer


def read_accelerate_config(arguments: Arguments) -> ArgumentLayer:
    """The Accelerate config that TRL's `accelerate_config` argument names, if there is one."""
    reference = arguments.find(lambda value: value, "accelerate_config")
    if not reference:
        return {}
    if preset := _PRESETS.get(str(reference.value)):
        return {name: Sourced(value, reference.origin) for name, value in preset.items()}
    if document := read_section(reference):
        return accelerate_layer(document)
    raise reference.origin.error(f"names no file, and none of {', '.join(_PRESETS)}.")
