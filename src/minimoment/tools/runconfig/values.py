"""Converters, which turn a value as it was written into a typed one.

A converter raises ValueError with a description of what it expected, such as "a number". It
returns `UNDECIDED` if the value does not decide the setting. `Arguments.choose` then looks further.
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")
Converter = Callable[[Any], Any]
UNDECIDED: Any = object()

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


def when_on(result: Any, off: Any = UNDECIDED) -> Callable[[Any], Any]:
    """Build a converter for a switch that means `result` when it is on, and `off` otherwise."""
    return lambda value: result if switch(value) else off


def number(value: Any) -> float:
    try:
        result = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not abs(result) <= _LARGEST:
        raise ValueError("a number")
    return result


def amount(value: Any) -> float:
    """A number that is not negative."""
    result = number(value)
    if result < 0:
        raise ValueError("a number of 0 or more")
    return result


def fraction(value: Any) -> float:
    result = number(value)
    if not 0 <= result < 1:
        raise ValueError("at least 0 and below 1")
    return result


def integer(minimum: int) -> Callable[[Any], int]:
    """Build a converter for an integer of at least `minimum`."""

    def convert(value: Any) -> int:
        try:
            result = number(value)
        except ValueError:
            result = math.nan
        if not (result >= minimum and result.is_integer()):
            raise ValueError(f"a whole number of {minimum} or more")
        return int(result)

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
    """Names in lower case. `true` and `false` give no names."""
    return () if isinstance(value, bool) else tuple(name.lower() for name in names(value))


def one_of(choices: Mapping[str, T]) -> Callable[[Any], T]:
    """Build a converter that maps each of `choices` to its value, and refuses anything else."""

    def convert(value: Any) -> T:
        key = str(value).strip().lower().removesuffix(".0")
        if key not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return choices[key]

    return convert


def one_of_or_skip(choices: Mapping[str, Any]) -> Converter:
    """As `one_of`, but any other value leaves the setting undecided."""
    return lambda value: choices.get(str(value).strip().lower(), UNDECIDED)


def dtype(value: Any) -> str | None:
    """The name of a floating-point dtype, or None for "auto"."""
    key = str(value).strip().lower().removeprefix("torch.")
    if key != "auto" and key not in _DTYPES:
        raise ValueError("float32, bfloat16 or float16")
    return _DTYPES.get(key)


def degree(value: Any) -> int:
    """A degree of parallelism. Paddle writes -1 for no parallelism, which becomes 1."""
    return max(integer(-1)(value), 1)


def degree_above_one(value: Any) -> Any:
    """A degree of parallelism. A degree of 1 leaves the setting to other keys."""
    result = degree(value)
    return result if result > 1 else UNDECIDED


def splits_layers(value: Any) -> bool:
    """Whether a `device_map` spreads the model over GPUs: "auto" does, and "cuda:0" does not."""
    if isinstance(value, dict):
        return len(set(map(str, value.values()))) > 1
    return str(value).strip().lower().startswith(("auto", "balanced", "sequential", "true"))


def is_pattern(target: str) -> bool:
    """Whether PEFT would match a LoRA target as a regular expression."""
    return bool(re.search(r"[|*+(\\^$]", target))


def targets(value: Any) -> tuple[str, ...]:
    """LoRA's target modules. An empty tuple means every linear layer."""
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


def _memory(value: Any, *, limit: int, expected: str) -> int:
    """A size in bytes. "80GB", "80GiB" and 80 all mean 80 GiB, as they do in a GPU's name."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d*)?|\.\d+)\s*(?:([mgt])i?b?)?", str(value).lower())
    size = 0
    if match:
        count, unit = match.groups()
        size = int(float(count) * {"m": 2**20, "t": 2**40}.get(unit, 2**30))
    if not 0 < size <= limit:
        raise ValueError(f"{expected}, such as 80, 80GiB or 81920MiB")
    return size


def gpu_memory(value: Any) -> int:
    return _memory(value, limit=2**44, expected="the memory of one GPU")


def host_memory(value: Any) -> int:
    return _memory(value, limit=2**54, expected="the host's memory")


stage = one_of({str(level): level for level in range(4)})
device = one_of({"none": "none", "cpu": "cpu", "nvme": "nvme", "false": "none", "true": "cpu"})
