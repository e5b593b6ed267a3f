"""Flags as typed: `--name value`, `--name=value`, a bare switch, with dashes or underscores."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches

from minimoment.core.errors import InputError
from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.arguments import Layer, Unknown
from minimoment.tools.runconfig.frameworks import KNOWN, SECTIONS
from minimoment.tools.runconfig.origins import Origin, Sourced, brief
from minimoment.tools.runconfig.parse.grammar import UNKNOWN
from minimoment.tools.runconfig.parse.words import OPTIONAL, Word

#: Flags that take several words.
_LISTS = {
    *("lora_target", "lora_target_modules", "target_modules", "optim_target_modules"),
    *("modules_to_save", "lora_modules_to_save", "additional_target", "label_names"),
    *("fsdp", "sharding", "report_to", "dataset", "val_dataset", "external_plugins"),
    *("reward_funcs", "cached_dataset", "freeze_parameters", "trainable_parameters"),
}
_FILE_ENDINGS = (".json", ".yaml", ".yml", ".sh", ".bash", ".slurm", ".sbatch")


def names_a_file(word: str) -> bool:
    return word.lower().endswith(_FILE_ENDINGS)


def is_flag(word: str) -> bool:
    return bool(re.match(r"--[A-Za-z]", word))


def group_words(words: Sequence[Word]) -> Iterator[tuple[Word | None, list[Word]]]:
    """Each flag with its values, and each other word alone under None."""
    at = 0
    while at < len(words):
        flag, at = words[at], at + 1
        if not is_flag(flag.text):
            yield None, [flag]
            continue
        start, name = at, _name(flag.text)
        while at < len(words) and "=" not in flag.text and _takes(name, words[at].text, at - start):
            at += 1
        yield flag, list(words[start:at])


def _name(flag: str) -> str:
    return flag[2:].partition("=")[0].replace("-", "_")


def _negated(name: str) -> str | None:
    """The switch that `no_NAME` turns off."""
    plain = name.removeprefix("no_")
    return plain if name not in KNOWN and _is_switch(plain) else None


def _is_switch(name: str) -> bool:
    return name in KNOWN and KNOWN[name].switch


def _takes(name: str, word: str, taken: int) -> bool:
    if is_flag(word) or _negated(name):
        return False
    if taken:
        is_file = names_a_file(word) or os.path.isfile(word.replace(UNKNOWN, ""))
        return name in _LISTS and not is_file
    if _is_switch(name):
        if UNKNOWN in word:  # Its value, unless the variable looks like a place for more flags.
            return not re.search("@|[*]|arg|opt|flag|extra|param", word.lower())
        # Any other word is taken too, so that `--bf16 ture` is refused as a value.
        is_file = names_a_file(word) or " " in word or word == "-"
        return values.is_switch_word(word) or not (is_file or os.path.isfile(word))
    return True


def read_flags(
    words: Sequence[Word], origin: Callable[[str, int], Origin]
) -> tuple[Layer, list[Word]]:
    """The flags by name, and the words that belong to none."""
    layer: Layer = {}
    rest: list[Word] = []
    for flag, taken in group_words(words):
        if flag is None:
            rest += taken
            continue
        spelt, equals, inline = flag.text.partition("=")
        name, given = _name(spelt), [inline] if equals else [word.text for word in taken]
        value: object = given if len(given) > 1 else given[0] if given else True
        if any(UNKNOWN in text for text in given):
            value = Unknown(" ".join(given).replace(UNKNOWN, ""))
        elif value in ("None", "null"):
            value = None
        if plain := _negated(name):
            name, value = plain, False
        place = origin(spelt.replace(UNKNOWN, ""), flag.line)
        if flag.doubt == OPTIONAL and name in layer:
            value, place = layer[name].value, layer[name].origin
        elif flag.doubt == OPTIONAL:
            value = Unknown(" ".join(given).replace(UNKNOWN, ""))
        doubtful = any(word.doubt for word in (flag, *taken))
        layer[name] = Sourced(value, replace(place, doubtful=doubtful))
    return layer, rest


def read_typed_flags(flags: Sequence[str]) -> Layer:
    """Flags that were typed for minimoment itself, where a name that nobody takes is a mistake."""
    layer, rest = read_flags([Word(flag) for flag in flags], lambda key, _: Origin("flag", key))
    check_names(layer)
    if rest:
        raise InputError(f"{brief(rest[0].text)} belongs to no flag. A flag begins with --.")
    return layer


def check_names(layer: Layer) -> None:
    for name, entry in layer.items():
        if name not in KNOWN and name not in SECTIONS:
            close = get_close_matches(name.lower(), KNOWN, n=1)
            hint = f"Did you mean --{close[0]}?" if close else "Flags are spelt as the Trainer's."
            raise entry.origin.error(f"is not a flag of minimoment or of a Trainer. {hint}")
        if entry.value is True and not _is_switch(name) and name not in ("fsdp", "flash_attn"):
            raise entry.origin.error("needs a value.")


def split_words(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Tell a command's files from its flags, in whatever order they were typed."""
    found: list[str] = []
    flags: list[str] = []
    for flag, taken in group_words([Word(word) for word in words]):
        if flag is not None:
            flags += [flag.text, *(word.text for word in taken)]
        elif re.fullmatch(r"(-|[–—]+-?)[A-Za-z]\S*", taken[0].text):
            raise Origin("flag", taken[0].text).error("is not a flag: begin it with two hyphens.")
        else:
            found.append(taken[0].text)
    return found, flags
