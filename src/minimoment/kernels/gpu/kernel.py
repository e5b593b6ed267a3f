"""`TritonKernel`: decides which kernel variants a step needs, and launches them."""

import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from minimoment.core.errors import not_warmed_up_error
from minimoment.core.integers import ceil_div
from minimoment.kernels.coefficients import Hyperparameters
from minimoment.kernels.device_ops import Array, DeviceOps
from minimoment.kernels.formula import Formula
from minimoment.kernels.gpu import compiler
from minimoment.kernels.gpu.compiler import ADVANCE_V, COLLECT, PREPARE, Variant
from minimoment.kernels.gpu.records import MISSING, PLAIN, STRIDED, VECTORS, WIDE
from minimoment.kernels.gpu.tables import RegionPasses, Tables, Work
from minimoment.kernels.table import Entry, KernelArgs, gradient_addresses

#: The fastest access that a gradient allows, by its index. Those that allow `WIDE` are left out.
Accesses = dict[int, int]
#: The work of each variant, in the order of the launches.
Schedule = dict[Variant, list[Work]]

#: The bytes of a `records.OPTIONS`.
_OPTIONS = struct.Struct(f"{len(Hyperparameters._fields)}dq")


class Case(NamedTuple):
    """The properties of a tensor that decide which variants step it."""

    formula: Formula
    access: int
    gradient_dtype: str


class _Conditions(NamedTuple):
    """The properties of a step that decide its launches."""

    need_totals: bool
    can_fuse: bool
    accesses: Accesses


class _Launch(NamedTuple):
    run: compiler.Launch
    program_count: int
    program_table: Array  # `_program_table`, on the device
    items: int  # the address of the regions' or the segments' records


class TritonKernel:
    """Implements `table.Kernel`. `gpu/__init__.py` lists the launches. The host never waits.

    `check` is called with the tensors' cases before their variants first run.
    """

    name = "triton"

    def __init__(
        self,
        entries: Sequence[Entry],
        ops: DeviceOps,
        check: Callable[[Iterable[Case], DeviceOps], None] = lambda cases, ops: None,
    ) -> None:
        self._ops, self._tensor_count, self._check = ops, len(entries), check
        self.tables = Tables(entries, ops)
        self.sums = self.tables.sums
        self._prepare = compiler.launcher(PREPARE, ops)
        self._has_factored_v = any(entry.blocks.rule == "factored" for entry in entries)
        # Most kernels use all of a step's gradients, in order, and so need not select any.
        indices = self.tables.gradient_indices
        self._count_if_in_order = len(indices) if indices == list(range(len(indices))) else None

        self._conditions: _Conditions | None = None
        self._reduce_launches: list[_Launch] = []
        self._apply_launches: list[_Launch] = []
        self._captured_launches: list[list[_Launch]] = []

        # The fusable regions of sharded tensors, by gradient: see `_update_catch_up_launches`.
        self._sharded_fusable: dict[int, list[RegionPasses]] = {}
        for region in self.tables.passes:
            if region.fusable and not entries[region.summing.tensor].unsharded:
                self._sharded_fusable.setdefault(region.gradient_index, []).append(region)
        self._catch_up_regions: list[RegionPasses] = []
        self._catch_up_launches: list[_Launch] = []
        self._check_cases(accesses={})

    def reduce(self, args: KernelArgs) -> None:
        gradients = args.gradients
        if len(gradients) != self._count_if_in_order:
            gradients = [gradients[index] for index in self.tables.gradient_indices]
        addresses = gradient_addresses(gradients, self._ops, MISSING)
        self._update_launches(args, gradients, _gradient_accesses(addresses, len(gradients)))
        self._update_catch_up_launches(gradients)
        # One upload carries all that changes at each step: the options, then the addresses.
        options = [self._pack_options(group) for group in args.groups]
        step_data = b"".join([*options, addresses.data])
        self._step_data = self._ops.upload(np.frombuffer(step_data, np.int64))
        if self._ops.is_capturing():  # A CUDA graph reads these launches' tables at each replay.
            self._captured_launches += [self._reduce_launches, self._apply_launches]
        self._run(args, self._reduce_launches, is_apply=False)

    def apply(self, args: KernelArgs) -> None:
        self._run(args, self._apply_launches + self._catch_up_launches, is_apply=True)

    def _run(self, args: KernelArgs, launches: list[_Launch], *, is_apply: bool) -> None:
        """Launch `prepare`, and then these launches."""
        ops, tensors = self._ops, self.tables.tensors
        options = ops.address(self._step_data)
        gradients = options + _OPTIONS.size * len(args.groups)
        with ops.current():
            stream = 0 if ops.kind == "cpu" else ops.stream()
            # A compiled kernel takes no keywords. The order is that of `prepare.prepare`.
            self._prepare(
                ceil_div(self._tensor_count, VECTORS),
                stream,
                tensors,
                self._tensor_count,
                ops.address(self.sums),
                gradients,
                options,
                self._address(args.loss_scale),
                self._address(args.skip),
                self._address(args.clip),
                self._address(args.nonfinite),
                int(args.skip_nonfinite),
                int(is_apply),
            )
            for run, program_count, program_table, items in launches:
                run(program_count, stream, ops.address(program_table), tensors, items)

    def _update_launches(
        self, args: KernelArgs, gradients: Sequence[Array | None], accesses: Accesses
    ) -> None:
        """Build the launches of `reduce` and `apply` again if this step's conditions are new.

        Both are checked and compiled here, so a failure comes before any state has changed.

        The launches also cover tensors without a gradient, whose programs end at once, and such a
        tensor keeps its last access. So a gradient that comes and goes causes no rebuild.
        """
        if self._conditions:
            for index, access in self._conditions.accesses.items():
                if gradients[index] is None:
                    accesses[index] = access
        conditions = _Conditions(
            need_totals=args.need_totals, can_fuse=args.can_fuse, accesses=accesses
        )
        if conditions == self._conditions:
            return
        if self._ops.is_capturing():
            raise not_warmed_up_error()
        self._check_cases(accesses)
        reducing, applying = self._schedule(conditions)
        launches = self._build_launches(reducing), self._build_launches(applying)
        self._reduce_launches, self._apply_launches = launches
        self._conditions = conditions

    def _update_catch_up_launches(self, gradients: Sequence[Array | None]) -> None:
        """Build `apply` launches for the regions that `fuse` skips for lack of a gradient.

        Another rank may have the gradient of its shard. The tensor then steps on this rank too.
        """
        regions = []
        if self._conditions and self._conditions.can_fuse:
            for index, fusable_regions in self._sharded_fusable.items():
                if gradients[index] is None:
                    regions += fusable_regions
        if regions != self._catch_up_regions:
            schedule: Schedule = defaultdict(list)
            for region in regions:
                schedule[_variant("apply", region, WIDE)].append(region.updating)
            self._catch_up_launches = self._build_launches(schedule)
            self._catch_up_regions = regions

    def _check_cases(self, accesses: Accesses) -> None:
        cases = []
        for region in self.tables.passes:
            access = max(region.access, accesses.get(region.gradient_index, WIDE))
            cases.append(Case(region.formula, access, region.gradient_dtype))
        self._check(dict.fromkeys(cases), self._ops)

    def _schedule(self, conditions: _Conditions) -> tuple[Schedule, Schedule]:
        """The work of `reduce`, and the work of `apply`."""
        tables = self.tables
        reducing: Schedule = defaultdict(list)
        applying: Schedule = defaultdict(list, {ADVANCE_V: tables.v_segments})
        for region in tables.passes:
            access = conditions.accesses.get(region.gradient_index, WIDE)
            if region.fusable and conditions.can_fuse:
                reducing[_variant("fuse", region, access)].append(region.summing)
                continue
            if conditions.need_totals or region.formula.sharing != "element":
                reducing[_variant("reduce", region, access)].append(region.summing)
            applying[_variant("apply", region, access)].append(region.updating)
        reducing[COLLECT] = list(tables.sum_segments)
        if self._has_factored_v or not conditions.can_fuse:
            reducing[COLLECT] += tables.total_segments
        return reducing, applying

    def _build_launches(self, schedule: Schedule) -> list[_Launch]:
        launches = []
        for variant, works in schedule.items():
            if not works:
                continue
            table = _program_table(works)
            launch = _Launch(
                run=compiler.launcher(variant, self._ops),
                program_count=len(table),
                program_table=self._ops.upload(table.reshape(-1)),
                items=self.tables.regions if variant.sharing else self.tables.segments,
            )
            launches.append(launch)
        return launches

    def _pack_options(self, group: Hyperparameters) -> bytes:
        """A group's `records.OPTIONS`."""
        lr, *other_options = group
        if isinstance(lr, float | int):
            return _OPTIONS.pack(lr, *other_options, 0)
        return _OPTIONS.pack(0, *other_options, self._ops.address(lr))

    def _address(self, array: Array | None) -> int:
        return 0 if array is None else self._ops.address(array)


def _program_table(works: list[Work]) -> np.ndarray:
    """A row of three int32 for each program: its tensor, its item, and its number in that item."""
    counts = np.array([work.programs for work in works], np.int32)
    table = np.repeat(np.array(works, np.int32), counts, axis=0)
    first_program_of_item = np.repeat(counts.cumsum() - counts, counts)
    table[:, 2] = np.arange(len(table)) - first_program_of_item
    return table


def _gradient_accesses(words: np.ndarray, count: int) -> Accesses:
    """The accesses that `count` gradients allow, from their `gradient_addresses`."""
    all_contiguous = len(words) == 2 * count
    if all_contiguous and np.bitwise_or.reduce(words) % 16 == 0:
        return {}
    addresses, strides = words[: 2 * count].reshape(-1, 2).T
    misaligned = dict.fromkeys(np.flatnonzero(addresses % 16).tolist(), PLAIN)
    strided = dict.fromkeys(np.flatnonzero(strides).tolist(), STRIDED)
    return misaligned | strided


def _variant(kernel: str, region: RegionPasses, gradient_access: int) -> Variant:
    return Variant(
        kernel=kernel,
        sharing=region.formula.sharing,
        access=max(region.access, gradient_access),  # the slower of the two
        gradient=region.gradient_dtype,
        formula=None if kernel == "reduce" else region.formula,
    )
