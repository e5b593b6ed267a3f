"""Calls the watch with each gradient as autograd produces it, and at each clip by norm."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor
from torch.nn.utils import clip_grad
from torch.utils.hooks import RemovableHandle

from minimoment.core.errors import InputError
from minimoment.core.listeners import Listener, patch_call
from minimoment.torch.engines.base import ParameterUse

#: It gets a leaf's rows, its new gradient, and the `.grad` to which autograd will add that.
#: A leaf has several rows if it is a flat buffer of several parameters, as under FSDP1.
GradientCallback = Callable[[Sequence[int], Tensor, Tensor | None], None]


class _HookedLeaf(NamedTuple):
    leaf: Tensor
    handle: RemovableHandle


class GradientHooks:
    """One tensor hook on each autograd leaf.

    The garbage collector cannot free a cycle that runs through such a hook. So a hook refers to
    this object only weakly, and to its leaf only by id.
    """

    def __init__(self, uses: Sequence[ParameterUse], callback: GradientCallback) -> None:
        self._uses, self._callback = uses, callback
        self._hooked: dict[int, _HookedLeaf] = {}

    def refresh(self) -> None:
        """Hook any new leaf. Move each hook behind the user's, which may change the gradient."""
        leaves: dict[int, tuple[Tensor, list[int]]] = {}
        for row, use in enumerate(self._uses):
            leaf = use.leaf()
            if leaf is not None and leaf.requires_grad:
                _, rows = leaves.setdefault(id(leaf), (leaf, []))
                rows.append(row)
        for leaf_id, (leaf, rows) in leaves.items():
            if leaf_id in self._hooked:
                handle = self._hooked[leaf_id].handle
                if _runs_last(handle):
                    continue
                handle.remove()
            hook = partial(_on_gradient, weakref.ref(self), leaf_id, rows)
            self._hooked[leaf_id] = _HookedLeaf(leaf, leaf.register_hook(hook))

    def remove(self) -> None:
        while self._hooked:
            _, hooked = self._hooked.popitem()
            hooked.handle.remove()


def hook_clips(listener: Listener) -> Callable[[], None]:
    """Run each `clip_grad_norm_` inside `listener(parameters, max_norm, total_norm, foreach)`.

    Scripts import that function by name, so the private one that it calls is patched:
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/nn/utils/clip_grad.py#L231
    """
    if not hasattr(clip_grad, "_clip_grads_with_norm_"):
        raise InputError("watch cannot follow this torch's clip_grad_norm_. Upgrade minimoment.")
    return patch_call(clip_grad, "_clip_grads_with_norm_", listener)


def _runs_last(handle: RemovableHandle) -> bool:
    hook_ids = handle.hooks_dict_ref() or ()
    return next(reversed(hook_ids), None) == handle.id


def _on_gradient(
    hooks_ref: "weakref.ref[GradientHooks]", leaf_id: int, rows: Sequence[int], grad: Tensor | None
) -> None:
    hooks = hooks_ref()
    if hooks and grad is not None and leaf_id in hooks._hooked:
        hooks._callback(rows, grad, hooks._hooked[leaf_id].leaf.grad)
