"""Muon's step: the shared kernels before and after a Newton-Schulz iteration on whole matrices."""
