"""The `--optim` names and the `--optim_args` that go with them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from minimoment.core.errors import InputError, check_choice, nearest
from minimoment.core.optimizers import NAMES, OPTIMIZERS
from minimoment.kernels.codecs.base import MOMENTS
from minimoment.kernels.codecs.remainder import REMAINDERS
from minimoment.step.options import BACKENDS


def _number_or_none(text: str) -> float | None:
    return None if text.lower() == "none" else float(text)


_OPTIONS: dict[str, tuple[Callable[[str], Any], Collection[Any] | None]] = {
    "moments": (str, MOMENTS),
    "master_bits": (int, REMAINDERS),
    "backend": (str, BACKENDS),
    "seed": (int, None),
    "max_grad_norm": (float, None),
    "max_grad_ratio": (_number_or_none, None),
}


@dataclass(frozen=True)
class Recipe:
    """One of our optimizers, with the keyword arguments that the user chose for it."""

    algorithm: str
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def class_name(self) -> str:
        return OPTIMIZERS[self.algorithm].class_name


def parse_recipe(optim: str, optim_args: str | None = None) -> Recipe:
    """Read `--optim adamw_mini --optim_args "moments=fp8,master_bits=24"`."""
    check_choice("optim", optim, NAMES)
    return Recipe(NAMES[optim], parse_options(optim_args))


def parse_options(optim_args: str | None) -> dict[str, Any]:
    """Read `key=value` pairs, separated by commas, into keyword arguments."""
    options: dict[str, Any] = {}
    for pair in filter(str.strip, (optim_args or "").split(",")):
        key, equals, text = (part.strip() for part in pair.partition("="))
        if key not in _OPTIONS:
            raise InputError(f"optim_args has no option {key!r}. {nearest(key, _OPTIONS)}")
        if not equals or key in options:
            raise InputError(f"optim_args needs exactly one value for {key}, as {key}=VALUE.")
        convert, choices = _OPTIONS[key]
        try:
            options[key] = convert(text)
        except ValueError:
            kind = "a whole number" if convert is int else "a number"
            raise InputError(f"optim_args: {key} must be {kind}, not {text!r}.") from None
        if choices:
            check_choice(key, options[key], choices)
    return options
