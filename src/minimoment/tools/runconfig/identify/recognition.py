"""Tells from a config's keys what kind of file it is, and which framework it is for."""

import re
from collections.abc import Collection
from typing import Literal

from minimoment.core.errors import InputError, some_of
from minimoment.tools.runconfig.frameworks import (
    ALL_ARGUMENTS,
    FRAMEWORKS,
    MINIMOMENT_FLAGS,
    SECTIONS,
    TRAINER,
    TrainingFramework,
    rejects_key,
    takes,
)
from minimoment.tools.runconfig.identify.unsupported import DRY_RUN, refuse_unsupported
from minimoment.tools.runconfig.parse.documents import Document

_DEEPSPEED_KEYS = {
    *("zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"),
    *("gradient_clipping", "steps_per_print", "zero_allow_untested_optimizer"),
}
_DEEPSPEED_SECTIONS = ("fp16", "bf16", "bfloat16", "optimizer", "scheduler", "offload_optimizer")
_ACCELERATE_KEYS = {"distributed_type", "compute_environment", "num_processes", "num_machines"}
_MODEL_KEYS = {"model_name_or_path", "base_model"}


def kind_of(document: Document) -> Literal["accelerate", "deepspeed", "model", "arguments"]:
    config = document.values
    refuse_unsupported("\n".join({path[-1] for path in document.lines}), document.origin())
    has_accelerate_keys = config.keys() & _ACCELERATE_KEYS and not config.keys() & _MODEL_KEYS
    if has_accelerate_keys or isinstance(config.get("deepspeed_config"), dict):
        return "accelerate"
    if _is_deepspeed(config):
        return "deepspeed"
    if "model_type" in config and config.keys() & {"architectures", "vocab_size", "text_config"}:
        return "model"
    if config.keys() & (ALL_ARGUMENTS.keys() | SECTIONS):
        return "arguments"
    titles = ", ".join(framework.title for framework in FRAMEWORKS.values())
    raise InputError(f"{document.file} has no key of DeepSpeed, Accelerate, {titles}. {DRY_RUN}")


def _is_deepspeed(config: dict[str, object]) -> bool:
    has_sections = any(isinstance(config.get(key), dict) for key in _DEEPSPEED_SECTIONS)
    # Saved training arguments list train_batch_size too.
    has_keys = config.keys() & _DEEPSPEED_KEYS and "per_device_train_batch_size" not in config
    misspelt = any(re.match(r"zero.?opti", key.lower()) for key in config)
    return bool(has_sections or has_keys or misspelt)


def framework_of_flags(names: Collection[str]) -> str | None:
    """The framework that flags without a file point to. They may mix several frameworks' names."""
    for framework in FRAMEWORKS.values():
        if any(key in names for key in framework.unique_keys):
            return framework.name
    return None


def framework_of_file(names: Collection[str], file: str, syntax: str) -> str | None:
    """The framework of a file with these keys. None means the plain Trainer, or a user's script.

    Raises:
        InputError: If the keys fit several frameworks, which would run the file differently.
    """
    is_script = syntax == "script"
    candidates = [
        framework
        for framework in FRAMEWORKS.values()
        if (framework.reads_json or syntax != "json") and not (is_script and framework.is_library)
    ]

    # First, look for keys that identify a framework.
    indicated: list[TrainingFramework] = []
    identifying_keys: set[str] = set()
    for framework in candidates:
        keys = {key for key in framework.unique_keys if key in names}
        if not is_script:
            keys |= {key for key in framework.typical_keys if key in names}
        if keys:
            indicated.append(framework)
            identifying_keys |= keys
    # One framework may also take another's keys, as Megatron-SWIFT takes ms-swift's.
    fitting = [framework for framework in indicated if _takes_all(framework, identifying_keys)]
    if len(fitting) == 1:
        return _confirmed(fitting[0], names, file) if is_script else fitting[0].name
    if indicated:
        raise _ambiguous_framework_error(file, indicated, identifying_keys)

    # With no such key, ask the user if a framework explains keys that the Trainer does not.
    extra_keys = [
        name for name in names if name not in TRAINER.vocabulary and name not in MINIMOMENT_FLAGS
    ]
    fitting = [framework for framework in candidates if _takes_all(framework, names)]
    if is_script:  # A user's script may define any name, so only a typical key raises the question.
        fitting = [
            framework
            for framework in fitting
            if framework.extends_trainer and any(key in names for key in framework.typical_keys)
        ]
    if extra_keys and fitting:
        raise _ambiguous_framework_error(file, [*fitting, TRAINER], extra_keys)
    return None


def _confirmed(framework: TrainingFramework, flags: Collection[str], file: str) -> str | None:
    """The framework that one flag of a script points to, if the other flags bear that out."""
    if not framework.rejects_unknown_keys:
        return framework.name
    its_own = [name for name in flags if name in framework.names and name not in TRAINER.names]
    rejected = [
        name for name in flags if not takes(framework, name) or rejects_key(framework, name)
    ]
    if len(its_own) > max(len(rejected), 1):  # A fork may add a few.
        return framework.name
    if rejected:
        return None
    raise _ambiguous_framework_error(file, [framework, TRAINER], its_own)


def _takes_all(framework: TrainingFramework, names: Collection[str]) -> bool:
    return all(takes(framework, name) for name in names)


def _ambiguous_framework_error(
    file: str, choices: list[TrainingFramework], keys: Collection[str]
) -> InputError:
    titles = " or ".join(framework.title for framework in choices)
    flags = " or ".join(f"--framework {framework.name}" for framework in choices)
    return InputError(
        f"Is {file} for {titles}? Its keys ({some_of(sorted(keys))}) do not tell, and their "
        f"defaults differ. Add {flags}."
    )
