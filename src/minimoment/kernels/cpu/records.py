"""The layouts of the records that `kernel.py` fills and the compiled code reads.

A field is an int64 unless its type is given. A buffer is passed as its address, or 0 for none.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minimoment.kernels.coefficients import Coefficients

#: The values of `Blocks.rule`, as numbers for compiled code.
ELEMENT, ROWS, COLUMNS, FACTORED = range(4)
SHARINGS = {"element": ELEMENT, "rows": ROWS, "columns": COLUMNS, "factored": FACTORED}
#: The phases of a step. `cpu/__init__.py` says what each does.
BEGIN, REDUCE, COLLECT, ADVANCE_V, APPLY = range(5)
#: The address that stands for a missing gradient.
MISSING = -1

#: The widest tile, and so the most elements that are gathered from a strided tensor at once.
MAX_COLUMNS = 1 << 16
#: The most rows whose sums and roots a scratch holds at once.
MAX_ROWS = 1 << 11
#: The most rows plus columns of a tensor whose roots all fit in a scratch.
MAX_LINES = 1 << 15


def _record(*fields: str | tuple[str, str]) -> np.dtype:
    typed = [(field, "i8") if isinstance(field, str) else field for field in fields]
    return np.dtype(typed, align=True)


#: The argument of one run of the driver.
CALL = _record(
    "phase",
    "next_item",  # an atomic counter: the next tile or tensor that a thread may take
    "threads_joined",  # an atomic counter, which gives each thread its own scratch
    "scratches",  # the address of each thread's scratch
    "tensors",  # the `TENSOR` records
    "tensor_count",
    "tiles",  # the `TILE` records
    "tile_count",
    "groups",  # each group's `Hyperparameters`, in float64
    "gradients",  # for each gradient, its address and the address of its strides
    "sums",  # `Kernel.sums`
    # The rest are from `KernelArgs`.
    "clipping",
    "can_fuse",
    "need_totals",
    "skip_nonfinite",
    "loss_scale",
    "skip",
    "clip",
    "nonfinite",
)

#: One `Entry`. `kernel.py` fills it when the kernel is built. The driver sets the fields that say
#: so, the gradient's two, `nonfinite` and the coefficients at each step.
TENSOR = _record(
    "sharing",
    "stacks",
    "rows",
    "columns",
    "v_per_matrix",
    "block_width",  # the lines in each block, or 0 if the blocks differ
    "block_edges",  # `chunks.block_edges`, if the blocks differ
    "group",
    "gradient_index",
    "has_weight_decay",
    "stream",
    "offset",
    "weight",
    "weight_strides",  # `pack_strides`, or 0 if the weight is contiguous
    "gradient",  # this step's
    "gradient_strides",
    "remainder",
    "m",
    "v",
    "weight_bytes",  # These five are the sizes of one element.
    "gradient_bytes",
    "remainder_width",
    "m_bytes",
    "v_bytes",
    "shared_v",
    "step",
    "history",
    "label",
    "nonfinite",  # `KernelArgs.nonfinite`
    "sums",  # this tensor's part of `Kernel.sums`
    "roots",  # for each matrix, the roots of its rows, of its columns, or of both in that order
    "prev_roots",  # the same at the previous step, if the momentum is relative
    "square_loop",  # the two inner loops
    "update_loop",
    "first_tile",
    "tile_count",
    "all_tiles_have_whole_blocks",
    "is_small",  # It has a shared v, is wholly on this rank, and fits in the cache.
    # The driver sets the next four at each step.
    "active",  # until ADVANCE_V, whether this rank has its gradient; then, whether it steps
    "fused",  # REDUCE also updates the tiles that have whole blocks.
    "steps_at_once",  # REDUCE runs all its remaining phases, on one thread.
    "key",  # `noise.step_key`
    "coefficients",  # the address of this record's own `Coefficients` fields
    ("max_grad_ratio", "f4"),
    *((name, "f4") for name in Coefficients._fields),
)

#: A rectangle of one matrix, which one thread processes.
TILE = _record(
    "tensor",  # the index of its `TENSOR`
    # `tiling.Tile` describes the next eleven.
    "offset",
    "pitch",
    "first_index",
    "index_pitch",
    "stack",
    "row",
    "rows",
    "column",
    "columns",
    "first_block",
    "has_whole_blocks",
    # Its sums of g², which COLLECT adds up. Whole blocks' sums go straight to `Kernel.sums`.
    "row_sums",
    "column_sums",
    ("total", "f8"),
)

#: The argument of an inner loop. Each address is that of the span's first element.
SPAN = _record(
    "tensor",  # the address of its `TENSOR`
    "rows",
    "columns",
    "pitch",
    "first_index",
    "index_pitch",
    "weight",
    "gradient",
    "remainder",
    "m",
    "v",
    "row_values",  # The square loop writes sums to these two. The update loop reads roots there.
    "column_values",
    "prev_row_roots",
    "prev_column_roots",
    "next_gradient",  # rows of the same shape, whose g² the update loop sums on the side
    "next_row_sums",  # where those sums go
)

#: The byte offsets of the parts of a scratch. It begins with a `SPAN`.
#: The sums, roots and previous roots of the span's rows:
SCRATCH_SUMS = 256
SCRATCH_ROOTS = SCRATCH_SUMS + 4 * MAX_ROWS
SCRATCH_PREV_ROOTS = SCRATCH_ROOTS + 4 * MAX_ROWS
#: Up to three values for each column, as `UpdateLoop._arrange_column_roots` leaves them:
SCRATCH_COLUMNS = SCRATCH_PREV_ROOTS + 4 * MAX_ROWS
#: Contiguous copies of one row of a strided gradient and of a strided weight:
SCRATCH_GRADIENT = SCRATCH_COLUMNS + 12 * MAX_COLUMNS
SCRATCH_WEIGHT = SCRATCH_GRADIENT + 4 * MAX_COLUMNS
#: The roots, previous roots and column sums of a tensor that steps at once:
SCRATCH_LINES = SCRATCH_WEIGHT + 4 * MAX_COLUMNS
SCRATCH_BYTES = SCRATCH_LINES + 12 * MAX_LINES


def record_array(record: np.dtype, rows: Sequence[dict[str, Any]]) -> np.ndarray:
    """An array of records with these fields. A field that a row does not name is 0."""
    names = record.names or ()
    return np.array([tuple(row.get(name, 0) for name in names) for row in rows], record)


def aligned_floats(count: int) -> np.ndarray:
    """An uninitialized float32 array that starts at a cache line.

    Loading or storing a vector that straddles two cache lines takes twice as long.
    """
    memory = np.empty(count + 15, np.float32)
    start = (-memory.ctypes.data // 4) % 16
    return memory[start : start + count]
