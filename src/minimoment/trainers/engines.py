"""Which engine a Trainer's arguments, or `accelerate launch` through its variables, ask for."""

import os
from typing import Any


def uses_deepspeed(args: Any) -> bool:
    return bool(args.deepspeed) or _is_set("ACCELERATE_USE_DEEPSPEED")


def uses_fsdp(args: Any) -> bool:
    return bool(args.fsdp) or _is_set("ACCELERATE_USE_FSDP")


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true")
