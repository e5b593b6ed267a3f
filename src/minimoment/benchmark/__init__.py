"""Measured trials of the optimizers: `compare` and `bench`."""
