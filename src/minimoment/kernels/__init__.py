"""The arithmetic of an optimizer step, and the three back ends that run it.

The kernels see only matrices and buffers. They know no model, parameter role or rank.
`step/update.py` calls two methods of a kernel. `reduce` sums g² over this rank's elements. After
the caller has added up the sums of all ranks, `apply` updates v, m and the weights.

Read the files in this order:

1. `table.py`: the interface. An `Entry` describes one tensor, and `KernelArgs` one step.
2. The formula, which is written once, with operators and the few functions of `device_ops.py`:
   `formula.py` (the step of one element), `rules/` (Adam's and Muon's updates), `momentum.py` (m),
   `second_moment.py` (a shared v) and `coefficients.py` (the scalars of a step).
3. The storage: `formats.py`, `codecs/` and `noise.py` (random bits for stochastic rounding).
4. `portable.py`, with `chunks.py`: the simplest back end. It calls the formula on a framework's
   tensors.
5. `cpu/` and `gpu/`: the fast back ends. They trace the formula: they call it with stand-in values
   whose operators emit LLVM instructions or Triton source. `backends.py` chooses the back end.
6. `convert.py`: changes the format of a state when a checkpoint is loaded or exported.

The words that these files use:

    m, v       Adam's moving averages of the gradient g and of g².
    stack      A tensor is viewed as a stack of matrices. `stack` is the index of one matrix.
    line       A row or a column of a matrix.
    block      Consecutive lines whose elements share one value of v (see `core/blocks.py`).
    shared v   A v with one value for each block (Adam-mini), or for each row and each column
               (factored, as in Adafactor). The other kind, AdamW's, is a per-element v.
    root       The square root of v. Unless a name or comment says otherwise, it is bias-corrected.
    slab       A rectangle of one matrix that this rank holds. A shard is a list of slabs.
    chunk      The part of a slab that the portable back end processes at once.
    tile       The part of a slab that one CPU thread or one GPU program processes.
    codec      An object that converts float32 values to and from the bits of one stored type.
    word       One element of a buffer as it is stored: a float32, or narrower bits in an int32.
    remainder  The bits of a full-precision weight that its 16-bit value lacks.
    relative   A relative momentum (fp8) is stored as m / root, and so needs no scale factors.
"""
