"""What an error of Triton, its compilers or the driver means, and what mends it."""

import re
import sys
from importlib import metadata

from minimoment.core.errors import InputError

_BUILD_TOOLS = (
    "Triton builds its launcher with a C compiler and Python's headers: install them "
    "(apt install gcc python3-dev, or conda install gcc), or name a compiler in CC"
)
_OLD_DRIVER = (
    "The driver may be too old for this Triton: from 3.9 on it builds for sm_90 and later with "
    "CUDA 13, which needs driver 580. Update the driver, or {install}"
)
#: Words in the errors, and what mends each.
_REMEDIES = {
    "C compiler": _BUILD_TOOLS,
    "returned non-zero exit status": _BUILD_TOOLS,
    "0 active drivers": "Without a GPU build of torch, use release 3.8: pip install triton~=3.8.0",
    "libcuda.so": "Set TRITON_LIBCUDA_PATH to the folder that holds the driver's libcuda.so.1",
    "kernel image is invalid": _OLD_DRIVER,
    "unsupported toolchain": _OLD_DRIVER,
    "driver version is insufficient": _OLD_DRIVER,
}
#: After these, CUDA fails every call of the process:
#: https://docs.nvidia.com/cuda/cuda-runtime-api/group__CUDART__TYPES.html
_FAULTS = re.compile(
    "illegal memory access|misaligned address|illegal instruction|unspecified launch failure|"
    "device-side assert triggered|hardware stack error|invalid program counter"
)
#: The lines in which ptxas, CUDA and ROCm give the cause. Advice or a command line comes after.
_CAUSES = re.compile(r"^.*(?:\b(?:error|fatal) +:|(?:CUDA|HIP) error:|Triton Error \[).*", re.M)


def lacks_memory(error: BaseException) -> bool:
    """A caller may try again with a smaller batch, and should then get the fast kernels."""
    return isinstance(error, MemoryError) or "out of memory" in str(error).lower()


def is_device_fault(error: BaseException) -> bool:
    return bool(_FAULTS.search(str(_innermost(error))))


def cause(error: BaseException) -> str:
    """One line, with a remedy if one is known."""
    if isinstance(error, InputError):
        return str(error)
    error = _innermost(error)
    text = str(error).strip()
    # Triton's own compiler lists the source first, and ends with the cause.
    line = found[0] if (found := _CAUSES.search(text)) else text.rpartition("\n")[2]
    remedies = (f". {remedy}" for sign, remedy in _REMEDIES.items() if sign in line)
    remedy = next(remedies, "").format(install=install_command())
    return f"{type(error).__name__}: {' '.join(line.split())[:300].rstrip('.')}{remedy}"


def install_command() -> str:
    """The release that torch was built with suits torch's CUDA, and so the driver."""
    if sys.platform == "win32":
        return "pip install triton-windows"
    needs = (
        need for torch in metadata.distributions(name="torch") for need in torch.requires or ()
    )
    pins = filter(None, (re.match(r"[\w-]*triton[\w-]* ?[=~]=[\w.+]+", need) for need in needs))
    release = next((pin[0] for pin in pins), "triton==3.8.*")
    return f'pip install "{release}"'


def _innermost(error: BaseException) -> BaseException:
    """Triton wraps a compiler's message in a listing of each function on the way to it."""
    while error.__cause__:
        error = error.__cause__
    return error
