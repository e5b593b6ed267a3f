"""`Editor`, which chooses the file and the line for a key, and writes it in that file's syntax."""

import json
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import yaml

from minimoment.core.errors import InputError
from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.frameworks import (
    FRAMEWORKS,
    KEYS_OF_SETTING,
    STANDARD_CONVERTERS,
    TRAINER,
    takes,
)
from minimoment.tools.runconfig.frameworks._writers import IfAbsent
from minimoment.tools.runconfig.origins import Origin
from minimoment.tools.runconfig.parse.documents import Document, read_section
from minimoment.tools.runconfig.read import COMMAND_LINE
from minimoment.tools.runconfig.settings import RunSettings
from minimoment.tools.runconfig.setup import Setup
from minimoment.tools.runconfig.translate.deepspeed import get

NO_KEY = "has no key for it."
#: The instruction to show when no key gives a setting, as in a user's own script.
_INSTRUCTIONS = {
    "dtype": "Load the model in {}.",
    "trainable_dtype": "Keep the weights that train in {}.",
    "attn_implementation": "Load the model with {} attention.",
    "lora_rank": "Train LoRA adapters of rank {}.",
    "quantization_bit": "Load the model in {} bits, with bitsandbytes.",
    "seq_len": "Cut the sequences at {} tokens.",
    "requested_optim": "Train with the optimizer {}.",
    "optim_args": "Give the optimizer the options {}.",
    "gradient_checkpointing": "Turn gradient checkpointing on.",
    "chunked_loss": "Use a chunked loss, such as Liger's.",
}
#: Several keys of one framework can state these, so the old key must go or it may still win.
_SETTINGS_WITH_SEVERAL_KEYS = ("requested_optim", "attn_implementation")
#: Switches that default to on, so turning one off must always be written out.
_ON_UNLESS_WRITTEN = ("reshard_after_forward", "momentum", "factor_embeddings")
#: A script that calls DeepSpeed itself takes these settings from the DeepSpeed JSON.
_SET_IN_DEEPSPEED_JSON = ("batch_size", "gradient_accumulation_steps", "mixed_precision")
_INSTRUCTIONS_WHEN_OFF = {
    "gradient_checkpointing": "Turn gradient checkpointing off.",
    "chunked_loss": "Use the model's own loss.",
    "lora_rank": "Train all the weights, with no adapters.",
    "quantization_bit": "Load the model without quantising it.",
}


class Edit(NamedTuple):
    """One line to paste.

    Attributes:
        file: Where it goes. Empty for the command line.
        syntax: "env" is a variable to set before the command. "words" is a sentence, for a change
            that the framework has no key for.
        line: The line of the key or flag that it replaces, or 0 if it is new.
        under: The section of the file that it goes in, with dots. Empty for the top level.
    """

    file: str
    syntax: Literal["flag", "yaml", "json", "env", "words"]
    text: str
    line: int = 0
    under: str = ""


class Editor:
    """Builds the edits that give a set-up's files the settings `new`. It changes no file."""

    def __init__(self, setup: Setup, new: RunSettings) -> None:
        self.setup = setup
        self.new = new
        self.framework = FRAMEWORKS[setup.framework]
        kinds = {kind: file for file, kind in setup.files.items()}
        self._script = kinds.get("script", "").replace(COMMAND_LINE, "")
        recipes = [file for kind, file in kinds.items() if kind in FRAMEWORKS]
        # A script that calls DeepSpeed itself has none of the Trainer's arguments.
        self._no_trainer = bool(setup.deepspeed and setup.deepspeed.no_trainer)
        #: The JSON or YAML file of arguments, in which new keys go.
        self._recipe = setup.documents[recipes[-1]] if recipes else None

    def instruct(self, sentence: str, origin: Origin | None = None) -> Edit:
        """An edit that is a sentence for the user to follow."""
        file = origin.file.replace(COMMAND_LINE, "") if origin else ""
        return Edit(file, "words", sentence, origin.line if origin and file else 0)

    def export(self, name: str, value: object) -> Edit:
        """An edit that sets an environment variable."""
        entry = self.setup.arguments.get(name)
        if entry and entry.origin.file in self.setup.documents:
            return self.replace(entry.origin, value)
        line = entry.origin.line if entry and self._script else 0
        return Edit(self._script, "env", f"{name}={shlex.quote(str(value))}", line)

    def write_setting(self, setting: str) -> Iterator[Edit]:
        """The edits that change one setting, or an instruction if there is no key for it."""
        keys, old = self._keys_for(setting), self.setup.origins.get(setting)
        if old and old.in_code:  # No flag would override it.
            yield self.instruct(
                f"Change the code to give {setting} {getattr(self.new, setting)}.", old
            )
        elif keys and all(self._takes(key) for key in keys):
            yield from self.write(keys)
            if setting in _SETTINGS_WITH_SEVERAL_KEYS:
                yield from self._remove_old_key(setting, keys)
        elif not (self._no_trainer and setting in _SET_IN_DEEPSPEED_JSON):
            value = getattr(self.new, setting, None)
            sentence = _INSTRUCTIONS.get(setting, f"Set {setting} to {{}}.").format(value)
            if not value:
                sentence = _INSTRUCTIONS_WHEN_OFF.get(setting, sentence)
            if self.framework is not TRAINER:
                sentence += f" {self.framework.title} {NO_KEY}"
            yield self.instruct(sentence)

    def _keys_for(self, setting: str) -> dict[str, Any]:
        """The keys and values that give a setting its new value, under the user's own names."""
        writer = self.framework.writers.get(setting) or TRAINER.writers.get(setting)
        if writer is None and self._has_own_key(setting):
            writer = setting
        if writer is None:
            return {}
        if isinstance(writer, str):
            keys = {writer: getattr(self.new, setting, None)}
        else:
            keys = writer(self.new)
        return {self._users_name_for(key): value for key, value in keys.items()}

    def _remove_old_key(self, setting: str, keys: Mapping[str, Any]) -> Iterator[Edit]:
        old = self.setup.origins[setting]
        if old.kind == "file" and old not in map(self._origin, keys):
            yield self.instruct(f"Remove {old.key}.", old)

    def _takes(self, key: str) -> bool:
        return key in self.setup.arguments or (takes(self.framework, key) and not self._no_trainer)

    def _has_own_key(self, setting: str) -> bool:
        """Whether the user has a key for a setting. A rank counts only while LoRA stays on."""
        old, new = getattr(self.setup.settings, setting, None), getattr(self.new, setting, None)
        stated = self._users_name_for(setting) in self.setup.arguments
        return stated and (setting != "lora_rank" or bool(old and new))

    def _users_name_for(self, key: str) -> str:
        """The user's own name for a key, such as `model_max_length` for `max_length`."""
        for converters in KEYS_OF_SETTING.values():
            if converters.get(key) not in STANDARD_CONVERTERS:
                continue
            synonyms = [name for name, convert in converters.items() if convert is converters[key]]
            winner = self.setup.arguments.find(lambda value: value, *synonyms)
            for name in synonyms:
                if winner and self.setup.arguments.get(name) == winner:
                    return name
            break
        return key

    def write(self, keys: Mapping[str, Any]) -> Iterator[Edit]:
        """The edits that set some keys.

        A switch that is already off is not written, except that at least one key always is.
        """
        current = {key: self._current_value(key) for key in keys}
        wanted = {
            key: value.value if isinstance(value, IfAbsent) else value
            for key, value in keys.items()
            if not (isinstance(value, IfAbsent) and current[key] is not None)
        }
        already_off = [key for key, value in wanted.items() if not (value or _is_on(current[key]))]
        if len(already_off) == len(wanted):
            already_off = already_off[1:]
        for key in already_off:
            if wanted[key] is None or not key.endswith(_ON_UNLESS_WRITTEN):
                del wanted[key]
        sections: dict[str, dict[str, Any]] = {}
        for key, value in wanted.items():
            section, _, name = key.partition(".")
            if name and key not in self.setup.arguments:
                sections.setdefault(section, {})[name] = value
            elif value != current[key]:
                yield from self._write(key, value)
        for section, content in sections.items():
            yield from self._write_within(section, content)

    def _current_value(self, key: str) -> Any:
        if entry := self.setup.arguments.get(key):
            return entry.value
        return get(self._recipe.values, key) if self._recipe else None

    def _origin(self, key: str) -> Origin | None:
        # A framework's `adapt` may have derived the entry from a key of another name.
        entry = self.setup.arguments.get(key)
        if entry and entry.origin.key.replace("-", "_").endswith(key):
            return entry.origin
        if self._recipe and key in self._recipe.values:
            return self._recipe.origin(key)
        return None

    def _write(self, key: str, value: Any) -> Iterator[Edit]:
        origin, current = self._origin(key), self._current_value(key)
        if value is None:
            if origin:
                yield self.instruct(f"Remove {origin.key}.", origin)
        elif isinstance(value, list) and isinstance(current, list) and origin:  # Items to add
            for item in value:
                if item not in current:
                    yield Edit(origin.file, "yaml", f"- {item}", under=key)
        elif origin:
            yield self.replace(origin, value)
        elif self._recipe:
            yield entry_in(self._recipe, key, value)
        else:
            yield Edit(self._script, "flag", _flag(f"--{key}", value))

    def _write_within(self, section: str, content: dict[str, Any]) -> Iterator[Edit]:
        """Set keys of a section, which may be in the recipe, in a file of its own, or in a flag."""
        entry = self.setup.arguments.get(section)
        if self._recipe and isinstance(self._recipe.values.get(section), dict):
            yield from changes_in(self._recipe, content, section)
            return
        document = None
        with suppress(InputError):
            document = read_section(entry) if entry and entry.value else None
        if document and not document.parent:
            yield from changes_in(document, content)
        else:
            yield from self._write(section, (document.values if document else {}) | content)

    def replace(self, origin: Origin, value: Any) -> Edit:
        """The edit that replaces a value that the user wrote."""
        if document := self.setup.documents.get(origin.file):
            return entry_in(document, origin.key, value)
        if origin.in_code:
            return self.instruct(f"Set {origin.key} to {value!r}.", origin)
        file = origin.file.replace(COMMAND_LINE, "")
        return Edit(file, "flag", _flag(origin.key, value), origin.line if file else 0)


def changes_in(document: Document, content: Mapping[str, Any], section: str = "") -> Iterator[Edit]:
    """The edits that give a section of a file some values, and leave its other keys alone."""
    old = get(document.values, section, {}) if section else document.values
    for name, value in content.items():
        key = f"{section}.{name}" if section else name
        if isinstance(value, dict) and isinstance(old.get(name), dict):
            yield from changes_in(document, value, key)
        elif old.get(name) != value:
            yield entry_in(document, key, value)


def entry_in(document: Document, key: str, value: Any) -> Edit:
    """The edit that sets one key of a JSON or YAML file."""
    under, _, name = key.rpartition(".")
    line = document.lines.get(tuple(key.split(".")), 0)
    if isinstance(value, str) and values.is_switch_word(value) and not value.isdigit():
        value = value if value.lower() == "no" else values.switch(value)
    if document.syntax == "json":
        return Edit(document.file, "json", f'"{name}": {json.dumps(value)}', line, under)
    plain = {name: json.loads(json.dumps(value))}
    text = yaml.safe_dump(plain, sort_keys=False, width=1000, allow_unicode=True)
    return Edit(document.file, "yaml", text.rstrip(), line, under)


def _flag(key: str, value: Any) -> str:
    """`--name value`, or `name=value` where the user wrote it so."""
    listed = value if isinstance(value, tuple | list) else [value]
    texts = [item if isinstance(item, str) else json.dumps(item) for item in listed]
    if key.startswith("-"):
        return shlex.join([key, *texts])
    return shlex.quote(f"{key}={','.join(texts)}")


def _is_on(value: Any) -> bool:
    return bool(value) and str(value).lower() not in ("false", "none", "0")
