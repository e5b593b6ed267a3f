"""Create each tensor's entry in `optimizer.state`, and convert it when the tensor changes."""

from torch import Tensor

from minimoment.step.parameters import Layout, ParameterInfo
from minimoment.step.state import State, StateSpec
from minimoment.torch.adapter import ADAPTER
from minimoment.torch.checkpoints.sources import SavedFragment, live_sources
from minimoment.torch.groups import state_options
from minimoment.torch.registry import Group

OptimizerState = dict[Tensor, State]


class StateManager:
    """Its methods take `optimizer.state` as an argument, because a user may replace that dict."""

    def __init__(self, momentum: bool) -> None:
        self._momentum = momentum
        #: The tensor under which each parameter's state was last stored.
        self._owners: dict[ParameterInfo, Tensor] = {}

    def spec(
        self, tensor: Tensor, layout: Layout, group: Group, passes: int | None = None
    ) -> StateSpec:
        return state_options(group, self._momentum, passes).spec(ADAPTER, tensor, layout)

    def store(self, tensor: Tensor, layout: Layout, new: State, state: OptimizerState) -> None:
        """Make `new` the tensor's state."""
        state[tensor] = new
        if not layout.flat:
            self._owners[layout.fragments[0].info] = tensor

    def ensure(
        self,
        tensor: Tensor,
        layout: Layout,
        group: Group,
        state: OptimizerState,
        passes: int | None = None,
    ) -> None:
        """Create the tensor's state, or convert it to the tensor's present format and device."""
        self.inherit(tensor, layout, group, state)
        spec, old = self.spec(tensor, layout, group, passes), state.get(tensor) or {}
        if not spec.fits(old):
            sources = live_sources(old, layout, float(group["betas"][1]))
            for source in sources:
                source.check(tensor)
            self.store(tensor, layout, spec.convert_from(sources), state)

    def inherit(self, tensor: Tensor, layout: Layout, group: Group, state: OptimizerState) -> None:
        """If a sharding engine has put this tensor in the place of others, give it their state."""
        if state.get(tensor):
            return
        owners = [self._owners.pop(fragment.info, None) for fragment in layout.fragments]
        old_states = [None if owner is None else state.pop(owner, None) for owner in owners]
        sources = [
            SavedFragment(fragment, old, False, float(group["betas"][1])) if old else None
            for fragment, old in zip(layout.fragments, old_states, strict=True)
        ]
        if any(sources):
            new = self.spec(tensor, layout, group).convert_from(sources)
            self.store(tensor, layout, new, state)
