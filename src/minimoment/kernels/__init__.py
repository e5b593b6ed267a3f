"""The step itself. Kernels see matrices and factors: no model, role or rank."""
