"""Step each parameter as soon as its gradient is complete, and free the gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from minimoment.core.errors import InputError
from minimoment.torch.engines import deepspeed
from minimoment.torch.engines.callers import frames


def refusal(cause: str, fix: str) -> InputError:
    return InputError(f"step_in_backward() cannot honour {cause}. {fix}, or use the ordinary step.")


def check_alone(max_grad_norm: float | None) -> None:
    """Refuse whatever would change a gradient after it has been used."""
    if max_grad_norm is not None:
        raise refusal("max_grad_norm, which needs all gradients at once", "Leave it out")
    if deepspeed.is_calling() or (dist.is_available() and dist.is_initialized() and _has_peers()):
        raise refusal("DDP, FSDP or DeepSpeed, which reduce gradients later", "Run one process")


def _has_peers() -> bool:
    return dist.get_world_size() > 1


class BackwardSteps:
    """The handle that `step_in_backward()` returns.

    A loop need not call `optimizer.step()`. One that does has said where its steps end, and more
    than one backward pass between two of them is then known to be accumulation.
    """

    def __init__(self, update: Callable[[Tensor], None], on_remove: Callable[[], None]) -> None:
        self._update, self._on_remove = update, on_remove
        self._hooks: list[Any] = []
        self._names: dict[int, str] = {}
        self._in_pass: set[int] = set()
        self._since_step: set[int] = set()
        self._accumulated = self._loop_steps = False

    def remove(self) -> None:
        """Go back to the ordinary step."""
        if self._hooks:
            self._on_remove()
        while self._hooks:
            self._hooks.pop().remove()

    def _watch(self, parameters: Sequence[tuple[str, Tensor]]) -> None:
        for name, parameter in parameters:
            if parameter.requires_grad and id(parameter) not in self._names:
                self._names[id(parameter)] = name
                self._hooks.append(parameter.register_post_accumulate_grad_hook(self._on_gradient))

    def _on_step(self) -> None:
        accumulated, self._accumulated, self._loop_steps = self._accumulated, False, True
        self._in_pass.clear()
        self._since_step.clear()
        if accumulated:
            raise _accumulation()

    def _on_gradient(self, parameter: Tensor) -> None:
        key = id(parameter)
        if key in self._in_pass:
            self._in_pass.clear()
            raise refusal(
                f"a second gradient for {self._names[key]} in one backward pass, as reentrant "
                "activation checkpointing gives to a shared weight",
                "Pass use_reentrant=False",
            )
        if key in self._since_step:
            if self._loop_steps:
                raise _accumulation()
            self._accumulated = True
        try:
            self._update(parameter)
        except BaseException:
            self._in_pass.clear()
            raise
        parameter.grad = None
        if not self._in_pass:
            _after_backward(self._in_pass.clear)
        self._in_pass.add(key)
        self._since_step.add(key)


def _accumulation() -> InputError:
    return refusal(
        "gradient accumulation: each backward pass is a step", "Run one for each optimizer.step()"
    )


def _after_backward(callback: Callable[[], None]) -> None:
    """Call back when the user's backward pass ends, not one that a checkpoint runs inside it."""
    engine = torch.autograd.Variable._execution_engine
    callers = (f.f_locals.get("self") for name, f in frames() if name == "torch.autograd.function")
    nodes: list[Any] = [node for node in callers if isinstance(node, torch.autograd.graph.Node)]
    if nodes:
        nodes[-1].register_hook(lambda *gradients: engine.queue_callback(callback))
    else:
        engine.queue_callback(callback)
