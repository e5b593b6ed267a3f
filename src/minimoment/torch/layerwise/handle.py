"""`layerwise()`: checks the set-up, puts the hooks on the model, and follows each window."""

import math
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from minimoment.core.errors import InputError, capture_error, check_choice
from minimoment.step.backward import check_untied
from minimoment.step.recipes import CLIPS
from minimoment.torch import engines
from minimoment.torch.backward import addresses_of, handle_of
from minimoment.torch.base import Optimizer
from minimoment.torch.callers import accelerate, autograd, scalers
from minimoment.torch.device_ops import TorchOps
from minimoment.torch.engines import ddp, fsdp2
from minimoment.torch.groups import same_objects, snapshot
from minimoment.torch.layerwise import errors, recompute
from minimoment.torch.layerwise.blocks import inherits, modules_around, require_blocks
from minimoment.torch.layerwise.buckets import make_buckets
from minimoment.torch.layerwise.chunks import in_chunks
from minimoment.torch.layerwise.errors import layerwise_error
from minimoment.torch.layerwise.host import WaitingRoom
from minimoment.torch.layerwise.logits import LazyHead
from minimoment.torch.layerwise.offload import offload_of
from minimoment.torch.layerwise.offloading import Offloading, ddp_error
from minimoment.torch.layerwise.patching import as_hook, wrapped_forward
from minimoment.torch.layerwise.placeholders import Placeholders, hide_gradients
from minimoment.torch.layerwise.ranks import Ranks
from minimoment.torch.layerwise.step import WindowStep
from minimoment.torch.layerwise.tape import Segment, Tape, all_below

_USE_FSDP2 = "Run one process, DDP or FSDP2 (fully_shard)"
#: The handle that each block is under.
_handles = weakref.WeakKeyDictionary[nn.Module, "weakref.ref[Layerwise]"]()


def layerwise(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    *,
    clip: str = "exact",
    scaler: Any = None,
    offload: bool = False,
    device: torch.device | str | int | None = None,
    gpu_memory: int | None = None,
) -> "Layerwise":
    """Train with the gradients of only one block alive, to the weights of the ordinary step.

    `loss.backward()` then stops at the model's top block. `optimizer.step()` runs the rest of all
    the accumulated backward passes together, and updates and frees one block after another. The
    loop stays as it is, except that the optimizer must do the clipping. Call this after whatever
    shards the model. Returns a handle whose `remove()` undoes it.

    Examples:
        >>> import torch, minimoment as mm
        >>> model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
        >>> optimizer = mm.AdamFactored(model, max_grad_norm=1.0)
        >>> handle = mm.layerwise(model, optimizer)
        >>> for batch in torch.ones(3, 2, 8):
        ...     model(batch).square().mean().backward()
        >>> optimizer.step()
        >>> optimizer.zero_grad()

    Args:
        model: A transformers model, or any module with an `nn.ModuleList` of blocks.
        optimizer: One of minimoment's, with all the model's trained parameters.
        clip: How the global norm is known before the first block steps. With "exact", finished
            gradients wait on the host if it has room, and else a first pass takes only the norm.
            "predicted" scales up the norm of the gradients so far, and needs neither.
        scaler: The `GradScaler` that scales the loss.
        offload: Keep the blocks' weights and state on the host, and step them there. Each block is
            copied to `device` just before it runs, and the rest of the model moves there. Give it a
            model that is on the CPU. `remove()` leaves all of it there.
        device: The GPU for `offload`. By default, torch's current accelerator, or else the CPU.
        gpu_memory: The bytes that the run's tensors may take on the GPU. By default, what is free.
            Blocks and checkpointed inputs stay there as far as they fit. With 0, none do.
    """
    check_choice("clip", clip, CLIPS)
    if gpu_memory is not None and not (isinstance(gpu_memory, int | float) and gpu_memory >= 0):
        raise InputError(f"gpu_memory must be a number of bytes, not {gpu_memory!r}.")
    if not isinstance(model, nn.Module):
        raise TypeError(f"layerwise takes a torch.nn.Module first, not a {type(model).__name__}.")
    if not isinstance(offload, bool):
        raise InputError(f"offload must be True or False, not {offload!r}.")
    if device is not None and not offload:
        raise InputError("device= is for offload=True. Without it, move the model yourself.")
    _check_engine(model)
    while hasattr(optimizer, "optimizer"):  # Accelerate and Lightning wrap it.
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        raise layerwise_error(
            f"{type(optimizer).__module__}.{type(optimizer).__name__}",
            "Give it one of minimoment's optimizers, such as minimoment.AdamW",
        )
    handle = Layerwise(model, optimizer, clip, scalers.active_scaler(scaler), gpu_memory)
    if offload:
        blocks, units = handle._blocks.values(), handle._ranks.units
        handle._offloading = Offloading(model, optimizer, blocks, units, device, gpu_memory)
    handle._install()
    return handle


def _check_engine(model: nn.Module) -> None:
    for name, class_name in [
        ("DeepSpeed", "DeepSpeedEngine"),
        ("FSDP1", "FullyShardedDataParallel"),
        ("nn.DataParallel", "DataParallel"),
    ]:
        if any(inherits(module, class_name) for module in model.modules()):
            raise layerwise_error(name, _USE_FSDP2)


class Layerwise:
    """The handle that `layerwise()` returns.

    Attributes:
        backward_passes: How many of the user's backward passes have reached the blocks so far.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, clip: str, scaler: Any, gpu_memory: int | None
    ) -> None:
        self._model, self._optimizer, self._clip, self._scaler = model, optimizer, clip, scaler
        self._blocks = require_blocks(model)
        if any(map(handle_of, model.parameters())):
            raise layerwise_error("step_in_backward() as well", "Call remove() on its handle")
        self.backward_passes = 0
        self._tape = Tape(WaitingRoom(gpu_memory), self._on_backward)
        self._placeholders = Placeholders()
        self._checkpointers = [
            recompute.Checkpointer(name, block, self._tape) for name, block in self._blocks.items()
        ]
        self._ranks = Ranks(model, [*self._blocks.values()])
        self._head = LazyHead(model)
        self._head.weight_may_be_freed = bool(self._ranks.units)
        self._current_pass: Callable[[], autograd.BackwardPass | None] = lambda: None
        self._current_step: WindowStep | None = None
        self._offloading: Offloading | None = None
        self._undo = ExitStack()
        self._read_groups()
        for name, tensor in model.named_parameters():
            if tensor.requires_grad and tensor not in self._names:
                raise errors.second_optimizer_error(name)

    def remove(self) -> None:
        """Go back to the ordinary step. Micro-batches that have not been stepped are dropped."""
        self._undo.close()

    @property
    def repeating(self) -> bool:
        """Whether a second pass is computing gradients that the first has already computed."""
        return self._current_step is not None and self._current_step.repeating

    def _install(self) -> None:
        optimizer, undo, blocks = self._optimizer, self._undo, list(self._blocks.values())
        for earlier in (optimizer._layerwise, *(_handles[b]() for b in blocks if b in _handles)):
            if earlier:
                earlier.remove()
        if self._offloading:
            self._offloading.install(self._tape, undo)
        elif offload_of(self._model):
            raise layerwise_error("a model that is offloaded", "Pass offload=True")
        optimizer._layerwise = self
        undo.callback(setattr, optimizer, "_layerwise", None)
        undo.enter_context(fsdp2.reductions_held(self._ranks.units))
        undo.enter_context(self._head)
        undo.enter_context(in_chunks(blocks))
        for index, (block, checkpointer) in enumerate(
            zip(blocks, self._checkpointers, strict=True)
        ):
            _handles[block] = weakref.ref(self)
            undo.enter_context(wrapped_forward(block, torch.compiler.disable(checkpointer)))
            # As a hook, the cut comes after FSDP2's hooks, and so they belong to the segment.
            after_block = as_hook(partial(self._after_block, index))
            undo.enter_context(block.register_forward_hook(after_block, with_kwargs=True))
        for module in modules_around(self._model, blocks):
            if not inherits(module, "DistributedDataParallel"):
                undo.enter_context(wrapped_forward(module, partial(self._around_blocks, module)))
        undo.callback(self._tape.room.release)
        undo.callback(self._drop_window)

    def _follow_groups(self) -> None:
        if not same_objects(snapshot(self._optimizer.param_groups), self._groups):
            self._read_groups()

    def _read_groups(self) -> None:
        """Look at the optimizer's groups anew."""
        optimizer = self._optimizer
        layouts = [pair for pairs in optimizer._layouts() for pair in pairs]
        if any(layout.flat == "fsdp1" for _, layout in layouts):
            raise layerwise_error("FSDP1", _USE_FSDP2)
        if any(layout.flat for _, layout in layouts) or engines.clipping_conflict():
            raise layerwise_error("DeepSpeed", _USE_FSDP2)
        self._groups = snapshot(optimizer.param_groups)
        self._names = {tensor: layout.name for tensor, layout in layouts}
        check_untied(addresses_of(self._names), layerwise_error)
        self._buckets = make_buckets(
            optimizer, self._model, [*self._blocks.values()], self._ranks.units
        )

    # The forward pass.

    @torch.compiler.disable
    def _around_blocks(
        self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if module is self._model and not autograd.in_backward_pass():
            self._follow_zero_grad()
        with self._tape.forward_pass(), recompute.own_checkpointing_off(module):
            output = forward(*args, **recompute.without_cache(module, args, kwargs))
            return self._tape.cut_side_outputs(output)

    @torch.compiler.disable
    def _after_block(
        self, index: int, block: nn.Module, args: Any, kwargs: Any, output: Any
    ) -> Any:
        if not torch.is_grad_enabled():
            return output
        ranks = self._ranks
        if ranks.replicas is None and (wrapper := ddp.running_wrapper()):
            if self._offloading:
                raise ddp_error()
            ranks.replicas = self._undo.enter_context(ddp.without_reducer(wrapper, layerwise_error))
        if ranks.replicas:
            ranks.replicas.skip_sync()
        return self._tape.cut_block(index, (args, kwargs), output)

    # The user's backward pass.

    def _on_backward(self, top: Segment) -> None:
        if torch.is_grad_enabled():
            raise layerwise_error("create_graph=True", "Leave out the term that needs it")
        if not autograd.accumulates_all_gradients():
            cause = "torch.autograd.grad() or backward(inputs=), since the gradients come later"
            raise layerwise_error(cause, "Call loss.backward()")
        if self._optimizer._layerwise is not self or not top.edges:
            raise layerwise_error(
                "a backward pass whose forward pass came before the last optimizer.step()",
                "Run each forward pass and its backward pass between the same two steps",
            )
        if not ((current := self._current_pass()) and current.running):
            self._follow_zero_grad()
            self._follow_groups()
            if fsdp2.units_in(self._model) != self._ranks.units:
                raise layerwise_error(
                    "a model that was sharded after it was called", "Call it last"
                )
            self._current_pass = weakref.ref(autograd.BackwardPass(self._after_backward))
        self._check_leaves(top)

    def _check_leaves(self, top: Segment) -> None:
        """Nothing but our own step can wait for the gradients below this cut."""
        known = set(map(id, self._names))
        known.update([id(whole) for unit in self._ranks.units for whole in unit.unsharded(known)])
        others = [
            leaf for each in all_below([top]) for leaf in each.leaves if id(leaf) not in known
        ]
        for leaf in others:
            if isinstance(leaf, nn.Parameter):
                names = (name for name, tensor in self._model.named_parameters() if tensor is leaf)
                raise errors.second_optimizer_error(next(names, "a parameter outside the model"))
        hide_gradients(others)

    def _after_backward(self) -> None:
        self.backward_passes += 1
        self._placeholders.place(self._names)

    def _follow_zero_grad(self) -> None:
        if self._placeholders.were_cleared():
            self._tape.clear()
            self._placeholders.lift()
            for unit in self._ranks.units:
                unit.drop_gradients(set(map(id, unit.parameters)))

    def _drop_window(self) -> None:
        if self._tape.reached:
            self._placeholders.lift()
            self._tape.clear()
            for bucket in self._buckets:
                bucket.drop_gradients()
        if self._offloading:
            self._offloading.end_window()

    # The step.

    @torch.no_grad()
    def _step(self, scaled: bool) -> None:
        """Called by `optimizer.step()`. `scaled` says that a GradScaler made the call."""
        optimizer: Any = self._optimizer
        if TorchOps.is_capturing():
            raise capture_error("layerwise is on", "Call remove() on its handle")
        if scaled and self._scaler is None:
            raise layerwise_error("a loss scaler that it was not given", "Pass it as scaler=")
        self._follow_groups()
        self._follow_zero_grad()
        optimizer._check_options(optimizer.param_groups)
        self._check_saved_tensors()
        has_blocks = bool(self._tape.reached)
        # With every block frozen there are no placeholders, so `unscale_` has had its usual effect.
        unscaled = scaled and not (has_blocks or self._ranks.units) and optimizer.grad_scale is None
        loss_scale = None if unscaled or not self._scaler else scalers.loss_scale(self._scaler)
        if loss_scale is not None and self._offloading:
            loss_scale = loss_scale.cpu()  # Otherwise each block's step would wait for the GPU.
        step = self._current_step = WindowStep(
            optimizer,
            self._tape,
            self._buckets,
            self._ranks,
            predict=self._clip == "predicted",
            has_scaler=self._scaler is not None,
            loss_scale=loss_scale,
            offloading=self._offloading,
        )
        self._head.before_update()
        self._placeholders.lift()
        self._tape.replaying = True
        try:
            optimizer.grad_norm = step.run()
        except BaseException as failure:
            if step.half_done:
                errors.block_saving(self._model, optimizer, failure)
            raise
        finally:
            self._tape.replaying, self._current_step = False, None
            self._drop_window()
        self._tape.room.end_window()
        self._tape.first_window &= not has_blocks
        if self._ranks.replicas:
            self._ranks.replicas.sync_buffers_next()
        if self._scaler:
            self._report_overflow(optimizer.grad_norm)

    def _check_saved_tensors(self) -> None:
        """The layers before a block are not recomputed, and must still have what they saved."""
        segments = all_below(self._tape.reached)
        try:
            for node in {node for segment in segments for node in segment.before_block}:
                autograd.unpack_saved(node)
        except RuntimeError as error:
            raise layerwise_error(
                "a tensor from before the blocks, such as the tokens or their embeddings, that was "
                "changed in place or that the loss uses directly",
                "Give each micro-batch its own tensors, and take such a loss inside the model",
            ) from error

    def _report_overflow(self, norm: Tensor) -> None:
        overflowed = 1.0 - (norm < math.inf).float()
        scalers.record_overflows(self._scaler, self._optimizer, overflowed)
        accelerate.report_overflow(self._optimizer, overflowed)
