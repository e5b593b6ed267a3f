"""Views of the table of `--optim` names."""

from minimoment.core.recipes import NAMES

_FIRST: dict[str, str] = {algorithm: name for name, algorithm in reversed(NAMES.items())}
#: One name for each of our optimizers, with plain AdamW before the others.
OUR_NAMES = tuple(_FIRST[algorithm] for algorithm in dict.fromkeys(("adamw", *NAMES.values())))
