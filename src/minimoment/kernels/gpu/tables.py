"""Turn a work table into records on the device, and lay out the scratch memory."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import prod
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from minimoment.core.blocks import Blocks
from minimoment.core.roles import Axis, Run
from minimoment.kernels import noise
from minimoment.kernels.chunks import block_edges
from minimoment.kernels.device_ops import Array, DeviceOps, pack_strides
from minimoment.kernels.formula import Formula
from minimoment.kernels.gpu import records, tiling
from minimoment.kernels.gpu.records import LANES, PLAIN, STRIDED, VECTORS, WIDE
from minimoment.kernels.table import Entry, sum_offsets

Fields = dict[str, int]


class Work(NamedTuple):
    """An entry's number, that of one of its regions or segments, and the programs that it takes."""

    tensor: int
    item: int
    programs: int


class Pass(NamedTuple):
    """A region's work in each phase, and what decides which kernels do it."""

    summing: Work
    updating: Work
    fusable: bool
    source: int
    access: int
    gradient: str
    formula: Formula


class _Scratch(int):
    """An address, counted from the beginning of the scratch memory until that is allocated."""

    def after(self, floats: int) -> "_Scratch":
        return _Scratch(self + 4 * floats)


class Tables:
    """All that stays the same from step to step.

    Attributes:
        sums: `Kernel.sums`.
        sources: The gradients that the entries use, each as its index in `KernelArgs.gradients`.
        passes: One for each region.
        collecting: The segments that fill the blocks' sums.
        totalling: The segments that fill the tensors' totals and mean v, for clipping.
        scaling: The segments of the shared v.
        tensors, regions, segments: The addresses of the records.
    """

    def __init__(self, entries: Sequence[Entry], ops: DeviceOps) -> None:
        self._ops, self._kept, self._floats = ops, list[Array](), 0
        offsets = sum_offsets([entry.blocks.shared for entry in entries])
        self.sums = ops.zeros(offsets[-1], "float32")
        self.passes: list[Pass] = []
        self.collecting, self.totalling, self.scaling = list[Work](), list[Work](), list[Work]()
        self._regions, self._segments, self._parts = list[Fields](), list[Fields](), list[Fields]()
        sources = {source: i for i, source in enumerate(dict.fromkeys(e.source for e in entries))}
        self.sources, tensors, sums = list(sources), [], ops.address(self.sums)
        for index, entry in enumerate(entries):
            tensors.append({**self._describe(entry), "source": sources[entry.source]})
            total = sums + 4 * (len(entries) + index)
            self._add_entry(index, entry, tensors[-1], sums + 4 * offsets[index], total)
        self._scratch = self._keep(ops.zeros(self._floats, "float32"))
        parts = self._upload(records.PART, self._parts)
        for segment in self._segments:
            segment["parts"] = parts + 8 * records.PART.words * segment.get("parts", 0)
        self.tensors = self._upload(records.TENSOR, tensors)
        self.regions = self._upload(records.REGION, self._regions)
        self.segments = self._upload(records.SEGMENT, self._segments)
        del self._regions, self._segments, self._parts

    def _describe(self, entry: Entry) -> Fields:
        address, strides = self._ops.address, self._ops.strides(entry.weight)
        fields = {
            "weight": address(entry.weight),
            "step": address(entry.step),
            "history": address(entry.history),
            "label": entry.label,
            "group": entry.group,
            "decays": entry.decays,
            "stream": entry.stream,
            "size": prod(entry.blocks.view),
            "factored": entry.blocks.rule == "factored",
        }
        if strides:
            packed = np.array(pack_strides(strides), np.int64)
            fields["weight_strides"] = self._keep(self._ops.upload(packed))
        if entry.momentum is not None:
            fields["momentum"] = address(entry.momentum)
        if entry.remainder is not None:
            fields["remainder"] = address(entry.remainder)
        if entry.variance is not None:
            ahead = (entry.variance_offset - entry.offset) * entry.format.variance.bytes
            fields["variance"] = address(entry.variance) + ahead
        return fields

    def _add_entry(self, index: int, entry: Entry, tensor: Fields, sums: int, total: int) -> None:
        blocks, axes = entry.blocks, list(_axes(entry.blocks))
        kinds = ("roots", "last_roots") if entry.format.relative else ("roots",)
        regions = [r for slab in entry.slabs for r in tiling.regions(blocks, slab, entry.offset)]
        # The roots are placed so that those of the largest region's columns are whole vectors.
        largest = max((r.slab for r in regions), key=lambda s: s.rows * s.columns, default=None)
        skew = -largest.column % LANES if largest else 0
        roots = {
            (stack, axis): {
                kind: self._reserve(skew + blocks.view.lines(axis)).after(skew) for kind in kinds
            }
            for stack in range(blocks.view.stacks)
            for axis, _ in axes
        }
        cuts = [tiling.tilings(blocks, region) for region in regions]
        tiles = sum(prod(cut[0].grid(r.slab)) for r, cut in zip(regions, cuts, strict=True))
        totals = self._reserve(tiles)
        all_tiles = [{"address": totals, "first": 0, "lines": tiles, "layers": 1}]
        shared = 0 if entry.shared is None else self._ops.address(entry.shared)

        parts: dict[tuple[int, Axis], list[Fields]] = defaultdict(list)
        for region, (summing, updating) in zip(regions, cuts, strict=True):
            slab, fields = region.slab, _place(entry, region)
            down, across = summing.grid(slab)
            fields["totals"], totals = totals, totals.after(down * across)
            spans = {
                "rows": ("row", slab.row, slab.rows, across),
                "columns": ("column", slab.column, slab.columns, down),
            }
            for axis, _ in axes:
                line, first, lines, layers = spans[axis]
                fields[f"{line}_sums"] = address = self._reserve(lines * layers)
                part = {"address": address, "first": first, "lines": lines, "layers": layers}
                parts[slab.stack, axis].append(part)
                for kind, start in roots[slab.stack, axis].items():
                    fields[kind.replace("roots", f"{line}_roots")] = start.after(first)
            if region.fusable:
                block = slab.stack * blocks.per_matrix + _block_of_row(blocks, slab.row)
                fields["shared"] = shared + 4 * block
            works = []
            for cut in (summing, updating):
                works.append(Work(index, len(self._regions), prod(cut.grid(slab))))
                self._regions.append({**fields, **cut._asdict()})
            how = _access(entry, tensor, region, skew), entry.gradient_dtype, entry.formula
            self.passes.append(Pass(works[0], works[1], region.fusable, tensor["source"], *how))

        self.totalling.append(self._segment(index, Run(1, tiles), {"sums": total}, all_tiles))
        if blocks.shared:
            tensor["mean_v"] = self._reserve(1)
            self.totalling.append(self._mean_segment(index, blocks, shared, tensor["mean_v"]))
        # Many programs have already summed a tensor that is one large block.
        by_tiles = blocks.shared == 1 and not any(region.fusable for region in regions)
        for stack, axis, run, first, block in _runs(blocks):
            across = blocks.view.columns if axis == "rows" else blocks.view.rows
            fields = {kind: start.after(first) for kind, start in roots[stack, axis].items()}
            fields.update(sums=sums + 4 * block, shared=shared + 4 * block, size=run.width * across)
            fields.update(first=first, relative=blocks.rule == "factored" and axis == "columns")
            stop = first + run.number * run.width
            near = [p for p in parts[stack, axis] if first - p["lines"] < p["first"] < stop]
            work = self._segment(index, run, fields, near)
            self.scaling.append(work._replace(programs=1) if fields["relative"] else work)
            if by_tiles:
                work = self._segment(index, Run(1, tiles), {"sums": sums}, all_tiles)
            self.collecting.append(work)

    def _mean_segment(self, index: int, blocks: Blocks, shared: int, target: int) -> Work:
        """Averages a shared v over the tensor's elements. A factored one's columns cover them."""
        parts = []
        for _, axis, run, _, block in _runs(blocks):
            if axis == "columns" or blocks.rule == "rows":
                share = _word(run.width / (blocks.view.stacks * blocks.view.lines(axis)))
                values = {"address": shared + 4 * block, "lines": run.number, "layers": 1}
                parts.append({**values, "share": share})
        longest = Run(1, max(part["lines"] for part in parts))
        return self._segment(index, longest, {"sums": target, "of_state": True}, parts)

    def _segment(self, index: int, run: Run, fields: Fields, parts: list[Fields]) -> Work:
        shift = tiling.covering_shift(run.width)
        own = {"blocks": run.number, "width": run.width, "shift": shift}
        self._segments.append(
            {**fields, **own, "parts": len(self._parts), "part_count": len(parts)}
        )
        self._parts += [{"share": _word(1.0), **part} for part in parts]
        return Work(index, len(self._segments) - 1, tiling.ceiling(run.number << shift, VECTORS))

    def _reserve(self, floats: int) -> _Scratch:
        start = self._floats
        self._floats += LANES * tiling.ceiling(floats, LANES)
        return _Scratch(4 * start)

    def _upload(self, record: SimpleNamespace, rows: list[Fields]) -> int:
        words = np.zeros((len(rows), record.words), np.int64)
        for own, fields in zip(words, rows, strict=True):
            for name, value in fields.items():
                own[getattr(record, name)] = value + self._scratch * isinstance(value, _Scratch)
        return self._keep(self._ops.upload(words.reshape(-1)))

    def _keep(self, array: Array) -> int:
        self._kept.append(array)
        return self._ops.address(array)


def _word(value: float) -> int:
    return int(np.float32(value).view(np.int32))


def _place(entry: Entry, region: tiling.Region) -> Fields:
    return {
        "position": entry.offset + region.slab.offset,
        "pitch": region.pitch,
        "index": noise.wrap(region.first),
        "index_pitch": noise.wrap(region.index_pitch),
        "rows": region.slab.rows,
        "columns": region.slab.columns,
    }


def _access(entry: Entry, tensor: Fields, region: tiling.Region, skew: int) -> int:
    """The best that the weight, the state and the roots allow. The gradient may allow less."""
    if "weight_strides" in tensor:
        return STRIDED
    slab = region.slab
    counts = [entry.offset + slab.offset, slab.columns, region.pitch]
    if entry.blocks.rule in ("columns", "factored"):
        counts.append(skew + slab.column)
    buffers = (tensor.get(name, 0) for name in ("weight", "remainder", "momentum", "variance"))
    aligned = all(n % LANES == 0 for n in counts) and all(at % 16 == 0 for at in buffers)
    return WIDE if aligned else PLAIN


def _axes(blocks: Blocks) -> Iterator[tuple[Axis, tuple[Run, ...]]]:
    """The axes along which g² is summed, with their blocks, in the order of the shared v."""
    if blocks.rule == "factored":
        yield "rows", (Run(blocks.view.rows, 1),)
        yield "columns", (Run(blocks.view.columns, 1),)
    elif blocks.rule != "element":
        yield blocks.rule, blocks.runs


def _runs(blocks: Blocks) -> Iterator[tuple[int, Axis, Run, int, int]]:
    """Each run of the shared v: its stack and axis, itself, its first line and its first block."""
    block = 0
    for stack in range(blocks.view.stacks):
        for axis, runs in _axes(blocks):
            line = 0
            for run in runs:
                yield stack, axis, run, line, block
                line, block = line + run.number * run.width, block + run.number


def _block_of_row(blocks: Blocks, row: int) -> int:
    return int(np.searchsorted(block_edges(blocks.runs), row))
