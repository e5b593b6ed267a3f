"""The options of `minimoment run` that override what a script or its config sets.

They are called the *request*, and are stored in an environment variable so that every rank gets
them. `cli/run.py` stores the request, and the frameworks' patches apply it.
"""

import json
import os
from dataclasses import asdict, dataclass, field
from difflib import get_close_matches
from typing import Any

from minimoment.core.algorithms import OPTIM_NAMES
from minimoment.core.dtypes import DTYPE_ALIASES
from minimoment.core.errors import check_choice
from minimoment.step.recipes import parse_recipe

VARIABLE = "MINIMOMENT_RUN"
#: A script's `optim_args` mean the same under any of these. torch's AdamW takes none.
_SAME_OPTIONS = {*OPTIM_NAMES, "adamw", "adamw_torch", "adamw_torch_fused"}


@dataclass(frozen=True)
class Request:
    """The options that stand before the program. One that was not given is None.

    Attributes:
        words: The program and its arguments, with any `-m` and `--watch` before them.
        fit, dry_run: True under `--fit` and `--dry-run`.
    """

    optim: str | None = None
    optim_args: str | None = None
    dtype: str | None = None
    words: list[str] = field(default_factory=list)
    fit: bool | None = None
    dry_run: bool | None = None


def current() -> Request | None:
    """The request, or None if this process is not under `minimoment run`."""
    return Request(**json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else None


def store(request: Request) -> None:
    """Check a request and store it. If `minimoment run` is nested, the outer one's options win."""
    options = asdict(request)
    if outer := current():
        options |= {key: value for key, value in asdict(outer).items() if value is not None}
    if options["dtype"] is not None:
        check_choice("--dtype", options["dtype"].lower(), DTYPE_ALIASES)
        options["dtype"] = DTYPE_ALIASES[options["dtype"].lower()]
    if options["optim"] in OPTIM_NAMES:
        parse_recipe(options["optim"], options["optim_args"])
    elif options["optim"] and get_close_matches(options["optim"], OPTIM_NAMES, cutoff=0.85):
        # This looks like a misspelling of one of our names. The Trainer checks any other name.
        check_choice("--optim", options["optim"], OPTIM_NAMES)
    os.environ[VARIABLE] = json.dumps(options)


def resolve_optimizer(optim: str, optim_args: str | None) -> tuple[str, str | None]:
    """The `optim` and `optim_args` that result when the request overrides those of a script."""
    request = current() or Request()
    name = optim if request.optim is None else request.optim
    if request.optim_args is not None:
        return name, request.optim_args or None
    options_still_apply = name == optim or {name, optim} <= _SAME_OPTIONS
    return name, (optim_args if options_still_apply else None)


def override(args: Any) -> None:
    """Put the requested optimizer into a Trainer's arguments."""
    configured = getattr(args.optim, "value", args.optim), getattr(args, "optim_args", None)
    name, optim_args = resolve_optimizer(*configured)
    if (name, optim_args) != configured:
        # `optim` is a string at first, and later a member of the framework's enum.
        members = getattr(type(args.optim), "_value2member_map_", {})
        args.optim = members.get(name, name)
        args.optim_args = optim_args
