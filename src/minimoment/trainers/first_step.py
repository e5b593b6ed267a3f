"""Under `minimoment run`, checks the optimizer just before its first step, and logs its name.

The run is refused if an option on its command line has not taken effect. A Trainer's patches call
`check_trainer_optimizer`. For a program that builds its optimizer itself, a hook on the framework's
`step()` calls `check_script_optimizer`.
"""

import logging
import os
import shlex
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from minimoment.core.algorithms import OPTIM_NAMES
from minimoment.core.dtypes import WEIGHT_DTYPES, dtype_name
from minimoment.core.errors import InputError
from minimoment.step.recipes import OPTIONS, parse_options
from minimoment.trainers import request
from minimoment.trainers.identify import describe

# This is not a child of a trainer's logger, since those are silent by default.
_logger = logging.getLogger("minimoment")

_OPTIMIZER_MODULES = ("minimoment.torch.optimizers", "minimoment.paddle.optimizers")


@dataclass
class Progress:
    """What has happened so far in this process.

    Attributes:
        has_trainer: A Trainer is in charge of the optimizer.
        dtype_applied: `from_pretrained` has been given the dtype of `--dtype`.
        is_planned: `--fit` has met a trainer.
        announced: The description of the optimizer that was last checked, or "" before the first.
    """

    has_trainer: bool = False
    dtype_applied: bool = False
    is_planned: bool = False
    announced: str = ""


progress = Progress()


class _Flag(NamedTuple):
    """One use of a flag on a command line: the words that it takes up, and its value."""

    words: slice
    value: str


def check_trainer_optimizer(
    optimizer: Any, optim: str, optim_args: str | None, weights: Iterable[Any]
) -> None:
    """Check the optimizer that a Trainer has built from its `optim` and `optim_args`."""
    requested = request.current()
    if requested is None:
        return
    _check_planned(requested)
    if not progress.announced:
        _check_program_flags(requested, optimizer, optim, optim_args)
    our_options = [key for key in OPTIONS if f"{key}=" in (requested.optim_args or "")]
    if our_options and optim not in OPTIM_NAMES:
        raise InputError(
            f"--optim_args {our_options[0]} is for minimoment's optimizers, and this run has "
            f"{optim}. Put --optim adamw_factored before the program too."
        )
    if requested.dtype:
        _check_dtype(requested.dtype, weights)
    _announce(optimizer)


def check_script_optimizer(optimizer: Any, weights: Iterable[Any]) -> None:
    """Check an optimizer that the program has built itself."""
    if progress.has_trainer or progress.announced:
        return
    requested = request.current()
    if requested is None:
        return
    if requested.optim is not None or requested.optim_args is not None:
        raise _no_trainer_error(optimizer, requested.optim or "--optim_args")
    _check_planned(requested)
    # A program that has imported our optimizers may read the flag itself.
    ours_imported = any(module in sys.modules for module in _OPTIMIZER_MODULES)
    name = _program_flag(requested, "optim")
    if not ours_imported and name in OPTIM_NAMES:
        raise _no_trainer_error(optimizer, name)
    if requested.dtype and not progress.dtype_applied:
        _check_dtype(requested.dtype, weights)
    _announce(optimizer)


def _check_planned(requested: request.Request) -> None:
    if requested.fit and not progress.is_planned:
        raise InputError(
            "--fit works in the train() of Hugging Face's Trainer and the fit() of Lightning's, "
            "and this program is about to step without them. In a loop of your own, call "
            "minimoment.layerwise(model, optimizer, offload=True). See docs/one-card.md for Paddle."
        )


def _no_trainer_error(optimizer: Any, option: str) -> InputError:
    return InputError(
        f"{option} was asked for, but the program is about to step with {describe(optimizer)}, "
        "which it has built itself. minimoment run sets the optimizer of a Trainer. In a loop of "
        "your own, build it in the script: minimoment.AdamFactored(model, lr=...)."
    )


def _announce(optimizer: Any) -> None:
    """Log which optimizer steps: on rank 0 only, and not twice in a row."""
    line = describe(optimizer)
    rank = os.environ.get("RANK") or os.environ.get("PADDLE_TRAINER_ID") or "0"
    if line != progress.announced and rank == "0":
        hint = "" if line.startswith("minimoment.") else ", which is not one of minimoment's"
        _logger.warning("Optimizer: %s%s", line, hint)
    progress.announced = line


def _check_dtype(dtype: str, weights: Iterable[Any]) -> None:
    """Check that most of the weights have the dtype that `--dtype` asked for."""
    sizes = Counter[str]()
    for weight in weights:
        # ZeRO-3 leaves an empty tensor in the place of a weight.
        sizes[dtype_name(weight.dtype)] += int(getattr(weight, "ds_numel", None) or weight.numel())
    actual = max(sizes, key=lambda name: sizes[name], default=dtype)
    if actual == dtype or actual not in WEIGHT_DTYPES:
        return
    if not progress.dtype_applied:
        raise InputError(
            f"--dtype {dtype} is for the weights that transformers' from_pretrained loads. This "
            f"program has made its {actual} model in another way. Cast it there, and drop "
            "--dtype."
        )
    _logger.warning(
        "minimoment: the weights were loaded in %s, but the program has cast most of them to %s. "
        "docs/trainers.md says how each framework keeps them in 16 bits.",
        dtype,
        actual,
    )


def _check_program_flags(
    requested: request.Request, optimizer: Any, optim: str, optim_args: str | None
) -> None:
    """Refuse a run whose program was given our `--optim` or `--optim_args`, and ignored it."""
    name = _program_flag(requested, "optim") if requested.optim is None else None
    options = _program_flag(requested, "optim_args") if requested.optim_args is None else None
    if name in OPTIM_NAMES and OPTIM_NAMES[name] != getattr(optimizer, "_algorithm", None):
        ignored = f"--optim {name}, and is about to step with {describe(optimizer)}"
    elif options and optim in OPTIM_NAMES and not _all_applied(options, optim_args):
        ignored = f"--optim_args {options}"
    else:
        return
    command = _corrected_command(requested, name, options)
    raise InputError(f"The program ignores {ignored}. Put that before the program: {command}")


def _corrected_command(
    requested: request.Request, optim: str | None, optim_args: str | None
) -> str:
    """The user's command, with these flags moved from after the program to before it."""
    flags = {
        "--optim": requested.optim or optim,
        "--optim_args": requested.optim_args or optim_args,
        "--dtype": requested.dtype,
    }
    command = ["minimoment", "run"]
    for flag, value in flags.items():
        if value:
            command += [flag, value]
    program = _without_flag(_without_flag(requested.words, "optim"), "optim_args")
    return shlex.join([*command, *program])


def _all_applied(options: str, applied: str | None) -> bool:
    """Whether each of these `--optim_args` is among those that the Trainer has applied."""
    try:
        return parse_options(options).items() <= parse_options(applied).items()
    except InputError:  # They are options of another library's optimizer.
        return True


def _find_flag(words: Sequence[str], key: str) -> list[_Flag]:
    """Each `--key value`, `--key=value` and `key=value` in a command line."""
    uses = []
    for index, word in enumerate(words):
        flag, equals, value = word.partition("=")
        if flag.lstrip("-").replace("-", "_") != key:
            continue
        if equals:
            uses.append(_Flag(slice(index, index + 1), value))
        elif flag.startswith("--") and index + 1 < len(words):
            uses.append(_Flag(slice(index, index + 2), words[index + 1]))
    return uses


def _program_flag(requested: request.Request, key: str) -> str:
    """The last value of a flag that the program was given, or "".

    This process's own command line comes first, because the program may be a shell script that
    has started it with other flags.
    """
    uses = _find_flag(sys.orig_argv, key) or _find_flag(requested.words, key)
    return uses[-1].value if uses else ""


def _without_flag(words: Sequence[str], key: str) -> list[str]:
    remaining = list(words)
    for use in reversed(_find_flag(words, key)):
        del remaining[use.words]
    return remaining
