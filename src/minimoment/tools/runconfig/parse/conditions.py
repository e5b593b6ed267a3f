"""Decides whether a shell command succeeds, as far as the script's own text shows.

`shell.py` uses this to choose a branch. None means that only running the script would tell.
"""

import operator
from collections.abc import Sequence

from minimoment.tools.runconfig.parse.expansion import Word

_NUMBER_COMPARISONS = {"-eq": operator.eq, "-ne": operator.ne, "-gt": operator.gt}
_NUMBER_COMPARISONS |= {"-ge": operator.ge, "-lt": operator.lt, "-le": operator.le}
#: Commands that a script relies on to succeed, as in `cd work && SIZE=4`.
_ASSUMED_TO_SUCCEED = {
    "cd",
    "conda",
    "echo",
    "mkdir",
    "module",
    "pushd",
    "set",
    "source",
    ".",
    ":",
    "true",
}


def succeeds(words: Sequence[Word]) -> bool | None:
    name = words[0].text
    if name in _ASSUMED_TO_SUCCEED:
        return True
    if name == "false":
        return False
    if name not in ("[", "[[", "test") or not all(word.certain for word in words):
        return None
    operands = words[1:] if name == "test" else words[1:-1]
    return _evaluate_test([word.text for word in operands])


def negated(outcome: bool | None) -> bool | None:
    return None if outcome is None else not outcome


def _evaluate_test(test: list[str]) -> bool | None:
    match test:
        case ["!", *rest] if len(rest) <= 3:
            return negated(_evaluate_test(rest))
        case ["-n" | "-z" as sign, text]:
            return bool(text) == (sign == "-n")
        case [left, "=" | "==" | "!=" as sign, right] if not set(right) & set("*?["):
            return (left == right) == (sign != "!=")
        case [left, sign, right] if (
            sign in _NUMBER_COMPARISONS and _is_number(left) and _is_number(right)
        ):
            return bool(_NUMBER_COMPARISONS[sign](int(left), int(right)))
    return None


def _is_number(text: str) -> bool:
    return text.isdecimal() and len(text) < 19
