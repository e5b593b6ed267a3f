"""Step the tensors of `param_groups`, and keep their entries in `optimizer.state` current."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from minimoment.core.errors import InputError
from minimoment.kernels.coefficients import Hyperparameters
from minimoment.kernels.table import Step
from minimoment.step.options import hyperparameters
from minimoment.step.parameters import Layout, ParameterInfo, TensorLayout
from minimoment.step.state import State, StateSpec
from minimoment.step.stepper import ReadyStep, Stepper, Storage
from minimoment.step.tensors import StepInput
from minimoment.torch import engines
from minimoment.torch.checkpoints.sources import SavedFragment, live_sources
from minimoment.torch.engines import dtensor
from minimoment.torch.registry import Group
from minimoment.torch.tensors import TENSORS

LiveState = dict[Tensor, State]


def storage_of(group: Group) -> Storage:
    return Storage(group["moments"], group["master_bits"], group["seed"])


class TorchStepper(Stepper):
    def __init__(self, algorithm: str, backend: str) -> None:
        super().__init__(TENSORS, algorithm, backend)
        self._owners: dict[ParameterInfo, Tensor] = {}

    def inputs(self, held: Sequence[Sequence[TensorLayout]], state: LiveState) -> list[StepInput]:
        """The tensors that step, or may: a sharded one's gradient can be on another rank alone."""
        inputs = {}
        for index, pairs in enumerate(held):
            for tensor, layout in pairs:
                gradient = tensor.grad
                if gradient is not None:
                    if type(gradient) is not Tensor:
                        gradient = dtensor.local_part(tensor, gradient)
                    if gradient.is_neg():
                        gradient = gradient.resolve_neg()
                elif not ((layout.process_groups and tensor.requires_grad) or state.get(tensor)):
                    continue
                inputs[id(tensor)] = StepInput(tensor, layout, index, gradient)
        return list(inputs.values())

    def step(
        self,
        inputs: Sequence[StepInput],
        groups: Sequence[Group],
        state: LiveState,
        clipping: tuple[float | None, float | None],
        scaler: tuple[Tensor | None, Tensor | None],
    ) -> Tensor | None:
        """`clipping` is the norm and the ratio, and `scaler` the scale and the skip flag.

        Returns the gradient norm if it is clipped.
        """
        max_grad_norm, max_grad_ratio = clipping

        def prepare(specs: list[StateSpec]) -> bool:
            if max_grad_norm is not None and (refusal := engines.own_clipping()):
                raise InputError(refusal)
            for item, spec in zip(inputs, specs, strict=True):
                self.make_current(spec, groups[item.group], state)
            return not engines.is_start_up_step()

        # ZeRO steps one partition at a time, so there is a plan for each set of tensors.
        key = id(inputs[0].tensor), len(inputs) == 1, max_grad_norm is None
        plan = self.plan(key, inputs, [*map(storage_of, groups)], state, prepare)
        gradients, steps = [item.gradient for item in inputs], []
        for device in (each.kernel.sums.device for each in plan):
            numbers = [_hyperparameters(group, device, max_grad_ratio) for group in groups]
            steps.append(Step(numbers, gradients, False, *(_scalar(x, device) for x in scaler)))
        # Autograd must learn of writes through raw addresses, to refuse a stale backward pass.
        torch.autograd.graph.increment_version([i.tensor for i in inputs if i.gradient is not None])
        return self.run([ReadyStep(plan, steps, max_grad_norm)])

    def spec_of(self, tensor: Tensor, layout: Layout, group: Group) -> StateSpec:
        return self.spec(tensor, layout, storage_of(group))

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


def _scalar(value: Any, device: torch.device) -> Tensor | None:
    if value is None:
        return None
    return torch.as_tensor(dtensor.local(value)).to(device, torch.float32).reshape(())


def _hyperparameters(group: Group, device: torch.device, ratio: float | None) -> Hyperparameters:
    lr, rest = group["lr"], (group["betas"], group["eps"], group["weight_decay"], ratio)
    # Reading a rate that lives on an accelerator would make the host wait for it.
    if isinstance(lr, Tensor) and "cpu" not in (lr.device.type, device.type):
        return hyperparameters(0.0, *rest)._replace(lr=_scalar(lr, device))
    return hyperparameters(lr, *rest)
