"""`NumbaKernel`: turns entries into the driver's records, and runs the phases of a step."""

import math
from collections.abc import Sequence

import numpy as np

from minimoment.core.dtypes import ITEM_BYTES
from minimoment.kernels.chunks import block_edges
from minimoment.kernels.coefficients import Coefficients
from minimoment.kernels.cpu import records
from minimoment.kernels.cpu.driver import driver
from minimoment.kernels.cpu.loops import narrow_columns_of, square_loop, update_loop
from minimoment.kernels.cpu.threads import run_on_threads, scratches
from minimoment.kernels.cpu.tiling import MAX_CACHED_ELEMENTS, tiles, uniform_width
from minimoment.kernels.device_ops import Array, DeviceOps, pack_strides
from minimoment.kernels.table import Entry, KernelArgs, gradient_addresses, sum_offsets

#: A phase with fewer than twice this many elements runs on one thread.
MIN_ELEMENTS_PER_THREAD = 1 << 17


class NumbaKernel:
    """Implements `table.Kernel`. `cpu/__init__.py` describes the phases."""

    name = "numba"

    def __init__(self, entries: Sequence[Entry], ops: DeviceOps) -> None:
        self._ops = ops
        self._kept: list[np.ndarray] = []  # the arrays that the records point to
        offsets = sum_offsets([entry.blocks.shared for entry in entries])
        self.sums = ops.zeros(offsets[-1], "float32")
        self._build_records(entries, offsets)
        call_memory = np.zeros(1, records.CALL)
        self._call_address = self._keep(call_memory)
        self._call = call_memory[0]  # a view, so setting a field writes to that memory
        self._call["tensors"] = self._tensors.ctypes.data
        self._call["tensor_count"] = len(self._tensors)
        self._call["tiles"] = self._tiles.ctypes.data
        self._call["tile_count"] = len(self._tiles)
        self._call["sums"] = self._address(self.sums)
        self._driver = driver()

        # How many elements each phase works on, which decides how many threads it uses.
        tile_sizes = self._tiles["rows"] * self._tiles["columns"]
        sharings = self._tensors["sharing"][self._tiles["tensor"]]
        fusable = (sharings == records.ROWS) & (self._tiles["has_whole_blocks"] != 0)
        self._sum_count = offsets[-1]
        self._numel = int(tile_sizes.sum())
        self._numel_with_shared_v = int(tile_sizes[sharings != records.ELEMENT].sum())
        self._numel_not_fusable = int(tile_sizes[~fusable].sum())

    def reduce(self, args: KernelArgs) -> None:
        self._gradients = gradient_addresses(args.gradients, self._ops, records.MISSING)
        self._call["gradients"] = start = self._gradients.ctypes.data
        if len(self._gradients) > 2 * len(args.gradients):  # Some gradient has strides.
            # Every second word is the byte offset of a gradient's strides. Make those addresses.
            strides = self._gradients[1 : 2 * len(args.gradients) : 2]
            strides[strides != 0] += start
        self._groups = np.array(args.groups, np.float64)
        self._call["groups"] = self._groups.ctypes.data
        self._set_call(args)
        self._run(records.BEGIN, 0)
        self._run(records.REDUCE, self._numel if args.need_totals else self._numel_with_shared_v)
        self._run(records.COLLECT, self._sum_count if self._numel_not_fusable else 0)

    def apply(self, args: KernelArgs) -> None:
        self._set_call(args)
        self._run(records.ADVANCE_V, self._sum_count)
        self._run(records.APPLY, self._numel_not_fusable if args.can_fuse else self._numel)

    def _set_call(self, args: KernelArgs) -> None:
        call = self._call
        call["clipping"] = args.clipping
        call["can_fuse"] = args.can_fuse
        call["need_totals"] = args.need_totals
        call["skip_nonfinite"] = args.skip_nonfinite
        call["loss_scale"] = self._address(args.loss_scale)
        call["skip"] = self._address(args.skip)
        call["clip"] = self._address(args.clip)
        call["nonfinite"] = self._address(args.nonfinite)

    def _run(self, phase: int, elements: int) -> None:
        """Run one phase of the driver. `elements`, a rough count, only decides on the threads."""
        call, threads = self._call, self._ops.threads
        call["phase"] = phase
        call["next_item"] = 0
        call["threads_joined"] = 0
        call["scratches"] = scratches(threads)
        useful_threads = elements // MIN_ELEMENTS_PER_THREAD
        run_on_threads(self._driver, self._call_address, threads, useful_threads)

    def _build_records(self, entries: Sequence[Entry], offsets: list[int]) -> None:
        all_tensors: list[dict[str, int]] = []
        all_tiles: list[dict[str, int]] = []
        for index, entry in enumerate(entries):
            tensor = self._tensor_fields(entry)
            entry_tiles = self._tile_fields(index, entry)
            tensor.update(
                sums=self._address(self.sums) + 4 * offsets[index],
                first_tile=len(all_tiles),
                tile_count=len(entry_tiles),
                all_tiles_have_whole_blocks=all(tile["has_whole_blocks"] for tile in entry_tiles),
            )
            all_tensors.append(tensor)
            all_tiles += entry_tiles
        self._tensors = records.record_array(records.TENSOR, all_tensors)
        self._tiles = records.record_array(records.TILE, all_tiles)
        first_coefficient = self._tensors[Coefficients._fields[0]].ctypes.data
        record_offsets = records.TENSOR.itemsize * np.arange(len(entries))
        self._tensors["coefficients"] = first_coefficient + record_offsets

    def _tensor_fields(self, entry: Entry) -> dict[str, int]:
        """The fields of an entry's `records.TENSOR` that stay the same from step to step."""
        blocks, fmt = entry.blocks, entry.format
        stacks, rows, columns = blocks.view
        lines = {"element": 0, "rows": rows, "columns": columns, "factored": rows + columns}
        root_count = stacks * lines[blocks.rule]
        block_width = uniform_width(blocks)
        numel = math.prod(blocks.view)
        is_whole = numel == sum(slab.rows * slab.columns for slab in entry.slabs)
        fields = {
            "sharing": records.SHARINGS[blocks.rule],
            "stacks": stacks,
            "rows": rows,
            "columns": columns,
            "v_per_matrix": blocks.per_matrix,
            "block_width": block_width,
            "block_edges": 0 if block_width else self._keep(block_edges(blocks.runs)),
            "is_small": blocks.shared > 0 and is_whole and 0 < numel <= MAX_CACHED_ELEMENTS,
            "group": entry.group,
            "gradient_index": entry.gradient_index,
            "has_weight_decay": entry.has_weight_decay,
            "stream": entry.stream,
            "offset": entry.offset,
            "weight": self._address(entry.weight),
            "remainder": self._address(entry.remainder),
            "m": self._address(entry.m),
            "v": self._address(entry.v) + entry.v_offset * fmt.v_codec.bytes,
            "weight_bytes": ITEM_BYTES[fmt.weight],
            "gradient_bytes": ITEM_BYTES[entry.gradient_dtype],
            "remainder_width": fmt.remainder.width if fmt.remainder else 0,
            "m_bytes": fmt.m_codec.bytes if fmt.m_codec else 0,
            "v_bytes": fmt.v_codec.bytes,
            "shared_v": self._address(entry.shared_v),
            "step": self._address(entry.step),
            "history": self._address(entry.history),
            "label": entry.label,
            "roots": self._allocate_floats(root_count),
            "prev_roots": self._allocate_floats(root_count) if fmt.relative else 0,
        }
        if strides := self._ops.strides(entry.weight):
            fields["weight_strides"] = self._keep(np.array(pack_strides(strides), np.int64))
        if entry.slabs:
            by_column = blocks.rule in ("columns", "factored")
            narrow_columns = narrow_columns_of(blocks)
            fields["square_loop"] = square_loop(entry.gradient_dtype, by_column, narrow_columns)
            fields["update_loop"] = update_loop(entry.formula, entry.gradient_dtype, narrow_columns)
        return fields

    def _tile_fields(self, index: int, entry: Entry) -> list[dict[str, int]]:
        """The fields of `records.TILE` for each tile of an entry."""
        sharing, all_fields = entry.blocks.rule, []
        for slab in entry.slabs:
            for tile in tiles(entry.blocks, slab):
                fields = {"tensor": index, **tile._asdict()}
                if sharing in ("rows", "factored") and not tile.has_whole_blocks:
                    fields["row_sums"] = self._allocate_floats(tile.rows)
                if sharing in ("columns", "factored"):
                    fields["column_sums"] = self._allocate_floats(tile.columns)
                all_fields.append(fields)
        return all_fields

    def _allocate_floats(self, count: int) -> int:
        return self._keep(records.aligned_floats(count)) if count else 0

    def _keep(self, values: np.ndarray) -> int:
        """Keep an array alive as long as this kernel, and return its address."""
        self._kept.append(values)
        return values.ctypes.data

    def _address(self, array: Array | None) -> int:
        return 0 if array is None else self._ops.address(array)
