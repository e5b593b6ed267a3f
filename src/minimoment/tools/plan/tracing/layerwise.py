"""Runs a micro-batch as `minimoment.layerwise` does, with that mode's own code on fake tensors."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from minimoment.tools.plan.job import PassSpec
from minimoment.tools.plan.tracing.recorder import Event, Recorder
from minimoment.torch.layerwise.blocks import find_blocks, modules_around
from minimoment.torch.layerwise.chunks import in_chunks
from minimoment.torch.layerwise.errors import layerwise_error
from minimoment.torch.layerwise.host import WaitingRoom
from minimoment.torch.layerwise.logits import LazyHead
from minimoment.torch.layerwise.patching import wrapped_forward
from minimoment.torch.layerwise.recompute import Checkpointer, own_checkpointing_off
from minimoment.torch.layerwise.schedule import schedule
from minimoment.torch.layerwise.step import run_segments
from minimoment.torch.layerwise.tape import Tape
from minimoment.torch.layerwise.tokenwise import find_candidates


class LayerwisePass:
    """Patches a model for good, so that `loss.backward()` stops at its top block.

    Args:
        device_mode: The context in which operators allocate as they do on the run's device.
    """

    def __init__(
        self,
        model: nn.Module,
        spec: PassSpec,
        recorder: Recorder,
        device_mode: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        blocks = find_blocks(model)
        if not blocks:
            cause = f"{type(model).__name__}, which has no blocks to checkpoint"
            raise layerwise_error(cause, "Use step_in_backward")
        room: Any = _Host(recorder) if spec.device == "gpu" else WaitingRoom(None)
        self._recorder, self._names = recorder, list(blocks)
        self._tape = Tape(room, on_backward=lambda _: None)
        self._tape.first_window = False
        self._patches = ExitStack()
        patch = self._patches.enter_context

        def on_device(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            with device_mode():
                return forward(*args, **kwargs)

        # A block or a chunk is recomputed in the backward pass, outside the caller's mode.
        for block in blocks.values():
            for module in (block, *find_candidates(block)):
                patch(wrapped_forward(module, on_device))
        patch(LazyHead(model)).weight_may_be_freed = spec.copies_head
        patch(in_chunks(blocks.values()))
        for index, (name, block) in enumerate(blocks.items()):
            patch(wrapped_forward(block, Checkpointer(name, block, self._tape)))
            patch(wrapped_forward(block, partial(self._cut_block, index)))
        for module in modules_around(model, blocks.values()):
            patch(wrapped_forward(module, partial(self._around_blocks, module)))

    def _cut_block(self, index: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._tape.cut_block(index, (args, kwargs), forward(*args, **kwargs))

    def _around_blocks(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        with self._tape.forward_pass(), own_checkpointing_off(module):
            return self._tape.cut_side_outputs(forward(*args, **kwargs))

    def backward_through_blocks(self) -> None:
        """The rest of the backward pass, which a real run leaves to `optimizer.step()`."""
        tape = self._tape
        tape.replaying = True
        # A first pass that only takes the norm keeps these for the second.
        from_loss = {segment: dict(segment.gradients) for segment in tape.reached}
        for stage in schedule(tape.reached):
            self._recorder.begin_block(self._names[stage.passes[0][0].block])
            for segments in stage.passes:
                run_segments(segments, last=False)
            self._recorder.log(Event("release"))
            for segment in (segment for segments in stage.passes for segment in segments):
                from_loss.pop(segment, None)
                segment.release()


class _Host:
    """Stands in for the `WaitingRoom` of a full GPU, which moves every tensor to the host."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def add(self, tensor: Tensor) -> "_OnHost":
        waiting, log = _OnHost(tensor), self._recorder.log
        log(Event("host", "activations", tensor.nbytes))
        weakref.finalize(waiting, log, Event("host", "activations", -tensor.nbytes))
        return waiting


class _OnHost:
    """Keeps no tensor alive, and allocates one for each use, as a copy from the host does."""

    def __init__(self, tensor: Tensor) -> None:
        self.get = partial(torch.empty, tensor.shape, dtype=tensor.dtype)
