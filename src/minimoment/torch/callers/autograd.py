"""Where one backward pass ends. All that we assume of autograd's internals is here."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from minimoment.core.introspection import frames


class BackwardPass:
    """Calls `on_end` when the user's running backward pass has ended well.

    Only autograd keeps this object alive, so a weak reference to it dies with a pass that fails.
    """

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._on_end, self._thread = on_end, threading.get_ident()
        self._checkpoint, self._ended = None, False
        if node := _outermost_checkpoint():
            # A callback would come at the end of the checkpoint's own, inner pass.
            self._checkpoint, self._hook = weakref.ref(node), node.register_hook(self._leave)
        else:
            _call_last(self._end)

    @property
    def running(self) -> bool:
        """False too after a failure in the first checkpoint, whose graph may outlive the pass."""
        if self._checkpoint is None or self._thread != threading.get_ident():
            return not self._ended
        return self._checkpoint() is (_outermost_checkpoint() or 0)

    def _leave(self, *gradients: Any) -> None:
        self._checkpoint = None
        self._hook.remove()
        _call_last(self._end)

    def _end(self) -> None:
        self._ended = True
        self._on_end()


def reinstall_hooks(parameter: torch.Tensor) -> None:
    """`swap_tensors` leaves a parameter the list of its hooks, which autograd no longer calls.

    Setting the list installs it again:
    https://github.com/pytorch/pytorch/blob/v2.8.0/torch/csrc/autograd/python_variable.cpp
    (`THPVariable_set_post_accumulate_grad_hooks`)
    """
    parameter._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks


def _call_last(callback: Callable[[], None]) -> None:
    """After the callbacks that the pass has yet to queue, in which FSDP2 reduces its roots."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


def _outermost_checkpoint() -> Any:
    """The node that runs the present pass inside another. Only the call stack shows it."""
    callers = (f.f_locals.get("self") for name, f in frames() if name == "torch.autograd.function")
    nodes = [node for node in callers if isinstance(node, torch.autograd.graph.Node)]
    return nodes[-1] if nodes else None
