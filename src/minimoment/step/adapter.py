"""What the shared step needs to know about a framework's tensors."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol

from minimoment.core.dtypes import check_dtype
from minimoment.core.errors import InputError
from minimoment.kernels.device_ops import Array, DeviceOps
from minimoment.step.inputs import StepInput, StepInputs
from minimoment.step.parameters import ParameterInfo


class FrameworkAdapter(Protocol):
    """Implemented in `torch/adapter.py` and `paddle/adapter.py`."""

    @property
    def tensor_type(self) -> type: ...

    def local(self, x: Any) -> Array:
        """The part of a distributed tensor that this rank stores. Anything else is returned."""

    def sharded_like(self, x: Array, shard: Array, shape: Sequence[int] | None = None) -> Array:
        """The reverse of `local`: a tensor that is distributed as `x` is.

        Its global shape is `shape`, or by default that of `x`.
        """

    def ops(self, x: Array) -> DeviceOps:
        """The operations on a local tensor's device. Those of the same device compare equal."""

    def key(self, x: Array) -> Hashable:
        """The key of a tensor's state in the optimizer's state."""

    def is_dense(self, x: Array) -> bool: ...

    def check_memory(self, item: StepInput) -> None:
        """Refuse a weight or gradient whose memory does not match its layout."""

    def signature(self, inputs: StepInputs, states: Mapping[Any, dict[str, Any]]) -> object:
        """A value that changes whenever kernels that were built for these tensors become invalid.

        It is taken at every step. It keeps no tensor alive, so that state which a user offloads
        or drops is really freed.
        """

    def all_reduce(self, buffers: Sequence[tuple[Array, Sequence[Any]]]) -> None:
        """Sum each flat buffer, in place, over the process groups that are paired with it."""


def check_inputs(adapter: FrameworkAdapter, inputs: StepInputs) -> None:
    """Refuse the tensors that the kernels, which work on raw memory, cannot step."""
    for item in inputs:
        name, weight, gradient = item.layout.name, adapter.local(item.tensor), item.gradient
        check_dtype(name, weight)
        if gradient is not None and not adapter.is_dense(gradient):
            raise InputError(f"{name} has a sparse gradient. Build its layer with sparse=False.")
        adapter.check_memory(item)
        if gradient is None:
            continue
        check_dtype(f"The gradient of {name}", gradient)
        device, gradient_device = adapter.ops(weight), adapter.ops(gradient)
        if math.prod(weight.shape) != math.prod(gradient.shape) or device != gradient_device:
            raise InputError(
                f"{name} is {tuple(weight.shape)} on {device}, but its gradient is "
                f"{tuple(gradient.shape)} on {gradient_device}."
            )


def resized_error(tensor: Array, info: ParameterInfo) -> InputError:
    return InputError(
        f"{info.name} had the shape {info.role.shape} when the optimizer was built and has "
        f"{tuple(tensor.shape)} now. Build the optimizer after whatever resizes or wraps the model."
    )
