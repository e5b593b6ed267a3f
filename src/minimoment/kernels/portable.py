"""The `portable` back end: a framework's own operations in bounded chunks, on any device."""

import math
from collections.abc import Sequence
from types import SimpleNamespace

from minimoment.kernels import formula, noise, second_moment
from minimoment.kernels.chunks import Chunk, Lines, add_up, block_sizes, chunks, line_roots
from minimoment.kernels.codecs.base import FLOATS
from minimoment.kernels.coefficients import Coefficients, coefficients
from minimoment.kernels.device_ops import Array, DeviceOps
from minimoment.kernels.momentum import Roots
from minimoment.kernels.table import Entry, KernelArgs, sum_offsets


class PortableKernel:
    """Implements `table.Kernel`. It never reads a value back from the device."""

    name = "portable"

    def __init__(self, entries: Sequence[Entry], ops: DeviceOps) -> None:
        self._entries, self._ops = entries, ops
        self._offsets = sum_offsets([entry.blocks.shared for entry in entries])
        self.sums = ops.zeros(self._offsets[-1], "float32")

    def reduce(self, step: KernelArgs) -> None:
        ops = self._ops
        self.sums[:] = 0.0
        unscale = 1.0 if step.loss_scale is None else 1.0 / step.loss_scale
        for index, entry in enumerate(self._entries):
            if step.gradients[entry.source] is None:
                continue
            self.sums[index : index + 1] = 1.0

            def squares(chunk: Chunk) -> Array:
                values = _gradient(chunk, step) * unscale
                return values * values

            total, sums = add_up(ops, entry, squares)
            ops.write(self.sums, len(self._entries) + index, total)
            if sums is not None:
                ops.write(self.sums, self._offsets[index], sums)

    def apply(self, step: KernelArgs) -> None:
        for index, entry in enumerate(self._entries):
            if entry.unsharded and step.gradients[entry.source] is None:
                continue  # Storing its old values would spoil a backward pass that still needs it.
            self._report(entry, step, self.sums[len(self._entries) + index])
            active = self.sums[index : index + 1] > 0
            if step.skip is not None:
                active = active & (step.skip == 0)
            if step.skip_nonfinite:
                active = active & (self.sums[len(self._entries) + index] < second_moment.OVERFLOW)
            if self._ops.kind != "cpu":
                self._apply(index, entry, step, active)
            elif bool(active):
                self._apply(index, entry, step, None)

    def _report(self, entry: Entry, step: KernelArgs, total: Array) -> None:
        if step.nonfinite is not None:
            label = self._ops.where(
                total < second_moment.OVERFLOW, step.nonfinite, float(entry.label)
            )
            self._ops.write(step.nonfinite, 0, label)

    def _apply(self, index: int, entry: Entry, step: KernelArgs, active: Array | None) -> None:
        """Step one tensor. Where the flag `active` is given and false, old values are stored."""
        ops, blocks = self._ops, entry.blocks

        def chosen(new: Array, old: Array) -> Array:
            return new if active is None else ops.where(active, new, old)

        taken = entry.step.reshape([1])
        c = _coefficients(ops, entry, step, ops.cast(taken + 1, "float32"))
        key = noise.step_key(entry.stream, ops.cast(taken + 1, "int32"))
        now = last = None
        history = ops.read(entry.history, 0, 3)
        recent = history[1:]
        if entry.shared is not None:
            sums = self.sums[self._offsets[index] : self._offsets[index + 1]]
            sizes, ratio = block_sizes(ops, blocks), step.groups[entry.group].max_grad_ratio
            if ratio < math.inf or blocks.rule == "factored":
                total, size = self.sums[len(self._entries) + index], float(math.prod(blocks.view))
                # A factored v's rows cover the tensor, and so do its columns.
                mean_v = (entry.shared * (sizes / sizes.sum(0))).sum(0)
                rms = second_moment.gradient_rms(ops, total, size, c.clip)
                usual = second_moment.usual_rms(
                    ops, mean_v, c.last_correction, recent[:1], recent[1:]
                )
                c = c._replace(
                    clip=second_moment.tensor_clip(ops, total, rms, usual, c.clip, ratio)
                )
                recent = ops.where(rms > 0.0, ops.concat([rms, recent[:1]]), recent)
            shared = second_moment.advance(
                ops, entry.shared, sums, sizes, c.clip, c.beta2, c.one_minus_beta2
            )
            now = line_roots(ops, blocks, shared, c.correction, sums)
            if entry.format.relative:
                last = line_roots(ops, blocks, entry.shared, c.last_correction)
            ops.write(entry.shared, 0, chosen(shared, entry.shared))

        buffers = (entry.weight, entry.remainder, entry.momentum, entry.variance)
        offsets = (entry.offset, entry.offset, entry.offset, entry.variance_offset)
        packing = (False, entry.format.packed, False, False)
        for chunk in chunks(ops, entry):
            old = formula.Stored(*map(chunk.read, buffers, offsets, packing))
            roots = now and _roots(chunk, now, last or now)
            exact = set(entry.formula.dtypes) <= {"float32", None}
            draws = noise.Draws(None, None, None) if exact else chunk.draws(key)
            new = entry.formula.step(ops, c, old, _gradient(chunk, step), roots, draws)
            for index, buffer in enumerate(buffers):
                if buffer is not None:
                    words = chosen(new[index], old[index])
                    chunk.write(buffer, offsets[index], words, packing[index])
        ops.write(entry.history, 0, chosen(ops.concat([c.correction, recent]), history))
        ops.write(entry.step, 0, chosen(taken + 1, taken))


def _roots(chunk: Chunk, now: Lines, last: Lines) -> Roots:
    if now.rows is None or now.columns is None:
        return Roots(chunk.factor(now), chunk.factor(last))
    columns = (chunk.factor(Lines(None, lines.columns)) for lines in (now, last))
    return Roots(*columns, *(chunk.factor(Lines(lines.rows, None)) for lines in (now, last)))


def _gradient(chunk: Chunk, step: KernelArgs) -> Array:
    entry = chunk.entry
    gradient = step.gradients[entry.source]
    if gradient is None:
        rows, columns = chunk.slab.rows, chunk.slab.columns
        return chunk.ops.zeros(rows * columns, "float32").reshape([rows, columns])
    return chunk.values(gradient, entry.offset, FLOATS[entry.gradient_dtype])


def _coefficients(ops: DeviceOps, entry: Entry, step: KernelArgs, t: Array) -> Coefficients:
    def one_minus_power(beta: float, t: Array) -> Array:
        return -ops.expm1(t * (math.log(beta) if beta else -math.inf))

    lr, beta1, beta2, eps, weight_decay, _ = step.groups[entry.group]
    return coefficients(
        SimpleNamespace(sqrt=ops.sqrt, one_minus_power=one_minus_power),
        *(lr, beta1, beta2, eps, weight_decay * entry.decays, t),
        last_correction=ops.read(entry.history, 0, 1),
        unscale=1.0 if step.loss_scale is None else 1.0 / step.loss_scale,
        clip=ops.zeros(1, "float32") + 1.0 if step.clip is None else step.clip.reshape([1]),
    )
