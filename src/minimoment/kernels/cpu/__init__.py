"""The `numba` back end: vectorized, threaded kernels for the CPU.

It has two compiled parts. The *driver* is one Numba function that walks over tensors and tiles, and
knows no storage format. It calls the *inner loops*, which are traced from the formula into LLVM
vector instructions, once for each format. Python passes data to both in numpy records.

One call of `NumbaKernel.reduce` runs the driver three times:

    BEGIN       For each tensor: note its gradient's address, and compute its coefficients.
    REDUCE      For each tile: sum g² by row, by column or both.
    COLLECT     For each tensor: add its tiles' sums into `Kernel.sums`, in a fixed order.

One call of `NumbaKernel.apply` runs it twice more:

    ADVANCE_V   For each tensor: count the step, advance the shared v, and write its roots.
    APPLY       For each tile: run the update loop.

Two shortcuts save a second read of the gradient from memory. With `max_grad_norm`, neither applies.

- A small tensor that is wholly on this rank goes through all the remaining phases *at once*, during
  REDUCE.
- In a *fused* tensor, REDUCE updates each block of rows as soon as it has the block's sum. That
  needs blocks of rows, as Adam-mini has, and neither `max_grad_ratio` nor `need_norm`.

Read the files in this order:

1. `kernel.py`, `records.py` and `tiling.py`: the Python side, which fills the records.
2. `driver.py`, `shared_v.py` and `spans.py`: the driver.
3. `loops.py`, `updates.py` and `squares.py`: the code that emits the two inner loops.
4. `lanes.py`, `pipeline.py`, `intrinsics.py`, `compiler.py` and `threads.py`: the tools that the
   above use to emit, compile and run code.

The words that these files add to those of `kernels/__init__.py`:

    span     The rows of a tile that one call of an inner loop processes.
    lane     One element of a SIMD vector.
    pitch    The number of elements from the start of one row to the start of the next.
    scratch  The working memory of one thread.
"""
