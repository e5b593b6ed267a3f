"""One file for each training framework. Each defines `FRAMEWORK`, and is found by being here."""

from dataclasses import fields
from importlib import import_module
from pkgutil import iter_modules

from minimoment.tools.runconfig.frameworks import trainer
from minimoment.tools.runconfig.frameworks._base import (
    CONVERTERS,
    INGREDIENTS,
    Converter,
    TrainingFramework,
)
from minimoment.tools.runconfig.settings import RunSettings
from minimoment.tools.runconfig.vocabulary import Name, Vocabulary, read_vocabulary

_FILES = [file.name for file in iter_modules(__path__) if not file.name.startswith("_")]
_FOUND = [import_module(f"{__name__}.{name}").FRAMEWORK for name in _FILES]
FRAMEWORKS: dict[str, TrainingFramework] = {
    framework.name: framework for framework in sorted(_FOUND, key=lambda found: found.precedence)
}
TRAINER = FRAMEWORKS["trainer"]

#: minimoment's own flags.
OURS: Vocabulary = {field.name: Name(field.type is bool) for field in fields(RunSettings)}
OURS |= {"framework": Name(False), "device_map": Name(False), "deepspeed_optimizer": Name(True)}
del OURS["engine"], OURS["requested_optim"]
#: Every name that minimoment or a framework takes.
KNOWN: Vocabulary = {}
#: The keys that can state each setting, ours first.
SPELLINGS: dict[str, dict[str, Converter]] = {
    setting: {setting: convert} for setting, convert in CONVERTERS.items()
}
for _framework in FRAMEWORKS.values():
    KNOWN = _framework.vocabulary | KNOWN
    for _key, _meant in _framework.keys.items():
        _usual = CONVERTERS | INGREDIENTS
        _setting, _convert = (_meant, _usual[_meant]) if isinstance(_meant, str) else _meant
        SPELLINGS.setdefault(_setting, {}).setdefault(_key, _convert)
KNOWN |= OURS
#: The converters that take a setting's own values, so that its keys differ only in name.
PLAIN = {*CONVERTERS.values(), *INGREDIENTS.values()}
#: The sections whose keys are listed one by one, as in "peft_config.r".
SECTIONS = {name for framework in _FOUND for name in framework.names} - KNOWN.keys()
#: The keys of settings that a plan's memory does not depend on.
RATES = {
    key
    for setting in SPELLINGS
    if setting.startswith("adam_") or setting in ("learning_rate", "weight_decay", "max_grad_norm")
    for key in SPELLINGS[setting]
}
_NOT_STATED_BY_KEYS = {"bf16", "fp16", "pure_bf16", "deepspeed", "fsdp", "fsdp_config", "sharding"}
_STATING = {key for keys in SPELLINGS.values() for key in keys} | _NOT_STATED_BY_KEYS

_OF_THE_TRAINER = read_vocabulary(trainer.ARGUMENTS)


def takes(framework: TrainingFramework, name: str) -> bool:
    inherited = framework.extends_trainer and name in TRAINER.names
    return inherited or name in framework.names


def is_alien(framework: TrainingFramework, name: str) -> bool:
    """Whether a key that states a setting elsewhere would stop this framework's parser."""
    taken = name in framework.names or name in _OF_THE_TRAINER or name.isupper()
    return framework.strict and name in _STATING and not taken


def look_up(framework: TrainingFramework, name: str) -> Name | None:
    """A name as a framework means it, or else as another does."""
    return framework.vocabulary.get(name) or KNOWN.get(name)


def can_change_memory(name: str) -> bool:
    meant = KNOWN.get(name)
    if meant is None or name in OURS or name.isupper():
        return name not in RATES
    return meant.effect != "none" or name in _STATING - RATES
