"""The keys of a DeepSpeed JSON that any release from 0.11 to 0.20 reads, from `names/`."""

import re
from collections.abc import Iterator
from typing import Any

from minimoment.tools.runconfig.vocabulary import read_names_files

ZERO = "zero_optimization"
#: People write comments as keys, since JSON has none.
COMMENT_KEY = re.compile(r"[_#/$]|comment")


def _load_keys() -> dict[str, dict[str, list[str]]]:
    generated, curated = read_names_files("deepspeed")
    tables = {}
    for table in ("sections", "params"):
        keys: dict[str, set[str]] = {}
        for contents in (generated, curated):
            for section, names in contents[table].items():
                keys.setdefault(section, set()).update(names)
        tables[table] = {section: sorted(names) for section, names in keys.items()}
    for section in curated["unchecked_sections"]:
        tables["sections"].pop(section, None)
    return tables


#: "sections" has the keys of each section. A section that is not listed may hold anything.
#: "params" has the keys of an optimizer's or scheduler's "params", for each "type".
_KEYS = _load_keys()
#: For each section, the first release that refuses an unknown key in it or in its subsections.
REFUSING_FROM = {
    **dict.fromkeys((ZERO, "tensorboard", "csv_monitor", "wandb", "comms_logger"), "0"),
    **dict.fromkeys(("optimizer.params", "scheduler.params"), "0"),
    **dict.fromkeys(("fp16", "bf16", "bfloat16"), "0.17.1"),
}
#: The first release that may have keys which these lists lack.
FIRST_UNLISTED_RELEASE = "0.21"


def keys_of(section: str, kind: object = None) -> list[str]:
    """The keys of a section such as "fp16", or none if they are not listed.

    `kind` is the "type" beside a section called "params".
    """
    if section.endswith(".params"):
        return _KEYS["params"].get(str(kind).lower(), [])
    return _KEYS["sections"].get(section, [])


def unknown_keys(
    config: dict[str, Any], section: str = "", kind: object = None
) -> Iterator[tuple[str, str, list[str]]]:
    """Yield each key that no release reads, at any depth, as (section, key, the section's keys)."""
    known = keys_of(section, kind)
    if not known:
        return
    for key, value in config.items():
        if key not in known:
            yield section, key, known
        elif isinstance(value, dict):
            yield from unknown_keys(value, dotted(section, key), config.get("type"))


def dotted(section: str, key: str) -> str:
    return f"{section}.{key}" if section else key
