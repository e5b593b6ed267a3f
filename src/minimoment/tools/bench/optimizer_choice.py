"""Turn `--optim` and `--optim_args` into the optimizers that `compare` and `bench` measure."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from minimoment.core.algorithms import DROP_IN_NAMES, OPTIM_NAMES
from minimoment.core.errors import InputError, check_choice
from minimoment.step.recipes import Recipe, parse_options
from minimoment.tools.bench.flags import check_ranges, split_names
from minimoment.tools.bench.torch_muon import TorchMuon
from minimoment.torch.catalog import decay_groups
from minimoment.torch.optimizers import optimizer_class

_TORCH_ADAMW_NAMES = ("adamw_torch", "adamw_torch_fused")
_TORCH_MUON = "muon"


@dataclass(frozen=True)
class OptimizerChoice:
    """An optimizer to measure. Ours have a recipe. torch's fused AdamW and its Muon have none."""

    name: str
    recipe: Recipe | None = None

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.recipe.options) if self.recipe else {}

    @property
    def steps_during_backward(self) -> bool:
        """If so, the step has no time of its own that could be measured."""
        return self.recipe is not None and (self.recipe.in_backward or self.recipe.layerwise)

    def build(
        self,
        model: torch.nn.Module,
        *,
        weight_decay: float,
        max_grad_norm: float | None,
        accumulation: int = 1,
        **adam: Any,
    ) -> tuple[torch.optim.Optimizer, Callable[[], object]]:
        """Return the optimizer, and a function that clips the gradients and steps it.

        For a fair comparison, every optimizer gets the same `adam` arguments (`lr`, `betas` and so
        on) and the same groups, in which biases and norms do not decay.
        """
        groups = [{"weight_decay": weight_decay, **group} for group in decay_groups(model)]
        if self.recipe is None:
            trained = [parameter for group in groups for parameter in group["params"]]
            reference: torch.optim.Optimizer
            if self.name == _TORCH_MUON:
                reference = TorchMuon(model, groups, **adam)
            else:
                reference = torch.optim.AdamW(groups, fused=True, **adam)
            return reference, clip_then_step(reference, trained, max_grad_norm)
        options = {**adam, **self.recipe.arguments(max_grad_norm)}
        options["max_grad_norm"] = None if self.recipe.in_backward else max_grad_norm
        optimizer = optimizer_class(self.recipe.algorithm)(groups, model=model, **options)
        if self.recipe.in_backward:
            optimizer.step_in_backward(accumulate=accumulation)
        if self.recipe.layerwise:
            from minimoment.torch.layerwise.handle import layerwise

            layerwise(model, optimizer, clip=self.recipe.clip)
        return optimizer, optimizer.step

    def check(self, dtype: torch.dtype, device: torch.device) -> None:
        """Step one small layer, so that a back end that cannot run here fails before any work."""
        layer = torch.nn.Linear(8, 8, bias=False, dtype=dtype, device=device)
        _, step = self.build(torch.nn.ModuleList([layer]), weight_decay=0.0, max_grad_norm=None)
        layer.weight.sum().backward()
        step()

    def backend(self, optimizer: Any) -> str:
        """Name the kernels that have run the optimizer's steps so far, for the table of results."""
        if self.recipe is None:
            return "Muon+fused" if self.name == _TORCH_MUON else "fused"
        return "+".join(optimizer.backends)


BASELINE = OptimizerChoice("adamw_torch")


def clip_then_step(
    optimizer: torch.optim.Optimizer, params: Sequence[torch.Tensor], max_grad_norm: float | None
) -> Callable[[], None]:
    """Make the step function of an optimizer that cannot clip gradients itself."""

    def step() -> None:
        if max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(params, max_grad_norm)
        optimizer.step()

    return step


def choose_optimizers(
    optim: Iterable[str] = (), optim_args: str | None = None
) -> tuple[list[OptimizerChoice], float | None]:
    """Return the optimizers to measure, with torch's AdamW first, and any `max_grad_norm` option.

    The norm is taken out of our options because a fair comparison clips every optimizer alike.
    """
    options = parse_options(optim_args)
    if options.get("offload"):
        raise InputError(
            "offload cannot be measured beside torch's AdamW, which keeps the model on the device. "
            "Use layerwise=true, which trains to the same weights."
        )
    max_grad_norm = options.pop("max_grad_norm", None)
    check_ranges(max_grad_norm=max_grad_norm)
    names = split_names(optim) or DROP_IN_NAMES
    ours_by_algorithm = {}  # Several names may stand for one algorithm, which runs only once.
    for name in names:
        check_choice("optim", name, [*OPTIM_NAMES, *_TORCH_ADAMW_NAMES, _TORCH_MUON])
        if name in OPTIM_NAMES:
            ours_by_algorithm[OPTIM_NAMES[name]] = OptimizerChoice(
                name, Recipe(OPTIM_NAMES[name], options)
            )
    if options and not ours_by_algorithm:
        raise InputError("--optim_args are for minimoment's optimizers. Name one with --optim.")
    choices = [BASELINE]
    if _TORCH_MUON in names:
        choices.append(OptimizerChoice(_TORCH_MUON))
    choices.extend(ours_by_algorithm.values())
    return choices, max_grad_norm
