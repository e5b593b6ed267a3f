"""AdamW's quality from a fraction of its state.

Importing the package imports no framework and patches nothing: each name loads on first use.

    torch/, paddle/          the optimizers; start at `torch/optimizers.py`
    step/, kernels/, core/   what both share: the step, its arithmetic, and the definitions
    trainers/, compat.py     the optimizers in other libraries' trainers
    tools/, cli/             plan, doctor, verify, watch, convert and bench, and their commands
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from minimoment.core.algorithms import OPTIMIZERS

if TYPE_CHECKING:
    from minimoment.tools.plan.callback import MemoryCallback
    from minimoment.tools.plan.live import memory_breakdown
    from minimoment.tools.watch.handle import watch
    from minimoment.torch.checkpoints.resharding import load_zero_checkpoint
    from minimoment.torch.layerwise.handle import layerwise
    from minimoment.torch.optimizers import AdamFactored, AdamMini, AdamW, Muon
    from minimoment.trainers.registration import register

__version__ = "0.3.0"
__all__ = [
    "AdamFactored",
    "AdamMini",
    "AdamW",
    "MemoryCallback",
    "Muon",
    "layerwise",
    "load_zero_checkpoint",
    "memory_breakdown",
    "register",
    "watch",
]

#: The module of each public name that is not an optimizer class.
_HOMES = {
    "MemoryCallback": "minimoment.tools.plan.callback",
    "layerwise": "minimoment.torch.layerwise.handle",
    "load_zero_checkpoint": "minimoment.torch.checkpoints.resharding",
    "memory_breakdown": "minimoment.tools.plan.live",
    "register": "minimoment.trainers.registration",
    "watch": "minimoment.tools.watch.handle",
}


def __getattr__(name: str) -> Any:
    algorithms = {row.class_name: key for key, row in OPTIMIZERS.items()}
    if name in algorithms:
        return import_module("minimoment.torch.optimizers").optimizer_class(algorithms[name])
    if name not in _HOMES:
        raise AttributeError(f"module 'minimoment' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
