"""int32 tensors whose operators take Python numbers, which Paddle's bit operations do not."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor


def operand(value: Any, like: Tensor) -> Tensor:
    """A tensor, `Words` or a number, as a tensor. A number takes the type and place of `like`."""
    if isinstance(value, int | float):
        return paddle.full([], value, like.dtype, device=like.place)
    return unwrap(value)


def unwrap(value: Any) -> Any:
    return value.tensor if isinstance(value, Words) else value


def _test(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[["Words", Any], Tensor]:
    return lambda self, other: function(self.tensor, operand(other, self.tensor))


def _arithmetic(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[["Words", Any], "Words"]:
    compute = _test(function)
    return lambda self, other: Words(compute(self, other))


class Words:
    """The integers of `kernels.arrays`. A comparison gives a plain tensor of booleans."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def reshape(self, shape: Sequence[int]) -> "Words":
        return Words(self.tensor.reshape(shape))

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__ = _arithmetic(operator.sub)
    __and__ = _arithmetic(operator.and_)
    __or__ = _arithmetic(operator.or_)
    __xor__ = _arithmetic(operator.xor)
    __lshift__ = _arithmetic(operator.lshift)
    __rshift__ = _arithmetic(operator.rshift)
    __lt__ = _test(operator.lt)
    __gt__ = _test(operator.gt)
    __ge__ = _test(operator.ge)
