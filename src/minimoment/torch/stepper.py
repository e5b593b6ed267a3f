"""Take steps: keep the state current and the plans valid, then run them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from minimoment.core.errors import InputError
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
            self.carry_over(tensor, holding, groups[index], state)
            _make_current(tensor, holding, groups[index], state)
        if deepspeed.is_start_up_step() or dtensor.is_start_up_step():
            return None
        plan = Plan(items, [state[item.tensor] for item in items], groups, backend)
        self._plans[key] = settings + _signature(items, state), plan
        self.backends = tuple(dict.fromkeys(self.backends + plan.backends))
        return plan

    def carry_over(self, tensor: Tensor, holding: Holding, group: Group, state: LiveState) -> None:
        """Give a tensor the state that was loaded for the parameters that it has replaced."""
        former = [self.layout.former.get(piece.tracked, ()) for piece in holding.pieces]
        if not any(former) or state.get(tensor):
            return
        alive = {id(key): key for key in state if key is not tensor and state[key]}
        keys = [next((alive[i] for i in ids if i in alive), None) for ids in former]
        if any(key is not None for key in keys):
            sources = [
                None if key is None else Source(piece, state[key], False, float(group["betas"][1]))
                for piece, key in zip(holding.pieces, keys, strict=True)
            ]
            state[tensor] = adopt(tensor, holding, group, sources)
            for key in keys:
                if key is not None:
                    del state[key]


def _make_current(tensor: Tensor, holding: Holding, group: Group, state: LiveState) -> None:
    form = states.format_of(tensor, group)
    if not state.get(tensor):
        state[tensor] = states.new_state(tensor, holding, form)
    elif not states.is_current(state[tensor], tensor, holding, form):
        sources = live_sources(state[tensor], holding, float(group["betas"][1]))
        for source in sources:
            source.check(tensor)
        state[tensor] = adopt(tensor, holding, group, sources)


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
