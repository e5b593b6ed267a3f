"""A simulated GPU: a second device for torch, and an interpreter for the PTX that Triton compiles.

docs/gpu.md says what they show, and what they cannot.
"""
