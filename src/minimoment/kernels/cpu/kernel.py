"""Turn a work table into the driver's records, and run its phases."""

from collections.abc import Sequence

import numpy as np

from minimoment.core.dtypes import ITEM_BYTES
from minimoment.kernels.chunks import block_edges
from minimoment.kernels.coefficients import Coefficients
from minimoment.kernels.cpu import records
from minimoment.kernels.cpu.driver import driver
from minimoment.kernels.cpu.loops import narrow_width, square_loop, update_loop
from minimoment.kernels.cpu.threads import run_on_threads, scratches
from minimoment.kernels.cpu.tiling import LARGEST_WHOLE, Tile, tiles, uniform_width
from minimoment.kernels.device_ops import Array, DeviceOps, Strides, pack_strides
from minimoment.kernels.table import Entry, KernelArgs, gradient_addresses, sum_offsets

#: A thread is woken for no less than this many elements.
THREAD_WORK = 1 << 17


class NumbaKernel:
    """Implements `table.Kernel`."""

    name = "numba"

    def __init__(self, entries: Sequence[Entry], ops: DeviceOps) -> None:
        self._ops = ops
        self._kept: list[Array] = []
        offsets = sum_offsets([entry.blocks.shared for entry in entries])
        self.sums = ops.zeros(offsets[-1], "float32")
        self._tensors = np.zeros(len(entries), records.TENSOR)
        rows: list[tuple[int, ...]] = []
        names, whole = records.TENSOR.names or (), 1 + Tile._fields.index("whole")
        for index, entry in enumerate(entries):
            fields = self._describe(entry)
            own = self._tile_rows(index, entry)
            fields.update(
                sums=ops.address(self.sums) + 4 * offsets[index],
                first_tile=len(rows),
                tile_count=len(own),
                all_whole=all(row[whole] for row in own),
            )
            self._tensors[index] = tuple(fields.get(name, 0) for name in names)
            rows += own
        starts = self._tensors[Coefficients._fields[0]].ctypes.data
        self._tensors["coefficients"] = starts + records.TENSOR.itemsize * np.arange(len(entries))
        self._tiles = np.array(rows, records.TILE)
        self._call = np.zeros(1, records.CALL)
        self._shared_size = offsets[-1]
        sizes = self._tiles["rows"] * self._tiles["columns"]
        rules = self._tensors["sharing"][self._tiles["tensor"]]
        self._size = int(sizes.sum())
        self._size_with_blocks = int(sizes[rules != records.ELEMENT].sum())
        self._size_unfused = int(sizes[(rules != records.ROWS) | (self._tiles["whole"] == 0)].sum())
        self._work = driver()

    def reduce(self, step: KernelArgs) -> None:
        self._gradients = gradient_addresses(step.gradients, self._ops, missing=-1)
        strides = self._gradients[1 : 2 * len(step.gradients) : 2]
        strides[strides != 0] += self._gradients.ctypes.data
        self._groups = np.array(step.groups, np.float64)
        self._set_call(step)
        self._run(records.BEGIN, 0)
        self._run(records.REDUCE, self._size if step.totals else self._size_with_blocks)
        self._run(records.COLLECT, self._shared_size if self._size_unfused else 0)

    def apply(self, step: KernelArgs) -> None:
        self._set_call(step)
        self._run(records.SCALE, self._shared_size)
        self._run(records.APPLY, self._size_unfused if step.fuses else self._size)

    def _set_call(self, step: KernelArgs) -> None:
        self._call[0] = (
            *(0, 0, 0, 0),
            self._tensors.ctypes.data,
            len(self._tensors),
            self._tiles.ctypes.data,
            len(self._tiles),
            self._groups.ctypes.data,
            self._gradients.ctypes.data,
            self._ops.address(self.sums),
            step.clipping,
            step.fuses,
            step.totals,
            step.skip_nonfinite,
            *map(self._address, (step.loss_scale, step.skip, step.clip, step.nonfinite)),
        )

    def _run(self, phase: int, elements: int) -> None:
        threads = self._ops.threads
        self._call.view(np.int64)[:4] = phase, 0, 0, scratches(threads)
        run_on_threads(self._work, self._call.ctypes.data, threads, elements // THREAD_WORK)

    def _describe(self, entry: Entry) -> dict[str, int]:
        """The fields of an entry's `records.TENSOR` that stay the same from step to step."""
        blocks, form = entry.blocks, entry.format
        stacks, rows, columns = blocks.view
        lines = stacks * {"element": 0, "rows": rows, "columns": columns}.get(
            blocks.rule, rows + columns
        )
        width, strides = uniform_width(blocks), self._ops.strides(entry.weight)
        variance_bytes = form.variance.bytes
        by_column = blocks.rule in ("columns", "factored")
        held = sum(slab.rows * slab.columns for slab in entry.slabs)
        fields = {
            "sharing": records.SHARINGS[blocks.rule],
            "stacks": stacks,
            "rows": rows,
            "columns": columns,
            "per_matrix": blocks.per_matrix,
            "width": width,
            "small": blocks.shared and 0 < held == stacks * rows * columns <= LARGEST_WHOLE,
            "edges": 0 if width else self._keep(block_edges(blocks.runs)),
            "group": entry.group,
            "source": entry.source,
            "decays": entry.decays,
            "stream": entry.stream,
            "offset": entry.offset,
            "weight": self._address(entry.weight),
            "weight_strides": self._keep(_pack(strides)) if strides else 0,
            "remainder": self._address(entry.remainder),
            "momentum": self._address(entry.momentum),
            "variance": self._address(entry.variance) + entry.variance_offset * variance_bytes,
            "weight_bytes": ITEM_BYTES[form.weight],
            "gradient_bytes": ITEM_BYTES[entry.gradient_dtype],
            "remainder_bits": form.remainder_bytes(8),
            "momentum_bytes": form.momentum.bytes if form.momentum else 0,
            "variance_bytes": variance_bytes,
            "shared": self._address(entry.shared),
            "step": self._address(entry.step),
            "history": self._address(entry.history),
            "label": entry.label,
            "roots": self._floats(lines),
            "last_roots": self._floats(lines) if form.relative else 0,
        }
        if entry.slabs:
            narrow = narrow_width(blocks)
            fields["square_loop"] = square_loop(entry.gradient_dtype, by_column, narrow)
            fields["update_loop"] = update_loop(entry.formula, entry.gradient_dtype, narrow)
        return fields

    def _tile_rows(self, index: int, entry: Entry) -> list[tuple[int, ...]]:
        rule, rows = entry.blocks.rule, list[tuple[int, ...]]()
        for slab in entry.slabs:
            for tile in tiles(entry.blocks, slab):
                by_row = rule in ("rows", "factored") and not tile.whole
                row_sums = self._floats(tile.rows if by_row else 0)
                column_sums = self._floats(tile.columns if rule in ("columns", "factored") else 0)
                rows.append((index, *tile, row_sums, column_sums, 0))
        return rows

    def _floats(self, count: int) -> int:
        return self._keep(records.aligned_floats(count)) if count else 0

    def _keep(self, values: np.ndarray) -> int:
        self._kept.append(values)
        return values.ctypes.data

    def _address(self, array: Array | None) -> int:
        return 0 if array is None else self._ops.address(array)


def _pack(strides: Strides) -> np.ndarray:
    return np.array(pack_strides(strides), np.int64)
