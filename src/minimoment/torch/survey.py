"""Look at all of a step's tensors at once, through torch's stable C interface.

Any of about seven tensors for each parameter may have moved since the last step. Asking them from
Python takes longer than the host's whole share of a step of torch's fused AdamW.

The interface takes a pointer to a C++ tensor. All that we assume of torch's internals is that a
Python tensor holds one, which points to its storage. Both are found, and tried, on a sample.
"""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np
import torch

from minimoment.kernels.arrays import Survey


@cache
def surveyor() -> Callable[..., Survey | None]:
    """A `Surveyor`. It only saves time: where none can be built, the callers ask from Python."""
    try:
        return _build()
    except Exception:  # A GPU's steps need no Numba, which may fail in any way.
        return lambda *arguments, **options: None


def _build() -> Callable[..., Survey | None]:
    from minimoment.kernels.cpu.survey import FACTS, Interface, Surveyor

    library, sample = ctypes.CDLL(torch._C.__file__), torch.empty(3, 5, device="cpu")[1:, 2:]
    getters = [library[f"aoti_torch_get_{fact}"] for fact in FACTS]
    outer = _words(id(sample), torch._C.TensorBase.__basicsize__ // 8)
    type_at, handle_at = outer.index(id(torch.Tensor)), outer.index(sample._cdata)
    storage_at = _words(sample._cdata, 4).index(sample.untyped_storage()._cdata)
    types = torch.Tensor, torch.nn.Parameter
    survey = Surveyor(Interface(getters, types, type_at, handle_at, storage_at))
    found = survey([sample], addresses=(addresses := np.zeros(2, np.int64)))
    if not found or found.contiguous or addresses[0] != sample.data_ptr():
        raise RuntimeError(f"torch {torch.__version__} describes a tensor wrongly.")
    return survey


def _words(address: int, count: int) -> list[int]:
    return [*(ctypes.c_int64 * count).from_address(address)]
