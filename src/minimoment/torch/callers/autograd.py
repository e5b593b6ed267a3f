"""Autograd's private API, for `step_in_backward()` and `layerwise`.

Reentrant activation checkpointing makes it hard to find the end of a backward pass.
`CheckpointFunction.backward` starts an inner one, and a callback that is queued during that pass
runs when the inner pass ends:
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/utils/checkpoint.py#L331
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from minimoment.core.introspection import calling_objects


class BackwardPass:
    """Calls `on_end` when the running `loss.backward()` has finished without an error.

    Create it inside a gradient hook. Only autograd keeps this object alive, so a weak reference to
    it dies if the pass fails.
    """

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._on_end = on_end
        self._thread = threading.get_ident()
        self._ended = False
        self._checkpoint = None
        if node := _outermost_checkpoint():
            # This is an inner pass. Queue the callback once autograd is back in the outer pass.
            self._checkpoint = weakref.ref(node)
            self._hook = node.register_hook(self._after_checkpoint)
        else:
            _queue_last(self._end)

    @property
    def running(self) -> bool:
        """Whether the pass has neither ended nor failed."""
        if self._checkpoint is None or self._thread != threading.get_ident():
            return not self._ended
        # If the pass failed inside this checkpoint, the graph may still keep this object alive.
        # So the pass is running only if the checkpoint is still on the call stack.
        current = _outermost_checkpoint()
        return current is not None and current is self._checkpoint()

    def _after_checkpoint(self, *gradients: Any) -> None:
        self._checkpoint = None
        self._hook.remove()
        _queue_last(self._end)

    def _end(self) -> None:
        self._ended = True
        self._on_end()


def reinstall_hooks(parameter: torch.Tensor) -> None:
    """Make autograd call a parameter's hooks again after `torch.utils.swap_tensors`.

    The swap leaves the parameter its list of hooks, but autograd no longer calls them. Assigning
    the list installs it again (`THPVariable_set_post_accumulate_grad_hooks`):
    https://github.com/pytorch/pytorch/blob/v2.8.0/torch/csrc/autograd/python_variable.cpp
    """
    parameter._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks


def in_backward_pass() -> bool:
    """https://github.com/pytorch/pytorch/blob/v2.13.0/torch/utils/module_tracker.py#L88"""
    return torch._C._current_graph_task_id() != -1


def accumulates_all_gradients() -> bool:
    """False in a backward pass of `torch.autograd.grad`, or in one that was given `inputs`.

    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/utils/checkpoint.py#L279
    """
    return torch.autograd._is_checkpoint_valid()


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def unpack_saved(node: torch.autograd.graph.Node) -> None:
    """Raise autograd's error if a tensor that this node saved has been freed or changed.

    https://docs.pytorch.org/docs/2.13/notes/autograd.html#saved-tensors
    """
    for name in dir(node):
        if name.startswith("_saved_") or name == "saved_tensors":
            getattr(node, name)


def _queue_last(callback: Callable[[], None]) -> None:
    """Run `callback` at the end of the pass, after the callbacks that others queue later.

    FSDP2 reduces its root module's gradients in one, `_root_post_backward_final_callback`:
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/fsdp/_fully_shard/_fsdp_state.py#L395
    """
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


def _outermost_checkpoint() -> Any:
    """The outermost autograd node that is running an inner backward pass, or None.

    Only the call stack shows it, as the `self` of `BackwardCFunction.apply`:
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/autograd/function.py#L313
    """
    callers = calling_objects("torch.autograd.function")
    nodes = [node for node in callers if isinstance(node, torch.autograd.graph.Node)]
    return nodes[-1] if nodes else None
