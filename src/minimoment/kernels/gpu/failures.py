"""Turns an error from Triton, its compilers or the GPU driver into one line that names a fix.

`backends.py` and `check.py` use this to decide whether to fall back, and what to tell the user.
"""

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
#: A fragment of an error's text, and the fix for that error.
_REMEDIES = {
    "C compiler": _BUILD_TOOLS,
    "returned non-zero exit status": _BUILD_TOOLS,
    "0 active drivers": "Without a GPU build of torch, use release 3.8: pip install triton~=3.8.0",
    "libcuda.so": "Set TRITON_LIBCUDA_PATH to the folder that holds the driver's libcuda.so.1",
    "kernel image is invalid": _OLD_DRIVER,
    "unsupported toolchain": _OLD_DRIVER,
    "driver version is insufficient": _OLD_DRIVER,
}
#: After one of these errors, every further CUDA call of the process fails:
#: https://docs.nvidia.com/cuda/cuda-runtime-api/group__CUDART__TYPES.html
_FAULTS = re.compile(
    "illegal memory access|misaligned address|illegal instruction|unspecified launch failure|"
    "device-side assert triggered|hardware stack error|invalid program counter"
)
#: The line in which ptxas, CUDA or ROCm gives the cause. Advice or a command line follows it.
_CAUSE_LINE = re.compile(r"^.*(?:\b(?:error|fatal) +:|(?:CUDA|HIP) error:|Triton Error \[).*", re.M)


def is_out_of_memory(error: BaseException) -> bool:
    """Such an error is no reason to fall back: the user may retry with a smaller batch."""
    return isinstance(error, MemoryError) or "out of memory" in str(error).lower()


def is_device_fault(error: BaseException) -> bool:
    """Whether the error has left the GPU unusable for this process."""
    return bool(_FAULTS.search(str(_innermost(error))))


def cause(error: BaseException) -> str:
    """The cause of an error in one line, followed by the fix if one is known."""
    if isinstance(error, InputError):
        return str(error)
    error = _innermost(error)
    text = str(error).strip()
    match = _CAUSE_LINE.search(text)
    # Triton's own compiler lists the source first, and gives the cause in the last line.
    line = match[0] if match else text.split("\n")[-1]
    summary = f"{type(error).__name__}: {' '.join(line.split())[:300].rstrip('.')}"
    for fragment, remedy in _REMEDIES.items():
        if fragment in line:
            return f"{summary}. {remedy.format(install=install_command())}"
    return summary


def install_command() -> str:
    """The pip command for the Triton that torch requires, which suits torch's CUDA version."""
    if sys.platform == "win32":
        return "pip install triton-windows"
    for torch in metadata.distributions(name="torch"):
        for requirement in torch.requires or ():
            pin = re.match(r"[\w-]*triton[\w-]* ?[=~]=[\w.+]+", requirement)
            if pin:
                return f'pip install "{pin[0]}"'
    return 'pip install "triton==3.8.*"'


def _innermost(error: BaseException) -> BaseException:
    """The original error. Triton wraps it in one error for each function on the call stack."""
    while error.__cause__:
        error = error.__cause__
    return error
