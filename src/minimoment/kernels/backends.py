"""Choosing the back end for a device."""

import warnings
from collections.abc import Sequence
from importlib.util import find_spec

from minimoment.core.errors import InputError
from minimoment.kernels.arrays import Arrays
from minimoment.kernels.portable import PortableKernel
from minimoment.kernels.table import Entry, Kernel

#: The GPUs whose user has been told that Triton does not work there. `auto` tries no more.
_warned: set[int] = set()

_BUILD_TOOLS = (
    "Triton builds its launcher with a C compiler and Python's headers: install them "
    "(apt install gcc python3-dev, or conda install gcc), or name a compiler in CC"
)
#: Words in Triton's own errors, and what mends each.
_REMEDIES = {
    "C compiler": _BUILD_TOOLS,
    "returned non-zero exit status": _BUILD_TOOLS,
    "0 active drivers": "Without a GPU build of torch it needs release 3.8: pip install -U triton",
    "libcuda.so": "Set TRITON_LIBCUDA_PATH to the folder that holds the driver's libcuda.so.1",
}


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
    usable = arrays.kind == "cuda" and arrays.device_index not in _warned
    if backend == "triton" or (backend == "auto" and usable):
        try:
            return _build_triton(entries, arrays)
        except Exception as error:  # Triton, its compilers and the driver may fail in any way.
            if _lacks_memory(error):
                raise
            if backend == "triton":
                raise InputError(
                    f'backend="triton" cannot be used: {_cause(error)}. Mend that, or use '
                    'backend="auto".'
                ) from error
            _warned.add(arrays.device_index)
            warnings.warn(
                f"minimoment steps with its portable back end on GPU {arrays.device_index}, "
                f"which is slow, in place of its Triton kernels: {_cause(error)}. Pass "
                'backend="portable" to accept this, or backend="triton" for the full error.',
                stacklevel=2,
            )
    return PortableKernel(entries, arrays)


def _build_triton(entries: Sequence[Entry], arrays: Arrays) -> Kernel:
    if find_spec("triton") is None:
        raise InputError("Triton is not installed (pip install triton)")
    from minimoment.kernels.gpu.check import check
    from minimoment.kernels.gpu.compiler import DEVICE_KIND
    from minimoment.kernels.gpu.kernel import TritonKernel

    if (arrays.kind, DEVICE_KIND) == ("cuda", "cpu"):
        raise InputError("TRITON_INTERPRET is set, and the interpreter cannot reach a GPU's memory")
    if arrays.kind != DEVICE_KIND:
        raise InputError(f"it steps tensors on CUDA and ROCm GPUs, and these are on {arrays.kind}")
    return TritonKernel(entries, arrays, check)


def _lacks_memory(error: Exception) -> bool:
    """A caller may try again with a smaller batch, and should then get the fast kernels."""
    return isinstance(error, MemoryError) or "out of memory" in str(error).lower()


def _cause(error: BaseException) -> str:
    if isinstance(error, InputError):
        return str(error)
    # Triton wraps a compiler's message in a listing of each function on the way to it.
    while error.__cause__:
        error = error.__cause__
    last_line = str(error).strip().rpartition("\n")[2]
    remedies = (f". {remedy}" for sign, remedy in _REMEDIES.items() if sign in last_line)
    return f"{type(error).__name__}: {last_line[:300].rstrip('.')}{next(remedies, '')}"
