"""Measuring the optimizers: `compare` and `bench`."""
