"""Create each parameter's state, and convert it. Paddle may shard a model after a load."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

from paddle import Tensor

from minimoment.core.blocks import Blocks
from minimoment.core.errors import InputError, some_of
from minimoment.core.shards import FlatShard
from minimoment.kernels.table import Entry, first_index
from minimoment.paddle import engines
from minimoment.paddle.adapter import ADAPTER
from minimoment.paddle.masters import restore_weight
from minimoment.paddle.registry import Registry
from minimoment.step.adapter import resized_error
from minimoment.step.state import State, StateSpec, source_entry


class ShardState(NamedTuple):
    """Implements `step.state.Source`. In Paddle, a state also has the `shard` that it covers."""

    values: State
    blocks: Blocks

    def fill_record(self, record: State) -> None:
        record["step"].fill_(self.values["step"].item())
        record["correction"].copy_(self.values["correction"].to(record["correction"].place), True)
        if "passes" in self.values:
            record["passes"] = self.values["passes"]

    def entry(self, tensor: Tensor, new: Entry) -> Entry:
        keys = "exp_avg", "shared_sq" if self.blocks.shared else "exp_avg_sq", "remainder"
        fetch, found = ADAPTER.ops(tensor).fetch, map(self.values.get, keys)
        momentum, v, remainder = (None if each is None else fetch(each) for each in found)
        first = first_index(new.blocks, new.slabs[0]) if new.slabs else 0
        skipped = first - self.values["shard"].start
        return source_entry(new, self.blocks, momentum, v, remainder, skipped)

    def fitted(self, spec: StateSpec) -> State:
        return spec.convert_from([self]) | {"shard": spec.layout.fragments[0].shard}


class StateManager:
    """An optimizer's state.

    Attributes:
        states: By parameter name.
        masters: Loaded master weights. As in Paddle, they replace the weights at the next step.
        stepped: For each state, the spec that `ensure` last gave it. That has the weight.
    """

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.load({}, {}, set())

    def load(self, loaded: dict[str, State], masters: dict[str, Tensor], unsaved: set[str]) -> None:
        """Replace the state. `unsaved` names parameters that the checkpoint had nothing for."""
        self.states, self.masters, self._unsaved = loaded, masters, unsaved
        self.stepped: dict[str, StateSpec] = {}

    def ensure(self, specs: Sequence[StateSpec]) -> None:
        """Create or convert each state so that it fits its spec. A refusal changes nothing."""
        master_offsets = [*map(self._check_shard, specs)]
        local = {s.tensor.name: s.layout.name for s in specs if s.layout.fragments[0].shard.numel}
        if fresh := [label for name, label in local.items() if name in self._unsaved]:
            self._unsaved -= local.keys()
            message = f"The loaded state has nothing for {some_of(fresh)}: they start afresh."
            warnings.warn(message, stacklevel=2)
        for spec, master_offset in zip(specs, master_offsets, strict=True):
            name, fragment = spec.tensor.name, spec.layout.fragments[0]
            state = self.states.get(name) or spec.new() | {"shard": fragment.shard}
            if state["shard"] != fragment.shard or not spec.fits(state):
                state = ShardState(state, fragment.info.blocks).fitted(spec)
            self.states[name], self.stepped[name] = state, spec
            master = self.masters.pop(name, None)
            if master_offset is not None:
                restore_weight(spec.entries(state)[0], master, master_offset)

    def _check_shard(self, spec: StateSpec) -> int | None:
        """Refuse a state or master weight that does not cover this rank's shard.

        Returns where the shard begins in the loaded master weight, or None if none is used.
        """
        name, shard = spec.tensor.name, spec.layout.fragments[0].shard
        parameter, info, _ = self._registry.members[name]
        assert isinstance(shard, FlatShard)
        engines.check_whole(info.name, parameter)
        if tuple(parameter.shape) != info.role.shape:
            raise resized_error(parameter, info)
        have, master = self.states.get(name, {}).get("shard", shard), self.masters.get(name)
        if shard.numel and not (have.start <= shard.start and shard.stop <= have.stop):
            raise InputError(
                f"The state of {info.name} is for its elements {have.start}:{have.stop}, and this "
                f"rank holds {shard.start}:{shard.stop}. Resume with the sharding that saved it."
            )
        if master is None or not spec.form.remainder or not shard.numel:
            return None
        if master.size not in (info.role.numel, shard.numel):
            raise InputError(
                f"The master weight of {info.name} has {master.size} elements, and this rank holds "
                f"{shard.numel} of {info.role.numel}. Resume with the sharding that saved it."
            )
        return shard.start if master.size == info.role.numel else 0
