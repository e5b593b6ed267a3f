"""The optimizers' methods that save and load their state."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from minimoment.step.parameters import TensorLayout
from minimoment.step.state import Source, State, has_moments
from minimoment.torch.checkpoints.exporting import for_adamw
from minimoment.torch.checkpoints.loading import read_checkpoint, saved_skips, unpack
from minimoment.torch.checkpoints.saving import export
from minimoment.torch.groups import GroupResolver
from minimoment.torch.registry import Group, Registry
from minimoment.torch.stepper import TorchStepper


class Checkpointing(torch.optim.Optimizer):
    """The part of `base.Optimizer` that saves and loads."""

    _registry: Registry
    _groups: GroupResolver
    _stepper: TorchStepper
    _momentum: bool

    def _resolve(self) -> list[list[TensorLayout]]:
        return [self._groups.resolve(group) for group in self.param_groups]

    def _carried_over(self) -> list[list[TensorLayout]]:
        held = self._resolve()
        for group, pairs in zip(self.param_groups, held, strict=True):
            for tensor, layout in pairs:
                self._stepper.carry_over(tensor, layout, group, self.state)
        return held

    def _adopted(self, pair: TensorLayout, group: Group, found: Sequence[Source | None]) -> State:
        """A tensor that had only the user's keys, as a frozen one may, is given no moments."""
        saved = [source.values for source in found if source]
        wanted = any(map(has_moments, saved))
        return self._stepper.spec_of(*pair, group).adopt(found) if wanted else saved[0]

    def state_dict(self) -> dict[str, Any]:
        """The state, in a form that `torch.load(weights_only=True)` reads."""
        held = self._carried_over()
        tensors = (tensor for group in self.param_groups for tensor in group["params"])
        if not any(has_moments(self.state.get(tensor)) for tensor in tensors):
            for group, pairs in zip(self.param_groups, held, strict=True):
                # Accelerate reads from a sharded checkpoint only the keys that it finds here.
                for pair in (p for p in pairs if p[1].flat == "fsdp1" and p[0].requires_grad):
                    self._stepper.make_current(
                        self._stepper.spec_of(*pair, group), group, self.state
                    )

        def finish(optimizer: Any, packed: dict[str, Any]) -> None:
            export(packed, held, int(self._stepper.skips))

        # As a hook, so that the user's own hooks see the finished form.
        with self.register_state_dict_post_hook(finish, prepend=True):
            return super().state_dict()

    @torch.no_grad()
    def export_state_dict(self, *, master_weights: bool = False) -> dict[str, Any]:
        """A copy of the state that `torch.optim.AdamW` over the same groups loads and goes on from.

        Both moments are fp32, with each parameter's shape and sharding. A shared v is spread over
        its elements. The flat buffers of ZeRO and FSDP1 are refused.

        Args:
            master_weights: Add a key of this name. It has the fp32 weight of each parameter that
                has a remainder, under the parameter's number in the state.
        """
        return for_adamw(self.param_groups, self._carried_over(), self.state, master_weights)

    @torch.compiler.disable
    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our state in any format, or that of torch's or bitsandbytes' AdamW.

        A refusal changes nothing.
        """
        state_dict = dict(state_dict) if isinstance(state_dict, Mapping) else state_dict
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = before(self, state_dict) or state_dict
        held, (saved, state) = self._resolve(), unpack(state_dict)
        loaded = read_checkpoint(
            saved, state, self.param_groups, held, self._registry, self._momentum
        )
        keys = {key for group in saved for key in group["params"]}
        others = copy.deepcopy({key: value for key, value in state.items() if key not in keys})
        # The old state is kept until the new one is whole.
        states = [
            (tensor, layout, self._adopted((tensor, layout), {**group, **options}, found))
            for group, pairs, (options, sources) in zip(
                self.param_groups, held, loaded, strict=True
            )
            for (tensor, layout), found in zip(pairs, sources, strict=True)
            if any(found)
        ]
        self._stepper.forget_plans()
        self._stepper.skips.restart(saved_skips(saved))
        self.state.clear()
        self.state.update(others)
        for group, (options, _) in zip(self.param_groups, loaded, strict=True):
            group.update(options)
        for tensor, layout, new in states:
            self._stepper.keep(tensor, layout, new, self.state)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)
