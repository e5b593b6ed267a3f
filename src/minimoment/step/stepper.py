"""Take steps: keep the kernels valid for the tensors, and run them."""

import math
import pkgutil
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from minimoment.core.dtypes import check_dtype, dtype_name
from minimoment.core.errors import InputError
from minimoment.core.optimizers import OPTIMIZERS
from minimoment.core.shards import BoxShard
from minimoment.kernels.arrays import Array, Arrays
from minimoment.kernels.backends import build_kernel
from minimoment.kernels.formats import Format
from minimoment.kernels.stepping import KernelCall, take_step
from minimoment.kernels.table import Entry, Kernel, Step
from minimoment.step.parameters import Layout
from minimoment.step.signals import deferred_signals
from minimoment.step.skips import SkipCounter
from minimoment.step.state import TENSOR_KEYS, State, StateSpec
from minimoment.step.tensors import StepInput, Tensors


class Storage(NamedTuple):
    """The options of a group that its state depends on."""

    moments: str
    master_bits: int
    seed: int
    momentum: bool = True
    #: The backward passes that make one step, each a small step of its own.
    passes: int | None = 1

    def format_of(self, tensor: Array, layout: Layout | None = None) -> Format:
        form = Format(dtype_name(tensor.dtype), self.moments, self.master_bits, self.momentum)
        if layout is None:
            return form.for_shape(tensor.shape)
        shard = layout.fragments[0].shard
        if isinstance(shard, BoxShard) and shard.local_shape[-1:] != shard.shape[-1:]:
            return form
        return form.for_shape(tensor.shape if layout.shape is None else layout.shape)


class PlannedKernel(NamedTuple):
    """The kernel for the `size` entries that have one device and the same process groups."""

    kernel: Kernel
    arrays: Arrays
    size: int
    process_groups: tuple[Any, ...]


class ReadyStep(NamedTuple):
    """Kernels that are clipped together, each with its input."""

    plan: Sequence[PlannedKernel]
    steps: Sequence[Step]
    max_grad_norm: float | None


class Stepper:
    """The part of an optimizer that is rebuilt, not saved. Each framework adds its own state."""

    def __init__(self, tensors: Tensors, algorithm: str, backend: str) -> None:
        self.tensors, self.backend, self.skips = tensors, backend, SkipCounter()
        self.backends: tuple[str, ...] = ()
        self._rule = pkgutil.resolve_name(OPTIMIZERS[algorithm].rule)
        self._plans: dict[Hashable, tuple[list[Any], list[PlannedKernel]]] = {}

    def forget_plans(self) -> None:
        self._plans.clear()

    def spec(self, tensor: Array, layout: Layout, storage: Storage) -> StateSpec:
        form = storage.format_of(tensor, layout)
        return StateSpec(self.tensors, tensor, layout, form, storage.seed, storage.passes)

    def plan(
        self,
        key: Hashable,
        inputs: Sequence[StepInput],
        storages: Sequence[Storage],
        states: Mapping[Any, State],
        prepare: Callable[[list[StateSpec]], bool],
    ) -> list[PlannedKernel]:
        """The kernels for these inputs, kept under `key` until anything about them changes.

        Then the inputs are checked, and `prepare` makes their states fit the specs. It returns
        False if no step is to follow.
        """
        signature, plan = self._plans.get(key, (None, []))
        if signature == self._signature(inputs, storages, states):
            return plan
        self._plans.pop(key, None)
        for item in inputs:
            self._check(item)
        specs = [self.spec(item.tensor, item.layout, storages[item.group]) for item in inputs]
        if not prepare(specs):
            return []
        plan = self._build(inputs, specs, states)
        self._plans[key] = self._signature(inputs, storages, states), plan
        self.backends = tuple(dict.fromkeys([*self.backends, *(p.kernel.name for p in plan)]))
        return plan

    def run(self, ready: Sequence[ReadyStep]) -> Array | None:
        """Take one step of all of these, whole. Returns the last norm that was clipped."""
        norm = skipped = None
        with deferred_signals():
            for plan, steps, max_grad_norm in (each for each in ready if each.plan):
                calls = [KernelCall(*p[:3], step) for p, step in zip(plan, steps, strict=True)]
                sums = [(each.kernel.sums, each.process_groups) for each in plan]
                norm, skip = take_step(calls, partial(self.tensors.all_reduce, sums), max_grad_norm)
                if skip is not None:
                    arrays, scaled = plan[0].arrays, steps[0].skip is not None
                    skipped = skip if skipped is None else arrays.fetch(skipped) + skip
        if skipped is not None:
            self.skips.record(arrays, skipped, expected=scaled)
        return norm

    def squared_norm(self, plan: Sequence[PlannedKernel]) -> Array:
        """The sum of g² in the last step of a plan, if that was `measuring`."""
        first, *others = (each.kernel.sums[each.size : 2 * each.size].sum() for each in plan)
        return sum(map(plan[0].arrays.fetch, others), first)

    def _check(self, item: StepInput) -> None:
        """Refuse what the kernels, which work on raw memory, cannot step."""
        tensors, name, gradient = self.tensors, item.layout.name, item.gradient
        check_dtype(name, weight := tensors.local(item.tensor))
        if gradient is not None and not tensors.is_dense(gradient):
            raise InputError(f"{name} has a sparse gradient. Build its layer with sparse=False.")
        tensors.check_memory(item)
        if gradient is not None:
            check_dtype(f"The gradient of {name}", gradient)
            own, other = ((math.prod(x.shape), tensors.arrays(x)) for x in (weight, gradient))
            if own != other:
                raise InputError(
                    f"{name} is {tuple(weight.shape)} on {own[1]}, but its gradient is "
                    f"{tuple(gradient.shape)} on {other[1]}."
                )

    def _build(
        self, inputs: Sequence[StepInput], specs: Sequence[StateSpec], states: Mapping[Any, State]
    ) -> list[PlannedKernel]:
        tables: dict[tuple[Arrays, tuple[Any, ...], int], list[Entry]] = {}
        uses: Counter[int] = Counter()
        for source, ((tensor, layout, group, gradient), spec) in enumerate(
            zip(inputs, specs, strict=True)
        ):
            weight = self.tensors.local(tensor)
            arrays, turn = self.tensors.arrays(weight), 0
            # Distinct parameters over the same memory step one after the other, as in torch.optim.
            if not layout.process_groups and all(weight.shape) and arrays.kind in ("cpu", "cuda"):
                turn = uses[arrays.address(weight)]
                uses[arrays.address(weight)] += 1
            dtype = dtype_name((weight if gradient is None else gradient).dtype)
            tables.setdefault((arrays, layout.process_groups, turn), []).extend(
                replace(e, gradient_dtype=dtype, group=group, source=source, update_rule=self._rule)
                for e in spec.entries(states[self.tensors.key(tensor)])
            )
        return [
            PlannedKernel(build_kernel(self.backend, table, arrays), arrays, len(table), groups)
            for (arrays, groups, _), table in tables.items()
        ]

    def _signature(
        self, inputs: Sequence[StepInput], storages: Sequence[Storage], states: Mapping[Any, State]
    ) -> list[Any]:
        """All that a plan assumes of the memory that it reads and writes."""
        key, describe = self.tensors.key, self.tensors.signature
        signature, buffers = list[Any](storages), list[Any]()
        for tensor, layout, group, gradient in inputs:
            signature += group, layout.shape, describe(tensor, gradient)
            state = states.get(key(tensor), {})
            buffers += map(state.get, TENSOR_KEYS)
            for record in state.get("records", ()):
                buffers += map(record.get, TENSOR_KEYS)
        return signature + self.tensors.addresses(buffers)
