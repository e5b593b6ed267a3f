"""Hooks into the backward pass of `fully_shard` (FSDP2), for `step_in_backward()`, `layerwise` and
`watch`.

An ordinary step needs none of this: FSDP2's parameters are DTensors, which `dtensor.py` handles.

A unit is the parameters of one call of `fully_shard`, which FSDP keeps in an `FSDPParamGroup`. Its
`post_backward` reduces their gradients on a separate stream, and there calls each parameter's
hooks. No public hook reports that the last of them has been called, or that none was, so `Unit`
wraps that method:
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/fsdp/_fully_shard/_fsdp_param_group.py#L588
"""

import sys
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from minimoment.core.errors import InputError
from minimoment.step.backward import in_backward_error
from minimoment.torch.engines import dtensor
from minimoment.torch.engines.base import ParameterUse, ShardingEngine

#: The flags of a unit that `step_in_backward()` needs on. Each has the method that turns it off,
#: and what would go wrong then.
_REQUIRED_FLAGS = {
    "reduce_grads": ("set_requires_gradient_sync", "as no_sync() calls it, which sums gradients"),
    "all_reduce_grads": ("set_requires_all_reduce", "which sums gradients"),
    "reshard_after_backward": ("set_reshard_after_backward", "which keeps the old weights in use"),
}


class Listener(Protocol):
    def _on_reduced(self, unit: "Unit") -> None:
        """Called when the hooks of all the unit's parameters that have a gradient have run."""


class Unit:
    """Replaces the `post_backward` of one unit, and tells its listeners when that has finished.

    Attributes:
        listeners: The listeners by their ids. Without any, the unit behaves as if unwrapped.
        held: Gradients are summed on this rank, as under `no_sync()`, until `reduce` is called.
        stays_unsharded: The weights, too, stay whole until then.
    """

    def __init__(self, group: Any) -> None:
        self._group = group
        self._post_backward = group.post_backward
        self._device_module = group.device_handle  # such as `torch.cuda`
        self._has_gradients = False
        self._reduce_stream: Any = None
        self.listeners = WeakValueDictionary[int, Listener]()
        self.held = self.stays_unsharded = False
        group.post_backward = self

    @property
    def parameters(self) -> list[Tensor]:
        return _sharded_parameters(self._group)

    @property
    def modules(self) -> Sequence[Any]:
        return self._group.modules

    @property
    def offloads(self) -> bool:
        """Whether the unit has a `CPUOffloadPolicy`, which keeps its shards on the host."""
        return all(each.offload_to_cpu for each in self._group.fsdp_params)

    def unsharded(self, ids: Container[int]) -> list[Tensor]:
        """The whole tensors of the parameters with these ids. It is they that get the gradients."""
        return [each._unsharded_param for each in self._used(ids)]

    def sharded_by_id(self) -> dict[int, Tensor]:
        """Each parameter, by the id of its whole tensor."""
        used = self._used(set(map(id, self.parameters)))
        return {id(each._unsharded_param): each.sharded_param for each in used}

    def _used(self, ids: Container[int]) -> list[Any]:
        """A parameter has a whole tensor from its first forward pass on."""
        chosen = (each for each in self._group.fsdp_params if id(each.sharded_param) in ids)
        return [each for each in chosen if hasattr(each, "_unsharded_param")]

    def unshard(self) -> None:
        if not self._group.is_unsharded:
            self._group.unshard()
            self._group.wait_for_unshard()

    def reshard(self) -> None:
        self._group.reshard()

    def wait_before_gathering(self) -> None:
        """Make the all-gather streams wait for the current one, as each forward pass does first.

        A backward pass that stops at the top block leaves a prefetch unused. `finalize_backward`
        frees it once only the current stream has waited, so the next all-gather could race with it:
        https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/fsdp/_fully_shard/_fsdp_param_group.py#L773-L781
        """
        event = self._device_module.current_stream().record_event()
        self._group._wait_all_gather_streams_on_event(event)

    def accumulate(self) -> None:
        """Add a pass's gradients to those that are held, in the dtype of the reduction."""
        self._run_with(reduce_grads=False, reshard_after_backward=not self.stays_unsharded)

    def reduce(self) -> None:
        """Reduce the held gradients into the shards' `.grad`, and free the whole weights."""
        self._run_with(reduce_grads=True, all_reduce_grads=True, reshard_after_backward=True)
        self._group.finalize_backward()  # The current stream waits for the reduction.

    def has_gradients(self, ids: Container[int]) -> bool:
        """Whether any are held for the parameters with these ids."""
        return any(
            each._unsharded_param.grad is not None or each.unsharded_accumulated_grad is not None
            for each in self._used(ids)
        )

    def drop_gradients(self, ids: Container[int]) -> None:
        for each in self._used(ids):
            each._unsharded_param.grad = each.unsharded_accumulated_grad = None

    def _run_with(self, **flags: bool) -> None:
        before = {flag: getattr(self._group, flag) for flag in flags}
        vars(self._group).update(flags)
        try:
            self._post_backward()
        finally:
            vars(self._group).update(before)

    def __call__(self, *unused: Any) -> None:
        if self.held:
            self.accumulate()
            return
        listeners = list(self.listeners.values())
        self._has_gradients = False
        if listeners:
            self._check_flags()
        self._post_backward(*unused)  # The parameters' hooks call `note_gradient` in here.
        if self._has_gradients:
            for listener in listeners:
                listener._on_reduced(self)

    def _check_flags(self) -> None:
        for flag, (method, problem) in _REQUIRED_FLAGS.items():
            if not getattr(self._group, flag):
                raise in_backward_error(
                    f"FSDP's {method}(False), {problem}", "Leave it on for every pass"
                )

    def note_gradient(self) -> None:
        """Record the stream that writes the gradients. Call this from a parameter's hook."""
        self._reduce_stream = self._device_module.current_stream()
        self._has_gradients = True

    @contextmanager
    def on_reduce_stream(self, gradients: Iterable[Tensor]) -> Iterator[None]:
        """Run the body on the reduce stream, so that it overlaps the next layer's backward pass."""
        # Under CPU offload, `foreach_reduce` may still be copying a gradient to the host:
        # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/fsdp/_fully_shard/_fsdp_collectives.py#L743
        for parameter in self._group.fsdp_params:
            if parameter.grad_offload_event is not None:
                parameter.grad_offload_event.synchronize()
        # HSDP all-reduces on one stream in memory that belongs to another. To make that safe,
        # `post_backward` keeps every unit's gradients in `_all_reduce_state` until the pass ends.
        # `record_stream` makes it safe too, and lets the gradients be freed:
        # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/fsdp/_fully_shard/_fsdp_param_group.py#L759
        in_use = list(gradients)
        if all_reduce_state := getattr(self._group, "_all_reduce_state", None):
            in_use.append(all_reduce_state.all_reduce_input)
        self._group._all_reduce_state = None
        self._record_stream(in_use)
        del in_use  # The body frees the gradients, and this list would keep them alive.
        with self._device_module.stream(self._reduce_stream):
            yield

    def _record_stream(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            shard = dtensor.local(tensor)
            if not shard.is_cpu:
                shard.record_stream(self._reduce_stream)

    def wait(self) -> None:
        """Make the current stream, and so FSDP's next all-gather, wait for the reduce stream."""
        if self._reduce_stream is not None:
            self._device_module.current_stream().wait_stream(self._reduce_stream)
        self._reduce_stream = None


class FSDP2(ShardingEngine):
    def gathered(self, model: nn.Module) -> Iterator[ParameterUse]:
        with _reading_internals("watch()", "Use a release named in docs/sharding.md"):
            for group in _param_groups(model.modules()):
                for fsdp_param in group.fsdp_params:
                    yield from _gathered(fsdp_param)


ENGINE = FSDP2()


def _gathered(fsdp_param: Any) -> Iterator[ParameterUse]:
    """One entry for each module that uses the parameter.

    The gradient goes to `_unsharded_param`, which `init_unsharded_param` creates on first use:
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/fsdp/_fully_shard/_fsdp_param.py#L677
    """
    tensor, info = fsdp_param.sharded_param, fsdp_param._module_info
    locate = partial(dtensor.layout, tensor)
    leaf = partial(getattr, fsdp_param, "_unsharded_param", None)
    modules = [info.module, *info.shared_modules]
    attributes = [info.param_name, *info.shared_param_names]
    for module, attribute in zip(modules, attributes, strict=True):
        yield ParameterUse(module, attribute, tuple(tensor.shape), tensor, locate=locate, leaf=leaf)


def units_of(ids: Collection[int]) -> list[Unit]:
    """Wrap and return the units that hold any of the parameters with these ids.

    A parameter has no link to its unit, so this searches torch's `_module_state_mapping`:
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/_composable_state.py#L11
    """
    fix = "Use the ordinary step, or a release named in docs/sharding.md"
    with _reading_internals("step_in_backward()", fix):
        from torch.distributed._composable_state import _module_state_mapping

        # Several modules can share a group.
        groups = {id(group): group for group in _param_groups(list(_module_state_mapping))}
        return [
            _unit(group)
            for group in groups.values()
            if any(id(parameter) in ids for parameter in _sharded_parameters(group))
        ]


def units_in(model: nn.Module) -> list[Unit]:
    """Wrap and return the units of a model and of its submodules."""
    with _reading_internals("layerwise", "Use a release named in docs/sharding.md"):
        return list(dict.fromkeys(map(_unit, _param_groups(model.modules()))))


def is_pre_backward_hook(hook: Any) -> bool:
    """Whether this is the hook that FSDP2 puts on a unit's outputs. It does not read the gradient.

    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/fsdp/_fully_shard/_fsdp_state.py#L381
    """
    return getattr(hook, "__qualname__", None) == "FSDPState._pre_backward"


def _unit(group: Any) -> Unit:
    return group.post_backward if isinstance(group.post_backward, Unit) else Unit(group)


@contextmanager
def reductions_held(units: Sequence[Unit]) -> Iterator[None]:
    for unit in units:
        unit.held = True
    try:
        yield
    finally:
        for unit in units:
            unit.held = False


@contextmanager
def one_backward_pass(units: Sequence[Unit]) -> Iterator[None]:
    """Make FSDP2 take the many backward passes of the body for one. The units must be held.

    At the end of each pass it would visit every unit, unless it believes that to be arranged:
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/fsdp/_fully_shard/_fsdp_state.py#L466
    """
    states = [module._get_fsdp_state() for unit in units for module in unit.modules]
    roots = {id(state._state_ctx): state for state in states if state._is_root is not None}.values()
    for state in roots:
        state._state_ctx.post_backward_final_callback_queued = True
    for unit in units:
        unit.stays_unsharded = True
        unit.wait_before_gathering()
    try:
        yield
    finally:
        for unit in units:
            unit.stays_unsharded = False
            unit.reshard()
        for state in roots:
            state._root_post_backward_final_callback()


@contextmanager
def _reading_internals(feature: str, fix: str) -> Iterator[None]:
    """Report a missing private name as a release of torch that `feature` does not support."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise InputError(
            f"{feature} does not know the internals of FSDP2 in torch {torch.__version__} "
            f"({error}). {fix}."
        ) from error


def _param_groups(modules: Iterable[nn.Module]) -> Iterator[Any]:
    """The `FSDPParamGroup`s of those modules that `fully_shard` was called on."""
    fsdp: Any = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:
        return
    for module in modules:
        if isinstance(module, fsdp.FSDPModule):
            state = module._get_fsdp_state()
            if hasattr(state, "_fsdp_param_groups"):
                yield from (group for group in state._fsdp_param_groups if group)
            elif state._fsdp_param_group:  # Older releases have at most one.
                yield state._fsdp_param_group


def _sharded_parameters(group: Any) -> list[Tensor]:
    return [fsdp_param.sharded_param for fsdp_param in group.fsdp_params]
