"""Seeing each gradient as autograd makes it, before an engine reduces or a clip scales it."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from minimoment.torch.engines.base import Gathered

#: It gets the leaf's rows, its new gradient, and the one to which that will be added.
Receiver = Callable[[Sequence[int], Tensor, Tensor | None], None]


class GradientHooks:
    """One hook on each leaf. The garbage collector cannot see through them, so they hold little."""

    def __init__(self, uses: Sequence[Gathered], receiver: Receiver) -> None:
        self._uses, self._receiver = uses, receiver
        self._hooked: dict[int, tuple[Tensor, RemovableHandle]] = {}

    def renew(self) -> None:
        """Hook the leaves that have appeared, and stay behind any hook that changes a gradient."""
        leaves: dict[int, tuple[Tensor, list[int]]] = {}
        for row, use in enumerate(self._uses):
            if (leaf := use.leaf()) is not None and leaf.requires_grad:
                leaves.setdefault(id(leaf), (leaf, []))[1].append(row)
        for key, (leaf, rows) in leaves.items():
            if key in self._hooked:
                if _is_last(handle := self._hooked[key][1]):
                    continue
                handle.remove()
            hook = partial(_on_gradient, weakref.ref(self), key, rows)
            self._hooked[key] = leaf, leaf.register_hook(hook)

    def remove(self) -> None:
        while self._hooked:
            self._hooked.popitem()[1][1].remove()


def _is_last(handle: RemovableHandle) -> bool:
    return next(reversed(handle.hooks_dict_ref() or ()), None) == handle.id


def _on_gradient(
    home: "weakref.ref[GradientHooks]", key: int, rows: Sequence[int], gradient: Tensor | None
) -> None:
    if (hooks := home()) and gradient is not None and key in hooks._hooked:
        hooks._receiver(rows, gradient, hooks._hooked[key][0].grad)
