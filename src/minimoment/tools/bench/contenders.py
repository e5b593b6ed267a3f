"""The optimizers that `compare` and `bench` measure, and the flags that the two share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

import torch

from minimoment.core.algorithms import NAMES, OUR_NAMES
from minimoment.core.errors import InputError, check_choice
from minimoment.step.recipes import Recipe, parse_options
from minimoment.tools.bench.torch_muon import TorchMuon
from minimoment.torch.catalog import decay_groups
from minimoment.torch.optimizers import optimizer_class

#: Called as `report(label, done, total)` while they are measured.
Report = Callable[[str, int, int], None]

_TORCH_NAMES = ("adamw_torch", "adamw_torch_fused")
_TORCH_MUON = "muon"
_LIMITS = {
    "steps": 10**6,
    "batch_size": 2**16,
    "sequence_length": 2**20,
    "lora_rank": 2**12,
    "gradient_accumulation_steps": 2**12,
    "rounds": 10**4,
}


@dataclass(frozen=True)
class OptimizerChoice:
    """One of our optimizers, or, with no recipe, torch's fused AdamW or its Muon."""

    name: str
    recipe: Recipe | None = None

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.recipe.options) if self.recipe else {}

    @property
    def in_backward(self) -> bool:
        return self.recipe is not None and self.recipe.in_backward

    def build(
        self,
        model: torch.nn.Module,
        *,
        weight_decay: float,
        max_grad_norm: float | None,
        accumulation: int = 1,
        **adam: Any,
    ) -> tuple[torch.optim.Optimizer, Callable[[], object]]:
        """The optimizer, and a function that clips and steps.

        All get the groups that ours make of a model, and the same `adam` arguments.
        """
        groups = [{"weight_decay": weight_decay, **group} for group in decay_groups(model)]
        trained = [p for group in groups for p in group["params"]]
        if self.recipe is None:
            theirs: torch.optim.Optimizer = (
                TorchMuon(model, groups, **adam)
                if self.name == _TORCH_MUON
                else torch.optim.AdamW(groups, fused=True, **adam)
            )
            return theirs, clip_then_step(theirs, trained, max_grad_norm)
        options = {**adam, **self.recipe.arguments(max_grad_norm)}
        options["max_grad_norm"] = None if self.in_backward else max_grad_norm
        ours = optimizer_class(self.recipe.algorithm)(groups, model=model, **options)
        if self.in_backward:
            ours.step_in_backward(accumulate=accumulation)
        return ours, ours.step

    def check(self, dtype: torch.dtype, device: torch.device) -> None:
        """Step one small layer, so that a back end that cannot run here fails before any work."""
        layer = torch.nn.Linear(8, 8, bias=False, dtype=dtype, device=device)
        _, step = self.build(layer, weight_decay=0.0, max_grad_norm=None)
        layer.weight.sum().backward()
        step()

    def backend(self, optimizer: Any) -> str:
        """What did the arithmetic of the steps so far."""
        if self.recipe is None:
            return "Muon+fused" if self.name == _TORCH_MUON else "fused"
        return "+".join(optimizer.backends)


BASELINE = OptimizerChoice("adamw_torch")


def clip_then_step(
    optimizer: torch.optim.Optimizer, params: Sequence[torch.Tensor], max_grad_norm: float | None
) -> Callable[[], None]:
    """The step of an optimizer that does not clip by itself."""

    def step() -> None:
        if max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(params, max_grad_norm)
        optimizer.step()

    return step


def choose_optimizers(
    optim: Iterable[str] = (), optim_args: str | None = None
) -> tuple[list[OptimizerChoice], float | None]:
    """torch's AdamW and then the named optimizers, and the `max_grad_norm` of `optim_args`.

    The norm is returned apart because a fair comparison clips every optimizer alike.
    """
    options = parse_options(optim_args)
    max_grad_norm = options.pop("max_grad_norm", None)
    check_ranges(max_grad_norm=max_grad_norm)
    ours, names = {}, split_names(optim) or OUR_NAMES
    for name in names:
        check_choice("optim", name, [*NAMES, *_TORCH_NAMES, _TORCH_MUON])
        if name in NAMES:
            ours[NAMES[name]] = OptimizerChoice(name, Recipe(NAMES[name], options))
    if options and not ours:
        raise InputError("--optim_args are for minimoment's optimizers. Name one with --optim.")
    theirs = [OptimizerChoice(_TORCH_MUON)] if _TORCH_MUON in names else []
    return [BASELINE, *theirs, *ours.values()], max_grad_norm


def check_ranges(**flags: float | None) -> None:
    """Refuse a flag that is given and is not above zero, finite and within its limit."""
    for flag, value in flags.items():
        if value is not None and not 0 < value < inf:
            raise InputError(f"{flag} must be above 0 and finite, not {value}.")
        if value is not None and value > _LIMITS.get(flag, inf):
            raise InputError(f"--{flag} {value} is above the limit of {_LIMITS[flag]:,}. Lower it.")


def split_names(values: Iterable[str] | None) -> list[str]:
    """The names in a flag that may be repeated and may hold commas, each once."""
    names = (name.strip() for value in values or () for name in value.split(","))
    return list(dict.fromkeys(filter(None, names)))
