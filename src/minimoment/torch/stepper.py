"""Take steps: keep the state current and the plans valid, then run them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from minimoment.core.errors import InputError
from minimoment.core.tracked import Tracked
from minimoment.torch import state as states
from minimoment.torch.checkpoints.adopting import adopt, live_sources
from minimoment.torch.checkpoints.sources import Source
from minimoment.torch.engines import deepspeed, dtensor
from minimoment.torch.engines.holding import Holding
from minimoment.torch.layout import Held, Layout
from minimoment.torch.plan import Item, Plan, check_item
from minimoment.torch.registry import Group

LiveState = dict[Tensor, states.State]


class Stepper:
    """The part of an optimizer that is rebuilt, not saved."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.backends: tuple[str, ...] = ()
        # ZeRO steps one partition at a time, so there is a plan for each set of tensors.
        self._plans: dict[tuple[int, bool], tuple[list[Any], Plan]] = {}
        self._owners: dict[Tracked, Tensor] = {}

    def forget_plans(self) -> None:
        self._plans.clear()

    def items(self, held: Sequence[Sequence[Held]], state: LiveState) -> list[Item]:
        """The tensors that step, or may: a sharded one's gradient can be on another rank alone."""
        items = {}
        for index, pairs in enumerate(held):
            for tensor, holding in pairs:
                gradient = tensor.grad
                if gradient is not None:
                    if type(gradient) is not Tensor:
                        gradient = dtensor.local_part(tensor, gradient)
                    if gradient.is_neg():
                        gradient = gradient.resolve_neg()
                elif not ((holding.peers and tensor.requires_grad) or state.get(tensor)):
                    continue
                items[id(tensor)] = Item(tensor, holding, index, gradient)
        return list(items.values())

    def plan(
        self,
        items: Sequence[Item],
        groups: Sequence[Group],
        state: LiveState,
        backend: str,
        max_grad_norm: float | None,
    ) -> Plan | None:
        """The plan for these items, or None for an engine's step that only creates the state."""
        key = id(items[0].tensor), len(items) == 1
        settings = [backend, max_grad_norm is None]
        settings += [(group["moments"], group["master_bits"], group["seed"]) for group in groups]
        signature, plan = self._plans.get(key, (None, None))
        if signature == settings + _signature(items, state):
            return plan
        self._plans.pop(key, None)
        if max_grad_norm is not None and deepspeed.is_calling():
            raise InputError(
                "max_grad_norm cannot be used under DeepSpeed, which steps one group at a time and "
                'clips by itself. Leave it out, and set "gradient_clipping" in its config.'
            )
        for item in items:
            check_item(item)
            states.format_of(item.tensor, groups[item.group])
        for tensor, holding, index, _ in items:
            self.make_current(tensor, holding, groups[index], state)
        if deepspeed.is_start_up_step() or dtensor.is_start_up_step():
            return None
        plan = Plan(items, [state[item.tensor] for item in items], groups, backend)
        self._plans[key] = settings + _signature(items, state), plan
        self.backends = tuple(dict.fromkeys(self.backends + plan.backends))
        return plan

    def keep(self, tensor: Tensor, holding: Holding, new: states.State, state: LiveState) -> None:
        """Make `new` the tensor's state."""
        state[tensor] = new
        if not holding.flat:
            self._owners[holding.pieces[0].tracked] = tensor

    def carry_over(self, tensor: Tensor, holding: Holding, group: Group, state: LiveState) -> None:
        """Give a tensor the state of the parameters that an engine has replaced by it."""
        if state.get(tensor):
            return
        owners = [self._owners.pop(piece.tracked, None) for piece in holding.pieces]
        taken = [None if owner is None else state.pop(owner, None) for owner in owners]
        sources = [
            Source(piece, values, False, float(group["betas"][1])) if values else None
            for piece, values in zip(holding.pieces, taken, strict=True)
        ]
        if any(sources):
            self.keep(tensor, holding, adopt(tensor, holding, group, sources), state)

    def make_current(
        self, tensor: Tensor, holding: Holding, group: Group, state: LiveState
    ) -> None:
        """Create the tensor's state, or bring it to the tensor's format and device."""
        self.carry_over(tensor, holding, group, state)
        form = states.format_of(tensor, group)
        if not state.get(tensor):
            self.keep(tensor, holding, states.new_state(tensor, holding, form), state)
        elif not states.is_current(state[tensor], tensor, holding, form):
            sources = live_sources(state[tensor], holding, float(group["betas"][1]))
            for source in sources:
                source.check(tensor)
            self.keep(tensor, holding, adopt(tensor, holding, group, sources), state)


def _signature(items: Sequence[Item], state: LiveState) -> list[Any]:
    """All that a plan assumes of the memory that it reads and writes."""
    signature: list[Any] = []
    for tensor, _, group, gradient in items:
        stored = dtensor.local(tensor)
        seen = stored if gradient is None else gradient
        if seen.layout != stored.layout or stored.is_sparse:
            return [object()]
        signature += (
            id(tensor), group, stored.data_ptr(), stored.dtype, stored.shape, stored.stride(),
            seen.dtype, seen.numel(), seen.is_cpu, states.addresses(state.get(tensor, {})),
        )  # fmt: skip
    return signature
