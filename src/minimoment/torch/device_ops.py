"""PyTorch's side of `kernels.device_ops.DeviceOps`."""

import ctypes
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minimoment.kernels.device_ops import Strides

#: For each type of under 32 bits, the signed integer type of the same width.
_WORDS = {
    torch.bfloat16: torch.int16,
    torch.float16: torch.int16,
    torch.int16: torch.int16,
    torch.uint8: torch.int8,
    torch.int8: torch.int8,
}


@dataclass(frozen=True)
class TorchOps:
    """The array operations on one device."""

    device: torch.device

    sqrt = staticmethod(torch.sqrt)
    expm1 = staticmethod(torch.expm1)
    address = staticmethod(Tensor.data_ptr)
    is_contiguous = staticmethod(Tensor.is_contiguous)

    def __str__(self) -> str:
        return str(self.device)

    @cached_property
    def kind(self) -> str:
        return self.device.type

    @property
    def threads(self) -> int:
        return torch.get_num_threads()

    @property
    def device_index(self) -> int:
        return self.device.index or 0

    def current(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.device) if self.kind == "cuda" else nullcontext()

    def stream(self) -> int:
        return torch.cuda.current_stream(self.device).cuda_stream

    @staticmethod
    def is_capturing() -> bool:
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

    def bits(self, x: Tensor) -> Tensor:
        return x.view(torch.int32)

    def from_bits(self, x: Tensor) -> Tensor:
        return x.view(torch.float32)

    def half(self, x: Tensor) -> Tensor:
        return x.to(torch.int16).view(torch.float16).float()

    def multiply_add(self, x: Tensor, y: Any, z: Any) -> Tensor:
        return x * y + z

    def minimum(self, x: Tensor, bound: Any) -> Tensor:
        return x.clamp(max=bound)

    def maximum(self, x: Tensor, bound: Any) -> Tensor:
        return x.clamp(min=bound)

    def where(self, condition: Tensor, yes: Any, no: Any) -> Tensor:
        return torch.where(condition, yes, no)

    def zeros(self, shape: int | Sequence[int], dtype: str) -> Tensor:
        zeros = torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)
        if self.kind != "cpu" or type(zeros) is not Tensor:
            return zeros.zero_()
        # `zero_()` may start OpenMP threads, which hang in a forked child.
        ctypes.memset(zeros.data_ptr(), 0, zeros.nbytes)
        return zeros

    def upload(self, values: np.ndarray) -> Tensor:
        staged = torch.from_numpy(values.copy())
        if self.is_capturing():
            # A captured copy would read the host's memory again at each replay. The values of
            # kernel arguments are stored in the graph, so they are passed as those.
            uploaded = torch.zeros_like(staged, device=self.device)
            torch._foreach_add_(uploaded.view(-1).unbind(), values.ravel().tolist())
            return uploaded
        return self._pinned(staged).to(self.device, non_blocking=self._has_pinned_memory)

    @property
    def _has_pinned_memory(self) -> bool:
        """Whether torch has pinned memory for the device, which it keeps until a copy is done.

        Any other copy must block, or it may read a freed temporary, as on MPS:
        https://github.com/pytorch/pytorch/issues/139550
        """
        return self.kind in ("cuda", "xpu")

    def _pinned(self, x: Tensor) -> Tensor:
        with self.current():
            return x.pin_memory() if self._has_pinned_memory else x

    def fetch(self, x: Tensor) -> Tensor:
        return x.to(self.device)

    def peek(self, x: Tensor) -> list[float]:
        if self.kind == "cpu":
            return x.tolist()
        # Start a copy, and read without waiting for it: the values may be an earlier call's.
        if "mirror" not in vars(x):
            vars(x)["mirror"] = self._pinned(torch.zeros_like(x, device="cpu"))
        return vars(x)["mirror"].copy_(x, non_blocking=self._has_pinned_memory).tolist()

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x.to(getattr(torch, dtype))

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=-1)

    def strides(self, x: Tensor) -> Strides | None:
        return None if x.is_contiguous() else (tuple(x.shape), x.stride())

    def read(self, x: Tensor, start: int, count: int) -> Tensor:
        flat, where = self._locate(x, start, count)
        return flat[where].int() if x.dtype in _WORDS else flat[where]

    def write(self, x: Tensor, start: int, values: Tensor) -> None:
        flat, where = self._locate(x, start, values.numel())
        flat[where] = values.to(flat.dtype)

    def _locate(self, x: Tensor, start: int, count: int) -> tuple[Tensor, slice | Tensor]:
        """A flat view of the tensor's memory, and where these row-major elements lie in it."""
        x = x.detach().view(_WORDS.get(x.dtype, x.dtype))
        if x.is_contiguous():
            return x.view(-1), slice(start, start + count)
        rest = torch.arange(start, start + count, device=x.device)
        where, span = torch.zeros_like(rest), 1
        for size, stride in zip(reversed(x.shape), reversed(x.stride()), strict=True):
            where += rest % size * stride
            rest //= size
            span += (size - 1) * stride
        return x.as_strided((span,), (1,)), where
