"""FSDP2's backward pass. All that we assume of its internals is here.

A unit's `post_backward` reduces its gradients on a stream of FSDP's own, and there calls each
sharded parameter's hooks. No public hook tells when it has called the last, or that it has called
none, so that method is wrapped. What a shard holds is in `dtensor.py`.
"""

import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from minimoment.core.errors import InputError
from minimoment.step.backward import refusal
from minimoment.torch.engines import dtensor
from minimoment.torch.engines.base import Gathered, ShardingEngine

#: A unit's switches: the method that turns each off, and what that would do to small steps.
_SWITCHES = {
    "reduce_grads": ("set_requires_gradient_sync", "as no_sync() calls it, which sums gradients"),
    "all_reduce_grads": ("set_requires_all_reduce", "which sums gradients"),
    "reshard_after_backward": ("set_reshard_after_backward", "which keeps the old weights in use"),
}


class Listener(Protocol):
    def _on_reduced(self, unit: "Unit") -> None:
        """The unit's parameters have had their hooks called, if they have a gradient."""


class Unit:
    """The parameters of one call of `fully_shard`. It takes the place of their `post_backward`.

    Attributes:
        listeners: By their ids. Without any, FSDP works as it always does.
    """

    def __init__(self, group: Any) -> None:
        self._group, self._post_backward = group, group.post_backward
        self._devices, self._reduced = group.device_handle, False
        self._stream: Any = None
        self.listeners = WeakValueDictionary[int, Listener]()
        group.post_backward = self

    @property
    def parameters(self) -> list[Tensor]:
        return _parameters(self._group)

    def __call__(self, *unused: Any) -> None:
        listeners, self._reduced = list(self.listeners.values()), False
        for switch, (method, harm) in _SWITCHES.items() if listeners else ():
            if not getattr(self._group, switch):
                raise refusal(f"FSDP's {method}(False), {harm}", "Leave it on for every pass")
        self._post_backward(*unused)
        for listener in listeners if self._reduced else ():
            listener._on_reduced(self)

    def note_gradient(self) -> None:
        """Call it from a parameter's hook, which runs on the stream that writes the gradient."""
        self._stream, self._reduced = self._devices.current_stream(), True

    @contextmanager
    def behind_the_reduction(self, gradients: Iterable[Tensor]) -> Iterator[None]:
        """Queue work on that stream, so that it does not hold up the next layer's backward pass."""
        for parameter in self._group.fsdp_params:
            if parameter.grad_offload_event is not None:  # the copy to the host may be under way
                parameter.grad_offload_event.synchronize()
        # HSDP all-reduces on one stream in memory of another, and so keeps every unit's gradients
        # until the pass ends. The allocator can be told of that use instead.
        kept, self._group._all_reduce_state = getattr(self._group, "_all_reduce_state", None), None
        self._mark([*gradients, kept.all_reduce_input] if kept else gradients)
        with self._devices.stream(self._stream):
            yield

    def _mark(self, tensors: Iterable[Tensor]) -> None:
        for tensor in map(dtensor.local, tensors):
            if not tensor.is_cpu:
                tensor.record_stream(self._stream)

    def wait(self) -> None:
        """Put the current stream, for which FSDP's next gather waits, behind that work."""
        if self._stream is not None:
            self._devices.current_stream().wait_stream(self._stream)
        self._stream = None


class FSDP2(ShardingEngine):
    def gathered(self, model: nn.Module) -> Iterator[Gathered]:
        with _internals("watch()", "Use a release named in docs/sharding.md"):
            for each in (p for group in _groups(model.modules()) for p in group.fsdp_params):
                tensor, info = each.sharded_param, each._module_info
                locate = partial(dtensor.layout, tensor)
                leaf = partial(getattr, each, "_unsharded_param", None)
                modules = info.module, *info.shared_modules
                for place in zip(modules, (info.param_name, *info.shared_param_names), strict=True):
                    yield Gathered(*place, tuple(tensor.shape), tensor, locate, leaf)


ENGINE = FSDP2()


def units_of(ids: Collection[int]) -> list[Unit]:
    """The units that have any of these parameters. A parameter has no link to its own."""
    fix = "Use the ordinary step, or a release named in docs/sharding.md"
    with _internals("step_in_backward()", fix):
        from torch.distributed._composable_state import _module_state_mapping

        groups = {id(group): group for group in _groups(list(_module_state_mapping))}.values()
        return [
            group.post_backward if isinstance(group.post_backward, Unit) else Unit(group)
            for group in groups
            if any(id(parameter) in ids for parameter in _parameters(group))
        ]


@contextmanager
def _internals(user: str, fix: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise InputError(
            f"{user} does not know the internals of FSDP2 in torch {torch.__version__} ({error}). "
            f"{fix}."
        ) from error


def _groups(modules: Iterable[nn.Module]) -> Iterator[Any]:
    fsdp: Any = sys.modules.get("torch.distributed.fsdp")
    for module in modules if fsdp else ():
        if isinstance(module, fsdp.FSDPModule):
            state = module._get_fsdp_state()
            several = hasattr(state, "_fsdp_param_groups")
            yield from filter(
                None, state._fsdp_param_groups if several else [state._fsdp_param_group]
            )


def _parameters(group: Any) -> list[Tensor]:
    return [each.sharded_param for each in group.fsdp_params]
