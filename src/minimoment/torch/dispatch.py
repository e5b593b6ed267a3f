"""torch's private API for tensor subclasses, dispatch modes, modules and nests of tensors."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _python_dispatch, _pytree

Subclass = TypeVar("Subclass", bound=Tensor)

#: `Module.to`, `.cuda()` and `.half()` call this method of every module, with a conversion:
#: https://github.com/pytorch/pytorch/blob/v2.13.0/torch/nn/modules/module.py#L930
CONVERT_METHOD = nn.Module._apply.__name__

#: torch's own. ms-swift replaces it by a wrapper that overrides `use_reentrant`:
#: https://github.com/modelscope/ms-swift/blob/v4.6.0/swift/trainers/mixin.py#L940
checkpoint = inspect.unwrap(torch.utils.checkpoint.checkpoint)


def without_storage(cls: type[Subclass], meta: Tensor, device: torch.device) -> Subclass:
    """A tensor with the dtype and the layout of `meta`, whose `__torch_dispatch__` does the rest.

    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/testing/_internal/two_tensor.py#L36
    """
    layout = (meta.shape, meta.stride(), meta.storage_offset())
    return Tensor._make_wrapper_subclass(
        cls, *layout, dtype=meta.dtype, device=device, storage_size=0
    )


def call_as_tensor(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a function from `__torch_function__`, and leave the type of its result alone."""
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


def copy_layout(wrapper: Tensor, real: Tensor) -> None:
    """Give a wrapper the shape and the storage of the tensor that it stands for."""
    with torch._C._DisableTorchDispatch():
        wrapper.set_(real)  # type: ignore[call-overload]


def without_modes() -> AbstractContextManager[Any]:
    """Hide work on meta tensors from modes that count allocations or make tensors fake.

    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/utils/_python_dispatch.py#L391
    """
    return _python_dispatch._disable_current_modes()


def map_tensors(cls: type[Subclass], function: Callable[[Subclass], Any], nest: Any) -> Any:
    return _pytree.tree_map_only(cls, function, nest)


def leaves_of(nest: Any) -> list[Any]:
    """What lies in nested tuples, lists, dicts and transformers' outputs."""
    return _pytree.tree_leaves(nest)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def is_plain(tensor: object) -> bool:
    """Whether this is a dense tensor, real or fake: not sharded, quantised, nested or sparse."""
    return (
        isinstance(tensor, Tensor)
        and type(tensor) in (Tensor, nn.Parameter, FakeTensor)
        and tensor.layout == torch.strided
        and not tensor.is_nested
    )


def writes(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def version(tensor: Tensor) -> int:
    """A count that each in-place operation raises."""
    return tensor._version


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


class Forbidding(_python_dispatch.TorchDispatchMode):
    """Raises an error in place of each operator for which `is_forbidden` is true."""

    def __init__(self, is_forbidden: Callable[[Any], bool]) -> None:
        super().__init__()
        self._is_forbidden = is_forbidden

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_forbidden(func):
            raise RuntimeError(f"{func} is forbidden here.")
        return func(*args, **(kwargs or {}))
