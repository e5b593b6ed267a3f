"""The records that the host fills and the kernels read.

Each field is an int64 word; a float32 lies in the low half of one. An address of 0 means none.
"""

from types import SimpleNamespace

from minimoment.kernels.coefficients import Coefficients, Hyperparameters

#: A program works on a chunk of `VECTORS` x `LANES` elements at a time. A vector lies within one
#: row. The chunk is 2 ** shift vectors wide, where shift is data: no shape is ever compiled in.
LEVELS = 8
VECTORS, LANES = 1 << LEVELS, 8

#: How a tile's memory is reached: a vector at once, an element at once, or through strides.
ACCESSES = ("wide", "plain", "strided")
WIDE, PLAIN, STRIDED = range(3)

#: The address that stands for a missing gradient: aligned, and not 0, which an empty one has.
MISSING = -16


def _record(fields: str) -> SimpleNamespace:
    """The position of each field, and the length of the record as `words`."""
    names = fields.split()
    return SimpleNamespace(**{name: i for i, name in enumerate(names)}, words=len(names))


#: One table entry. The buffers' addresses are those of position 0, and `mean_v` is where
#: `collect` leaves the mean of a shared v over the `size` elements. `prepare` writes the fields
#: from `gradient` on at every step, and the coefficients are floats.
TENSOR = _record(
    "weight weight_strides remainder momentum variance step history label group source decays "
    "stream size factored mean_v gradient gradient_strides active key nonfinite "
    + " ".join(Coefficients._fields)
)

#: A rectangle of one matrix, in tiles. It begins at `position` of the buffers and at `index` of
#: the whole tensor, and its rows are `pitch` and `index_pitch` apart there. The rest are addresses:
#: of partial sums of g² (`[tiles across, rows]`, `[tiles down, columns]` and one for each tile),
#: of the v of its first row, and of the roots of its first row and, next to that, first column.
REGION = _record(
    "position pitch index index_pitch rows columns shift tile_rows tile_columns "
    "row_sums column_sums totals shared row_roots column_roots last_row_roots last_column_roots"
)

#: `blocks` consecutive values of `Kernel.sums`. Each stands for `width` lines, from line `first`
#: on, and for `size` elements; 2 ** shift lanes work on it. Their partial sums are in `parts`.
#: `relative` marks the columns of a factored matrix, whose roots are relative to their mean.
#: `of_state` marks parts that are there with or without a gradient.
SEGMENT = _record(
    "blocks width first size shift parts part_count sums shared roots last_roots relative of_state"
)

#: Partial sums, as `[layers, lines]`, for the lines from `first` on. Each counts `share` times.
PART = _record("address first lines layers share")

#: A group's options at one step, in float64 but for `lr_at`, the address of a rate on the device.
OPTIONS = _record(" ".join([*Hyperparameters._fields, "lr_at"]))
