"""Take steps: keep the kernels valid for the tensors, and run them."""

import math
import pkgutil
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from minimoment.core.algorithms import OPTIMIZERS
from minimoment.core.dtypes import check_dtype, dtype_name
from minimoment.core.errors import InputError
from minimoment.core.shards import BoxShard
from minimoment.kernels.arrays import Array, Arrays
from minimoment.kernels.backends import build_kernel
from minimoment.kernels.formats import Format
from minimoment.kernels.stepping import KernelCall, take_step
from minimoment.kernels.table import Entry, Kernel, Step
from minimoment.step.parameters import Layout, ParameterInfo
from minimoment.step.signals import deferred_signals
from minimoment.step.skips import SkipCounter
from minimoment.step.state import State, StateSpec
from minimoment.step.tensors import StepInput, StepInputs, Tensors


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


class TableRow(NamedTuple):
    """An entry of a work table, with its parameter and the layout of the tensor that holds it."""

    entry: Entry
    info: ParameterInfo
    layout: Layout


class PlannedKernel(NamedTuple):
    """The kernel for the `size` entries that have one device and the same process groups."""

    kernel: Kernel
    arrays: Arrays
    size: int
    process_groups: tuple[Any, ...]
    #: Each entry's parameter.
    infos: tuple[ParameterInfo, ...]


class ReadyStep(NamedTuple):
    """Kernels that are clipped together, each with its input."""

    plan: Sequence[PlannedKernel]
    steps: Sequence[Step]
    max_grad_norm: float | None


class Stepper:
    """The part of an optimizer that is rebuilt, not saved. Each framework adds its own state.

    Attributes:
        observers: Called with the plan and the inputs after each step, which is then `measuring`.
    """

    def __init__(self, tensors: Tensors, algorithm: str, backend: str) -> None:
        self.tensors, self.backend, self.skips = tensors, backend, SkipCounter()
        self.backends: tuple[str, ...] = ()
        self.observers: list[Callable[[Sequence[PlannedKernel], StepInputs], None]] = []
        self._rule = pkgutil.resolve_name(OPTIMIZERS[algorithm].rule)
        self._plans: dict[Hashable, tuple[object, list[PlannedKernel]]] = {}

    def forget_plans(self) -> None:
        self._plans.clear()

    def spec(self, tensor: Array, layout: Layout, storage: Storage) -> StateSpec:
        form = storage.format_of(tensor, layout)
        return StateSpec(self.tensors, tensor, layout, form, storage.seed, storage.passes)

    def plan(
        self,
        key: Hashable,
        inputs: StepInputs,
        storages: Sequence[Storage],
        states: Mapping[Any, State],
        prepare: Callable[[list[StateSpec]], bool],
    ) -> list[PlannedKernel]:
        """The kernels for these inputs, kept under `key` until anything about them changes.

        Then the inputs are checked, and `prepare` makes their states fit the specs. It returns
        False if no step is to follow.
        """
        signature, plan = self._plans.get(key, (None, []))
        if signature and signature == self._signature(inputs, storages, states):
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

    def run(self, ready: Sequence[ReadyStep], *, whole: bool = True) -> Array | None:
        """Take one step of all of these. Returns the last norm that was clipped.

        If they are not the `whole` step, the caller ends it with `skips.end_step()`.
        """
        norm, skips = None, self.skips
        with deferred_signals():
            for plan, steps, max_grad_norm in (each for each in ready if each.plan):
                calls = [
                    KernelCall(*each[:3], step._replace(nonfinite=skips.nonfinite(each.arrays)))
                    for each, step in zip(plan, steps, strict=True)
                ]
                sums = [(each.kernel.sums, each.process_groups) for each in plan]
                norm, skip = take_step(calls, partial(self.tensors.all_reduce, sums), max_grad_norm)
                skips.note(skip, scaled=steps[0].skip is not None or steps[0].guarding)
            if whole:
                skips.end_step()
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
        self, inputs: StepInputs, specs: Sequence[StateSpec], states: Mapping[Any, State]
    ) -> list[PlannedKernel]:
        tables: dict[tuple[Arrays, tuple[Any, ...], int], list[TableRow]] = {}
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
            fields: dict[str, Any] = {
                "gradient_dtype": dtype_name((weight if gradient is None else gradient).dtype),
                "group": group,
                "source": source,
                "update_rule": self._rule,
                "alone": not layout.process_groups,
            }
            state = states[self.tensors.key(tensor)]
            entries = [replace(entry, **fields) for entry in spec.entries(state)]
            names = (each.info.name for each in layout.fragments)
            self.skips.names.update(zip((entry.label for entry in entries), names, strict=True))
            tables.setdefault((arrays, layout.process_groups, turn), []).extend(
                TableRow(entry, each.info, layout)
                for entry, each in zip(entries, layout.fragments, strict=True)
            )
        return [
            PlannedKernel(
                self._kernel(table, arrays),
                arrays,
                len(table),
                groups,
                tuple(r.info for r in table),
            )
            for (arrays, groups, _), table in tables.items()
        ]

    def _kernel(self, table: Sequence[TableRow], arrays: Arrays) -> Kernel:
        return build_kernel(self.backend, [row.entry for row in table], arrays)

    def _signature(
        self, inputs: StepInputs, storages: Sequence[Storage], states: Mapping[Any, State]
    ) -> object:
        """All that a plan assumes of the memory that it reads and writes."""
        return storages, inputs.groups, self.tensors.signature(inputs, states)
