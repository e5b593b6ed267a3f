"""Turning what was written into typed values. Each raises ValueError with what it expected."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")
Converter = Callable[[Any], Any]

_TRUE = ("true", "t", "yes", "y", "on", "1")
_FALSE = ("false", "f", "no", "n", "off", "0")
_LARGEST = 2**63
_DTYPES = {
    **dict.fromkeys(("float32", "fp32", "float"), "float32"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
    **dict.fromkeys(("float16", "fp16", "half"), "float16"),
}


def is_switch_word(word: str) -> bool:
    return word.lower() in _TRUE + _FALSE


def switch(value: Any) -> bool:
    word = str(value).strip().lower()
    if not is_switch_word(word):
        raise ValueError("true or false")
    return word in _TRUE


def when_on(result: Any, off: Any = ...) -> Callable[[Any], Any]:
    """A converter for a switch that stands for a value of another setting."""
    return lambda value: result if switch(value) else off


def number(value: Any) -> float:
    try:
        found = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        found = math.nan
    if not abs(found) <= _LARGEST:
        raise ValueError("a number")
    return found


def amount(value: Any) -> float:
    if (found := number(value)) < 0:
        raise ValueError("a number of 0 or more")
    return found


def fraction(value: Any) -> float:
    if not 0 <= (found := number(value)) < 1:
        raise ValueError("at least 0 and below 1")
    return found


def whole(least: int) -> Callable[[Any], int]:
    def convert(value: Any) -> int:
        try:
            found = number(value)
        except ValueError:
            found = math.nan
        if not (found >= least and found.is_integer()):
            raise ValueError(f"a whole number of {least} or more")
        return int(found)

    return convert


def text(value: Any) -> str:
    if isinstance(value, bool | dict | list):
        raise ValueError("a name")
    return str(value).strip()


def word(value: Any) -> str:
    """A name in lower case. YAML reads a bare `no` as false."""
    return "no" if value is False else text(value).lower()


def names(value: Any) -> tuple[str, ...]:
    """A list, or names separated by commas or spaces."""
    listed = value if isinstance(value, list) else [value]
    if any(isinstance(item, bool | dict | list) for item in listed):
        raise ValueError("a list of names")
    return tuple(re.findall(r"""[^\s,"'\[\]]+""", " ".join(map(str, listed))))


def words(value: Any) -> tuple[str, ...]:
    """Names in lower case. A switch has none."""
    return () if isinstance(value, bool) else tuple(name.lower() for name in names(value))


def one_of(choices: Mapping[str, T]) -> Callable[[Any], T]:
    def convert(value: Any) -> T:
        key = str(value).strip().lower().removesuffix(".0")
        if key not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return choices[key]

    return convert


def some_of(choices: Mapping[str, Any]) -> Converter:
    """A converter for a key whose other values decide nothing."""
    return lambda value: choices.get(str(value).strip().lower(), ...)


def dtype(value: Any) -> str | None:
    """None for "auto"."""
    key = str(value).strip().lower().removeprefix("torch.")
    if key != "auto" and key not in _DTYPES:
        raise ValueError("float32, bfloat16 or float16")
    return _DTYPES.get(key)


def degree(value: Any) -> int:
    """Of parallelism. Paddle spells none as -1."""
    return max(whole(-1)(value), 1)


def split(value: Any) -> Any:
    """A degree of parallelism that, at 1, leaves the setting to other keys."""
    return found if (found := degree(value)) > 1 else ...


def splits_layers(value: Any) -> bool:
    """Whether a `device_map` spreads the model, where "cuda:0" keeps it on one GPU."""
    if isinstance(value, dict):
        return len(set(map(str, value.values()))) > 1
    return str(value).strip().lower().startswith(("auto", "balanced", "sequential", "true"))


def is_pattern(target: str) -> bool:
    """Whether PEFT would match a LoRA target as a regular expression."""
    return bool(re.search(r"[|*+(\\^$]", target))


def targets(value: Any) -> tuple[str, ...]:
    if isinstance(value, str) and is_pattern(value):
        return (value,)
    named = names(value)
    return () if {name.lower() for name in named} & {"all", "all-linear"} else named


def attention(value: Any) -> str:
    name = str(value).strip().lower()
    if re.search("flash|flex|xformers|sage|^(fa2|fa3|true)$", name):
        return "flash"
    if name not in ("sdpa", "auto", "eager", "disabled", "off", "false"):
        raise ValueError("eager, sdpa or flash")
    return "sdpa" if name in ("sdpa", "auto") else "eager"


def memory(value: Any) -> int:
    """Bytes. Cards sold as "80GB" hold 80 GiB, so both spellings and a bare number are binary."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d*)?|\.\d+)\s*(?:([mgt])i?b?)?", str(value).lower())
    size = int(float(found[1]) * 2 ** {"m": 20, "t": 40}.get(found[2], 30)) if found else 0
    if not 0 < size <= 2**44:
        raise ValueError("the memory of one GPU, such as 80, 80GiB or 81920MiB")
    return size


stage = one_of({str(level): level for level in range(4)})
device = one_of({"none": "none", "cpu": "cpu", "nvme": "nvme", "false": "none", "true": "cpu"})
