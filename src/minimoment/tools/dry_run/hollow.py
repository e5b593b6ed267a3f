"""Weights that take no memory: plain CPU tensors in which every element is the same zero.

Libraries treat them as any other parameter, which they do not do with meta or fake tensors. Under
`StayHollow`, whatever is computed from one is hollow too, and writing to one does nothing.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from minimoment.torch.dispatch import is_plain, leaves_of, map_tensors, writes

#: The size of a hollow tensor's storage, by which it is told from an ordinary expanded one.
_STORAGE_BYTES = 8 * 127
#: A result up to this size is an ordinary tensor of zeros, which a script may write to.
_MOST_DENSE_BYTES = 2**16


def hollow_like(tensor: Tensor) -> Tensor:
    storage = torch.zeros(_STORAGE_BYTES // tensor.itemsize, dtype=tensor.dtype, device="cpu")
    return storage.as_strided(tensor.shape, [0] * tensor.dim())


def is_hollow(value: object) -> bool:
    return (
        type(value) in (Tensor, nn.Parameter)
        and isinstance(value, Tensor)
        and is_plain(value)
        and value.numel() > 1
        and value.untyped_storage().nbytes() == _STORAGE_BYTES
        and all(
            step == 0 or size == 1 for step, size in zip(value.stride(), value.shape, strict=True)
        )
    )


def empty_out(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
    """A hook for each new parameter. Its memory is untouched, so it was never really taken."""
    if type(parameter) is nn.Parameter and parameter.is_cpu and is_plain(parameter):
        parameter.data = hollow_like(parameter)


class StayHollow(TorchDispatchMode):
    """Runs each operator that has a hollow input on meta tensors."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not any(map(is_hollow, leaves_of((args, kwargs)))):
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled():  # There, an operator such as `to` arrives whole.
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if func.is_view:
            return func(*args, **kwargs)
        if writes(func):
            target = kwargs.get("out", args[0])
            keeps_layout = torch.Tag.inplace_view not in func.tags and func is not _SET
            if keeps_layout and any(map(is_hollow, leaves_of(target))):
                return target if func._schema.returns else None
            return func(*args, **kwargs)
        if torch.Tag.data_dependent_output in func.tags or str(kwargs.get("device")) == "meta":
            return func(*args, **kwargs)
        on_meta = map_tensors(Tensor, _on_meta, (args, kwargs))
        try:
            result = func(*on_meta[0], **{**on_meta[1], **_meta_device(kwargs)})
        except (NotImplementedError, RuntimeError):  # Its result's shape depends on values.
            return func(*args, **kwargs)
        return map_tensors(Tensor, _from_meta, result)


_SET = torch.ops.aten.set_.source_Storage_storage_offset


def _meta_device(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {"device": torch.device("meta")} if "device" in kwargs else {}


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _from_meta(tensor: Tensor) -> Tensor:
    if tensor.nbytes <= _MOST_DENSE_BYTES:
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    return hollow_like(tensor)
