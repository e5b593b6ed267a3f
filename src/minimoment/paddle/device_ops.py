"""Paddle's side of `kernels.device_ops.DeviceOps`. An int32 array is wrapped in an `Int32Array`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from minimoment.core.dtypes import dtype_name
from minimoment.kernels.device_ops import Array, Strides
from minimoment.paddle.int32 import Int32Array, operand, unwrap

#: For each type of under 32 bits, the signed integer type of the same width.
_SIGNED = {
    "bfloat16": "int16",
    "float16": "int16",
    "int16": "int16",
    "uint8": "int8",
    "int8": "int8",
}


def as_number(value: Any) -> Any:
    """The value of a one-element tensor, which `float()` refuses under NumPy 2.4."""
    return value.item() if isinstance(value, Tensor) and value.size == 1 else value


def _wrap(tensor: Tensor) -> Array:
    return Int32Array(tensor) if tensor.dtype == paddle.int32 else tensor


def _as_words(x: Tensor) -> Tensor:
    """The same memory, as integers if its type is narrow."""
    name = dtype_name(x.dtype)
    return x.detach() if _SIGNED.get(name, name) == name else x.detach().view(_SIGNED[name])


def _flat_view(x: Tensor, count: int) -> Tensor:
    """A flat view from a tensor's first element on. `view` would refuse a scalar."""
    return paddle.as_strided(x, [count], [1], offset=x.offset)


@dataclass(frozen=True)
class PaddleOps:
    """The array operations on one place."""

    place: Any

    sqrt = staticmethod(paddle.sqrt)
    expm1 = staticmethod(paddle.expm1)

    def __str__(self) -> str:
        return str(self.place)

    @property
    def kind(self) -> str:
        if self.place.is_cpu_place():
            return "cpu"
        return "cuda" if self.place.is_gpu_place() else str(self.place)

    @property
    def threads(self) -> int:
        """Paddle takes its own number from this variable, and uses one thread without it."""
        count = os.environ.get("OMP_NUM_THREADS", "")
        return max(int(count), 1) if count.isdigit() else 1

    @property
    def device_index(self) -> int:
        return self.place.gpu_device_id() if self.kind == "cuda" else 0

    @contextmanager
    def current(self) -> Iterator[None]:
        if self.kind != "cuda":
            yield
            return
        core = paddle.base.core
        before = core.get_cuda_current_device_id()
        core.set_cuda_current_device_id(self.device_index)
        try:
            yield
        finally:
            core.set_cuda_current_device_id(before)

    def stream(self) -> int:
        return paddle.device.current_stream(f"gpu:{self.device_index}").stream_base.cuda_stream

    def is_capturing(self) -> bool:
        return self.kind == "cuda" and paddle.cuda.is_current_stream_capturing()

    def bits(self, x: Tensor) -> Int32Array:
        return Int32Array(x.view("int32"))

    def from_bits(self, x: Int32Array) -> Tensor:
        return x.tensor.view("float32")

    def half(self, x: Int32Array) -> Tensor:
        return x.tensor.astype("int16").view("float16").astype("float32")

    def multiply_add(self, x: Tensor, y: Any, z: Any) -> Tensor:
        return x * y + z

    def minimum(self, x: Array, bound: Any) -> Array:
        return self.where(x > bound, bound, x)

    def maximum(self, x: Array, bound: Any) -> Array:
        return self.where(x < bound, bound, x)

    def where(self, condition: Tensor, yes: Any, no: Any) -> Array:
        like = unwrap(yes if isinstance(no, int | float) else no)
        return _wrap(paddle.where(condition, operand(yes, like), operand(no, like)))

    def zeros(self, shape: int | Sequence[int], dtype: str) -> Tensor:
        return paddle.zeros(
            [shape] if isinstance(shape, int) else list(shape), dtype, device=self.place
        )

    def upload(self, values: np.ndarray) -> Array:
        if self.kind != "cuda":
            return _wrap(paddle.to_tensor(values, place=self.place))
        # Only a copy from pinned memory never waits. Paddle keeps its source until it is done.
        staged = paddle.to_tensor(values, place=paddle.CUDAPinnedPlace())
        return _wrap(staged._copy_to(self.place, False))

    def fetch(self, x: Tensor) -> Tensor:
        return x if x.place == self.place else x._copy_to(self.place, True)

    def peek(self, x: Tensor) -> list[float]:
        return x.tolist()

    def cast(self, x: Tensor, dtype: str) -> Array:
        return _wrap(x.astype(dtype))

    def concat(self, parts: Sequence[Array]) -> Array:
        return _wrap(paddle.concat([*map(unwrap, parts)], axis=-1))

    def address(self, x: Array) -> int:
        return unwrap(x).data_ptr()

    def is_contiguous(self, x: Tensor) -> bool:
        return x.is_contiguous()

    def strides(self, x: Tensor) -> Strides | None:
        return None if x.is_contiguous() else (tuple(x.shape), tuple(x.strides))

    def read(self, x: Tensor, start: int, count: int) -> Array:
        words = _as_words(x)
        if x.is_contiguous():
            words = _flat_view(words, x.size)[start : start + count]
        else:
            words = self._gather(words, start, count)
        return Int32Array(words.astype("int32")) if dtype_name(x.dtype) in _SIGNED else words

    def write(self, x: Tensor, start: int, values: Array) -> None:
        """Only gradients may have strides, and they are never written."""
        flat, values = _flat_view(_as_words(x), x.size), unwrap(values).reshape([-1])
        flat[start : start + values.shape[0]] = values.astype(flat.dtype)

    def _gather(self, x: Tensor, start: int, count: int) -> Tensor:
        """Row-major elements of a strided tensor, with no copy of the rest."""
        rest = paddle.arange(start, start + count, dtype="int64", device=self.place)
        where, span = paddle.zeros_like(rest), 1
        for size, stride in zip(reversed(x.shape), reversed(x.strides), strict=True):
            where, rest = where + rest % size * stride, rest // size
            span += (size - 1) * stride
        return paddle.gather(_flat_view(x, span), where)
