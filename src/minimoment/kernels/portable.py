"""The `portable` back end: it runs the formula with a framework's own operations, on any device.

It is the slowest back end and the easiest to read. The other two compute the same results.
"""

import math
from collections.abc import Sequence
from types import SimpleNamespace

from minimoment.kernels import noise, second_moment
from minimoment.kernels.chunks import (
    Chunk,
    LineRoots,
    block_sizes,
    chunks,
    line_roots,
    sum_over_blocks,
)
from minimoment.kernels.codecs.base import FLOATS
from minimoment.kernels.coefficients import Coefficients, coefficients
from minimoment.kernels.device_ops import Array, DeviceOps
from minimoment.kernels.formula import Stored
from minimoment.kernels.momentum import Roots
from minimoment.kernels.table import Entry, KernelArgs, sum_offsets


class PortableKernel:
    """Implements `table.Kernel`. It never makes the host wait for an accelerator."""

    name = "portable"

    def __init__(self, entries: Sequence[Entry], ops: DeviceOps) -> None:
        self._entries, self._ops = entries, ops
        self._offsets = sum_offsets([entry.blocks.shared for entry in entries])
        self.sums = ops.zeros(self._offsets[-1], "float32")

    def reduce(self, args: KernelArgs) -> None:
        """Sum g² over each tensor that has a gradient, and over each of its blocks."""
        ops = self._ops
        self.sums[:] = 0.0
        unscale = _unscale(args)

        def squares(chunk: Chunk) -> Array:
            g = _gradient(chunk, args) * unscale
            return g * g

        for index, entry in enumerate(self._entries):
            if args.gradients[entry.gradient_index] is None:
                continue
            self.sums[index : index + 1] = 1.0  # the flag that says "has a gradient"
            total, block_sums = sum_over_blocks(ops, entry, squares)
            ops.write(self.sums, len(self._entries) + index, total)
            if block_sums is not None:
                ops.write(self.sums, self._offsets[index], block_sums)

    def apply(self, args: KernelArgs) -> None:
        """Step each tensor for which some rank had a gradient, unless the step is skipped."""
        for index, entry in enumerate(self._entries):
            if entry.unsharded and args.gradients[entry.gradient_index] is None:
                # Even rewriting its old values would break a backward pass that still needs them.
                continue
            self._report_nonfinite(entry, args, self._total(index))
            active = self.sums[index : index + 1] > 0
            if args.skip is not None:
                active = active & (args.skip == 0)
            if args.skip_nonfinite:
                active = active & (self._total(index) < second_moment.OVERFLOW)
            if self._ops.kind != "cpu":
                self._step_tensor(index, entry, args, active)
            elif bool(active):
                self._step_tensor(index, entry, args, active=None)

    def _total(self, index: int) -> Array:
        """The sum of g² over a whole tensor."""
        return self.sums[len(self._entries) + index]

    def _report_nonfinite(self, entry: Entry, args: KernelArgs, total: Array) -> None:
        if args.nonfinite is not None:
            is_finite = total < second_moment.OVERFLOW
            label = self._ops.where(is_finite, args.nonfinite, float(entry.label))
            self._ops.write(args.nonfinite, 0, label)

    def _step_tensor(
        self, index: int, entry: Entry, args: KernelArgs, active: Array | None
    ) -> None:
        """Step one tensor.

        On an accelerator, the host does not read the flag `active`. It always computes the step,
        and the old values are stored again if the flag is false. None means true.
        """
        ops, blocks = self._ops, entry.blocks
        steps_taken = entry.step.reshape([1])
        coef = _coefficients(ops, entry, args, t=ops.cast(steps_taken + 1, "float32"))
        key = noise.step_key(entry.stream, ops.cast(steps_taken + 1, "int32"))
        history = ops.read(entry.history, 0, 3)
        recent_rms = history[1:]

        roots = prev_roots = None
        if entry.shared_v is not None:
            sums = self.sums[self._offsets[index] : self._offsets[index + 1]]
            sizes = block_sizes(ops, blocks)
            max_grad_ratio = args.groups[entry.group].max_grad_ratio
            if max_grad_ratio < math.inf or blocks.rule == "factored":
                # This mean is right for a factored v too: its rows and its columns each cover the
                # tensor once.
                mean_v = (entry.shared_v * (sizes / sizes.sum(0))).sum(0)
                coef, recent_rms = self._clip_tensor(
                    index, coef, mean_v, recent_rms, max_grad_ratio
                )
            shared_v = second_moment.advance_v(
                ops, entry.shared_v, sums, sizes, coef.clip, coef.beta2, coef.one_minus_beta2
            )
            roots = line_roots(ops, blocks, shared_v, coef.bias_correction, sums)
            if entry.format.relative:
                prev_roots = line_roots(ops, blocks, entry.shared_v, coef.prev_bias_correction)
            ops.write(entry.shared_v, 0, _if_active(ops, active, shared_v, entry.shared_v))

        for chunk in chunks(ops, entry):
            chunk_roots = _chunk_roots(chunk, roots, prev_roots or roots) if roots else None
            _step_chunk(chunk, args, coef, chunk_roots, key, active)

        new_history = ops.concat([coef.bias_correction, recent_rms])
        ops.write(entry.history, 0, _if_active(ops, active, new_history, history))
        ops.write(entry.step, 0, _if_active(ops, active, steps_taken + 1, steps_taken))

    def _clip_tensor(
        self, index: int, coef: Coefficients, mean_v: Array, recent_rms: Array, max_ratio: float
    ) -> tuple[Coefficients, Array]:
        """Apply `max_grad_ratio`. Returns the new coefficients and the last two gradients' RMS."""
        ops, total = self._ops, self._total(index)
        numel = float(math.prod(self._entries[index].blocks.view))
        prev_rms, earlier_rms = recent_rms[:1], recent_rms[1:]
        rms = second_moment.gradient_rms(ops, total, numel, coef.clip)
        reference = second_moment.reference_rms(
            ops, mean_v, coef.prev_bias_correction, prev_rms, earlier_rms
        )
        clip = second_moment.tensor_clip(ops, total, rms, reference, coef.clip, max_ratio)
        recent_rms = ops.where(rms > 0.0, ops.concat([rms, prev_rms]), recent_rms)
        return coef._replace(clip=clip), recent_rms


def _step_chunk(
    chunk: Chunk,
    args: KernelArgs,
    coef: Coefficients,
    roots: Roots | None,
    key: Array,
    active: Array | None,
) -> None:
    ops, entry = chunk.ops, chunk.entry
    old = Stored(
        weight=chunk.read(entry.weight, entry.offset),
        remainder=chunk.read(entry.remainder, entry.offset, entry.format.packed),
        m=chunk.read(entry.m, entry.offset),
        v=chunk.read(entry.v, entry.v_offset),
    )
    if set(entry.formula.dtypes) <= {"float32", None}:  # Nothing is rounded.
        random_bits = noise.RandomBits(m=None, weight=None, v=None)
    else:
        random_bits = chunk.random_bits(key)
    new = entry.formula.step(ops, coef, old, _gradient(chunk, args), roots, random_bits)
    chunk.write(entry.weight, entry.offset, _if_active(ops, active, new.weight, old.weight))
    if entry.remainder is not None:
        remainder = _if_active(ops, active, new.remainder, old.remainder)
        chunk.write(entry.remainder, entry.offset, remainder, entry.format.packed)
    if entry.m is not None:
        chunk.write(entry.m, entry.offset, _if_active(ops, active, new.m, old.m))
    if entry.v is not None:
        chunk.write(entry.v, entry.v_offset, _if_active(ops, active, new.v, old.v))


def _if_active(ops: DeviceOps, active: Array | None, new: Array, old: Array) -> Array:
    return new if active is None else ops.where(active, new, old)


def _chunk_roots(chunk: Chunk, roots: LineRoots, prev_roots: LineRoots) -> Roots:
    if roots.rows is None or roots.columns is None:
        return Roots(sqrt_v=chunk.root(roots), prev_sqrt_v=chunk.root(prev_roots))
    return Roots(
        sqrt_v=chunk.root(roots._replace(rows=None)),
        prev_sqrt_v=chunk.root(prev_roots._replace(rows=None)),
        multiplier=chunk.root(roots._replace(columns=None)),
        prev_multiplier=chunk.root(prev_roots._replace(columns=None)),
    )


def _gradient(chunk: Chunk, args: KernelArgs) -> Array:
    """A chunk's gradient in float32, or zeros if this rank has none."""
    entry = chunk.entry
    gradient = args.gradients[entry.gradient_index]
    if gradient is None:
        rows, columns = chunk.slab.rows, chunk.slab.columns
        return chunk.ops.zeros(rows * columns, "float32").reshape([rows, columns])
    return chunk.decode(gradient, entry.offset, FLOATS[entry.gradient_dtype])


def _unscale(args: KernelArgs) -> Array:
    return 1.0 if args.loss_scale is None else 1.0 / args.loss_scale


def _coefficients(ops: DeviceOps, entry: Entry, args: KernelArgs, t: Array) -> Coefficients:
    def one_minus_power(beta: float, t: Array) -> Array:
        return -ops.expm1(t * (math.log(beta) if beta else -math.inf))

    group = args.groups[entry.group]
    return coefficients(
        SimpleNamespace(sqrt=ops.sqrt, one_minus_power=one_minus_power),
        lr=group.lr,
        beta1=group.beta1,
        beta2=group.beta2,
        eps=group.eps,
        weight_decay=group.weight_decay * entry.has_weight_decay,
        t=t,
        prev_bias_correction=ops.read(entry.history, 0, 1),
        unscale=_unscale(args),
        clip=ops.zeros(1, "float32") + 1.0 if args.clip is None else args.clip.reshape([1]),
    )
