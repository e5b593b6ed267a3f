"""`step_in_backward()` for torch: the hooks on the parameters, and the set-ups that it refuses.

The order of the work is in `step/backward.py`. Autograd enters here at `_on_gradient`.
"""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from minimoment.kernels.device_ops import DeviceOps
from minimoment.step.backward import (
    BackwardSteps,
    Bucket,
    check_untied,
    clipping_error,
    in_backward_error,
)
from minimoment.step.update import total_squared_norm
from minimoment.torch import engines
from minimoment.torch.callers import scalers
from minimoment.torch.callers.autograd import BackwardPass, reinstall_hooks
from minimoment.torch.callers.trainers import warn_if_trainer_clips
from minimoment.torch.engines import dtensor, fsdp2
from minimoment.torch.groups import GroupedTensor, same_objects, select_groups, snapshot

_HOLDER = "_minimoment_steps"


class _HandleHolder(OrderedDict[str, "TorchBackwardSteps"]):
    """An attribute of a parameter that keeps the handle alive.

    The garbage collector cannot break a cycle that runs through autograd's hooks. So a hook refers
    to the handle weakly, and this refers to it strongly. A saved or copied parameter gets an empty
    `OrderedDict` in its place.
    """

    def __reduce__(self) -> Any:
        return OrderedDict, ()


def handle_of(parameter: Tensor) -> "TorchBackwardSteps | None":
    """The handle of whichever optimizer updates this parameter in the backward pass."""
    return vars(parameter).get(_HOLDER, {}).get("handle")


def addresses_of(names: Mapping[Tensor, str]) -> Iterator[tuple[str, int, int]]:
    """What `check_untied` takes, for the parameters that have memory on this rank."""
    for tensor, name in names.items():
        if (local := dtensor.local(tensor)).numel() and not local.is_meta:
            yield name, id(tensor), local.data_ptr()


class TorchBackwardSteps(BackwardSteps):
    """A parameter's key is its `id`. A lock guards the hooks, which run on one thread a device."""

    def __init__(self, optimizer: Any, accumulate: int, scaler: Any) -> None:
        super().__init__(accumulate, scalers.active_scaler(scaler), optimizer._skips)
        self._optimizer, self._lock = optimizer, threading.RLock()
        self._hooks: dict[int, tuple[Tensor, Any]] = {}
        self._holders: dict[int, weakref.ref[_HandleHolder]] = {}
        self._units: dict[Hashable, fsdp2.Unit] = {}
        self._current_pass: Callable[[], BackwardPass | None] = lambda: None
        #: Set by a trainer whose own clipping has been turned off, so that it gets no warning.
        self._trainer_does_not_clip = False
        self._find_parameters()
        self._check_set_up()
        for tensor, layout, _ in self._params.values():
            if tensor.grad is not None:
                raise in_backward_error(
                    f"the gradient that {layout.name} has", "Call zero_grad() first"
                )
        check_untied(
            addresses_of({each.tensor: each.layout.name for each in self._params.values()})
        )

    def remove(self) -> None:
        if self._optimizer._backward_steps is self:
            self._optimizer._backward_steps = None
        self._detach_from_units()
        self._remove_hooks([*self._hooks])
        self._signals.release()

    def _detach_from_units(self) -> None:
        while self._units:
            self._units.popitem()[1].listeners.pop(id(self), None)

    def _remove_hooks(self, keys: Iterable[int]) -> None:
        for key in keys:
            parameter, hook = self._hooks.pop(key)
            hook.remove()
            del self._holders[key]
            vars(parameter).pop(_HOLDER, None)

    def _find_parameters(self) -> None:
        """Read the optimizer's groups anew, and make one bucket for each FSDP2 unit."""
        self._group_snapshot = snapshot(self._optimizer.param_groups)
        self._buckets.clear()
        self._queues.clear()
        self._detach_from_units()
        groups = zip(self._optimizer.param_groups, self._optimizer._layouts(), strict=True)
        self._params: dict[Hashable, GroupedTensor] = {
            id(tensor): GroupedTensor(tensor, layout, group)
            for group, pairs in groups
            for tensor, layout in pairs
        }
        tensors = {key: param.tensor for key, param in self._params.items()}
        sizes = {key: tensor.numel() for key, tensor in tensors.items()}
        self._set_sizes(sizes, (key for key, tensor in tensors.items() if tensor.requires_grad))
        sharded = {id(tensor) for tensor in tensors.values() if dtensor.is_dtensor(tensor)}
        for unit in fsdp2.units_of(sharded) if sharded else ():
            # The bucket stays open, so it is updated only by `_on_reduced`, complete or not.
            bucket = Bucket(unit)
            bucket.keys = [key for key in map(id, unit.parameters) if key in sharded]
            self._buckets |= dict.fromkeys(bucket.keys, bucket)
            self._units |= dict.fromkeys(bucket.keys, unit)
        self._unsharded = [param for key, param in self._params.items() if key not in self._units]
        self._has_flat_buffers = any(param.layout.flat for param in self._params.values())

    def _check_set_up(self) -> None:
        """Refuse a set-up that clips or reduces the gradients after the backward pass."""
        if self._optimizer.max_grad_norm is not None:
            raise clipping_error("max_grad_norm", self._optimizer._algorithm)
        ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        outside = (param.layout.name for param in self._unsharded if param.tensor.requires_grad)
        name = next(outside, None) if ranks > 1 else None
        # An engine that clips by itself, as DeepSpeed does, also steps after the backward pass.
        if self._has_flat_buffers or name or engines.clipping_conflict():
            cause = "DDP, FSDP1 or DeepSpeed, which reduce gradients later"
            raise in_backward_error(
                f"{cause} ({name} is not under FSDP2)" if name else cause,
                "Run one process, or shard the whole model with FSDP2 (fully_shard) first",
            )

    def _install(self) -> None:
        """Put hooks on the parameters that are in the groups, and take them off all others."""
        self._remove_hooks(self._hooks.keys() - self._params.keys())
        self._add_hooks(param.tensor for param in self._params.values())
        for unit in self._units.values():
            unit.listeners[id(self)] = self

    def _add_hooks(self, parameters: Iterable[Tensor]) -> None:
        """Hook these parameters, in place of any other optimizer. A frozen one may thaw later."""
        on_gradient = weakref.WeakMethod(self._on_gradient)

        @torch.compiler.disable
        def hook(parameter: Tensor) -> None:
            if method := on_gradient():
                method(parameter)

        for parameter in parameters:
            if id(parameter) in self._hooks or not parameter.is_floating_point():
                continue
            if earlier := handle_of(parameter):
                earlier.remove()
            # torch accepts the hook only while the parameter requires a gradient.
            trained = parameter.requires_grad
            handle = parameter.requires_grad_().register_post_accumulate_grad_hook(hook)
            self._hooks[id(parameter)] = parameter.requires_grad_(trained), handle
            self._attach_holder(parameter)

    def _attach_holder(self, parameter: Tensor) -> None:
        """Attach a `_HandleHolder`, and attach another whenever that one is lost.

        `Module.to` may call `swap_tensors`, which takes away the attributes and disables the hooks:
        https://github.com/pytorch/pytorch/blob/v2.13.0/torch/utils/__init__.py#L35
        """

        def on_lost(_: object) -> None:
            reinstall_hooks(parameter)
            self._attach_holder(parameter)

        holder = vars(parameter)[_HOLDER] = _HandleHolder(handle=self)
        self._holders[id(parameter)] = weakref.ref(holder, on_lost)

    def _sync_with_groups(self) -> None:
        """Follow any change that the user has made to `param_groups` since the last pass."""
        listed = snapshot(self._optimizer.param_groups)
        if not same_objects(listed, self._group_snapshot):
            self._find_parameters()
            self._check_set_up()
            self._check_no_accumulated_gradients(self._params.keys() - self._hooks.keys())
            self._install()

    def _check_no_accumulated_gradients(self, keys: Iterable[Hashable]) -> None:
        """Refuse a gradient that has accumulated on a parameter without a hook.

        With `accumulate` above 1, it would get one small step in the place of several.
        """
        if self._accumulate == 1:
            return
        for key in keys:
            tensor, layout, _ = self._params[key]
            if tensor.grad is not None:
                raise in_backward_error(
                    f"the gradient of {layout.name}, which was swapped or put into param_groups "
                    "after it was called",
                    "Call it after whatever wraps, moves or shards the model",
                )

    def _is_in_pass(self) -> bool:
        return (current := self._current_pass()) is not None and current.running

    def _on_gradient(self, parameter: Tensor) -> None:
        """The hook. The first call in a backward pass also arranges for `_on_pass_end`."""
        with self._lock:
            if not self._is_in_pass():
                self._sync_with_groups()
                self._check_set_up()
                self._begin_pass()
                # A pass that fails never gets there. Its signals are released when it is freed.
                self._current_pass = weakref.ref(
                    BackwardPass(self._on_pass_end), lambda _: self._signals.release()
                )
            if id(parameter) in self._params:
                self._take_gradient(parameter)

    def _take_gradient(self, parameter: Tensor) -> None:
        key = id(parameter)
        if key in self._seen_in_pass:
            self._current_pass = lambda: None
            self._signals.release()
            raise in_backward_error(
                f"a second gradient for {self._params[key].layout.name} in one backward pass, as "
                "reentrant activation checkpointing gives to a shared weight",
                "Pass use_reentrant=False",
            )
        gradient, parameter.grad = parameter.grad, None
        self._enqueue(key, gradient, parameter.device)
        if key in self._units:
            self._units[key].note_gradient()

    def _on_reduced(self, unit: fsdp2.Unit) -> None:
        """FSDP2 has reduced this unit's gradients over the ranks."""
        with self._lock:
            for queue in (each for each in self._queues.values() if each.bucket.unit is unit):
                with unit.on_reduce_stream(queue.gradients.values()):
                    self._flush(queue)

    def _update_bucket(
        self, bucket: Bucket, gradients: Mapping[Hashable, Tensor]
    ) -> tuple[DeviceOps, Tensor]:
        if bucket.cache is None:
            bucket.cache = select_groups(self._params[key] for key in bucket.keys)
        optimizer = self._optimizer
        # Without this, a scheduler warns that optimizer.step() was not called before it:
        # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/optim/lr_scheduler.py#L267
        optimizer._opt_called = True
        scale = None if self._scaler is None else scalers.loss_scale(self._scaler)
        groups, params = bucket.cache
        kernels = optimizer._update(
            groups=groups,
            params=params,
            gradients=[gradients.get(id(tensor)) for tensor in params.tensors],
            loss_scale=scale,
            partial=True,
            skip_nonfinite=scale is not None,
        )
        return kernels[0].ops, total_squared_norm(kernels)

    @torch.compiler.disable
    def _on_pass_end(self) -> None:
        for unit in self._units.values():
            unit.wait()
        self._optimizer.grad_norm = self._end_pass()
        self._signals.release()

    def _on_step(self, scaled: bool) -> None:
        """Called by `optimizer.step()`. `scaled` says that a GradScaler made the call."""
        if engines.is_start_up_step():
            return
        self._sync_with_groups()
        self._check_no_accumulated_gradients(self._params)
        if scaled and self._scaler is None:
            raise in_backward_error("a loss scaler that it was not given", "Pass it as scaler=")
        if not (self._loop_calls_step or self._trainer_does_not_clip):
            warn_if_trainer_clips()
        self._begin_pass()
        if (overflows := self._end_accumulation()) is not None:
            scalers.record_overflows(self._scaler, self._optimizer, overflows)
