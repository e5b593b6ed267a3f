"""Chooses the back end for a device, and builds its kernel. `step/kernel_cache.py` calls this."""

import warnings
from collections.abc import Sequence
from importlib.util import find_spec

from minimoment.core.errors import InputError
from minimoment.kernels.device_ops import DeviceOps
from minimoment.kernels.gpu import failures
from minimoment.kernels.portable import PortableKernel
from minimoment.kernels.table import Entry, Kernel

#: The GPUs on which Triton has failed, with a warning. backend="auto" does not try them again.
_warned: set[int] = set()


def build_kernel(backend: str, entries: Sequence[Entry], ops: DeviceOps) -> Kernel:
    """Build the kernel that steps `entries` on the device of `ops`.

    "auto" means Numba on the CPU, Triton on a GPU, and the portable back end on any other device
    or if Triton fails. A back end that was asked for by name raises an error instead.
    """
    if backend == "numba" or (backend == "auto" and ops.kind == "cpu"):
        return _build_numba(entries, ops)
    triton_may_work = ops.kind == "cuda" and ops.device_index not in _warned
    if backend == "triton" or (backend == "auto" and triton_may_work):
        try:
            return _build_triton(entries, ops)
        except Exception as error:  # Triton, its compilers and the driver may fail in any way.
            if failures.is_out_of_memory(error):
                raise
            if failures.is_device_fault(error):
                raise RuntimeError(
                    f"GPU {ops.device_index} faulted before minimoment's first step: "
                    f"{failures.cause(error)}. This process cannot use it again. Start anew with "
                    "CUDA_LAUNCH_BLOCKING=1 to see which kernel it was, and if that is one of "
                    'minimoment\'s, use backend="portable".'
                ) from error
            if backend == "triton":
                raise InputError(
                    f'backend="triton" cannot be used: {failures.cause(error)}. Fix that, or use '
                    'backend="auto".'
                ) from error
            _warned.add(ops.device_index)
            warnings.warn(
                f"minimoment steps with its portable back end on GPU {ops.device_index}, "
                f"which is slow, in place of its Triton kernels: {failures.cause(error)}. Pass "
                'backend="portable" to accept this, or backend="triton" for the full error.',
                stacklevel=2,
            )
    return PortableKernel(entries, ops)


def _build_numba(entries: Sequence[Entry], ops: DeviceOps) -> Kernel:
    if ops.kind != "cpu":
        raise InputError(
            f'backend="numba" steps tensors on the CPU, and these are on {ops.kind}. '
            'Use backend="auto".'
        )
    from minimoment.kernels.cpu.kernel import NumbaKernel

    return NumbaKernel(entries, ops)


def _build_triton(entries: Sequence[Entry], ops: DeviceOps) -> Kernel:
    if find_spec("triton") is None:
        raise InputError(f"Triton is not installed ({failures.install_command()})")
    from minimoment.kernels.gpu.check import check
    from minimoment.kernels.gpu.compiler import DEVICE_KIND, check_compute_capability
    from minimoment.kernels.gpu.kernel import TritonKernel

    if ops.kind == "cuda" and DEVICE_KIND == "cpu":
        raise InputError("TRITON_INTERPRET is set, and the interpreter cannot reach a GPU's memory")
    if ops.kind != DEVICE_KIND:
        raise InputError(f"it steps tensors on CUDA and ROCm GPUs, and these are on {ops.kind}")
    check_compute_capability(ops)
    return TritonKernel(entries, ops, check)
