"""Before the first step under `minimoment run`: say which optimizer steps, or refuse the run.

A run is refused if it would train without an option that its command line gives.
"""

import logging
import os
import shlex
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from minimoment.core.algorithms import NAMES
from minimoment.core.dtypes import WEIGHT_DTYPES, dtype_name
from minimoment.core.errors import InputError
from minimoment.step.recipes import OPTIONS, parse_options
from minimoment.trainers import request

# Not below a trainer's logger, since those are silent by default.
_logger = logging.getLogger("minimoment")


@dataclass
class Seen:
    """What has happened in this process.

    Attributes:
        trainer: A Trainer is in charge of the optimizer.
        loading: `from_pretrained` has taken `--dtype`.
        optimizer: The line that was logged last.
    """

    trainer: bool = False
    loading: bool = False
    optimizer: str = ""


seen = Seen()


def describe(optimizer: Any) -> str:
    cls = type(optimizer)
    if not hasattr(optimizer, "_algorithm"):
        return f"{cls.__module__}.{cls.__name__}"
    group = getattr(optimizer, "param_groups", [{}])[0]
    formats = (f", {key}={group[key]}" for key in ("moments", "master_bits") if key in group)
    return f"minimoment.{cls.__name__}{''.join(formats)}"


def in_trainer(optimizer: Any, optim: str, optim_args: str | None, weights: Iterable[Any]) -> None:
    """`optim` and `optim_args` are the Trainer's, which has built `optimizer` from them."""
    if not (asked := request.current()):
        return
    if not seen.optimizer:
        _check_typed(asked, optimizer, optim, optim_args)
    ours = [key for key in OPTIONS if f"{key}=" in (asked.optim_args or "")]
    if ours and optim not in NAMES:
        raise InputError(
            f"--optim_args {ours[0]} is for minimoment's optimizers, and this run has {optim}. "
            "Put --optim adamw_factored before the program too."
        )
    if asked.dtype:
        _check_dtype(asked.dtype, weights)
    _announce(optimizer)


def outside_trainer(optimizer: Any, weights: Iterable[Any]) -> None:
    """An optimizer that the program has built itself is about to step."""
    if seen.trainer or seen.optimizer or not (asked := request.current()):
        return
    if asked.optim is not None or asked.optim_args is not None:
        raise _no_trainer(optimizer, asked.optim or "--optim_args")
    # A program that has imported our optimizers may read the flag itself.
    imported = any(f"minimoment.{each}.optimizers" in sys.modules for each in ("torch", "paddle"))
    if not imported and (name := _typed(asked, "optim")) in NAMES:
        raise _no_trainer(optimizer, name)
    if asked.dtype and not seen.loading:
        _check_dtype(asked.dtype, weights)
    _announce(optimizer)


def _no_trainer(optimizer: Any, asked: str) -> InputError:
    return InputError(
        f"{asked} was asked for, but the program is about to step with {describe(optimizer)}, "
        "which it has built itself. minimoment run sets the optimizer of a Trainer. In a loop of "
        "your own, build it in the script: minimoment.AdamFactored(model, lr=...)."
    )


def _announce(optimizer: Any) -> None:
    line = describe(optimizer)
    rank = os.environ.get("RANK") or os.environ.get("PADDLE_TRAINER_ID") or "0"
    if line != seen.optimizer and rank == "0":
        hint = "" if line.startswith("minimoment.") else ", which is not one of minimoment's"
        _logger.warning("Optimizer: %s%s", line, hint)
    seen.optimizer = line


def _check_dtype(dtype: str, weights: Iterable[Any]) -> None:
    sizes = Counter[str]()
    for weight in weights:
        # ZeRO-3 leaves an empty tensor in the place of a weight.
        sizes[dtype_name(weight.dtype)] += int(getattr(weight, "ds_numel", None) or weight.numel())
    most = max(sizes, key=sizes.__getitem__, default=dtype)
    if most == dtype or most not in WEIGHT_DTYPES:
        return
    if not seen.loading:
        raise InputError(
            f"--dtype {dtype} is for the weights that transformers' from_pretrained loads. This "
            f"program has made its {most} model in another way. Cast it there, and drop --dtype."
        )
    _logger.warning(
        "minimoment: the weights were loaded in %s, but the program has cast most of them to %s. "
        "docs/trainers.md says how each framework keeps them in 16 bits.",
        *(dtype, most),
    )


def _check_typed(asked: request.Request, optimizer: Any, optim: str, used: str | None) -> None:
    """Refuse a run that has ignored our name, or our options, after the program."""
    name = _typed(asked, "optim") if asked.optim is None else None
    options = _typed(asked, "optim_args") if asked.optim_args is None else None
    if name in NAMES and NAMES[name] != getattr(optimizer, "_algorithm", None):
        ignored = f"--optim {name}, and is about to step with {describe(optimizer)}"
    elif options and optim in NAMES and not _within(options, used):
        ignored = f"--optim_args {options}"
    else:
        return
    flags = {"optim": asked.optim or name, "optim_args": asked.optim_args or options}
    before = [word for key, value in flags.items() if value for word in (f"--{key}", value)]
    before += ["--dtype", asked.dtype] if asked.dtype else []
    rest = _without(_without(asked.words, "optim"), "optim_args")
    command = shlex.join(["minimoment", "run", *before, *rest])
    raise InputError(f"The program ignores {ignored}. Put that before the program: {command}")


def _within(options: str, used: str | None) -> bool:
    try:
        return parse_options(options).items() <= parse_options(used).items()
    except InputError:  # They are not ours.
        return True


def _find(words: Sequence[str], key: str) -> list[tuple[slice, str]]:
    """The place and the value of each `--key value`, `--key=value` and `key=value`."""
    found = []
    for at, word in enumerate(words):
        flag, equals, value = word.partition("=")
        if flag.lstrip("-").replace("-", "_") != key:
            continue
        if equals:
            found.append((slice(at, at + 1), value))
        elif flag.startswith("--") and at + 1 < len(words):
            found.append((slice(at, at + 2), words[at + 1]))
    return found


def _typed(asked: request.Request, key: str) -> str:
    """A flag of this process, which a shell script may have started, or else of the program."""
    found = _find(sys.orig_argv, key) or _find(asked.words, key)
    return found[-1][1] if found else ""


def _without(words: Sequence[str], key: str) -> list[str]:
    kept = list(words)
    for place, _ in reversed(_find(words, key)):
        del kept[place]
    return kept
