"""The records that Python fills and the compiled code reads. Addresses are int64, 0 for none."""

import numpy as np

from minimoment.kernels.coefficients import Coefficients

ELEMENT, ROWS, COLUMNS, FACTORED = range(4)
SHARINGS = {"element": ELEMENT, "rows": ROWS, "columns": COLUMNS, "factored": FACTORED}
BEGIN, REDUCE, COLLECT, SCALE, APPLY = range(5)

#: The widest tile, and so the most elements that are ever gathered from a strided tensor.
MAX_COLUMNS = 1 << 16
#: The most rows whose sums and roots a thread holds at once.
MAX_ROWS = 1 << 11
#: The most rows and columns of a tensor whose roots can be kept in a thread's own memory.
MAX_LINES = 1 << 15


def _record(integers: str, *others: tuple[str, str]) -> np.dtype:
    return np.dtype([*((name, "i8") for name in integers.split()), *others], align=True)


#: One call of the driver. `gradients` holds an address and a strides address for each source,
#: `groups` each group's `Hyperparameters` in float64, and `scratches` an address for each thread.
#: `claimed` counts the items taken, and `joined` the threads.
CALL = _record(
    "phase claimed joined scratches tensors tensor_count tiles tile_count groups gradients sums "
    "clipping fuses totals skip_nonfinite loss_scale skip clip nonfinite"
)

#: One table entry. `width` is that of all its blocks, or 0 if `edges` lists them. `roots` has a
#: factor for each row and then for each column of each matrix, where the blocks have them. A
#: `small` tensor shares its v, is held whole and fits in the cache; it steps `early` unless it is
#: `fused` and has tiles for several threads. `coefficients` is the address of the record's own
#: last fields.
TENSOR = _record(
    "sharing stacks rows columns per_matrix width edges group source decays stream "
    "offset weight weight_strides gradient gradient_strides remainder momentum variance "
    "weight_bytes gradient_bytes remainder_bits momentum_bytes variance_bytes "
    "shared step history label nonfinite sums roots last_roots square_loop update_loop "
    "first_tile tile_count all_whole small active fused early key coefficients",
    ("max_grad_ratio", "f4"),
    *((name, "f4") for name in Coefficients._fields),
)

#: A rectangle that one thread works on. Its rows are `pitch` elements apart in memory and
#: `index_pitch` apart in the whole tensor. If `whole`, its rows make up whole blocks, from `block`
#: on. Any other sums go to `row_sums` and `column_sums`, to be added up in a fixed order.
TILE = _record(
    "tensor offset pitch index index_pitch stack row rows column columns block whole "
    "row_sums column_sums",
    ("total", "f8"),
)

#: The arguments of an inner loop: a rectangle, with each address at its first element. `ahead` is
#: the gradient of another rectangle of that shape, whose row sums go to `ahead_sums`.
SPAN = _record(
    "tensor rows columns pitch index index_pitch weight gradient remainder momentum variance "
    "row_values column_values last_row_values last_column_values ahead ahead_sums"
)

#: A thread's own memory: a span, three values for each row and for each column, a gathered
#: gradient and weight, and three values for each line of a small tensor.
SCRATCH_SUMS = 256
SCRATCH_ROOTS = SCRATCH_SUMS + 4 * MAX_ROWS
SCRATCH_LAST_ROOTS = SCRATCH_ROOTS + 4 * MAX_ROWS
SCRATCH_COLUMNS = SCRATCH_LAST_ROOTS + 4 * MAX_ROWS
SCRATCH_GRADIENT = SCRATCH_COLUMNS + 12 * MAX_COLUMNS
SCRATCH_WEIGHT = SCRATCH_GRADIENT + 4 * MAX_COLUMNS
SCRATCH_LINES = SCRATCH_WEIGHT + 4 * MAX_COLUMNS
SCRATCH_BYTES = SCRATCH_LINES + 12 * MAX_LINES


def aligned_floats(count: int) -> np.ndarray:
    """An empty array that begins with a cache line. A vector across two takes twice as long."""
    memory = np.empty(count + 15, np.float32)
    return memory[-memory.ctypes.data // 4 % 16 :][:count]
