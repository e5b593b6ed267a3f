"""The `numba` back end: vectorised, threaded kernels for the CPU."""
