"""Leaves a trainer's `clip_grad_norm_` to the coming step, which saves three passes over memory.

The step takes the norm and scales each gradient as it reads it, so `.grad` stays as it was. No
other code can tell: the first use of a gradient or of the norm does the work that was put off.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from minimoment.core.listeners import patch_call
from minimoment.torch import dispatch
from minimoment.torch.groups import same_objects
from minimoment.torch.late_norm import LateNorm


def defer_clip(optimizer: Any, parameters: Iterable[Tensor], max_norm: float) -> Tensor | None:
    """Have `optimizer.step()` do `clip_grad_norm_(parameters, max_norm)`, and return the norm.

    Returns None, and changes nothing, if the step would not give the same result.
    """
    if optimizer._deferred_clip:
        optimizer._deferred_clip.catch_up()
    if optimizer._layerwise or optimizer.steps_in_backward or not max_norm > 0:
        return None
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        # If only one rank read its gradients, it would round otherwise than its replicas.
        return None
    stepped = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    gradients = _present(tensor.grad for tensor in stepped)
    clipped = _present(tensor.grad for tensor in parameters)
    are_the_same = sorted(map(id, clipped)) == sorted(map(id, gradients))
    if not are_the_same or set(map(type, clipped)) != {Tensor}:
        return None
    optimizer._deferred_clip = DeferredClip(stepped, max_norm)
    return LateNorm(optimizer._deferred_clip.read_norm)


class DeferredClip:
    """One call of `clip_grad_norm_` that has not changed the gradients yet.

    Attributes:
        norm: The norm before clipping, once the step or `catch_up` has taken it.
    """

    def __init__(self, parameters: Sequence[Tensor], max_norm: float) -> None:
        self.max_norm = max_norm
        self.norm: Tensor | None = None
        self._parameters = parameters
        #: Each parameter's gradient at the call. They are let go as soon as their norm is known.
        self._gradients = [tensor.grad for tensor in parameters]
        self._mark()
        # A backward pass adds to the gradients from C++, which `_Unclipped` would not notice.
        self._unpatch = patch_call(torch.autograd, "backward", self._before_backward)

    def read_norm(self) -> Tensor:
        if self.norm is None:
            self.catch_up()
        assert self.norm is not None
        return self.norm

    def begin_step(self, gradients: Sequence[Tensor | None]) -> bool:
        """Whether a step with these gradients must clip them. If so, it then calls `end_step`."""
        if self.norm is not None or not same_objects(gradients, self._gradients):
            self.catch_up()
            return False
        _unmark(gradients)
        return True

    def end_step(self, norm: Tensor) -> None:
        self._mark()
        self.norm, self._gradients = norm, []

    def catch_up(self) -> None:
        """Leave the gradients as `clip_grad_norm_` would have."""
        self._unpatch()
        if self.norm is None:
            self._clip_now()
        for tensor in self._parameters:
            if type(tensor.grad) is _Unclipped:
                tensor.grad.catch_up()
        self._parameters = []

    def _clip_now(self) -> None:
        """A gradient that has been replaced since the call still counts in the norm."""
        parameters, gradients, self._gradients = self._parameters, self._gradients, []
        _unmark(gradients)
        if self.max_norm == math.inf:
            self.norm = torch.nn.utils.get_total_norm(_present(gradients))
            return
        current = [tensor.grad for tensor in parameters]
        _assign(parameters, gradients)
        self.norm = torch.nn.utils.clip_grad_norm_(parameters, self.max_norm)
        _assign(parameters, current)

    def _mark(self) -> None:
        for gradient in _present(self._gradients):
            gradient.__class__ = _Unclipped
            vars(gradient)["deferred_clip"] = self

    @contextmanager
    def _before_backward(self, *_: Any, **__: Any) -> Iterator[None]:
        self.catch_up()
        yield


class _Unclipped(Tensor):
    """The class of a gradient until its first use. torch's lazy modules change classes so too."""

    deferred_clip: DeferredClip

    def catch_up(self) -> None:
        clip = self.deferred_clip
        if clip.norm is None:
            return clip.catch_up()
        _unmark([self])
        if clip.max_norm < math.inf:
            self.mul_((clip.max_norm / (clip.norm + 1e-6)).clamp(max=1).to(self.device))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for each in dispatch.leaves_of((args, kwargs)):
            if type(each) is cls:
                each.catch_up()
        return dispatch.call_as_tensor(func, args, kwargs or {})


def _unmark(gradients: Iterable[Tensor | None]) -> None:
    for gradient in _present(gradients):
        gradient.__class__ = Tensor
        vars(gradient).pop("deferred_clip", None)


def _present(gradients: Iterable[Tensor | None]) -> list[Tensor]:
    return [gradient for gradient in gradients if gradient is not None]


def _assign(parameters: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
    for tensor, gradient in zip(parameters, gradients, strict=True):
        tensor.grad = gradient
