"""Step the tensors of `param_groups`, and keep their entries in `optimizer.state` current."""

from collections.abc import Mapping, Sequence
from itertools import compress, count
from operator import attrgetter, not_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minimoment.core.errors import InputError, not_warmed_up, uncapturable
from minimoment.kernels.coefficients import Hyperparameters
from minimoment.kernels.table import Step
from minimoment.step.options import hyperparameters, of_one_pass
from minimoment.step.parameters import Layout, ParameterInfo
from minimoment.step.state import State, StateSpec
from minimoment.step.stepper import PlannedKernel, ReadyStep, Stepper, Storage
from minimoment.step.tensors import StepInputs
from minimoment.torch import engines
from minimoment.torch.arrays import TorchArrays
from minimoment.torch.checkpoints.sources import SavedFragment, live_sources
from minimoment.torch.engines import dtensor
from minimoment.torch.graphs import CapturedPlans
from minimoment.torch.registry import Group
from minimoment.torch.tensors import TENSORS

LiveState = dict[Tensor, State]
#: Gradients that have been taken from their tensors, by the tensors' ids.
Gradients = Mapping[Any, Tensor]

_GRADIENT = attrgetter("grad")


class StepSettings(NamedTuple):
    """What a step takes from the optimizer as a whole.

    Attributes:
        loss_scale, skip: From a loss scaler.
        passes: With `in_backward`, the small steps that make one.
    """

    max_grad_norm: float | None
    max_grad_ratio: float | None
    loss_scale: Tensor | None
    skip: Tensor | None
    passes: int
    in_backward: bool


class TorchStepper(Stepper):
    def __init__(self, algorithm: str, backend: str, momentum: bool) -> None:
        super().__init__(TENSORS, algorithm, backend)
        self._momentum = momentum
        self._owners: dict[ParameterInfo, Tensor] = {}
        self._captured = CapturedPlans()

    def forget_plans(self) -> None:
        self._captured.outdate()
        super().forget_plans()

    def storage_of(self, group: Group, passes: int | None = None) -> Storage:
        return Storage(
            group["moments"], group["master_bits"], group["seed"], self._momentum, passes
        )

    def inputs(self, held: StepInputs, state: LiveState, taken: Gradients | None) -> StepInputs:
        """The tensors that step, or may: a sharded one's gradient can be on another rank alone."""
        tensors, layouts = held.tensors, held.layouts
        found = tuple(
            map(_GRADIENT, tensors) if taken is None else map(taken.get, map(id, tensors))
        )
        inputs = StepInputs(tensors, layouts, held.groups, found)
        present: list[Any] = [*compress(found, inputs.present)]
        if not {Tensor}.issuperset(map(type, present)) or any(map(Tensor.is_neg, present)):
            inputs.gradients = [*map(_readable, tensors, found)]
        if len(present) == len(found):
            return inputs
        wanted: list[object] = [*inputs.present]
        for at in compress(count(), map(not_, inputs.present)):
            x = tensors[at]
            wanted[at] = state.get(x) or (layouts[at].process_groups and x.requires_grad)
        return inputs.only(wanted)

    def step(
        self,
        inputs: StepInputs,
        groups: Sequence[Group],
        state: LiveState,
        settings: StepSettings,
    ) -> tuple[list[PlannedKernel], Tensor | None]:
        """Returns the plan that has run, and the gradient norm if it is clipped."""
        max_grad_norm = settings.max_grad_norm
        measuring = settings.in_backward or bool(self.observers)
        if capturing := TorchArrays.is_capturing():
            self._check_capture(settings)

        def prepare(specs: list[StateSpec]) -> bool:
            if capturing:
                raise not_warmed_up()
            self._captured.outdate()
            if max_grad_norm is not None and (refusal := engines.own_clipping()):
                raise InputError(refusal)
            for index, spec in zip(inputs.groups, specs, strict=True):
                self.make_current(spec, groups[index], state)
            return not engines.is_start_up_step()

        # ZeRO steps one partition at a time, so there is a plan for each set of tensors.
        key = id(inputs.tensors[0]), len(inputs) == 1, max_grad_norm is None
        storages = [self.storage_of(group, settings.passes) for group in groups]
        plan = self.plan(key, inputs, storages, state, prepare)
        if capturing:
            self._captured.add(plan, groups)
        gradients, steps = inputs.gradients, []
        for device in (each.kernel.sums.device for each in plan):
            numbers = self._numbers(groups, device, settings)
            scale, skip = _scalar(settings.loss_scale, device), _scalar(settings.skip, device)
            guarding = settings.in_backward and scale is not None
            steps.append(Step(numbers, gradients, False, scale, skip, None, measuring, guarding))
        # Autograd must learn of writes through raw addresses, to refuse a stale backward pass.
        torch.autograd.graph.increment_version([*compress(inputs.tensors, inputs.present)])
        norm = self.run([ReadyStep(plan, steps, max_grad_norm)], whole=not settings.in_backward)
        for observer in self.observers if plan else ():
            observer(plan, inputs)
        return plan, norm

    def _check_capture(self, settings: StepSettings) -> None:
        if settings.in_backward:
            raise uncapturable("step_in_backward() is on", "Call remove() on its handle")
        if self.observers:
            raise uncapturable("watch() reads each step", "Call remove() on its handle")

    def _numbers(
        self, groups: Sequence[Group], device: torch.device, settings: StepSettings
    ) -> list[Hyperparameters]:
        """`Step.groups` for the kernels on one device."""
        return [self._hyperparameters(group, device, settings) for group in groups]

    def _hyperparameters(
        self, group: Group, device: torch.device, settings: StepSettings
    ) -> Hyperparameters:
        lr, rest = group["lr"], (group["betas"], group["eps"], group["weight_decay"])
        # Reading a rate that lives on an accelerator would make the host wait for it.
        stays = isinstance(lr, Tensor) and (
            "cpu" not in (lr.device.type, device.type) or TorchArrays.is_capturing()
        )
        numbers = hyperparameters(
            0.0 if stays else lr, *rest, settings.max_grad_ratio, momentum=self._momentum
        )
        numbers = numbers._replace(lr=_scalar(lr, device)) if stays else numbers
        return of_one_pass(numbers, settings.passes)

    def spec_of(self, tensor: Tensor, layout: Layout, group: Group) -> StateSpec:
        return self.spec(tensor, layout, self.storage_of(group))

    def keep(self, tensor: Tensor, layout: Layout, new: State, state: LiveState) -> None:
        """Make `new` the tensor's state."""
        state[tensor] = new
        if not layout.flat:
            self._owners[layout.fragments[0].info] = tensor

    def carry_over(self, tensor: Tensor, layout: Layout, group: Group, state: LiveState) -> None:
        """Give a tensor the state of the parameters that an engine has replaced by it."""
        if state.get(tensor):
            return
        owners = [self._owners.pop(each.info, None) for each in layout.fragments]
        taken = [None if owner is None else state.pop(owner, None) for owner in owners]
        sources = [
            SavedFragment(fragment, values, False, float(group["betas"][1])) if values else None
            for fragment, values in zip(layout.fragments, taken, strict=True)
        ]
        if any(sources):
            self.keep(tensor, layout, self.spec_of(tensor, layout, group).adopt(sources), state)

    def make_current(self, spec: StateSpec, group: Group, state: LiveState) -> None:
        """Create the tensor's state, or bring it to the tensor's format and device."""
        tensor, layout = spec.tensor, spec.layout
        self.carry_over(tensor, layout, group, state)
        if not spec.fits(old := state.get(tensor) or {}):
            sources = live_sources(old, layout, float(group["betas"][1]))
            for source in sources:
                source.check(tensor)
            self.keep(tensor, layout, spec.adopt(sources), state)


def _readable(tensor: Tensor, gradient: Tensor | None) -> Tensor | None:
    """This rank's part of a gradient, with the values that its memory holds."""
    return None if gradient is None else dtensor.local_part(tensor, gradient).resolve_neg()


def _scalar(value: Any, device: torch.device) -> Tensor | None:
    if value is None:
        return None
    return torch.as_tensor(dtensor.local(value)).to(device, torch.float32).reshape(())
