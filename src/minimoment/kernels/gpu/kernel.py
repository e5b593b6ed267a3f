"""Run the phases of a step: a launch for each kernel variant that the table needs."""

import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from minimoment.core.errors import not_warmed_up
from minimoment.kernels.coefficients import Hyperparameters
from minimoment.kernels.device_ops import Array, DeviceOps
from minimoment.kernels.formula import Formula
from minimoment.kernels.gpu import compiler, records
from minimoment.kernels.gpu.compiler import COLLECT, PREPARE, SCALE, Variant
from minimoment.kernels.gpu.records import MISSING, PLAIN, STRIDED, VECTORS, WIDE
from minimoment.kernels.gpu.tables import Pass, Tables, Work
from minimoment.kernels.gpu.tiling import ceiling
from minimoment.kernels.table import Entry, KernelArgs, gradient_addresses

#: The access that each gradient allows, if that is not `WIDE`.
Accesses = dict[int, int]
#: What each variant has to do, in the order of the launches.
Schedule = dict[Variant, list[Work]]

_OPTIONS = struct.Struct(f"{records.OPTIONS.lr_at}dq")


class Case(NamedTuple):
    """A kind of tensor, as far as it decides which variants step it."""

    formula: Formula
    access: int
    gradient: str


class _Launch(NamedTuple):
    run: compiler.Launch
    grid: int
    programs: Array
    items: int


class TritonKernel:
    """Implements `table.Kernel`. It never reads a value back from the device.

    `check` is shown each kind of tensor before its variants first run.
    """

    name = "triton"

    def __init__(
        self,
        entries: Sequence[Entry],
        ops: DeviceOps,
        check: Callable[[Iterable[Case], DeviceOps], None] = lambda cases, ops: None,
    ) -> None:
        self._ops, self._count, self._check = ops, len(entries), check
        self.tables = Tables(entries, ops)
        self.sums = self.tables.sums
        self._prepare = compiler.launcher(PREPARE, ops)
        self._factored = any(entry.blocks.rule == "factored" for entry in entries)
        # The passes that `fuse` leaves undone where only other ranks have the gradient.
        self._shared_rows: dict[int, list[Pass]] = {}
        for each in self.tables.passes:
            if each.fusable and not entries[each.summing.tensor].unsharded:
                self._shared_rows.setdefault(each.source, []).append(each)
        # Most tables take all of a step's gradients, in their order.
        sources = self.tables.sources
        self._leading_sources = len(sources) if sources == [*range(len(sources))] else None
        self._conditions: tuple[bool, bool, Accesses] | None = None
        self._unfused: list[Pass] = []
        self._catching_up: list[_Launch] = []
        self._captured: list[list[_Launch]] = []
        self._check_cases({})

    def reduce(self, step: KernelArgs) -> None:
        gradients = step.gradients
        if len(gradients) != self._leading_sources:
            gradients = [gradients[source] for source in self.tables.sources]
        words = gradient_addresses(gradients, self._ops, MISSING)
        self._fit_launches(step, gradients, _accesses(words, len(gradients)))
        call = b"".join([*map(self._pack, step.groups), words.data])
        self._call = self._ops.upload(np.frombuffer(call, np.int64))
        if self._ops.is_capturing():  # The graph reads their tables for as long as it lives.
            self._captured += self._reducing, self._applying
        self._run(step, self._reducing, shared=False)

    def apply(self, step: KernelArgs) -> None:
        self._run(step, self._applying + self._catching_up, shared=True)

    def _fit_launches(
        self, step: KernelArgs, gradients: Sequence[Array | None], accesses: Accesses
    ) -> None:
        """Both phases are checked and compiled before either has changed anything.

        They cover the tensors without a gradient too, whose programs end at once. So a gradient
        that comes and goes changes no table.
        """
        fuses, before = step.fuses, self._conditions[2] if self._conditions else {}
        accesses |= {source: x for source, x in before.items() if gradients[source] is None}
        if (conditions := (step.totals, fuses, accesses)) != self._conditions:
            if self._ops.is_capturing():
                raise not_warmed_up()
            self._check_cases(accesses)
            self._reducing, self._applying = map(self._launches, self._schedule(*conditions))
            self._conditions = conditions
        rows = self._shared_rows.items() if fuses else ()
        unfused = [each for source, own in rows if gradients[source] is None for each in own]
        if unfused != self._unfused:
            updating: Schedule = defaultdict(list)
            for each in unfused:
                updating[_variant("apply", each, WIDE)].append(each.updating)
            self._catching_up, self._unfused = self._launches(updating), unfused

    def _check_cases(self, accesses: Accesses) -> None:
        cases = (
            Case(each.formula, max(each.access, accesses.get(each.source, WIDE)), each.gradient)
            for each in self.tables.passes
        )
        self._check(dict.fromkeys(cases), self._ops)

    def _run(self, step: KernelArgs, launches: list[_Launch], *, shared: bool) -> None:
        ops, tensors = self._ops, self.tables.tensors
        options = ops.address(self._call)
        gradients = options + 8 * records.OPTIONS.words * len(step.groups)
        scalars = (step.loss_scale, step.skip, step.clip, step.nonfinite)
        arguments = [tensors, self._count, ops.address(self.sums), gradients, options]
        arguments += [0 if scalar is None else ops.address(scalar) for scalar in scalars]
        with ops.current():
            stream = 0 if ops.kind == "cpu" else ops.stream()
            self._prepare(
                ceiling(self._count, VECTORS),
                stream,
                *arguments,
                int(step.skip_nonfinite),
                int(shared),
            )
            for run, grid, programs, items in launches:
                run(grid, stream, ops.address(programs), tensors, items)

    def _pack(self, group: Hyperparameters) -> bytes:
        """A group's `records.OPTIONS`."""
        if isinstance(group.lr, float | int):
            return _OPTIONS.pack(*group, 0)
        return _OPTIONS.pack(0, *group[1:], self._ops.address(group.lr))

    def _schedule(self, totals: bool, fuses: bool, accesses: Accesses) -> list[Schedule]:
        """What each phase has to do."""
        tables = self.tables
        reducing: Schedule = defaultdict(list)
        applying: Schedule = defaultdict(list, {SCALE: tables.scaling})
        for each in tables.passes:
            access = accesses.get(each.source, WIDE)
            if each.fusable and fuses:
                reducing[_variant("fuse", each, access)].append(each.summing)
                continue
            if totals or each.formula.sharing != "element":
                reducing[_variant("reduce", each, access)].append(each.summing)
            applying[_variant("apply", each, access)].append(each.updating)
        clipped = self._factored or not fuses
        reducing[COLLECT] = tables.collecting + (tables.totalling if clipped else [])
        return [reducing, applying]

    def _launches(self, schedule: Schedule) -> list[_Launch]:
        launches = []
        for variant, works in schedule.items():
            if works:
                # Three int32 for each program: see `common.assignment`.
                table = np.array(works, np.int32)
                counts = table[:, 2]
                programs = np.repeat(table, counts, axis=0)
                programs[:, 2] = np.arange(len(programs)) - np.repeat(
                    counts.cumsum() - counts, counts
                )
                run = compiler.launcher(variant, self._ops)
                items = self.tables.regions if variant.sharing else self.tables.segments
                uploaded = self._ops.upload(programs.reshape(-1))
                launches.append(_Launch(run, len(programs), uploaded, items))
        return launches


def _accesses(words: np.ndarray, count: int) -> Accesses:
    """From what `gradient_addresses` has found of so many gradients."""
    if len(words) == 2 * count and np.bitwise_or.reduce(words) % 16 == 0:
        return {}
    addresses, strides = words[: 2 * count].reshape(-1, 2).T
    plain = dict.fromkeys(np.flatnonzero(addresses % 16).tolist(), PLAIN)
    return plain | dict.fromkeys(np.flatnonzero(strides).tolist(), STRIDED)


def _variant(kernel: str, work: Pass, gradient_access: int) -> Variant:
    access, formula = max(work.access, gradient_access), work.formula
    return Variant(
        kernel, formula.sharing, access, work.gradient, None if kernel == "reduce" else formula
    )
