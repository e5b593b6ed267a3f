"""Lists of the names that a program takes, and what each does to memory.

A list is names between spaces, with `#` comments. A switch, which needs no value, ends in `?`.
A name that changes memory does so unless it is off (false, 0, empty). Where other values leave the
plan right, they follow an equals sign: `stage=pt,sft`.
"""

import re
from typing import Any, Literal, NamedTuple

from minimoment.tools.runconfig.origins import NotUnderstood, Sourced, brief

_OFF = ("false", "0", "", "no", "none", "[]", "{}")


class Name(NamedTuple):
    """`effect` is "none" also for a name that states a setting, since the plan then counts it."""

    switch: bool
    effect: Literal["none", "unmodelled", "saves"] = "none"
    idle: tuple[str, ...] = _OFF

    def objection(self, entry: Sourced) -> NotUnderstood | None:
        """Why the plan is not that of a run with this entry, if it is not."""
        if self.effect == "none" or entry.value is None or _word(entry.value) in self.idle:
            return None
        given = "" if entry.value is True else f"is {brief(entry.value, 40)}, which "
        if self.effect == "saves":
            return NotUnderstood(
                entry.origin, f"{given}can save memory that is not counted", only_saves=True
            )
        return NotUnderstood(entry.origin, f"{given}changes memory in a way that is not modelled")


Vocabulary = dict[str, Name]


def read_vocabulary(plain: str, unmodelled: str = "", savers: str = "") -> Vocabulary:
    found: Vocabulary = {}
    for effect, text in (("none", plain), ("unmodelled", unmodelled), ("saves", savers)):
        for word in re.sub("#.*", "", text).split():
            name, _, idle = word.partition("=")
            values = tuple(idle.split(",")) if idle else _OFF
            found[name.rstrip("?")] = Name(name.endswith("?"), effect, values)  # type: ignore[arg-type]
    return found


def _word(value: Any) -> str:
    return str(value).strip().lower().removesuffix(".0")
