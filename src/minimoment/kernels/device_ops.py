"""The few tensor operations that the kernels need. torch and Paddle each implement them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import numpy as np

#: A framework's tensor, or a vector of the CPU code generator. It has Python's arithmetic, bit
#: and comparison operators; integers are int32 and wrap around.
Array = Any

#: The masks of a float32's bits.
SIGN, MAGNITUDE = -0x80000000, 0x7FFFFFFF

#: The sizes and strides, in elements, of an array that is not stored in row-major order.
Strides = tuple[tuple[int, ...], tuple[int, ...]]


def pack_strides(strides: Strides) -> list[int]:
    """The number of dimensions, then a size and a stride for each, innermost first."""
    pairs = list(zip(*strides, strict=True))[::-1]
    return [len(pairs), *(number for pair in pairs for number in pair)]


class Arithmetic(Protocol):
    """What the formula needs besides operators. A second operand may be a Python number."""

    def bits(self, x: Array) -> Array:
        """The int32 with the same bits as a float32."""

    def from_bits(self, x: Array) -> Array:
        """The float32 with the same bits as an int32."""

    def half(self, x: Array) -> Array:
        """The float32 value of the float16 whose bits are the low 16 of an int32."""

    def multiply_add(self, x: Array, y: Array, z: Array) -> Array:
        """x * y + z, with one rounding or two."""

    def sqrt(self, x: Array) -> Array: ...

    def minimum(self, x: Array, bound: Array) -> Array:
        """The smaller of the two; a NaN in `x` stays."""

    def maximum(self, x: Array, bound: Array) -> Array:
        """The larger of the two; a NaN in `x` stays."""

    def where(self, condition: Array, yes: Array, no: Array) -> Array: ...


class DeviceOps(Arithmetic, Protocol):
    """A framework's operations on one device. Its arrays also have `reshape`, `sum` and slicing."""

    @property
    def kind(self) -> str:
        """The type of the device: "cpu", "cuda" (AMD's too), or whatever else it is called."""

    @property
    def threads(self) -> int:
        """How many threads the framework has been told to use on the CPU."""

    @property
    def device_index(self) -> int:
        """The number that the GPU's driver gives to the device; 0 for the CPU."""

    def current(self) -> AbstractContextManager[object]:
        """A context in which this GPU is the current device. It does nothing for other devices."""

    def stream(self) -> int:
        """The driver's handle of the GPU stream on which the framework now queues its work."""

    def is_capturing(self) -> bool:
        """Whether work for the current device is recorded in a CUDA graph, and not run."""

    def zeros(self, shape: int | Sequence[int], dtype: str) -> Array: ...

    def upload(self, values: "np.ndarray") -> Array:
        """A copy of host values on the device. The caller may change `values` at once.

        On a GPU the copy is queued on `stream`, and the host does not wait for it.
        """

    def fetch(self, x: Array) -> Array:
        """An array of any device, moved to this one if it is not there already."""

    def peek(self, x: Array) -> list[float]:
        """Recent values of a vector that is updated in place, without waiting if possible."""

    def address(self, x: Array) -> int:
        """The address of the first element, as `Tensor.data_ptr` gives it."""

    def is_contiguous(self, x: Array) -> bool:
        """Whether the elements lie in row-major order, with no gaps."""

    def strides(self, x: Array) -> Strides | None:
        """None for a contiguous array."""

    def read(self, x: Array, start: int, count: int) -> Array:
        """Elements by row-major index: float32 as it is, any other type as sign-extended int32."""

    def write(self, x: Array, start: int, values: Array) -> None:
        """The reverse of `read`: a narrow type takes the low bits of each int32."""

    def cast(self, x: Array, dtype: str) -> Array: ...

    def concat(self, parts: Sequence[Array]) -> Array:
        """Join arrays along their last dimension."""

    def expm1(self, x: Array) -> Array: ...
