"""Makes a model run on the GPU while its blocks' weights stay on the host. It needs no optimizer.

Everything outside the blocks, and every buffer, lives on the GPU. So `model.device` is the GPU, and
code that uses the embedding or the head directly works as before.
"""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from minimoment.core.errors import InputError
from minimoment.torch import dispatch
from minimoment.torch.layerwise import needs
from minimoment.torch.layerwise.blocks import modules_around, require_blocks
from minimoment.torch.layerwise.bus import Lane
from minimoment.torch.layerwise.errors import offload_error
from minimoment.torch.layerwise.patching import wrapped_forward, wrapped_method
from minimoment.torch.layerwise.tape import Tape
from minimoment.torch.layerwise.visits import Visits

_Conversion = Callable[[Tensor], Tensor]
#: The handle that each block is under.
_handles = weakref.WeakKeyDictionary[nn.Module, "weakref.ref[Offload]"]()


def offload_of(model: nn.Module) -> "Offload | None":
    return next((_handles[each]() for each in model.modules() if each in _handles), None)


def offload(model: nn.Module, device: torch.device | str | int | None = None) -> "Offload":
    """Make a model run on `device` a block at a time. A second call returns the same handle."""
    blocks, device = checked_blocks(model), choose_device(model, device)
    handle = offload_of(model)
    if handle and (handle.device != device or handle.blocks != blocks):
        cause = f"a model of which all or a part is already offloaded to {handle.device}"
        raise offload_error(cause, "Offload the whole model once, to one device")
    needs.check_gpu(model, blocks.values(), device)
    handle = handle or Offload(model, blocks, device)
    nn.Module.to(model, device)
    return handle


def checked_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The model's blocks, if their weights can be copied."""
    if any(each.is_meta for each in model.parameters()):
        cause = "weights on the meta device, where a device_map leaves those that it offloads"
        raise offload_error(cause, "Load the model on the CPU, with no device_map")
    blocks = require_blocks(model)
    for name, block in blocks.items():
        if not all(map(dispatch.is_plain, block.parameters())):
            cause = f"the quantised or sharded weights of {name}"
            raise offload_error(cause, "Load the model in 16 bits, which the host holds")
    return blocks


def choose_device(model: nn.Module, device: torch.device | str | int | None) -> torch.device:
    """By default, a GPU that the model is on, or else torch's accelerator, or else the CPU."""
    if device is None:
        device = next((each.device for each in model.parameters() if not each.is_cpu), None)
    if device is None and torch.accelerator.is_available():
        device = torch.accelerator.current_accelerator()
    try:
        return torch.empty(0, device="cpu" if device is None else device).device  # with its index
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InputError(f"offload cannot use device={device!r}: {error}") from error


class Offload:
    """The handle that `offload()` returns. The model keeps it alive."""

    def __init__(
        self, model: nn.Module, blocks: dict[str, nn.Module], device: torch.device
    ) -> None:
        self.device, self.blocks = device, blocks
        self.visits = Visits(blocks, Lane(device, to_host=False), self._spare)
        self._model = model
        #: A forward pass of the model, or of a part of it that calls the blocks, is running.
        self._in_forward = False
        #: The user has moved the whole model to the CPU, where it runs as any other does.
        self._paused = False
        self._tape: Tape | None = None
        self._undo = ExitStack()
        patch, eager = self._undo.enter_context, torch.compiler.disable
        for index, block in enumerate(blocks.values()):
            for parameter in block.parameters():
                if not parameter.is_cpu:
                    parameter.grad, parameter.data = None, parameter.data.cpu()
            _handles[block] = weakref.ref(self)
            self._undo.callback(_handles.pop, block)
            patch(wrapped_forward(block, eager(partial(self._run_block, index))))
            patch(wrapped_method(block, dispatch.CONVERT_METHOD, partial(self._convert, block)))
        for module in modules_around(model, blocks.values()):
            patch(wrapped_forward(module, eager(self._around_blocks)))

    def remove(self) -> None:
        """Leave an ordinary model, all of it on the host."""
        self._undo.close()
        self.visits.drop_copies()
        nn.Module.cpu(self._model)

    @contextmanager
    def training(self, tape: Tape) -> Iterator[None]:
        """Inside this context `layerwise` is on, and takes the blocks' backward passes."""
        self._tape = tape
        try:
            yield
        finally:
            self._tape = None

    @contextmanager
    def for_backward(
        self, indices: Collection[int], upcoming: Iterable[Collection[int]]
    ) -> Iterator[None]:
        """Have these blocks on the GPU. Their gradients stay there when they leave."""
        blocks = list(self.blocks.values())
        with nullcontext() if self._paused else self.visits.visit(indices, upcoming):
            for parameter in (each for index in indices for each in blocks[index].parameters()):
                # A penalty on the weights themselves has left its gradient on the host.
                if parameter.grad is not None and parameter.grad.device != parameter.device:
                    parameter.grad = parameter.grad.to(parameter.device)
            yield

    def _spare(self) -> float:
        """Copies stay only through a window. Between two, the user may edit the weights."""
        if self._tape and (torch.is_grad_enabled() or self._tape.reached):
            return self._tape.room.spare(self.device)
        return 0

    def _around_blocks(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._in_forward or self._paused:
            return forward(*args, **kwargs)
        if not (self._tape and self._tape.reached):
            self.visits.drop_copies()  # They are from a pass that had no backward pass.
        args = tuple(map(self._on_device, args))
        kwargs = {key: self._on_device(value) for key, value in kwargs.items()}
        self._in_forward = True
        try:
            return forward(*args, **kwargs)
        except RuntimeError as error:
            if "on the same device" not in str(error):
                raise
            raise offload_error(
                f"a tensor on the host in this pass ({error}). A block's weights are on "
                f"{self.device} only while the block itself is called",
                "Use them inside its forward()",
            ) from error
        finally:
            self._in_forward = False
            self.visits.end_pass()

    def _on_device(self, value: Any) -> Any:
        return value.to(self.device) if isinstance(value, Tensor) else value

    def _run_block(self, index: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._paused:
            return forward(*args, **kwargs)
        if torch.is_grad_enabled() and not self._tape:
            raise offload_error(
                "a forward pass with gradients while layerwise is off, which would keep every "
                "block on the GPU",
                "Run it under torch.no_grad()",
            )
        later = range(index + 1, len(self.blocks)) if self._in_forward else ()
        with self.visits.visit([index], ([each] for each in later)):
            return forward(*args, **kwargs)

    def _convert(
        self, block: nn.Module, apply: Any, convert: _Conversion, *args: Any, **kwargs: Any
    ) -> Any:
        """`model.to(gpu)` moves a block's buffers, and only casts its weights."""
        # A move takes tensors from both places to one. A cast leaves each where it is.
        place, *others = {convert(torch.empty(0, device=x)).device for x in ("cpu", self.device)}
        if others:
            return apply(convert, *args, **kwargs)
        if place != self.device and place.type not in ("cpu", "meta"):
            cause = f"a move to {place}, since the blocks visit {self.device}"
            raise offload_error(cause, "Use one device for both")
        self._paused = place != self.device
        if place.type not in ("cpu", "meta"):
            convert = partial(_move_only, set(block.buffers()), convert)
        return apply(convert, *args, **kwargs)


def _move_only(moved: Collection[Tensor], move: _Conversion, tensor: Tensor) -> Tensor:
    """Any other tensor gets only the dtype that the move would give it."""
    return move(tensor) if tensor in moved else tensor.to(move(tensor.new_empty(0)).dtype)
