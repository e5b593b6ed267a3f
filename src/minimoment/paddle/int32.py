"""int32 tensors whose operators take Python numbers, which Paddle's bit operations do not."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor


def operand(value: Any, like: Tensor) -> Tensor:
    """Any operand as a tensor. A number takes the type and place of `like`."""
    if isinstance(value, int | float):
        return paddle.full([], value, like.dtype, device=like.place)
    return unwrap(value)


def unwrap(value: Any) -> Any:
    return value.tensor if isinstance(value, Int32Array) else value


def _comparison(
    function: Callable[[Tensor, Tensor], Tensor],
) -> Callable[["Int32Array", Any], Tensor]:
    return lambda self, other: function(self.tensor, operand(other, self.tensor))


def _arithmetic(
    function: Callable[[Tensor, Tensor], Tensor],
) -> Callable[["Int32Array", Any], "Int32Array"]:
    compute = _comparison(function)
    return lambda self, other: Int32Array(compute(self, other))


class Int32Array:
    """Paddle's int32 `Array` for the formula. A comparison gives a plain tensor of booleans."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def reshape(self, shape: Sequence[int]) -> "Int32Array":
        return Int32Array(self.tensor.reshape(shape))

    def __getitem__(self, index: Any) -> "Int32Array":
        return Int32Array(self.tensor[index].contiguous())

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__ = _arithmetic(operator.sub)
    __and__ = _arithmetic(operator.and_)
    __or__ = _arithmetic(operator.or_)
    __xor__ = _arithmetic(operator.xor)
    __lshift__ = _arithmetic(operator.lshift)
    __rshift__ = _arithmetic(operator.rshift)
    __lt__ = _comparison(operator.lt)
    __gt__ = _comparison(operator.gt)
    __ge__ = _comparison(operator.ge)
