"""The optimizers' methods that save and load their state."""

from collections.abc import Mapping
from typing import Any

import torch

from minimoment.torch.checkpoints.adopting import adopt
from minimoment.torch.checkpoints.loading import read_checkpoint
from minimoment.torch.checkpoints.saving import export
from minimoment.torch.layout import Held
from minimoment.torch.registry import Registry
from minimoment.torch.stepper import Stepper


class Checkpointing(torch.optim.Optimizer):
    """The part of `base.Optimizer` that saves and loads."""

    _registry: Registry
    _stepper: Stepper

    def _resolve(self) -> list[list[Held]]:
        return [self._stepper.layout.resolve(group) for group in self.param_groups]

    def state_dict(self) -> dict[str, Any]:
        """The state, in a form that `torch.load(weights_only=True)` reads."""
        held, fresh = self._resolve(), not any(self.state.values())
        for group, pairs in zip(self.param_groups, held, strict=True):
            for tensor, holding in pairs:
                self._stepper.carry_over(tensor, holding, group, self.state)
                # Accelerate reads from a sharded checkpoint only the keys that it finds here.
                if fresh and holding.flat == "fsdp1" and tensor.requires_grad:
                    self._stepper.make_current(tensor, holding, group, self.state)

        def finish(optimizer: Any, packed: dict[str, Any]) -> None:
            export(packed, held)

        # As a hook, so that the user's own hooks see the finished form.
        with self.register_state_dict_post_hook(finish, prepend=True):
            return super().state_dict()

    @torch.compiler.disable
    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our state in any format, or `torch.optim.AdamW`'s. A refusal changes nothing."""
        state_dict = dict(state_dict) if isinstance(state_dict, Mapping) else state_dict
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = before(self, state_dict) or state_dict
        held = self._resolve()
        loaded = read_checkpoint(state_dict, self.param_groups, held, self._registry)
        self._stepper.forget_plans()
        self.state.clear()
        for group, pairs, (options, sources) in zip(self.param_groups, held, loaded, strict=True):
            group.update(options)
            for (tensor, holding), found in zip(pairs, sources, strict=True):
                if any(found):
                    new = adopt(tensor, holding, group, found)
                    self._stepper.keep(tensor, holding, new, self.state)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)
