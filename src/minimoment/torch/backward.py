"""PyTorch's side of `step.backward`: hooks on the parameters, and what rules the mode out."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from minimoment.kernels.device_ops import DeviceOps
from minimoment.step.backward import BackwardSteps, Bucket, check_untied, refusal
from minimoment.step.parameters import TensorLayout
from minimoment.step.update import total_squared_norm
from minimoment.torch import engines
from minimoment.torch.callers import scalers
from minimoment.torch.callers.autograd import BackwardPass, reinstall_hooks
from minimoment.torch.callers.trainers import warn_of_idle_clipping
from minimoment.torch.engines import dtensor, fsdp2
from minimoment.torch.groups import flatten_groups, same_objects
from minimoment.torch.registry import Group

_ANCHOR = "_minimoment_steps"


class _Anchor(OrderedDict[str, "TorchBackwardSteps"]):
    """A parameter's hold on the handle that steps it.

    The garbage collector does not see through autograd's hooks, so these hold the handle weakly,
    and the parameter holds it in an attribute. A saved or copied parameter gets an empty one.
    """

    def __reduce__(self) -> Any:
        return OrderedDict, ()


def handle_of(parameter: Tensor) -> "TorchBackwardSteps | None":
    return vars(parameter).get(_ANCHOR, {}).get("handle")


class TorchBackwardSteps(BackwardSteps):
    """Parameters are known by their ids. Each device's hooks run on a thread of their own."""

    def __init__(self, optimizer: Any, accumulate: int, scaler: Any) -> None:
        super().__init__(accumulate, scalers.active_scaler(scaler), optimizer._skips)
        self._optimizer, self._lock = optimizer, threading.RLock()
        self._hooks: dict[int, tuple[Tensor, Any]] = {}
        self._anchors: dict[int, weakref.ref[_Anchor]] = {}
        self._units: dict[Hashable, fsdp2.Unit] = {}
        self._pass: Callable[[], BackwardPass | None] = lambda: None
        #: A trainer that has taken its own clipping out of the way sets this.
        self._trainer_does_not_clip = False
        self._find_parameters()
        self._check_set_up()
        for _, (tensor, layout) in self._homes.values():
            if tensor.grad is not None:
                raise refusal(f"the gradient that {layout.name} has", "Call zero_grad() first")
        stored = ((key, pair[1], dtensor.local(pair[0])) for key, (_, pair) in self._homes.items())
        check_untied(
            (x.name, key, t.data_ptr()) for key, x, t in stored if t.numel() and not t.is_meta
        )

    def remove(self) -> None:
        if self._optimizer._backward_steps is self:
            self._optimizer._backward_steps = None
        self._leave_units()
        self._unhook([*self._hooks])
        self._signals.release()

    def _leave_units(self) -> None:
        while self._units:
            self._units.popitem()[1].listeners.pop(id(self), None)

    def _unhook(self, keys: Iterable[int]) -> None:
        for key in keys:
            parameter, hook = self._hooks.pop(key)
            hook.remove()
            del self._anchors[key]
            vars(parameter).pop(_ANCHOR, None)

    def _find_parameters(self) -> None:
        self._listed = _listing(self._optimizer.param_groups)
        self._buckets.clear()
        self._queues.clear()
        self._leave_units()
        held = zip(self._optimizer.param_groups, self._optimizer._layouts(), strict=True)
        self._homes: dict[Hashable, tuple[Group, TensorLayout]] = {
            id(pair[0]): (group, pair) for group, pairs in held for pair in pairs
        }
        tensors = {key: pair[0] for key, (_, pair) in self._homes.items()}
        sizes = {key: tensor.numel() for key, tensor in tensors.items()}
        self._measure(sizes, (key for key, tensor in tensors.items() if tensor.requires_grad))
        sharded = {id(tensor) for tensor in tensors.values() if dtensor.is_dtensor(tensor)}
        for unit in fsdp2.units_of(sharded) if sharded else ():
            # It stays open, and so steps when the unit says, whichever gradients have come.
            bucket = Bucket(unit)
            bucket.keys = [key for key in map(id, unit.parameters) if key in sharded]
            self._buckets |= dict.fromkeys(bucket.keys, bucket)
            self._units |= dict.fromkeys(bucket.keys, unit)
        self._unsharded = [pair for key, (_, pair) in self._homes.items() if key not in self._units]
        self._flat = any(layout.flat for _, (_, layout) in self._homes.values())

    def _check_set_up(self) -> None:
        """Refuse whatever would change a gradient after it has been used."""
        if self._optimizer.max_grad_norm is not None:
            fix = "Use max_grad_ratio=2 in its place"
            raise refusal("max_grad_norm, which needs all gradients at once", fix)
        ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        outside = (x.name for tensor, x in self._unsharded if tensor.requires_grad)
        name = next(outside, None) if ranks > 1 else None
        if self._flat or name or engines.own_clipping():
            cause = "DDP, FSDP1 or DeepSpeed, which reduce gradients later"
            raise refusal(
                f"{cause} ({name} is not under FSDP2)" if name else cause,
                "Run one process, or shard the whole model with FSDP2 (fully_shard) first",
            )

    def _install(self) -> None:
        """Step the groups' parameters from now on, and no others."""
        self._unhook(self._hooks.keys() - self._homes.keys())
        self._add_hooks(parameter for _, (parameter, _) in self._homes.values())
        for unit in self._units.values():
            unit.listeners[id(self)] = self

    def _add_hooks(self, parameters: Iterable[Tensor]) -> None:
        """Take these over from any other optimizer, also those that are frozen yet."""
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
            trained = parameter.requires_grad
            handle = parameter.requires_grad_().register_post_accumulate_grad_hook(hook)
            self._hooks[id(parameter)] = parameter.requires_grad_(trained), handle
            self._anchor(parameter)

    def _anchor(self, parameter: Tensor) -> None:
        """`swap_tensors`, which `Module.to` may use, takes the anchor away with the hooks."""

        def on_lost(_: object) -> None:
            reinstall_hooks(parameter)
            self._anchor(parameter)

        anchor = vars(parameter)[_ANCHOR] = _Anchor(handle=self)
        self._anchors[id(parameter)] = weakref.ref(anchor, on_lost)

    def _follow_groups(self) -> None:
        """The user may have replaced, removed or refilled any of `param_groups`."""
        listed = _listing(self._optimizer.param_groups)
        if not same_objects(listed, self._listed):
            self._find_parameters()
            self._check_set_up()
            self._check_no_sums(self._homes.keys() - self._hooks.keys())
            self._install()

    def _check_no_sums(self, keys: Iterable[Hashable]) -> None:
        """The summed gradients of a parameter without a hook would get one small step for all."""
        for _, (tensor, layout) in map(
            self._homes.__getitem__, keys if self._accumulate > 1 else ()
        ):
            if tensor.grad is not None:
                raise refusal(
                    f"the gradient of {layout.name}, which was swapped or put into param_groups "
                    "after it was called",
                    "Call it after whatever wraps, moves or shards the model",
                )

    def _is_in_pass(self) -> bool:
        return (current := self._pass()) is not None and current.running

    def _on_gradient(self, parameter: Tensor) -> None:
        with self._lock:
            if not self._is_in_pass():
                self._follow_groups()
                self._check_set_up()
                self._begin_pass()
                # A pass that fails never ends, and its signals are delivered when it is freed.
                self._pass = weakref.ref(
                    BackwardPass(self._on_pass_end), lambda _: self._signals.release()
                )
            if id(parameter) in self._homes:
                self._take_gradient(parameter)

    def _take_gradient(self, parameter: Tensor) -> None:
        key = id(parameter)
        if key in self._in_pass:
            self._pass = lambda: None
            self._signals.release()
            raise refusal(
                f"a second gradient for {self._homes[key][1][1].name} in one backward pass, as "
                "reentrant activation checkpointing gives to a shared weight",
                "Pass use_reentrant=False",
            )
        gradient, parameter.grad = parameter.grad, None
        self._add(key, gradient, parameter.device)
        if key in self._units:
            self._units[key].note_gradient()

    def _on_reduced(self, unit: fsdp2.Unit) -> None:
        with self._lock:
            for queue in (each for each in self._queues.values() if each.bucket.unit is unit):
                with unit.behind_the_reduction(queue.gradients.values()):
                    self._flush(queue)

    def _step(
        self, bucket: Bucket, gradients: Mapping[Hashable, Tensor]
    ) -> tuple[DeviceOps, Tensor]:
        if bucket.cache is None:
            by_group: dict[int, tuple[Group, list[TensorLayout]]] = {}
            for group, pair in map(self._homes.__getitem__, bucket.keys):
                by_group.setdefault(id(group), (group, []))[1].append(pair)
            groups, held = zip(*by_group.values(), strict=True)
            bucket.cache = groups, flatten_groups(held)
        optimizer = self._optimizer
        optimizer._opt_called = True  # what a scheduler checks before it warns of a missing step
        scale = None if self._scaler is None else scalers.loss_scale(self._scaler)
        groups, params = bucket.cache
        kernels = optimizer._update(
            groups=groups,
            params=params,
            gradients=[gradients.get(id(tensor)) for tensor in params.tensors],
            loss_scale=scale,
            in_backward=True,
        )
        return kernels[0].ops, total_squared_norm(kernels)

    @torch.compiler.disable
    def _on_pass_end(self) -> None:
        for unit in self._units.values():
            unit.wait()
        self._optimizer.grad_norm = self._end_pass()
        self._signals.release()

    def _on_step(self, scaled: bool) -> None:
        if engines.is_start_up_step():
            return
        self._follow_groups()
        self._check_no_sums(self._homes)
        if scaled and self._scaler is None:
            raise refusal("a loss scaler that it was not given", "Pass it as scaler=")
        if not (self._loop_steps or self._trainer_does_not_clip):
            warn_of_idle_clipping()
        self._begin_pass()
        if (overflows := self._end_window()) is not None:
            scalers.tell_scaler(self._scaler, self._optimizer, overflows)


def _listing(groups: Iterable[Group]) -> list[object]:
    return [each for group in groups for each in (group, *group["params"])]
