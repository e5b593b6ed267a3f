"""Loads the lists of argument names in `names/`, and says what each argument does to memory.

A list has up to two YAML files. `names/generated/NAME.yaml` has the arguments of one release, and
`make argument-names` writes it from the framework's own classes. `names/curated/NAME.yaml` has what
those classes cannot tell. Their keys are:

    options         Names that take a value.
    switches        Names that need no value.
    excluded        Generated names that are left out of the list.
    not_modelled    Names that change memory in a way that `plan` does not count.
    saves_memory    Names that can only lower memory, by an amount that `plan` does not count.

The last two map each name to its harmless values. An empty list means "off": false, 0 or empty.
"""

from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml

from minimoment.tools.runconfig.origins import NotUnderstood, Sourced, short_repr

NAMES_FOLDER = Path(__file__).parent / "names"

Effect = Literal["none", "not_modelled", "saves_memory"]

_UNCOUNTED_EFFECTS: tuple[Effect, ...] = ("not_modelled", "saves_memory")
_OFF = ("false", "0", "", "no", "none", "[]", "{}")
#: This loader keeps every scalar as text, so that `no` and `1` stay as they are written.
_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class ArgumentInfo(NamedTuple):
    """What is known about one argument.

    Attributes:
        switch: Whether it can be given as a flag with no value.
        effect: Its effect on memory that `plan` does not count. An argument that states a setting
            has "none", because `plan` counts the setting.
        harmless_values: The values at which it does not have that effect.
    """

    switch: bool
    effect: Effect = "none"
    harmless_values: tuple[str, ...] = _OFF

    def uncounted_effect(self, entry: Sourced) -> NotUnderstood | None:
        """The remark to report, if this value changes memory in a way that is not counted."""
        if self.effect == "none" or entry.value is None:
            return None
        if str(entry.value).strip().lower().removesuffix(".0") in self.harmless_values:
            return None
        given = "" if entry.value is True else f"is {short_repr(entry.value, 40)}, which "
        if self.effect == "saves_memory":
            return NotUnderstood(
                entry.origin, f"{given}can save memory that is not counted", only_saves=True
            )
        return NotUnderstood(entry.origin, f"{given}changes memory in a way that is not modelled")


Vocabulary = dict[str, ArgumentInfo]


def read_names_files(list_name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The contents of a list's generated file, which may not exist, and of its curated file."""

    def read(file: Path) -> dict[str, Any]:
        return yaml.load(file.read_text(encoding="utf-8"), _Loader)

    generated_file = NAMES_FOLDER / "generated" / f"{list_name}.yaml"
    generated = read(generated_file) if generated_file.exists() else {}
    return generated, read(NAMES_FOLDER / "curated" / f"{list_name}.yaml")


def load_vocabulary(list_name: str) -> Vocabulary:
    """Combine a list's two files. Where they disagree, the curated file wins."""
    generated, curated = read_names_files(list_name)
    vocabulary: Vocabulary = {}
    for contents in (generated, curated):
        for name in contents.get("options", ()):
            vocabulary[name] = ArgumentInfo(switch=False)
        for name in contents.get("switches", ()):
            vocabulary[name] = ArgumentInfo(switch=True)
    for name in curated.get("excluded", ()):
        vocabulary.pop(name, None)
    for effect in _UNCOUNTED_EFFECTS:
        for name, harmless_values in curated.get(effect, {}).items():
            switch = name in vocabulary and vocabulary[name].switch
            vocabulary[name] = ArgumentInfo(switch, effect, tuple(harmless_values) or _OFF)
    return vocabulary
