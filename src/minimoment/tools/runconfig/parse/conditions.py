"""Whether a command succeeds, as far as a script's own text tells. None is "only a run would"."""

import operator
from collections.abc import Sequence

from minimoment.tools.runconfig.parse.words import Word

_OF_NUMBERS = {"-eq": operator.eq, "-ne": operator.ne, "-gt": operator.gt}
_OF_NUMBERS |= {"-ge": operator.ge, "-lt": operator.lt, "-le": operator.le}
#: Commands that a script relies on to succeed, as in `cd work && SIZE=4`.
_RELIED_ON = {"cd", "conda", "echo", "mkdir", "module", "pushd", "set", "source", ".", ":", "true"}


def succeeds(words: Sequence[Word]) -> bool | None:
    name = words[0].text
    if name not in ("[", "[[", "test"):
        return True if name in _RELIED_ON else False if name == "false" else None
    if not all(word.certain for word in words):
        return None
    return _holds([word.text for word in (words[1:] if name == "test" else words[1:-1])])


def negated(outcome: bool | None) -> bool | None:
    return None if outcome is None else not outcome


def _holds(test: list[str]) -> bool | None:
    match test:
        case ["!", *rest] if len(rest) <= 3:
            return negated(_holds(rest))
        case ["-n" | "-z" as sign, text]:
            return bool(text) == (sign == "-n")
        case [left, "=" | "==" | "!=" as sign, right] if not set(right) & set("*?["):
            return (left == right) == (sign != "!=")
        case [left, sign, right] if sign in _OF_NUMBERS and _is_number(left) and _is_number(right):
            return bool(_OF_NUMBERS[sign](int(left), int(right)))
    return None


def _is_number(text: str) -> bool:
    return text.isdecimal() and len(text) < 19
