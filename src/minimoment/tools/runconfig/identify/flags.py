"""Reads flags: `--name value`, `--name=value` or a bare switch, with dashes or underscores.

Whether the next word is a flag's value depends on the flag, so this needs the frameworks' names.
"""

import os
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches

from minimoment.core.errors import InputError
from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.arguments import ArgumentLayer, Unknown
from minimoment.tools.runconfig.frameworks import ALL_ARGUMENTS, SECTIONS
from minimoment.tools.runconfig.origins import Origin, Sourced, short_repr
from minimoment.tools.runconfig.parse.expansion import OPTIONAL, Word
from minimoment.tools.runconfig.parse.grammar import UNKNOWN

#: Flags that take several words.
_LIST_FLAGS = {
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
    """Yield each flag with its values. A word that belongs to no flag is yielded with None."""
    remaining = deque(words)
    while remaining:
        word = remaining.popleft()
        if not is_flag(word.text):
            yield None, [word]
            continue
        flag_values: list[Word] = []
        while remaining and (
            _is_value_of(word.text, remaining[0].text, is_first=not flag_values)
            or _continues_data_files(word.text, flag_values, remaining[0].text)
        ):
            flag_values.append(remaining.popleft())
        yield word, flag_values


def _continues_data_files(flag: str, given: list[Word], word: str) -> bool:
    """Whether `word` is the second file in `--dataset a.json b.json`, and so not a config."""
    is_json = all(text.endswith(".json") for text in (word, *(value.text for value in given)))
    return bool(given and is_json and re.search("data|files", flag)) and not is_flag(word)


def _flag_name(flag: str) -> str:
    return flag[2:].partition("=")[0].replace("-", "_")


def _negated_switch(name: str) -> str | None:
    """The switch that `no_NAME` turns off."""
    plain = name.removeprefix("no_")
    return plain if name not in ALL_ARGUMENTS and _is_switch(plain) else None


def _is_switch(name: str) -> bool:
    return name in ALL_ARGUMENTS and ALL_ARGUMENTS[name].switch


def _is_value_of(flag: str, word: str, *, is_first: bool) -> bool:
    """Whether `word` is a value of the flag before it. `is_first` if the flag has none yet."""
    name = _flag_name(flag)
    if "=" in flag or is_flag(word) or _negated_switch(name):
        return False
    if not is_first:
        is_file = names_a_file(word) or os.path.isfile(word.replace(UNKNOWN, ""))
        return name in _LIST_FLAGS and not is_file
    if not _is_switch(name):
        return True
    if UNKNOWN in word:  # A variable is the switch's value, unless its name suggests more flags.
        return not re.search("@|[*]|arg|opt|flag|extra|param", word.lower())
    # Any word but a file is taken as the value, so that `--bf16 ture` is refused as a wrong one.
    is_file = names_a_file(word) or " " in word or word == "-"
    return values.is_switch_word(word) or not (is_file or os.path.isfile(word))


def read_flags(
    words: Sequence[Word], origin: Callable[[str, int], Origin]
) -> tuple[ArgumentLayer, list[Word]]:
    """Return the flags by name, and the words that belong to no flag.

    `origin` builds the origin of a flag from its key and its line.
    """
    layer: ArgumentLayer = {}
    positional: list[Word] = []
    for flag, value_words in group_words(words):
        if flag is None:
            positional += value_words
            continue
        key, equals, inline_value = flag.text.partition("=")
        texts = [inline_value] if equals else [word.text for word in value_words]
        name, value = _flag_name(key), _flag_value(texts)
        if switch := _negated_switch(name):
            name, value = switch, False
        place = origin(key.replace(UNKNOWN, ""), flag.line)
        # A flag that only some branches of the script pass does not override an earlier one.
        if flag.marker == OPTIONAL and name in layer:
            value, place = layer[name].value, layer[name].origin
        elif flag.marker == OPTIONAL:
            value = _as_unknown(texts)
        doubtful = any(word.marker for word in (flag, *value_words))
        layer[name] = Sourced(value, replace(place, doubtful=doubtful))
    return layer, positional


def _flag_value(texts: list[str]) -> object:
    if not texts:
        return True
    if any(UNKNOWN in text for text in texts):
        return _as_unknown(texts)
    if len(texts) > 1:
        return texts
    return None if texts[0] in ("None", "null") else texts[0]


def _as_unknown(texts: list[str]) -> Unknown:
    return Unknown(" ".join(texts).replace(UNKNOWN, ""))


def read_typed_flags(flags: Sequence[str]) -> ArgumentLayer:
    """Read the flags that were typed for minimoment itself. An unknown name is an error here."""
    layer, rest = read_flags([Word(flag) for flag in flags], lambda key, _: Origin("flag", key))
    check_names(layer)
    if rest:
        raise InputError(f"{short_repr(rest[0].text)} belongs to no flag. A flag begins with --.")
    return layer


def check_names(layer: ArgumentLayer) -> None:
    """Refuse a flag that no framework takes, or that lacks its value."""
    for name, entry in layer.items():
        if name not in ALL_ARGUMENTS and name not in SECTIONS:
            close = get_close_matches(name.lower(), ALL_ARGUMENTS, n=1)
            hint = f"Did you mean --{close[0]}?" if close else "Flags are spelt as the Trainer's."
            raise entry.origin.error(f"is not a flag of minimoment or of a Trainer. {hint}")
        if entry.value is True and not _is_switch(name) and name not in ("fsdp", "flash_attn"):
            raise entry.origin.error("needs a value.")


def split_words(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split a command's words into files and flags, in whatever order they were typed."""
    files: list[str] = []
    flags: list[str] = []
    for flag, following in group_words([Word(word) for word in words]):
        if flag is not None:
            flags += [flag.text, *(word.text for word in following)]
        elif re.fullmatch(r"(-|[–—]+-?)[A-Za-z]\S*", following[0].text):
            raise Origin("flag", following[0].text).error(
                "is not a flag: begin it with two hyphens."
            )
        else:
            files.append(following[0].text)
    return files, flags
