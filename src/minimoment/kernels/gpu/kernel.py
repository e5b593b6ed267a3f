"""Run the phases of a step: a launch for each kernel variant that the table needs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from minimoment.kernels.arrays import Array, Arrays, pack_strides
from minimoment.kernels.coefficients import Hyperparameters
from minimoment.kernels.formula import Formula
from minimoment.kernels.gpu import compiler, records
from minimoment.kernels.gpu.compiler import COLLECT, PREPARE, SCALE, Variant
from minimoment.kernels.gpu.records import MISSING, PLAIN, STRIDED, VECTORS, WIDE
from minimoment.kernels.gpu.tables import Tables, Work
from minimoment.kernels.gpu.tiling import ceiling
from minimoment.kernels.table import Entry, Step

#: Whether the step has totals and fuses, and the access that each gradient allows (or `MISSING`).
Conditions = tuple[bool, bool, tuple[int, ...]]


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
        arrays: Arrays,
        check: Callable[[Iterable[Case], Arrays], None] = lambda cases, arrays: None,
    ) -> None:
        self._arrays, self._count, self._check = arrays, len(entries), check
        self.tables = Tables(entries, arrays)
        self.sums = self.tables.sums
        self._prepare = compiler.launcher(PREPARE, arrays)
        self._factored = any(entry.blocks.rule == "factored" for entry in entries)
        self._conditions: Conditions | None = None
        self._check_cases([WIDE] * len(self.tables.sources))

    def reduce(self, step: Step) -> None:
        arrays, sources = self._arrays, self.tables.sources
        # One upload: the options, two words for each gradient, then any gradient's strides.
        gradients, strides, accesses = list[int](), list[int](), []
        for source in sources:
            gradient = step.gradients[source]
            if gradient is None:
                address, where, access = MISSING, 0, MISSING
            else:
                address, where = arrays.address(gradient), 0
                access = PLAIN if address % 16 else WIDE
                if own := arrays.strides(gradient):
                    where, access = 8 * (2 * len(sources) + len(strides)), STRIDED
                    strides += pack_strides(own)
            gradients += address, where
            accesses.append(access)
        options = [self._pack(group) for group in step.groups]
        words = np.array(gradients + strides, np.int64)
        self._call = arrays.upload(np.concatenate([*options, words]))
        conditions = step.totals, step.fuses, tuple(accesses)
        if conditions != self._conditions:
            # Both phases are checked and compiled before either has changed anything.
            self._check_cases(accesses)
            self._reducing, self._applying = map(self._launches, self._schedule(conditions))
            self._conditions = conditions
        self._run(step, self._reducing, shared=False)

    def apply(self, step: Step) -> None:
        self._run(step, self._applying, shared=True)

    def _check_cases(self, accesses: Sequence[int]) -> None:
        cases = (
            Case(each.formula, max(each.access, accesses[each.source]), each.gradient)
            for each in self.tables.passes
        )
        self._check(dict.fromkeys(cases), self._arrays)

    def _run(self, step: Step, launches: list[_Launch], *, shared: bool) -> None:
        arrays, tensors = self._arrays, self.tables.tensors
        options = arrays.address(self._call)
        gradients = options + 8 * records.OPTIONS.words * len(step.groups)
        scalars = (step.loss_scale, step.skip, step.clip)
        arguments = [tensors, self._count, arrays.address(self.sums), gradients, options]
        arguments += [0 if scalar is None else arrays.address(scalar) for scalar in scalars]
        with arrays.current():
            stream = 0 if arrays.kind == "cpu" else arrays.stream()
            self._prepare(
                ceiling(self._count, VECTORS), stream, *arguments, int(step.guarding), int(shared)
            )
            for run, grid, programs, items in launches:
                run(grid, stream, arrays.address(programs), tensors, items)

    def _pack(self, group: Hyperparameters) -> np.ndarray:
        """A group's `records.OPTIONS`."""
        on_host = isinstance(group.lr, int | float)
        values = [group.lr if on_host else 0, *group[1:], 0]
        words = np.array(values, np.float64).view(np.int64)
        words[records.OPTIONS.lr_at] = 0 if on_host else self._arrays.address(group.lr)
        return words

    def _schedule(self, conditions: Conditions) -> list[dict[Variant, list[Work]]]:
        """What each variant has to do, in the order of the launches, for each phase."""
        (totals, fuses, accesses), tables = conditions, self.tables
        reducing: dict[Variant, list[Work]] = defaultdict(list)
        applying: dict[Variant, list[Work]] = defaultdict(list, {SCALE: tables.scaling})
        for each in tables.passes:
            present, sharing = accesses[each.source] != MISSING, each.formula.sharing
            how = sharing, max(each.access, accesses[each.source]), each.gradient
            if present and each.fusable and fuses:
                reducing[Variant("fuse", *how, each.formula)].append(each.summing)
                continue
            if present and (totals or sharing != "element"):
                reducing[Variant("reduce", *how)].append(each.summing)
            # A gradient that is missing here may be on another rank: only the device will know.
            applying[Variant("apply", *how, each.formula)].append(each.updating)
        clipped = self._factored or not fuses
        reducing[COLLECT] = tables.collecting + (tables.totalling if clipped else [])
        return [reducing, applying]

    def _launches(self, schedule: dict[Variant, list[Work]]) -> list[_Launch]:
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
                run = compiler.launcher(variant, self._arrays)
                items = self.tables.regions if variant.sharing else self.tables.segments
                uploaded = self._arrays.upload(programs.reshape(-1))
                launches.append(_Launch(run, len(programs), uploaded, items))
        return launches
