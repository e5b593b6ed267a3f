"""The `--optim` names and the `--optim_args` that go with them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from minimoment.core.algorithms import OPTIM_NAMES, OPTIMIZERS
from minimoment.core.errors import InputError, check_choice, choices_hint
from minimoment.kernels.codecs.base import MOMENTS
from minimoment.kernels.codecs.remainder import REMAINDERS
from minimoment.kernels.formats import Format
from minimoment.step.options import BACKENDS, check_factoring, check_muon_beta

#: The `max_grad_ratio` that replaces a trainer's `max_grad_norm` under `step_in_backward`, where
#: the global norm is not known in time.
RATIO_IN_BACKWARD = 2.0
#: The values of `layerwise`'s `clip`. The first is the default.
CLIPS = ("exact", "predicted")
#: The options that say when a trainer steps. The optimizer's constructor does not take them.
_MODES = ("step_in_backward", "layerwise", "clip", "offload")


def _parse_bool(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError(text)
    return text.lower() == "true"


def _parse_optional_float(text: str) -> float | None:
    return None if text.lower() == "none" else float(text)


#: For each option: how to parse its text, and its choices if they are limited.
OPTIONS: dict[str, tuple[Callable[[str], Any], Collection[Any] | None]] = {
    "moments": (str, MOMENTS),
    "master_bits": (int, REMAINDERS),
    "momentum": (_parse_bool, None),
    "factor_embeddings": (_parse_bool, None),
    "step_in_backward": (_parse_bool, None),
    "layerwise": (_parse_bool, None),
    "clip": (str, CLIPS),
    "offload": (_parse_bool, None),
    "backend": (str, BACKENDS),
    "seed": (int, None),
    "max_grad_norm": (float, None),
    "max_grad_ratio": (_parse_optional_float, None),
    "muon_beta": (float, None),
}


@dataclass(frozen=True)
class Recipe:
    """One of our optimizers, with the options that the user chose for it."""

    algorithm: str
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_factoring(self.algorithm, self.factor_embeddings)
        if "muon_beta" in self.options:
            if not OPTIMIZERS[self.algorithm].muon:
                raise InputError(f"muon_beta is for muon_factored, not for {self.class_name}.")
            check_muon_beta(self.options["muon_beta"])
        if self.offload and not self.layerwise:
            raise InputError("optim_args: offload is built on layerwise. Remove layerwise=false.")
        if self.layerwise and self.in_backward:
            mode = "offload" if self.offload else "layerwise"
            raise InputError(
                f"optim_args has both {mode} and step_in_backward. Keep {mode}, which trains "
                "as the ordinary step does, or step_in_backward, which needs nothing on the host."
            )
        if "clip" in self.options and not self.layerwise:
            raise InputError("optim_args: clip is for layerwise. Add layerwise=true, or remove it.")

    @property
    def class_name(self) -> str:
        return OPTIMIZERS[self.algorithm].class_name

    @property
    def factor_embeddings(self) -> bool:
        return self.options.get("factor_embeddings", True)

    @property
    def in_backward(self) -> bool:
        """Whether the trainer must call the optimizer's `step_in_backward()`."""
        return self.options.get("step_in_backward", False)

    @property
    def layerwise(self) -> bool:
        """Whether the trainer must call `minimoment.layerwise()`."""
        return self.options.get("layerwise", self.offload)

    @property
    def offload(self) -> bool:
        """Whether the blocks' weights and state stay on the host."""
        return self.options.get("offload", False)

    @property
    def clip(self) -> str:
        return self.options.get("clip", CLIPS[0])

    def arguments(self, max_grad_norm: float | None = None) -> dict[str, Any]:
        """The constructor's keyword arguments, for a trainer that clips to this norm."""
        arguments = {k: v for k, v in self.options.items() if k not in _MODES}
        if (
            self.in_backward
            and max_grad_norm
            and OPTIMIZERS[self.algorithm].second_moment != "adamw"
        ):
            arguments.setdefault("max_grad_ratio", RATIO_IN_BACKWARD)
        return arguments

    def format_of(self, dtype: str) -> Format:
        """The format for weights of this dtype. `Format.for_shape` completes it for each tensor."""
        chosen = {
            key: self.options[key] for key in self.options.keys() & {"moments", "master_bits"}
        }
        return Format(dtype, has_momentum=self.options.get("momentum", True), **chosen)


def parse_recipe(optim: str, optim_args: str | None = None) -> Recipe:
    """Read `--optim adamw_mini --optim_args "moments=fp8,master_bits=24"`."""
    check_choice("optim", optim, OPTIM_NAMES)
    return Recipe(OPTIM_NAMES[optim], parse_options(optim_args))


def asks_for_layerwise(optim_args: str | None) -> bool:
    return _asks_for("layerwise", optim_args) or asks_for_offload(optim_args)


def asks_for_offload(optim_args: str | None) -> bool:
    return _asks_for("offload", optim_args)


def _asks_for(option: str, optim_args: str | None) -> bool:
    """Unlike `parse_options`, this also reads the options of another library's optimizer."""
    return f"{option}=true" in (optim_args or "").lower().replace(" ", "").split(",")


def parse_options(optim_args: str | None) -> dict[str, Any]:
    """Read `key=value` pairs, separated by commas, into keyword arguments."""
    options: dict[str, Any] = {}
    for pair in filter(str.strip, (optim_args or "").split(",")):
        key, equals, text = (part.strip() for part in pair.partition("="))
        if key not in OPTIONS:
            raise InputError(f"optim_args has no option {key!r}. {choices_hint(key, OPTIONS)}")
        if not equals or key in options:
            raise InputError(f"optim_args needs exactly one value for {key}, as {key}=VALUE.")
        convert, choices = OPTIONS[key]
        try:
            options[key] = convert(text)
        except ValueError:
            kind = {int: "a whole number", _parse_bool: "true or false"}.get(convert, "a number")
            raise InputError(f"optim_args: {key} must be {kind}, not {text!r}.") from None
        if choices:
            check_choice(key, options[key], choices)
    return options
