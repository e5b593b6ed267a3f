"""Step each parameter as soon as its gradient is complete, and free the gradient."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from minimoment.core.errors import InputError
from minimoment.torch import engines
from minimoment.torch.callers.autograd import BackwardPass
from minimoment.torch.callers.transformers import warn_of_idle_clipping

_ANCHOR = "_minimoment_steps"


def refusal(cause: str, fix: str) -> InputError:
    return InputError(f"step_in_backward() cannot honour {cause}. {fix}, or use the ordinary step.")


def check_alone(max_grad_norm: float | None) -> None:
    """Refuse whatever would change a gradient after it has been used."""
    if max_grad_norm is not None:
        raise refusal("max_grad_norm, which needs all gradients at once", "Leave it out")
    if engines.own_clipping() or (dist.is_available() and dist.is_initialized() and _has_peers()):
        raise refusal("DDP, FSDP or DeepSpeed, which reduce gradients later", "Run one process")


def _has_peers() -> bool:
    return dist.get_world_size() > 1


class _Anchor(OrderedDict[str, "BackwardSteps"]):
    """A parameter's hold on the handle that steps it.

    The garbage collector does not see through autograd's hooks, so these hold the handle weakly,
    and the parameter holds it in an attribute. A saved or copied parameter gets an empty one.
    """

    def __reduce__(self) -> Any:
        return OrderedDict, ()


def stepper_of(parameter: Tensor) -> "BackwardSteps | None":
    return vars(parameter).get(_ANCHOR, {}).get("handle")


class BackwardSteps:
    """The handle that `step_in_backward()` returns.

    A loop need not call `optimizer.step()`. One that does has said where its steps end, and more
    than one backward pass between two of them is then known to be accumulation.
    """

    def __init__(self, update: Callable[[Tensor], None], on_remove: Callable[[], None]) -> None:
        self._update, self._on_remove = update, on_remove
        self._watched: dict[int, tuple[str, Tensor, Any]] = {}
        self._pass: Callable[[], BackwardPass | None] = lambda: None
        self._in_pass: set[int] = set()
        self._since_step: set[int] = set()
        self._accumulated = self._loop_steps = False

    def remove(self) -> None:
        """Go back to the ordinary step."""
        if self._watched:
            self._on_remove()
        while self._watched:
            _, parameter, hook = self._watched.popitem()[1]
            hook.remove()
            del vars(parameter)[_ANCHOR]

    def _watch(self, parameters: Sequence[tuple[str, Tensor]]) -> None:
        """Step these from now on, also those that are frozen yet, in place of anyone else."""
        on_gradient = weakref.WeakMethod(self._on_gradient)

        def hook(parameter: Tensor) -> None:
            if method := on_gradient():
                method(parameter)

        for name, parameter in parameters:
            if id(parameter) in self._watched or not parameter.is_floating_point():
                continue
            if earlier := stepper_of(parameter):
                earlier.remove()
            trained = parameter.requires_grad
            registered = parameter.requires_grad_().register_post_accumulate_grad_hook(hook)
            self._watched[id(parameter)] = name, parameter.requires_grad_(trained), registered
            vars(parameter)[_ANCHOR] = _Anchor(handle=self)

    def _on_step(self) -> None:
        if not self._loop_steps:
            warn_of_idle_clipping()
        accumulated, self._accumulated, self._loop_steps = self._accumulated, False, True
        self._since_step.clear()
        if accumulated:
            raise _accumulation()

    def _on_gradient(self, parameter: Tensor) -> None:
        key, current = id(parameter), self._pass()
        if current is None or not current.running:
            self._in_pass.clear()
            self._pass = weakref.ref(BackwardPass(self._on_pass_end))
        if key in self._in_pass:
            self._pass = lambda: None
            raise refusal(
                f"a second gradient for {self._watched[key][0]} in one backward pass, as reentrant "
                "activation checkpointing gives to a shared weight",
                "Pass use_reentrant=False",
            )
        if key in self._since_step:
            if self._loop_steps:
                raise _accumulation()
            self._accumulated = True
        self._update(parameter)
        parameter.grad = None
        self._in_pass.add(key)

    def _on_pass_end(self) -> None:
        self._since_step |= self._in_pass


def _accumulation() -> InputError:
    return refusal(
        "gradient accumulation: each backward pass is a step", "Run one for each optimizer.step()"
    )


def check_untied(parameters: Sequence[tuple[str, Tensor]]) -> None:
    """The first of two parameters over one memory would change the other's backward pass."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, parameter in parameters:
        if parameter.numel() and not parameter.is_meta:
            other, tensor = first.setdefault(parameter.data_ptr(), (name, parameter))
            if tensor is not parameter:
                raise refusal(
                    f"{other} and {name}, which are tied through .data",
                    "Give both layers the same parameter",
                )
