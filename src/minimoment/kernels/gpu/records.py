"""The layouts of the records that `tables.py` and `kernel.py` fill and the kernels read.

Each field is one int64 word. A float32 lies in the low half of its word. A buffer is passed as its
address, or 0 for none. A kernel reads a field as `tl.load(tensor + records.TENSOR.step)`.
"""

from types import SimpleNamespace

from minimoment.kernels.coefficients import Coefficients, Hyperparameters

#: A subtile has `VECTORS` vectors of `LANES` elements. It is 2 ** shift vectors wide and
#: `VECTORS >> shift` rows high. The shift is a field of a record, so no shape is compiled in.
MAX_SHIFT = 8
VECTORS, LANES = 1 << MAX_SHIFT, 8

#: How a kernel reads and writes memory, fastest first. `WIDE` moves whole, aligned vectors. `PLAIN`
#: moves single elements. `STRIDED` also follows the strides of the weight and of the gradient.
ACCESSES = ("wide", "plain", "strided")
WIDE, PLAIN, STRIDED = range(3)

#: The address that stands for a missing gradient. It is aligned, and it is not 0, because that is
#: the address of an empty tensor.
MISSING = -16


def _record(*fields: str) -> SimpleNamespace:
    """The position of each field as an attribute, and the record's length as `words`."""
    return SimpleNamespace(**{name: i for i, name in enumerate(fields)}, words=len(fields))


#: One `Entry`. The fields without a comment are copied from the entry.
TENSOR = _record(
    "weight",
    "weight_strides",  # `pack_strides`, or 0 if the weight is contiguous
    "remainder",
    "m",
    "v",  # adjusted so that an element has the same offset in all four buffers
    "step",
    "history",
    "label",
    "group",
    "gradient_index",  # into `Tables.gradient_indices`
    "has_weight_decay",
    "stream",
    "numel",  # of the whole tensor
    "is_factored",
    "mean_v",  # the address at which `collect` leaves the mean of a shared v over the elements
    # `prepare` writes the rest at each step.
    "gradient",
    "gradient_strides",
    "active",  # whether the tensor steps
    "key",  # `noise.step_key`
    "nonfinite",  # `KernelArgs.nonfinite`
    *Coefficients._fields,  # float32
)

#: A region, and how it is cut into tiles.
REGION = _record(
    "offset",  # its first element and its pitch in the buffers
    "pitch",
    "first_index",  # the same in the whole tensor, for the random bits
    "index_pitch",
    "rows",
    "columns",
    "shift",  # a `tiling.Tiling`
    "tile_rows",
    "tile_columns",
    # The rest are addresses.
    "row_sums",  # partial sums of g², as `[tiles across, rows]`
    "column_sums",  # the same, as `[tiles down, columns]`
    "totals",  # the same, one for each tile
    "shared_v",  # the v of its first row, for `fuse`
    "row_roots",  # the roots of its first row and its first column
    "column_roots",
    "prev_row_roots",  # the same at the previous step, if the momentum is relative
    "prev_column_roots",
)

#: A segment. A tensor's total and its mean v are computed as segments of one block too.
SEGMENT = _record(
    "blocks",  # how many it has
    "block_width",  # the lines in each
    "first_line",
    "block_numel",  # the elements in each
    "shift",  # 2 ** shift workers share one block: see `shared_v._workers`
    "parts",  # the `PART` records whose values `collect` adds up
    "part_count",
    "sums",  # These four are the addresses of its first value of each.
    "shared_v",
    "roots",
    "prev_roots",
    "is_v_col",  # It is the columns of a factored matrix, whose roots need their mean.
    "sums_state",  # Its parts are state, not sums of g², and so are valid without a gradient.
)

#: An array of partial sums, as `[layers, lines]`. Each counts `share` (a float32) times.
PART = _record("address", "first_line", "lines", "layers", "share")

#: One group's `Hyperparameters` in float64. If lr is a tensor on the device, `lr` is 0 and
#: `lr_address` points to it.
OPTIONS = _record(*Hyperparameters._fields, "lr_address")
