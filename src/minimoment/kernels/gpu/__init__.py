"""The `triton` back end: a few kernel launches step all the tensors, however many there are.

Records on the device describe the tensors, and each program of a launch looks up its work there.
No shape is compiled in, so a new shape needs no new kernel.

One call of `TritonKernel.reduce` uploads the step's options and gradient addresses, and launches:

    prepare     For each tensor: note its gradient's address, and compute its coefficients.
    reduce      For each tile: sum g² by row, by column or both.
    fuse        In place of `reduce` where each row is a block and nothing is clipped: sum the
                rows, and update them at once, while their gradient is in the cache.
    collect     Add the tiles' partial sums into `Kernel.sums`, in a fixed order.

One call of `TritonKernel.apply` launches:

    prepare     Again, with the clip factor and all ranks' sums. This time it counts the step.
    advance_v   Advance each shared v, and write its roots.
    apply       For each tile that `fuse` has not updated: run the formula.

Read the files in this order:

1. `kernel.py`: the launches of a step.
2. `records.py`, `tiling.py` and `tables.py`: the records, and how the host fills them.
3. `prepare.py`, `elementwise.py` and `shared_v.py`: the Triton kernels. They share `common.py`.
4. `tracing.py` and `compiler.py`: how the formula becomes Triton source, and is compiled.
5. `check.py` and `failures.py`: the self-test before first use, and the errors' explanations.

The words that these files add to those of `kernels/__init__.py`:

    program  Triton's word for one thread block of a launch.
    region   A rectangle of a slab that one kernel variant can process. It is cut into tiles.
    subtile  The part of a tile that a program holds in registers: `VECTORS` vectors.
    vector   `LANES` consecutive elements of one row. A lane is one element of a vector.
    pitch    The number of elements from the start of one row to the start of the next.
    segment  Consecutive blocks of equal width. It is the unit of `collect` and `advance_v`.
    access   How a kernel reads and writes memory: see `records.ACCESSES`.
    variant  A kernel together with the choices that are compiled into it.
"""
