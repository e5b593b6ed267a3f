"""Build the kernels for a set of tensors, and reuse them while those tensors stay where they are.

The Numba and Triton kernels hold raw addresses. So every step takes a signature of the weights,
the gradients and the state, and builds new kernels if it differs from the cached one.
"""

import pkgutil
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from minimoment.core.algorithms import OPTIMIZERS
from minimoment.core.dtypes import dtype_name
from minimoment.kernels.backends import build_kernel
from minimoment.kernels.device_ops import Array, DeviceOps
from minimoment.kernels.table import Entry, Kernel
from minimoment.step.adapter import FrameworkAdapter
from minimoment.step.inputs import StepInputs
from minimoment.step.parameters import Layout, ParameterInfo
from minimoment.step.state import State, StateOptions


class TableRow(NamedTuple):
    """An entry of a work table, with its parameter and the layout of the tensor that holds it."""

    entry: Entry
    info: ParameterInfo
    layout: Layout


class CachedKernel(NamedTuple):
    """The kernel for the parameters that lie on one device and have the same process groups."""

    kernel: Kernel
    ops: DeviceOps
    process_groups: tuple[Any, ...]
    parameters: tuple[ParameterInfo, ...]

    @property
    def squared_norms(self) -> Array:
        """Each parameter's sum of g², as a view of `kernel.sums`. The next update overwrites it."""
        count = len(self.parameters)
        return self.kernel.sums[count : 2 * count]


class KernelCache:
    """An optimizer's kernels. A caller that steps several sets of tensors gives each set a key.

    In its methods, `options` has one item for each parameter group, and `states` is the
    optimizer's state.

    Attributes:
        backends_used: The name of each back end that has built a kernel so far.
    """

    def __init__(self, adapter: FrameworkAdapter, algorithm: str, backend: str) -> None:
        self.backends_used: tuple[str, ...] = ()
        self._adapter, self._backend = adapter, backend
        self._update_rule = pkgutil.resolve_name(OPTIMIZERS[algorithm].rule)
        self._cached_kernels: dict[Hashable, tuple[object, list[CachedKernel]]] = {}

    def get(
        self,
        key: Hashable,
        inputs: StepInputs,
        options: Sequence[StateOptions],
        states: Mapping[Any, State],
    ) -> list[CachedKernel] | None:
        """The kernels that were built under this key, or None if they are missing or stale."""
        if key in self._cached_kernels:
            signature, kernels = self._cached_kernels[key]
            if signature == self._signature(inputs, options, states):
                return kernels
            del self._cached_kernels[key]
        return None

    def build(
        self,
        key: Hashable,
        inputs: StepInputs,
        options: Sequence[StateOptions],
        states: Mapping[Any, State],
    ) -> list[CachedKernel]:
        """Build and cache the kernels. Each tensor must already have a state that fits it."""
        kernels = []
        for (ops, process_groups, _), table in self._work_tables(inputs, options, states).items():
            parameters = tuple(row.info for row in table)
            kernels.append(
                CachedKernel(self._build_kernel(table, ops), ops, process_groups, parameters)
            )
        self._cached_kernels[key] = self._signature(inputs, options, states), kernels
        names = (each.kernel.name for each in kernels)
        self.backends_used = tuple(dict.fromkeys([*self.backends_used, *names]))
        return kernels

    def clear(self) -> None:
        self._cached_kernels.clear()

    def _signature(
        self, inputs: StepInputs, options: Sequence[StateOptions], states: Mapping[Any, State]
    ) -> object:
        """Everything that the kernels assume about the memory that they read and write."""
        return options, inputs.group_indices, self._adapter.signature(inputs, states)

    def _work_tables(
        self, inputs: StepInputs, options: Sequence[StateOptions], states: Mapping[Any, State]
    ) -> dict[tuple[DeviceOps, tuple[Any, ...], int], list[TableRow]]:
        """One table for each device and set of process groups.

        Two parameters over the same memory step one after the other, as in `torch.optim`. So the
        second goes into a table of its own: the key's last item counts the earlier uses.
        """
        adapter, tables = self._adapter, defaultdict(list)
        uses_of_address: Counter[int] = Counter()
        for index, (tensor, layout, group, gradient) in enumerate(inputs):
            weight = adapter.local(tensor)
            ops, earlier_uses = adapter.ops(weight), 0
            if not layout.process_groups and all(weight.shape) and ops.kind in ("cpu", "cuda"):
                earlier_uses = uses_of_address[ops.address(weight)]
                uses_of_address[ops.address(weight)] += 1
            entries = (
                options[group].spec(adapter, tensor, layout).entries(states[adapter.key(tensor)])
            )
            for entry, fragment in zip(entries, layout.fragments, strict=True):
                entry = replace(
                    entry,
                    gradient_dtype=dtype_name((weight if gradient is None else gradient).dtype),
                    group=group,
                    gradient_index=index,
                    update_rule=self._update_rule,
                    unsharded=not layout.process_groups,
                )
                row = TableRow(entry, fragment.info, layout)
                tables[ops, layout.process_groups, earlier_uses].append(row)
        return tables

    def _build_kernel(self, table: Sequence[TableRow], ops: DeviceOps) -> Kernel:
        return build_kernel(self._backend, [row.entry for row in table], ops)
