"""One flag in the trainers that people already use.

`minimoment.register()` makes the `--optim` names known by patching; `use_optimizer` does without.
"""

from minimoment.trainers.trainer import use_optimizer

__all__ = ["use_optimizer"]
