"""`step_in_backward()` for Paddle. The private API of Paddle's autograd is used only here.

The order of the work is in `step/backward.py`. Autograd enters here at `_on_gradient`.
"""

import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import paddle
from paddle import Tensor

from minimoment.core.errors import InputError
from minimoment.core.introspection import count_running_calls
from minimoment.kernels.device_ops import DeviceOps
from minimoment.paddle import gradients
from minimoment.step.backward import (
    BackwardSteps,
    Bucket,
    check_untied,
    clipping_error,
    in_backward_error,
)

_HOLDER = "_minimoment_steps"
#: The modules of `Tensor.backward` and `paddle.autograd.backward`.
_BACKWARD_MODULES = ("paddle.base.dygraph.tensor_patch_methods", "paddle.autograd.backward_mode")


def handle_of(parameter: Tensor) -> "PaddleBackwardSteps | None":
    return getattr(parameter, _HOLDER, {}).get("handle", lambda: None)()


class _HandleHolder(dict[str, Any]):
    """An attribute of a parameter that names the handle which updates it, if any.

    Paddle cannot remove a backward hook, so the hook stays for good and looks here. The reference
    is weak, because the garbage collector does not see a parameter's attributes.
    """

    def __reduce__(self) -> Any:
        return dict, ()


class PaddleBackwardSteps(BackwardSteps):
    """A parameter's key is its name. It keeps its gradient until its bucket is updated.

    `recompute` runs a whole backward pass of its own inside the user's. So the user's pass is known
    to be over only when a parameter gets its next gradient, or at `step()`. See
    https://github.com/PaddlePaddle/Paddle/blob/v3.3.1/python/paddle/distributed/fleet/recompute/recompute.py#L376
    """

    def __init__(self, optimizer: Any, accumulate: int, scaler: Any) -> None:
        if scaler is not None and not isinstance(scaler, paddle.amp.AmpScaler):
            raise InputError(
                f"scaler must be a paddle.amp.GradScaler, not a {type(scaler).__name__}."
            )
        scaler = scaler if scaler is not None and scaler.is_enable() else None
        super().__init__(accumulate, scaler, optimizer._skips)
        self._optimizer, self._parameters = optimizer, optimizer._registry.members
        self._error: Exception | None = None
        self._check_set_up()
        for parameter, info, _ in self._parameters.values():
            if gradients.is_nonzero(gradients.of(parameter)):
                raise in_backward_error(
                    f"the gradient that {info.name} has", "Call clear_grad() first"
                )
        members = self._parameters.items()
        check_untied(
            (m.info.name, key, m.parameter.data_ptr()) for key, m in members if m.parameter.size
        )

    def remove(self) -> None:
        self._flush(*self._queues.values())
        self._signals.release()
        if self._optimizer._backward_steps is self:
            self._optimizer._backward_steps = None
        for parameter, _, _ in self._parameters.values():
            if handle_of(parameter) is self:
                getattr(parameter, _HOLDER).clear()

    def _check_set_up(self) -> None:
        if any(group["grad_clip"] is not None for group in self._optimizer._groups()):
            raise clipping_error("grad_clip", self._optimizer._algorithm)
        if paddle.distributed.get_world_size() > 1:
            raise in_backward_error(
                "several ranks, which reduce gradients later", "Run one process"
            )

    def _install(self) -> None:
        """Hook every parameter, in place of any other optimizer. A frozen one may thaw later."""
        parameters = {name: member.parameter for name, member in self._parameters.items()}
        trained = (name for name, parameter in parameters.items() if not parameter.stop_gradient)
        self._set_sizes({name: int(p.size) for name, p in parameters.items()}, trained)
        for parameter in filter(paddle.is_floating_point, parameters.values()):
            if (earlier := handle_of(parameter)) not in (None, self):
                earlier.remove()
            if not isinstance(getattr(parameter, _HOLDER, None), _HandleHolder):
                setattr(parameter, _HOLDER, _HandleHolder())
                frozen, parameter.stop_gradient = parameter.stop_gradient, False
                parameter._register_backward_hook(_hook(parameter))
                parameter.stop_gradient = frozen
            getattr(parameter, _HOLDER)["handle"] = weakref.ref(self)
            gradients.clear(parameter, set_to_zero=False)

    def _in_hook(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call a function from a hook, where Paddle would garble an exception.

        An exception stops all further updates, and the next `step()` raises it.
        """
        try:
            if self._error is None:
                function(*arguments)
        except Exception as error:
            self._error = error
            warnings.warn(f"Nothing steps until the next step() raises this: {error}", stacklevel=1)

    def _on_gradient(self, name: str) -> None:
        if name in self._seen_in_pass:
            self._on_pass_end()
        if not self._seen_in_pass:
            self._check_set_up()
        gradient = gradients.of(self._parameters[name].parameter)
        if gradients.is_present(gradient):
            if not self._queues[None].gradients:
                paddle.base.core.eager._add_backward_final_hook(self._on_final_hook)
            self._enqueue(name, gradient)

    def _on_final_hook(self) -> None:
        self._in_hook(self._flush, self._queues[None])
        if _running_passes() <= 1:
            self._signals.release()

    def _is_in_pass(self) -> bool:
        return _running_passes() > 0

    def _update_bucket(
        self, bucket: Bucket, waiting: Mapping[Hashable, Tensor]
    ) -> tuple[DeviceOps, Tensor]:
        scale = None if self._scaler is None else self._scaler._scale
        try:
            return self._optimizer._update_bucket(bucket, waiting, scale)
        finally:
            for name in waiting:
                gradients.clear(self._parameters[name].parameter, set_to_zero=False)

    def _on_pass_end(self) -> None:
        if (norm := self._end_pass()) is not None:
            self._optimizer.grad_norm = norm
        self._signals.release()

    def _on_step(self, scaled: bool) -> bool:
        """Called by `optimizer.step()`. Returns whether the scaler must lower its scale."""
        if error := self._error:
            self._error = None
            self._begin_pass()
            self._pass_counts.clear()
            self._signals.release()
            raise error
        if scaled and self._scaler is None:
            raise in_backward_error("a loss scaler that it was not given", "Pass it as scaler=")
        self._on_pass_end()
        overflows = self._end_accumulation()
        return overflows is not None and overflows.item() > 0

    def _refuse_unused(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Refuse a gradient that `step()` has found and no hook has used: it was set by hand."""
        for parameter, gradient in pairs:
            # An update frees a gradient's memory, but only drops the reference to a `main_grad`.
            was_dropped = getattr(parameter, "main_grad", gradient) is None
            if not was_dropped and gradients.is_nonzero(gradient):
                name = self._parameters[parameter.name].info.name
                cause = f"the gradient of {name}, which no backward pass has made"
                raise in_backward_error(cause, "Add its term to the loss")


def _running_passes() -> int:
    """How many backward passes are running: two inside `recompute`. Only the stack shows it."""
    return count_running_calls("backward", _BACKWARD_MODULES)


def _hook(parameter: Tensor) -> Any:
    holder, name = getattr(parameter, _HOLDER), parameter.name

    def hook(*_: Any) -> None:
        if handle := holder.get("handle", lambda: None)():
            handle._in_hook(handle._on_gradient, name)

    return hook
