"""Paddle's side of `step.adapter.FrameworkAdapter`."""

from collections.abc import Mapping, Sequence
from typing import Any

import paddle.distributed as dist
from paddle import Tensor

from minimoment.core.errors import InputError
from minimoment.paddle.device_ops import PaddleOps
from minimoment.step.inputs import StepInput, StepInputs
from minimoment.step.state import State, tensors_of


class PaddleAdapter:
    tensor_type = Tensor

    def local(self, x: Any) -> Any:
        return x

    def sharded_like(self, x: Tensor, shard: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        return shard

    def ops(self, x: Tensor) -> PaddleOps:
        return PaddleOps(x.place)

    def key(self, x: Tensor) -> str:
        """A slice has the name of its parameter."""
        return x.name

    def is_dense(self, x: Tensor) -> bool:
        return x.is_dense()

    def check_memory(self, item: StepInput) -> None:
        weight, numel = item.tensor, item.layout.fragments[0].shard.numel
        if numel and not (weight._is_initialized() and weight.is_contiguous()):
            raise InputError(
                f"{item.layout.name} has no contiguous memory of its own. Initialise or clone it."
            )

    def signature(self, inputs: StepInputs, states: Mapping[Any, State]) -> object:
        values = tensors_of(states.get(x.name) for x in inputs.tensors)
        return (
            [layout.shape for layout in inputs.layouts],
            [*map(self._signature, inputs.tensors, inputs.gradients)],
            [value.data_ptr() for value in values if value is not None],
        )

    def _signature(self, x: Tensor, gradient: Tensor | None) -> tuple[Any, ...]:
        seen = x if gradient is None else gradient
        if not seen.is_dense():
            return (object(),)
        return x.name, x.data_ptr(), x.dtype, x.shape, x.strides, seen.dtype, seen.shape, seen.place

    def all_reduce(self, buffers: Sequence[tuple[Tensor, Sequence[Any]]]) -> None:
        for buffer, groups in buffers:
            for group in (group for group in groups if group.nranks > 1):
                dist.all_reduce(buffer, group=group)


ADAPTER = PaddleAdapter()
