"""Activation checkpointing for a backward pass that comes late, after other micro-batches."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import set_checkpoint_early_stop

from minimoment.torch import dispatch
from minimoment.torch.layerwise.blocks import inherits, transformers_layers_of
from minimoment.torch.layerwise.errors import layerwise_error
from minimoment.torch.layerwise.host import Waiting
from minimoment.torch.layerwise.tape import Tape

_ABSENT = object()


class Checkpointer:
    """Runs one block so that only its inputs are kept.

    In the first window, each recomputation is compared with the forward pass. That costs the end of
    the block, which is otherwise not recomputed.
    """

    def __init__(self, name: str, block: nn.Module, tape: Tape) -> None:
        self._name, self._block, self._tape = name, block, tape
        self._parameters = list(block.parameters())
        self._with_buffers = [m for m in block.modules() if list(m.buffers(recurse=False))]

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        values = [*args, *kwargs.values()]
        if not any(getattr(each, "requires_grad", False) for each in (*values, *self._parameters)):
            return forward(*args, **kwargs)  # A frozen block that has no backward pass.
        self._check_no_cache(values)
        count, names, first = (
            len(args),
            list(kwargs),
            _FirstRun(self._state(), self._tape.first_window),
        )

        def run(*values: Any) -> Any:
            recomputing = first.begun
            if recomputing:
                self._check_recomputation(first)
            first.begun = True
            with (
                own_checkpointing_off(self._block),
                self._buffers_kept() if recomputing else nullcontext(),
            ):
                output = forward(*values[:count], **dict(zip(names, values[count:], strict=True)))
            if first.verify and not first.agrees_with(output):
                raise layerwise_error(
                    f"{self._name}, which gives another result when optimizer.step() recomputes it",
                    "Pass it as arguments what changes between micro-batches",
                )
            return output

        # Hidden states may move. Masks and positions are small, and all blocks share them.
        first_tensor = next((id(each) for each in values if isinstance(each, Tensor)), None)

        def pack(tensor: Tensor) -> Waiting:
            is_hidden = tensor.requires_grad or id(tensor) == first_tensor
            return self._tape.keep_input(tensor) if is_hidden else Waiting(tensor)

        with (
            torch.autograd.graph.saved_tensors_hooks(pack, lambda waiting: waiting.get()),
            set_checkpoint_early_stop(not first.verify),
        ):
            return dispatch.checkpoint(run, *values, use_reentrant=False)

    def _state(self) -> tuple[bool, int]:
        return self._block.training, sum(map(dispatch.version, self._parameters))

    def _check_recomputation(self, first: "_FirstRun") -> None:
        if not self._tape.replaying:
            raise layerwise_error(
                f"a loss on a tensor from inside {self._name} that the model does not return",
                "Return it from the block or from the model",
            )
        if first.state != self._state():
            raise layerwise_error(
                f"a change of {self._name}'s weights or training mode between a forward pass and "
                "optimizer.step()",
                "Make the change after the step",
            )

    def _check_no_cache(self, values: list[Any]) -> None:
        """A recomputation would append to the cache again. In training, a layer drops it itself."""
        drops_it = self._block.training and inherits(self._block, "GradientCheckpointingLayer")
        if not drops_it and any(inherits(value, "Cache") for value in values):
            raise layerwise_error(
                f"a cache of keys and values in {self._name}, which cannot be recomputed",
                "Pass use_cache=False, or generate under torch.no_grad()",
            )

    @contextmanager
    def _buffers_kept(self) -> Iterator[None]:
        """A batch norm's statistics must count each micro-batch once."""
        buffers = [each for module in self._with_buffers for each in module.buffers(recurse=False)]
        copies = [buffer.clone() for buffer in buffers]
        try:
            yield
        finally:
            for buffer, copy in zip(buffers, copies, strict=True):
                buffer.data.copy_(copy)


class _FirstRun:
    """What a recomputation must have in common with the forward pass."""

    def __init__(self, state: object, verify: bool) -> None:
        self.state, self.verify, self.begun = state, verify, False
        self._sums: Tensor | None = None

    @torch.no_grad()
    def agrees_with(self, output: Any) -> bool:
        """Compare each token's sum with that of the first call."""
        tensors = (each for each in dispatch.leaves_of(output) if isinstance(each, Tensor))
        hidden = next((each for each in tensors if each.is_floating_point()), None)
        if hidden is None:
            return True
        sums = hidden.sum(-1).float()
        if self._sums is None:
            self._sums = sums
            return True
        # Some GPU kernels add in no fixed order.
        is_fp32 = hidden.itemsize > 2 and not torch.is_autocast_enabled(hidden.device.type)
        tolerance = 1e-3 if is_fp32 else 3e-2
        return not (sums - self._sums).norm() > tolerance * self._sums.norm()


@contextmanager
def own_checkpointing_off(module: nn.Module) -> Iterator[None]:
    """Make a module of transformers or diffusers call its layers directly, since we checkpoint.

    In older releases of transformers, a layer checkpoints itself before its `forward` is reached:
    https://github.com/huggingface/transformers/blob/v4.57.6/src/transformers/modeling_layers.py#L60
    """
    with ExitStack() as stack:
        for each in (module, *transformers_layers_of(module)):
            stack.enter_context(_calling_directly(each))
        yield


@contextmanager
def _calling_directly(module: nn.Module) -> Iterator[None]:
    """A module of transformers is also told that checkpointing is on, so that it keeps no cache.

    https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/modeling_layers.py#L92
    """
    attributes, changes = vars(module), dict[str, Any]()
    if hasattr(type(module), "gradient_checkpointing") or "gradient_checkpointing" in attributes:
        changes["_gradient_checkpointing_func"] = _call
        if type(module).forward.__module__.startswith("transformers."):
            changes["gradient_checkpointing"] = True
    before = {key: attributes.get(key, _ABSENT) for key in changes}
    attributes.update(changes)
    try:
        yield
    finally:
        attributes.update(before)
        for key in [key for key, value in before.items() if value is _ABSENT]:
            del attributes[key]


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def without_cache(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """By default a transformers model keeps a cache of keys and values that nobody asked for."""
    if not inherits(module, "PreTrainedModel") or kwargs.get("use_cache"):
        return kwargs
    by_keyword = list(inspect.signature(module.forward).parameters)[len(args) :]
    return {**kwargs, "use_cache": False} if "use_cache" in by_keyword else kwargs
