"""Choosing the back end for a device."""

from collections.abc import Sequence

from minimoment.core.errors import InputError
from minimoment.kernels.arrays import Arrays
from minimoment.kernels.portable import PortableKernel
from minimoment.kernels.table import Entry, Kernel


def build_kernel(backend: str, entries: Sequence[Entry], arrays: Arrays) -> Kernel:
    """The kernel that `backend` names for this table, or a refusal that names the fix."""
    if backend == "numba" or (backend == "auto" and arrays.kind == "cpu"):
        if arrays.kind != "cpu":
            raise InputError(
                f'backend="numba" steps tensors on the CPU, and these are on {arrays.kind}. '
                'Use backend="auto".'
            )
        from minimoment.kernels.cpu.kernel import NumbaKernel

        return NumbaKernel(entries, arrays)
    if backend == "triton":
        raise InputError('This build has no Triton kernels. Use backend="auto".')
    return PortableKernel(entries, arrays)
