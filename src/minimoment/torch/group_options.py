"""The options of other optimizers that a parameter group may bring. None is ignored in silence.

A key that no optimizer reads, such as a name or a scheduler's own, is left alone.
"""

import warnings
from collections.abc import Mapping
from typing import Any

from minimoment.core.algorithms import OPTIMIZERS
from minimoment.core.errors import InputError
from minimoment.torch.checkpoints.loading import check_algorithm

_OF_THE_OPTIMIZER = ("max_grad_norm", "max_grad_ratio", "backend", "blocks", "factor_embeddings")
#: The options of `torch.optim.Muon`, with the one value of each that ours has.
_OF_TORCH_MUON = {
    "nesterov": True,
    "ns_steps": 5,
    "ns_coefficients": (3.4445, -4.775, 2.0315),
    "adjust_lr_fn": "match_rms_adamw",
}
#: Options that we do not read: the value that means what we do anyway, and what to write instead.
_UNREAD = {
    "momentum": (None, "betas"),
    "beta1": (None, "betas"),
    "beta2": (None, "betas"),
    "learning_rate": (None, "lr"),
    "epsilon": (None, "eps"),
    "muon_beta": (None, "minimoment.Muon"),
    "use_muon": (None, "minimoment.Muon and its blocks="),
    "nesterov": (False, "another optimizer"),
    "correct_bias": (True, "another optimizer"),
    "bias_correction": (True, "another optimizer"),
    "differentiable": (False, "torch.optim.AdamW"),
}
_READ_BY_MUON = {"momentum", "muon_beta", "nesterov"}
_CHECKED = frozenset({*_OF_THE_OPTIMIZER, *_OF_TORCH_MUON, *_UNREAD})


def check_group_keys(group: Mapping[str, Any], algorithm: str, momentum: bool) -> None:
    """Refuse an option that asks for another algorithm, and warn of one that is not read."""
    check_algorithm(group)
    muon = OPTIMIZERS[algorithm].muon
    for key in _CHECKED.intersection(group):
        value = tuple(group[key]) if isinstance(group[key], list) else group[key]
        if key == "momentum" and value is momentum:
            continue
        if key in _OF_THE_OPTIMIZER or (key == "momentum" and isinstance(value, bool)):
            raise InputError(f"{key} is an argument of the optimizer, not of one group.")
        if muon and value != _OF_TORCH_MUON.get(key, value):
            raise InputError(
                f"minimoment's Muon has only {key}={_OF_TORCH_MUON[key]!r}, and a group asks for "
                f"{value!r}. Leave it out, or use torch.optim.Muon."
            )
        if key in _UNREAD and value != _UNREAD[key][0] and not (muon and key in _READ_BY_MUON):
            warnings.warn(
                f"{OPTIMIZERS[algorithm].class_name} does not read a group's {key!r}. Use "
                f"{_UNREAD[key][1]} for it.",
                stacklevel=2,
            )


def muon_beta_of(group: Mapping[str, Any]) -> Any:
    """`torch.optim.Muon` calls it `momentum`, and so do the scripts that warm it up."""
    given = group.get("momentum")
    return group.get("muon_beta", 0) if given is None or isinstance(given, bool) else given
