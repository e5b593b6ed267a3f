"""Turns entries into the records of `records.py` on the device, and lays out the scratch memory.

The scratch memory is one float32 buffer that holds all the partial sums and all the roots.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import prod
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from minimoment.core.blocks import Blocks
from minimoment.core.integers import ceil_div
from minimoment.core.roles import Axis, Run
from minimoment.kernels import noise
from minimoment.kernels.chunks import block_edges
from minimoment.kernels.device_ops import Array, DeviceOps, pack_strides
from minimoment.kernels.formula import Formula
from minimoment.kernels.gpu import records, tiling
from minimoment.kernels.gpu.records import LANES, PLAIN, STRIDED, VECTORS, WIDE
from minimoment.kernels.table import Entry, sum_offsets

#: One record's values, by field. A field that is left out is 0.
Fields = dict[str, int]


class Work(NamedTuple):
    """The programs that a launch needs for one item, which is a region or a segment."""

    tensor: int  # the index of the entry
    item: int  # the index of the item's record
    programs: int  # how many


class RegionPasses(NamedTuple):
    """The two passes over a region, and the properties that decide which variants run them.

    `access` is the fastest that the weight and the state allow. A gradient may need a slower one.
    """

    summing: Work
    updating: Work
    fusable: bool
    gradient_index: int
    access: int
    gradient_dtype: str
    formula: Formula


class _ScratchOffset(int):
    """A byte offset in the scratch memory. `_upload` turns it into an address."""

    def after(self, floats: int) -> "_ScratchOffset":
        return _ScratchOffset(self + 4 * floats)


class _EntryScratch:
    """One entry's places in the scratch memory. Each axis of each matrix is a key (stack, axis).

    Attributes:
        padding: The floats left empty before each array of roots.
        has_fusable_region: If so, `tile_totals` may be incomplete, because `fuse` writes none.
        roots, prev_roots: The arrays of roots. Only a relative momentum has `prev_roots`.
        line_sums: The `records.PART` of each region's row sums or column sums.
        tile_totals: The `records.PART` with the total of each tile.
    """

    def __init__(self, padding: int, has_fusable_region: bool) -> None:
        self.padding, self.has_fusable_region = padding, has_fusable_region
        self.roots: dict[tuple[int, Axis], _ScratchOffset] = {}
        self.prev_roots: dict[tuple[int, Axis], _ScratchOffset] = {}
        self.line_sums: dict[tuple[int, Axis], list[Fields]] = defaultdict(list)
        self.tile_totals: Fields = {}

    def roots_at(self, stack: int, axis: Axis, line: int) -> tuple[int, int]:
        """Where a line's root and its previous root lie. The second is 0 if there is none."""
        root = self.roots[stack, axis].after(line)
        return root, self.prev_roots[stack, axis].after(line) if self.prev_roots else 0


class Tables:
    """The part of a `TritonKernel` that stays the same from step to step.

    Attributes:
        sums: `Kernel.sums`.
        gradient_indices: The indices in `KernelArgs.gradients` of the gradients that the entries
            use. The records and the passes refer to a gradient by its position in this list.
        passes: One for each region.
        sum_segments: The work with which `collect` fills the blocks' sums.
        total_segments: The work with which it fills each tensor's total and mean v, for clipping.
        v_segments: The work of `advance_v`.
        tensors, regions, segments: The addresses of the three arrays of records.
    """

    def __init__(self, entries: Sequence[Entry], ops: DeviceOps) -> None:
        self._ops = ops
        self._kept: list[Array] = []  # the arrays that the records point to
        self._scratch_floats = 0
        offsets = sum_offsets([entry.blocks.shared for entry in entries])
        self.sums = ops.zeros(offsets[-1], "float32")
        self.gradient_indices = list(dict.fromkeys(entry.gradient_index for entry in entries))
        self.passes: list[RegionPasses] = []
        self.sum_segments: list[Work] = []
        self.total_segments: list[Work] = []
        self.v_segments: list[Work] = []

        tensors: list[Fields] = []
        self._regions: list[Fields] = []
        self._segments: list[Fields] = []
        self._parts: list[Fields] = []
        positions = {index: position for position, index in enumerate(self.gradient_indices)}
        sums = ops.address(self.sums)
        for index, entry in enumerate(entries):
            tensor = self._tensor_fields(entry, positions[entry.gradient_index])
            tensors.append(tensor)
            scratch = self._add_regions(index, entry, tensor)
            total = sums + 4 * (len(entries) + index)
            self._add_total_segments(index, entry, tensor, scratch, total)
            self._add_block_segments(index, entry, scratch, sums + 4 * offsets[index])

        self._scratch = self._keep(ops.zeros(self._scratch_floats, "float32"))
        parts = self._upload(records.PART, self._parts)
        for segment in self._segments:  # Turn the index of its first part into an address.
            segment["parts"] = parts + 8 * records.PART.words * segment["parts"]
        self.tensors = self._upload(records.TENSOR, tensors)
        self.regions = self._upload(records.REGION, self._regions)
        self.segments = self._upload(records.SEGMENT, self._segments)
        del self._regions, self._segments, self._parts

    def _tensor_fields(self, entry: Entry, gradient_index: int) -> Fields:
        address = self._ops.address
        fields = {
            "weight": address(entry.weight),
            "step": address(entry.step),
            "history": address(entry.history),
            "label": entry.label,
            "group": entry.group,
            "gradient_index": gradient_index,
            "has_weight_decay": entry.has_weight_decay,
            "stream": entry.stream,
            "numel": prod(entry.blocks.view),
            "is_factored": entry.blocks.rule == "factored",
        }
        if strides := self._ops.strides(entry.weight):
            packed = np.array(pack_strides(strides), np.int64)
            fields["weight_strides"] = self._keep(self._ops.upload(packed))
        if entry.m is not None:
            fields["m"] = address(entry.m)
        if entry.remainder is not None:
            fields["remainder"] = address(entry.remainder)
        if entry.v is not None:
            adjustment = (entry.v_offset - entry.offset) * entry.format.v_codec.bytes
            fields["v"] = address(entry.v) + adjustment
        return fields

    def _add_regions(self, index: int, entry: Entry, tensor: Fields) -> _EntryScratch:
        """Add an entry's regions and their passes, and reserve its scratch memory."""
        blocks = entry.blocks
        regions: list[tiling.Region] = []
        for slab in entry.slabs:
            regions += tiling.regions(blocks, slab, entry.offset)
        scratch = self._reserve_roots(entry, regions)
        tilings = {region: tiling.tilings(blocks, region) for region in regions}
        tile_count = sum(tilings[region].summing.tile_count(region.slab) for region in regions)
        totals = self._reserve(tile_count)
        scratch.tile_totals = {"address": totals, "lines": tile_count, "layers": 1}

        for region in regions:
            summing, updating = tilings[region]
            fields = self._region_fields(entry, region, summing, scratch)
            fields["totals"] = totals
            totals = totals.after(summing.tile_count(region.slab))
            passes = RegionPasses(
                summing=self._add_region_record(index, fields, region, summing),
                updating=self._add_region_record(index, fields, region, updating),
                fusable=region.fusable,
                gradient_index=tensor["gradient_index"],
                access=_fastest_access(entry, tensor, region, scratch.padding),
                gradient_dtype=entry.gradient_dtype,
                formula=entry.formula,
            )
            self.passes.append(passes)
        return scratch

    def _reserve_roots(self, entry: Entry, regions: list[tiling.Region]) -> _EntryScratch:
        # Pad the roots so that those of the largest region's columns begin at a whole vector.
        slabs = [region.slab for region in regions]
        largest = max(slabs, key=lambda slab: slab.rows * slab.columns, default=None)
        padding = -largest.column % LANES if largest else 0
        scratch = _EntryScratch(padding, any(region.fusable for region in regions))
        for stack in range(entry.blocks.view.stacks):
            for axis in _runs_by_axis(entry.blocks):
                floats = padding + entry.blocks.view.lines(axis)
                scratch.roots[stack, axis] = self._reserve(floats).after(padding)
                if entry.format.relative:
                    scratch.prev_roots[stack, axis] = self._reserve(floats).after(padding)
        return scratch

    def _region_fields(
        self, entry: Entry, region: tiling.Region, summing: tiling.Tiling, scratch: _EntryScratch
    ) -> Fields:
        """The fields of a `records.REGION`, except `totals` and those of its tiling."""
        blocks, slab = entry.blocks, region.slab
        fields = {
            "offset": entry.offset + slab.offset,
            "pitch": region.pitch,
            "first_index": noise.wrap(region.first_index),
            "index_pitch": noise.wrap(region.index_pitch),
            "rows": slab.rows,
            "columns": slab.columns,
        }

        def reserve_sums(axis: Axis, first_line: int, lines: int, layers: int) -> int:
            address = self._reserve(lines * layers)
            part = {"address": address, "first_line": first_line, "lines": lines, "layers": layers}
            scratch.line_sums[slab.stack, axis].append(part)
            return address

        down, across = summing.grid(slab)
        if blocks.rule in ("rows", "factored"):
            fields["row_sums"] = reserve_sums("rows", slab.row, slab.rows, layers=across)
            roots = scratch.roots_at(slab.stack, "rows", slab.row)
            fields["row_roots"], fields["prev_row_roots"] = roots
        if blocks.rule in ("columns", "factored"):
            fields["column_sums"] = reserve_sums("columns", slab.column, slab.columns, layers=down)
            roots = scratch.roots_at(slab.stack, "columns", slab.column)
            fields["column_roots"], fields["prev_column_roots"] = roots
        if region.fusable:
            block_in_matrix = int(np.searchsorted(block_edges(blocks.runs), slab.row))
            block = slab.stack * blocks.per_matrix + block_in_matrix
            fields["shared_v"] = self._ops.address(entry.shared_v) + 4 * block
        return fields

    def _add_region_record(
        self, index: int, fields: Fields, region: tiling.Region, tiles: tiling.Tiling
    ) -> Work:
        self._regions.append({**fields, **tiles._asdict()})
        return Work(index, item=len(self._regions) - 1, programs=tiles.tile_count(region.slab))

    def _add_total_segments(
        self, index: int, entry: Entry, tensor: Fields, scratch: _EntryScratch, total: int
    ) -> None:
        """Add the segments that compute an entry's total of g² and the mean of its shared v."""
        blocks = entry.blocks
        self.total_segments.append(self._add_sum_of_tiles(index, scratch, target=total))
        if not blocks.shared:
            return
        tensor["mean_v"] = self._reserve(1)
        shared_v = self._ops.address(entry.shared_v)
        parts = []
        for placed in _placed_runs(blocks):
            if blocks.rule == "factored" and placed.axis == "rows":
                continue  # The columns alone cover the tensor.
            share = placed.run.width / (blocks.view.stacks * blocks.view.lines(placed.axis))
            part = {
                "address": shared_v + 4 * placed.first_block,
                "lines": placed.run.number,
                "layers": 1,
                "share": _float_bits(share),
            }
            parts.append(part)
        one_block = Run(number=1, width=max(part["lines"] for part in parts))
        fields = {"sums": tensor["mean_v"], "sums_state": True}
        self.total_segments.append(self._add_segment(index, one_block, fields, parts))

    def _add_block_segments(
        self, index: int, entry: Entry, scratch: _EntryScratch, sums: int
    ) -> None:
        """Add a segment for each run of an entry's shared v. `sums` is where its sums begin."""
        blocks = entry.blocks
        for stack, axis, run, first_line, first_block in _placed_runs(blocks):
            line_length = blocks.view.columns if axis == "rows" else blocks.view.rows
            is_v_col = blocks.rule == "factored" and axis == "columns"
            roots, prev_roots = scratch.roots_at(stack, axis, first_line)
            fields = {
                "first_line": first_line,
                "block_numel": run.width * line_length,
                "sums": sums + 4 * first_block,
                "shared_v": self._ops.address(entry.shared_v) + 4 * first_block,
                "roots": roots,
                "prev_roots": prev_roots,
                "is_v_col": is_v_col,
            }
            stop_line = first_line + run.number * run.width
            overlapping_parts = [
                part
                for part in scratch.line_sums[stack, axis]
                if first_line - part["lines"] < part["first_line"] < stop_line
            ]
            work = self._add_segment(index, run, fields, overlapping_parts)
            self.v_segments.append(work._replace(programs=1) if is_v_col else work)
            if blocks.shared == 1 and not scratch.has_fusable_region:
                # The tensor is one block. Its tiles' totals are quicker to add than its rows' sums.
                work = self._add_sum_of_tiles(index, scratch, target=sums)
            self.sum_segments.append(work)

    def _add_sum_of_tiles(self, index: int, scratch: _EntryScratch, target: int) -> Work:
        one_block = Run(number=1, width=scratch.tile_totals["lines"])
        return self._add_segment(index, one_block, {"sums": target}, [scratch.tile_totals])

    def _add_segment(self, index: int, run: Run, fields: Fields, parts: list[Fields]) -> Work:
        shift = tiling.covering_shift(run.width)
        segment = {
            **fields,
            "blocks": run.number,
            "block_width": run.width,
            "shift": shift,
            "parts": len(self._parts),
            "part_count": len(parts),
        }
        self._segments.append(segment)
        self._parts += [{"share": _float_bits(1.0), **part} for part in parts]
        programs = ceil_div(run.number << shift, VECTORS)
        return Work(index, item=len(self._segments) - 1, programs=programs)

    def _reserve(self, floats: int) -> _ScratchOffset:
        """Reserve scratch memory, in whole vectors."""
        start = self._scratch_floats
        self._scratch_floats += LANES * ceil_div(floats, LANES)
        return _ScratchOffset(4 * start)

    def _upload(self, record: SimpleNamespace, rows: list[Fields]) -> int:
        """Copy records to the device, and return the address of the first."""
        array = np.zeros((len(rows), record.words), np.int64)
        for words, fields in zip(array, rows, strict=True):
            for name, value in fields.items():
                base = self._scratch if isinstance(value, _ScratchOffset) else 0
                words[getattr(record, name)] = base + value
        return self._keep(self._ops.upload(array.reshape(-1)))

    def _keep(self, array: Array) -> int:
        """Keep an array alive as long as these tables, and return its address."""
        self._kept.append(array)
        return self._ops.address(array)


def _float_bits(value: float) -> int:
    return int(np.float32(value).view(np.int32))


def _fastest_access(entry: Entry, tensor: Fields, region: tiling.Region, padding: int) -> int:
    """The fastest access that a region's weight, state and roots allow."""
    if "weight_strides" in tensor:
        return STRIDED
    slab = region.slab
    counts = [entry.offset + slab.offset, slab.columns, region.pitch]
    if entry.blocks.rule in ("columns", "factored"):
        counts.append(padding + slab.column)
    addresses = [tensor.get(name, 0) for name in ("weight", "remainder", "m", "v")]
    has_whole_vectors = all(count % LANES == 0 for count in counts)
    is_aligned = all(address % 16 == 0 for address in addresses)
    return WIDE if has_whole_vectors and is_aligned else PLAIN


def _runs_by_axis(blocks: Blocks) -> dict[Axis, tuple[Run, ...]]:
    """The blocks of one matrix along each axis that has any, in the order of the shared v."""
    if blocks.rule == "element":
        return {}
    if blocks.rule == "factored":
        return {
            "rows": (Run(number=blocks.view.rows, width=1),),
            "columns": (Run(number=blocks.view.columns, width=1),),
        }
    return {blocks.rule: blocks.runs}


class _PlacedRun(NamedTuple):
    """A run of equally wide blocks, with its place in its matrix and in the whole shared v."""

    stack: int
    axis: Axis
    run: Run
    first_line: int
    first_block: int


def _placed_runs(blocks: Blocks) -> Iterator[_PlacedRun]:
    block = 0
    for stack in range(blocks.view.stacks):
        for axis, runs in _runs_by_axis(blocks).items():
            line = 0
            for run in runs:
                yield _PlacedRun(stack, axis, run, first_line=line, first_block=block)
                line += run.number * run.width
                block += run.number
