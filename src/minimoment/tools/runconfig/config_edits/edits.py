"""Where a key goes among a set-up's files, and how it is written there."""

import json
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import yaml

from minimoment.core.errors import InputError
from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.frameworks import FRAMEWORKS, PLAIN, SPELLINGS, TRAINER, takes
from minimoment.tools.runconfig.frameworks._writers import IfAbsent
from minimoment.tools.runconfig.merge.setup import Setup
from minimoment.tools.runconfig.origins import Origin
from minimoment.tools.runconfig.parse.documents import Document, read_section
from minimoment.tools.runconfig.settings import RunSettings
from minimoment.tools.runconfig.translate.deepspeed import get
from minimoment.tools.runconfig.translate.sources import COMMAND_LINE

NO_KEY = "has no key for it."
#: What to do where no key gives a setting, as in a script of one's own.
_IN_WORDS = {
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
#: Settings that several keys of one framework can state, of which the old one may win.
_OF_RIVAL_KEYS = ("requested_optim", "attn_implementation")
_ON_UNLESS_WRITTEN = ("reshard_after_forward", "momentum", "factor_embeddings")
_IN_THE_JSON = ("batch_size", "gradient_accumulation_steps", "mixed_precision")
_IN_WORDS_WHEN_OFF = {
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
    """Writes keys into a set-up's files, so that it gets the settings `new`."""

    def __init__(self, setup: Setup, new: RunSettings) -> None:
        self.setup, self.new, self.framework = setup, new, FRAMEWORKS[setup.framework]
        kinds = {kind: file for file, kind in setup.files.items()}
        self._script = kinds.get("script", "").replace(COMMAND_LINE, "")
        recipes = [file for kind, file in kinds.items() if kind in FRAMEWORKS]
        # A script that calls DeepSpeed itself has none of the Trainer's arguments.
        self._raw = bool(setup.deepspeed and setup.deepspeed.raw)
        self._recipe = setup.documents[recipes[-1]] if recipes else None

    def say(self, sentence: str, origin: Origin | None = None) -> Edit:
        file = origin.file.replace(COMMAND_LINE, "") if origin else ""
        return Edit(file, "words", sentence, origin.line if origin and file else 0)

    def export(self, name: str, value: object) -> Edit:
        entry = self.setup.arguments.get(name)
        if entry and entry.origin.file in self.setup.documents:
            return self.replace(entry.origin, value)
        line = entry.origin.line if entry and self._script else 0
        return Edit(self._script, "env", f"{name}={shlex.quote(str(value))}", line)

    def write_setting(self, setting: str) -> Iterator[Edit]:
        value = getattr(self.new, setting, None)
        writer = self.framework.writes.get(setting)
        if writer is None and setting in TRAINER.writes:
            writer = TRAINER.writes[setting]
        elif writer is None and self._has_own_key(setting):
            writer = setting
        keys = {writer: value} if isinstance(writer, str) else writer(self.new) if writer else {}
        keys = {self._as_written(key): each for key, each in keys.items()}
        if keys and all(self._takes(key) for key in keys):
            yield from self.write(keys)
            if setting in _OF_RIVAL_KEYS:
                yield from self._remove_rival(setting, keys)
        elif not (self._raw and setting in _IN_THE_JSON):
            usual = _IN_WORDS.get(setting, f"Set {setting} to {{}}.").format(value)
            sentence = usual if value else _IN_WORDS_WHEN_OFF.get(setting, usual)
            own = "" if self.framework is TRAINER else f" {self.framework.title} {NO_KEY}"
            yield self.say(sentence + own)

    def _remove_rival(self, setting: str, keys: Mapping[str, Any]) -> Iterator[Edit]:
        old = self.setup.origins[setting]
        if old.kind == "file" and old not in map(self._origin, keys):
            yield self.say(f"Remove {old.key}.", old)

    def _takes(self, key: str) -> bool:
        return key in self.setup.arguments or (takes(self.framework, key) and not self._raw)

    def _has_own_key(self, setting: str) -> bool:
        """Whether a key of the user's decides a setting. A rank does so only while LoRA is on."""
        old, new = getattr(self.setup.settings, setting, None), getattr(self.new, setting, None)
        stated = self._as_written(setting) in self.setup.arguments
        return stated and (setting != "lora_rank" or bool(old and new))

    def _as_written(self, key: str) -> str:
        """The user's own name for a key, such as `model_max_length` for `max_length`."""
        for keys in SPELLINGS.values():
            if keys.get(key) in PLAIN:
                same = [name for name, convert in keys.items() if convert is keys[key]]
                found = self.setup.arguments.find(lambda value: value, *same)
                return next(
                    (n for n in same if found and self.setup.arguments.get(n) == found), key
                )
        return key

    def write(self, keys: Mapping[str, Any]) -> Iterator[Edit]:
        """The edits for some keys. Of several, one that is off is written only where it is on."""
        present = {key: self._present(key) for key in keys}
        wanted = {
            key: value.value if isinstance(value, IfAbsent) else value
            for key, value in keys.items()
            if not (isinstance(value, IfAbsent) and present[key] is not None)
        }
        idle = [key for key, value in wanted.items() if not (value or _is_on(present[key]))]
        for key in idle[1:] if len(idle) == len(wanted) else idle:
            if wanted[key] is None or not key.endswith(_ON_UNLESS_WRITTEN):
                del wanted[key]
        sections: dict[str, dict[str, Any]] = {}
        for key, value in wanted.items():
            section, _, name = key.partition(".")
            if name and key not in self.setup.arguments:
                sections.setdefault(section, {})[name] = value
            elif value != present[key]:
                yield from self._write(key, value)
        for section, held in sections.items():
            yield from self._write_within(section, held)

    def _present(self, key: str) -> Any:
        if entry := self.setup.arguments.get(key):
            return entry.value
        return get(self._recipe.values, key) if self._recipe else None

    def _origin(self, key: str) -> Origin | None:
        # An entry may be one that its framework's reader made up from another key.
        entry = self.setup.arguments.get(key)
        if entry and entry.origin.key.replace("-", "_").endswith(key):
            return entry.origin
        if self._recipe and key in self._recipe.values:
            return self._recipe.origin(key)
        return None

    def _write(self, key: str, value: Any) -> Iterator[Edit]:
        origin, present = self._origin(key), self._present(key)
        if value is None:
            yield from [self.say(f"Remove {origin.key}.", origin)] if origin else ()
        elif isinstance(value, list) and isinstance(present, list) and origin:  # Items to add
            for item in (item for item in value if item not in present):
                yield Edit(origin.file, "yaml", f"- {item}", under=key)
        elif origin:
            yield self.replace(origin, value)
        elif self._recipe:
            yield entry_in(self._recipe, key, value)
        else:
            yield Edit(self._script, "flag", _flag(f"--{key}", value))

    def _write_within(self, section: str, held: dict[str, Any]) -> Iterator[Edit]:
        entry = self.setup.arguments.get(section)
        if self._recipe and isinstance(self._recipe.values.get(section), dict):
            yield from changes_in(self._recipe, held, section)
            return
        document = None
        with suppress(InputError):
            document = read_section(entry) if entry and entry.value else None
        if document and not document.holder:
            yield from changes_in(document, held)
        else:
            yield from self._write(section, (document.values if document else {}) | held)

    def replace(self, origin: Origin, value: Any) -> Edit:
        """Another value in the place of one that the user wrote."""
        if document := self.setup.documents.get(origin.file):
            return entry_in(document, origin.key, value)
        file = origin.file.replace(COMMAND_LINE, "")
        return Edit(file, "flag", _flag(origin.key, value), origin.line if file else 0)


def changes_in(document: Document, held: Mapping[str, Any], section: str = "") -> Iterator[Edit]:
    """The edits that give a section of a file some values, and leave its other keys alone."""
    old = get(document.values, section, {}) if section else document.values
    for name, value in held.items():
        key = f"{section}.{name}" if section else name
        if isinstance(value, dict) and isinstance(old.get(name), dict):
            yield from changes_in(document, value, key)
        elif old.get(name) != value:
            yield entry_in(document, key, value)


def entry_in(document: Document, key: str, value: Any) -> Edit:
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
