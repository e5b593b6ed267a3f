"""What is known about each training framework, and tables that combine them all.

Read `_base.py` first, for the fields of `TrainingFramework`, and then `trainer.py`, on which most
of the others build. Every module whose name does not start with an underscore defines `FRAMEWORK`,
and is imported below. So adding a framework needs no edit here.
"""

from contextlib import suppress
from dataclasses import fields
from importlib import import_module
from pkgutil import iter_modules

from minimoment.tools.runconfig.frameworks._base import (
    CONVERTERS,
    INTERMEDIATE_CONVERTERS,
    TrainingFramework,
)
from minimoment.tools.runconfig.frameworks.trainer import TRAINING_ARGUMENTS
from minimoment.tools.runconfig.settings import RunSettings
from minimoment.tools.runconfig.values import UNDECIDED, Converter
from minimoment.tools.runconfig.vocabulary import ArgumentInfo, Vocabulary


def _import_frameworks() -> dict[str, TrainingFramework]:
    modules = [module.name for module in iter_modules(__path__) if not module.name.startswith("_")]
    frameworks = [import_module(f"{__name__}.{module}").FRAMEWORK for module in modules]
    frameworks.sort(key=lambda framework: framework.precedence)
    return {framework.name: framework for framework in frameworks}


#: The frameworks by name, in order of precedence.
FRAMEWORKS = _import_frameworks()
TRAINER = FRAMEWORKS["trainer"]


def _minimoment_flags() -> Vocabulary:
    flags = {field.name: ArgumentInfo(switch=field.type is bool) for field in fields(RunSettings)}
    del flags["engine"], flags["requested_optim"]
    flags["framework"] = ArgumentInfo(switch=False)
    flags["device_map"] = ArgumentInfo(switch=False)
    flags["deepspeed_optimizer"] = ArgumentInfo(switch=True)
    return flags


def _all_arguments() -> Vocabulary:
    combined: Vocabulary = {}
    for framework in reversed(FRAMEWORKS.values()):
        combined |= framework.vocabulary
    return combined | MINIMOMENT_FLAGS


def _keys_of_setting() -> dict[str, dict[str, Converter]]:
    standard_converters = CONVERTERS | INTERMEDIATE_CONVERTERS
    keys = {setting: {setting: convert} for setting, convert in CONVERTERS.items()}
    for framework in FRAMEWORKS.values():
        for key, meaning in framework.keys.items():
            if isinstance(meaning, str):
                setting, convert = meaning, standard_converters[meaning]
            else:
                setting, convert = meaning
            keys.setdefault(setting, {}).setdefault(key, convert)
    return keys


MINIMOMENT_FLAGS = _minimoment_flags()
#: Every name that minimoment or any framework takes.
ALL_ARGUMENTS = _all_arguments()
#: For each setting, the keys that can state it and their converters. minimoment's flag is first.
KEYS_OF_SETTING = _keys_of_setting()
#: Keys that have one of these converters take the setting's own values, and differ only in name.
STANDARD_CONVERTERS = {*CONVERTERS.values(), *INTERMEDIATE_CONVERTERS.values()}
#: The sections whose keys are listed one by one, as in "peft_config.r".
SECTIONS = {name for framework in FRAMEWORKS.values() for name in framework.names}
SECTIONS -= ALL_ARGUMENTS.keys()
#: The environment variables that a framework or a launcher reads.
ENVIRONMENT_VARIABLES = [name for name in ALL_ARGUMENTS if name.isupper()]
#: The frameworks' own commands, such as `swift`.
COMMAND_NAMES = {name for framework in FRAMEWORKS.values() for name in framework.commands}

_HYPERPARAMETERS = (
    *("learning_rate", "weight_decay", "max_grad_norm"),
    *("adam_beta1", "adam_beta2", "adam_epsilon"),
)
#: The keys of the optimizer's hyperparameters. They state settings, but do not affect memory.
HYPERPARAMETER_KEYS = {key for setting in _HYPERPARAMETERS for key in KEYS_OF_SETTING[setting]}
#: Every key that states a setting. The second line has those that `merge/` looks up by name.
_SETTING_KEYS = {key for keys in KEYS_OF_SETTING.values() for key in keys}
_SETTING_KEYS |= {"bf16", "fp16", "pure_bf16", "deepspeed", "fsdp", "fsdp_config", "sharding"}


def setting_of(key: str, value: object) -> tuple[str, object] | None:
    """The setting that a key states and its value, or None if it states none or is not valid."""
    for setting, converters in KEYS_OF_SETTING.items():
        with suppress(ValueError):
            if key in converters and (converted := converters[key](value)) is not UNDECIDED:
                return setting, converted
    return None


def takes(framework: TrainingFramework, name: str) -> bool:
    """Whether a name is one of a framework's arguments, or one that it inherits."""
    inherited = framework.extends_trainer and name in TRAINER.names
    return inherited or name in framework.names


def rejects_key(framework: TrainingFramework, name: str) -> bool:
    """Whether a key that states a setting in other frameworks would stop this one's parser."""
    accepted = name in framework.names or name in TRAINING_ARGUMENTS or name.isupper()
    return framework.rejects_unknown_keys and name in _SETTING_KEYS and not accepted


def look_up(framework: TrainingFramework, name: str) -> ArgumentInfo | None:
    """What a name means to a framework or, if that one does not take it, to any other."""
    return framework.vocabulary.get(name) or ALL_ARGUMENTS.get(name)


def can_change_memory(name: str) -> bool:
    """False only for an argument that is known to leave memory alone."""
    info = ALL_ARGUMENTS.get(name)
    if info is None or name in MINIMOMENT_FLAGS or name.isupper():
        return name not in HYPERPARAMETER_KEYS
    return info.effect != "none" or name in _SETTING_KEYS - HYPERPARAMETER_KEYS
