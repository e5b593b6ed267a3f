"""The `torch.optim.Optimizer` contract, common to all our optimizers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, Literal

import torch
from torch import Tensor, nn

from minimoment.core.errors import InputError
from minimoment.kernels.formats import Format
from minimoment.step.backward import BackwardSteps
from minimoment.step.description import Description, describe_parameter
from minimoment.step.optimizer import CommonOptimizer
from minimoment.step.options import check_clipping, check_rates, check_settings
from minimoment.step.stepper import PlannedKernel
from minimoment.step.tensors import StepInputs
from minimoment.torch import backward
from minimoment.torch.callers.accelerate import AccelerateAware, report_overflow
from minimoment.torch.callers.scalers import ScalerAware
from minimoment.torch.catalog import decay_groups
from minimoment.torch.checkpoints import VERSION, VERSION_KEY, pickles
from minimoment.torch.checkpoints.methods import Checkpointing
from minimoment.torch.group_options import check_group_keys
from minimoment.torch.groups import GroupResolver
from minimoment.torch.registry import Group, GroupRecord, Registry, TensorRecord
from minimoment.torch.stepper import Gradients, StepSettings, TorchStepper

Parameters = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]

_SWITCHES = ("fused", "foreach", "capturable", "differentiable", "amsgrad", "maximize")


class Optimizer(AccelerateAware, ScalerAware, Checkpointing, CommonOptimizer):
    """AdamW with a rule for sharing v. The subclasses choose the rule and document the arguments.

    Attributes:
        max_grad_norm: As given; it may be changed between steps.
        grad_norm: The last step's gradient norm before clipping, if `max_grad_norm` is set.
            After `step_in_backward()`, that of the last backward pass.
    """

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        momentum: bool = True,
        moments: str = "bf16",
        master_bits: int = 32,
        max_grad_norm: float | None = None,
        max_grad_ratio: float | Literal["auto"] | None = "auto",
        backend: str = "auto",
        seed: int = 0,
        model: nn.Module | None = None,
        blocks: Mapping[str, str] | None = None,
        factor_embeddings: bool = True,
        **switches: bool | None,
    ) -> None:
        _check_switches(switches)
        self.max_grad_norm, self._backend, self._momentum = max_grad_norm, backend, momentum
        self._set_ratio(max_grad_ratio)
        check_clipping(self._algorithm, max_grad_norm, None)
        self.grad_norm: Tensor | None = None
        defaults: dict[str, Any] = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
        }
        defaults |= {"moments": moments, "master_bits": master_bits, "seed": seed}
        self._check_group(defaults)
        if isinstance(params, Tensor):
            raise TypeError("Give the optimizer a module or a list of tensors, not one tensor.")
        if model is not None and not isinstance(model, nn.Module):
            raise TypeError(f"model= must be a torch.nn.Module, not a {type(model).__name__}.")
        whole_model = isinstance(params, nn.Module)
        if isinstance(params, nn.Module) and model is None:
            model = params
        self._registry = Registry(self._algorithm, model, blocks, factor_embeddings)
        self._rebuild()
        given: list[Any] = decay_groups(params) if isinstance(params, nn.Module) else list(params)
        # All the first groups are tracked together, for one warning and one order of ordinals.
        self._building = True
        super().__init__(given, {**defaults, VERSION_KEY: VERSION})
        self._building = False
        pairs = [pair for group in self.param_groups for pair in _named(group)]
        _check_disjoint([], self.param_groups)
        self._enrol(self.param_groups, self._registry.add(pairs, whole_model=whole_model))

    def _rebuild(self) -> None:
        self._groups = GroupResolver(self._registry)
        self._stepper = self._new_stepper()
        self._backward_steps: backward.TorchBackwardSteps | None = None

    def _new_stepper(self) -> TorchStepper:
        return TorchStepper(self._algorithm, self._backend, self._momentum)

    def _check_group(self, group: Mapping[str, Any]) -> None:
        check_rates(group["lr"], group["betas"], group["eps"], group["weight_decay"])
        check_settings(self._backend, group["seed"], self._momentum)
        Format(moments=group["moments"], master_bits=group["master_bits"])
        self._check_keys(group)

    def _check_keys(self, group: Mapping[str, Any]) -> None:
        check_group_keys(group, self._algorithm, self._momentum)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. Its roles come from the model that the optimizer was built with."""
        if isinstance(param_group, dict):
            self._check_group({**self.defaults, **param_group})
        # Names are ours to keep, so torch need not insist that all groups have them or none.
        others, self.param_groups = self.param_groups, []
        try:
            super().add_param_group(param_group)
        finally:
            self.param_groups = others
        param_group["seed"] = int(param_group["seed"])
        if not self._building:
            _check_disjoint(others, [param_group])
            self._enrol([param_group], self._registry.add(_named(param_group)))
        others.append(param_group)
        if self._backward_steps:
            self._backward_steps._hook(param_group["params"])

    def _enrol(self, groups: Sequence[Group], members: Iterable[TensorRecord]) -> None:
        members = iter(members)
        for group in groups:
            own = [next(members) for _ in group["params"]]
            self._registry.groups.append(GroupRecord(group, group["params"], own))
        # The earlier groups lack names only if these groups are the first to bring any.
        records = self._registry.groups
        records = records[-len(groups) :] if "param_names" in records[0].group else records
        for record in records if self._registry.named else ():
            if "param_names" not in record.group:
                record.group["param_names"] = [m.parameters[0].name for m in record.members]

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return the closure's result."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        held = self._groups.stepping(self.param_groups)
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if self._backward_steps:
            self._backward_steps._on_step(scaled=found_inf is not None)
            if all(tensor.grad is None for tensor in held.tensors):
                return loss
        elif found_inf is not None:
            report_overflow(self, found_inf)
        _, self.grad_norm = self._update(self.param_groups, held, scaler=(scale, found_inf))
        return loss

    @torch.no_grad()
    def _update(
        self,
        groups: Sequence[Group],
        held: StepInputs,
        *,
        scaler: tuple[Tensor | None, Tensor | None],
        gradients: Gradients | None = None,
    ) -> tuple[list[PlannedKernel], Tensor | None]:
        """Step these tensors, by their own gradients or by those that a backward pass has made."""
        limit, ratio = self.max_grad_norm, self.max_grad_ratio
        check_clipping(self._algorithm, limit, ratio)
        for group in groups:
            self._check_keys(group)
        inputs = self._stepper.inputs(held, self.state, gradients)
        if not any(inputs.present):
            self._check_not_preempted(held)
            if not any(layout.process_groups for layout in inputs.layouts):
                return [], None if limit is None else torch.zeros(())
        passes = self._backward_steps._accumulate if self._backward_steps else 1
        settings = StepSettings(limit, ratio, *scaler, passes, gradients is not None)
        return self._stepper.step(inputs, groups, self.state, settings)

    def _check_not_preempted(self, held: StepInputs) -> None:
        for tensor, layout, *_ in held:
            if backward.stepper_of(tensor) not in (None, self._backward_steps):
                raise InputError(
                    f"Another optimizer steps {layout.name} in the backward pass, and leaves no "
                    "gradient for this one. Call remove() on its handle, or take over with "
                    "step_in_backward()."
                )

    def step_in_backward(self, *, accumulate: int = 1, scaler: Any = None) -> BackwardSteps:
        """Update the parameters as their gradients become complete, and free the gradients.

        It works in one process and under FSDP2. Returns a handle whose `remove()` undoes this.

        Args:
            accumulate: The backward passes before each `step()`. With 1, the weights are those of
                the ordinary step. With N, no sum of gradients is kept: each pass is a small step,
                at a rate of lr / sqrt(N), with each beta ** (1 / N) and 1 / N of the decay.
            scaler: The `GradScaler` that scales the loss. A tensor whose gradient overflows is left
                alone for that pass, and the scaler is told at `scaler.step(optimizer)`.
        """
        new, old = backward.TorchBackwardSteps(self, accumulate, scaler), self._backward_steps
        if old and (old._accumulate, old._scaler) == (new._accumulate, new._scaler):
            return old
        new._watch()
        self._backward_steps = new
        return new

    def describe(self) -> Description:
        """Each parameter's role, blocks and state bytes, as rows that print as a table."""
        rows: dict[int, Any] = {}
        for group, pairs in zip(self.param_groups, self._resolve(), strict=True):
            for tensor, layout in pairs:
                trained = tensor.requires_grad or self.state.get(tensor)
                form = (
                    self._stepper.storage_of(group).format_of(tensor, layout) if trained else None
                )
                rows |= {f.info.ordinal: describe_parameter(f.info, form) for f in layout.fragments}
        return Description(rows[ordinal] for ordinal in sorted(rows))

    def __getstate__(self) -> dict[str, Any]:
        self._resolve()
        own = ["max_grad_norm", "max_grad_ratio", "grad_norm", "skipped_steps"]
        own += ["_backend", "_momentum", "_building", "_registry"]
        return {**super().__getstate__(), **{key: getattr(self, key) for key in own}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_registry" not in state:
            return super().__setstate__(state)
        state = pickles.migrate(state)
        skipped = state.pop("skipped_steps")
        super().__setstate__(state)
        for record in self._registry.groups:
            for tensor, member in zip(record.tensors, record.members, strict=True):
                member.identity = id(tensor)
        self._set_ratio(self.max_grad_ratio)
        self._rebuild()
        self._stepper.skips.earlier = skipped


def _check_switches(switches: Mapping[str, Any]) -> None:
    """Accept the switches of `torch.optim.AdamW` as far as they change no result."""
    for name, value in switches.items():
        if name not in _SWITCHES:
            raise TypeError(f"The optimizer got an unexpected keyword argument {name!r}.")
        if value and name not in ("fused", "foreach", "capturable"):
            raise InputError(f"minimoment has no {name}=True. Use torch.optim.AdamW for it.")


def _check_disjoint(old: Sequence[Group], new: Sequence[Group]) -> None:
    each = [set(map(id, group["params"])) for group in new]
    ids, earlier = set().union(*each), chain.from_iterable(map(itemgetter("params"), old))
    if len(ids) < sum(map(len, each)) or not ids.isdisjoint(map(id, earlier)):
        raise InputError("Some parameters appear in more than one parameter group.")


def _named(group: Group) -> list[tuple[str | None, Tensor]]:
    names = group.get("param_names") or [None] * len(group["params"])
    return list(zip(names, group["params"], strict=True))
