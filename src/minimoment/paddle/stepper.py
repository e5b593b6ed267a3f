"""Take steps: keep the state current and the kernels valid, then run them."""

import warnings
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from paddle import Tensor

from minimoment.core.errors import InputError, some_of
from minimoment.core.formats import Format
from minimoment.kernels import noise
from minimoment.kernels.backends import build_kernel
from minimoment.kernels.coefficients import Hyperparameters
from minimoment.kernels.stepping import Job, take_step
from minimoment.kernels.table import Entry, Kernel, Step
from minimoment.paddle import engines
from minimoment.paddle import state as states
from minimoment.paddle.arrays import PaddleArrays, dtype_name
from minimoment.paddle.engines import Holding
from minimoment.paddle.registry import Member, check_dtype


class Item(NamedTuple):
    """A parameter that takes part in a step, and the index of its `Hyperparameters`."""

    name: str
    member: Member
    holding: Holding
    gradient: Tensor | None
    options: int


class _Part(NamedTuple):
    """The kernel for one place and group of peers."""

    kernel: Kernel
    arrays: PaddleArrays
    size: int
    peers: Any


class Stepper:
    """An optimizer's state and kernels.

    Attributes:
        states: By parameter name.
        masters: Loaded master weights. As in Paddle, they replace the weights at the next step.
    """

    def __init__(self, moments: str, backend: str, seed: int) -> None:
        self.moments, self.backend, self.seed = moments, backend, seed
        self.backends: tuple[str, ...] = ()
        self.load({}, {}, set())

    def load(
        self, loaded: dict[str, states.State], masters: dict[str, Tensor], unsaved: set[str]
    ) -> None:
        """Replace the state. `unsaved` parameters get a warning if this rank comes to step them."""
        self.states, self.masters, self._unsaved = loaded, masters, unsaved
        self._plans: dict[Hashable, tuple[list[Any], list[_Part]]] = {}

    def plan(self, key: Hashable, items: Sequence[Item], master_bits: int) -> list[_Part]:
        """The kernels for these items, kept under `key` until anything about them changes."""
        signature, parts = self._plans.get(key, (None, []))
        if signature == self._signature(items, master_bits):
            return parts
        self._plans.pop(key, None)
        for item in items:
            _check_item(item)
            if item.name in self.states:
                have = self.states[item.name].shard
                states.check_shard(item.member.tracked, have, item.holding.shard)
        _check_distinct(items)
        forms = [Format(dtype_name(i.holding.weight), self.moments, master_bits) for i in items]
        firsts = [self._first_of_master(*pair) for pair in zip(items, forms, strict=True)]

        fresh = [item for item in items if item.name in self._unsaved and item.holding.shard.numel]
        if fresh:
            self._unsaved -= {item.name for item in fresh}
            names = some_of(item.member.tracked.name for item in fresh)
            warnings.warn(
                f"The loaded state has nothing for {names}: they start afresh.", stacklevel=2
            )

        tables: dict[tuple[Any, Any], list[Entry]] = {}
        for source, (item, form, first) in enumerate(zip(items, forms, firsts, strict=True)):
            state = self._make_current(item, form, first)
            seen = item.holding.weight if item.gradient is None else item.gradient
            home = item.holding.weight.place, item.holding.peers
            tables.setdefault(home, []).append(state.entry(dtype_name(seen), item.options, source))
        parts = []
        for (place, peers), table in tables.items():
            arrays = PaddleArrays(place)
            kernel = build_kernel(self.backend, table, arrays)
            parts.append(_Part(kernel, arrays, len(table), peers))
            self.backends = tuple(dict.fromkeys([*self.backends, kernel.name]))
        self._plans[key] = self._signature(items, master_bits), parts
        return parts

    def _first_of_master(self, item: Item, form: Format) -> int | None:
        """Where the shard begins in its loaded master weight, if it has one and needs it."""
        master, shard, tracked = (
            self.masters.get(item.name),
            item.holding.shard,
            item.member.tracked,
        )
        if master is None or not form.remainder or not shard.numel:
            return None
        if master.size == tracked.role.numel:
            return shard.start
        if master.size == shard.numel:
            return 0
        raise InputError(
            f"The master weight of {tracked.name} has {master.size} elements, and this rank holds "
            f"{shard.numel} of {tracked.role.numel}. Resume with the sharding that saved it."
        )

    def _make_current(self, item: Item, form: Format, first: int | None) -> states.State:
        tracked, holding, state = item.member.tracked, item.holding, self.states.get(item.name)
        if state is None:
            arrays = PaddleArrays(holding.weight.place)
            stream = noise.stream(self.seed, tracked.ordinal)
            state = states.new_state(arrays, tracked, holding.shard, self.moments, stream)
        state = self.states[item.name] = states.fit(state, tracked, holding, form)
        master = self.masters.pop(item.name, None)
        if first is not None:
            states.restore_weight(state, master, first)
        return state

    def _signature(self, items: Sequence[Item], master_bits: int) -> list[Any]:
        """All that the kernels assume of the memory that they read and write."""
        signature: list[Any] = [master_bits]
        for name, _, (weight, shard, _), gradient, options in items:
            seen, state = weight if gradient is None else gradient, self.states.get(name)
            if not seen.is_dense():
                return [object()]
            signature += (
                name, options, shard, weight.data_ptr(), weight.dtype, weight.shape, weight.strides,
                seen.dtype, seen.shape, seen.place, state and state.addresses(),
            )  # fmt: skip
        return signature


def run(
    parts: Sequence[_Part],
    items: Sequence[Item],
    options: Sequence[Hyperparameters],
    limit: float | None,
) -> tuple[Any, Any]:
    """Take the step, clipped to the global norm `limit`. Returns the arrays and `Step.skip`."""
    step = Step(options, [item.gradient for item in items])
    jobs = [Job(kernel, arrays, size, step) for kernel, arrays, size, _ in parts]
    sums = [(part.kernel.sums, part.peers) for part in parts]
    outcome = take_step(jobs, lambda: engines.add_over_peers(sums), limit)
    return jobs and jobs[0].arrays, outcome.skip


def _check_item(item: Item) -> None:
    """Refuse what the kernels, which work on raw memory, cannot step."""
    parameter, tracked, _ = item.member
    name, weight, gradient = tracked.name, item.holding.weight, item.gradient
    engines.check_whole(name, parameter)
    check_dtype(name, weight)
    if tuple(parameter.shape) != tracked.role.shape:
        raise InputError(
            f"{name} had the shape {list(tracked.role.shape)} when the optimizer was built and has "
            f"{parameter.shape} now. Build the optimizer after whatever resizes the model."
        )
    if item.holding.shard.numel and not (weight._is_initialized() and weight.is_contiguous()):
        raise InputError(f"{name} has no contiguous memory of its own. Initialise or clone it.")
    if gradient is None:
        return
    if not gradient.is_dense():
        raise InputError(f"{name} has a sparse gradient. Build its layer with sparse=False.")
    check_dtype(f"The gradient of {name}", gradient)
    if (gradient.size, gradient.place) != (weight.size, weight.place):
        raise InputError(
            f"{name} is {weight.shape} on {weight.place}, but its gradient is {gradient.shape} on "
            f"{gradient.place}."
        )


def _check_distinct(items: Sequence[Item]) -> None:
    first: dict[int, Item] = {}
    for item in (item for item in items if item.holding.shard.numel):
        other = first.setdefault(item.holding.weight.data_ptr(), item)
        if other is not item:
            raise InputError(
                f"{other.member.tracked.name} and {item.member.tracked.name} are two parameters "
                "over the same memory. To tie them, give both layers the same parameter."
            )
