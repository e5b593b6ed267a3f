"""Keeps the weights of a model's blocks on the host, and has each block visit the GPU to run.

A parameter stays the same object. For the length of a visit, its `.data` is a copy on the GPU. The
host always has the true weights, so a copy is never sent back, and can be dropped at any time.
Everything outside the blocks, and every buffer, lives on the GPU.
"""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from minimoment.core.errors import InputError
from minimoment.torch.layerwise import dispatch, needs
from minimoment.torch.layerwise.blocks import find_blocks, modules_around
from minimoment.torch.layerwise.bus import Bus, Transfer
from minimoment.torch.layerwise.errors import no_blocks_error, offload_error
from minimoment.torch.layerwise.patching import wrapped_forward, wrapped_method
from minimoment.torch.layerwise.tape import Tape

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
    needs.check_gpu(model, blocks, device)
    handle = handle or Offload(model, blocks, device)
    nn.Module.to(model, device)
    return handle


def checked_blocks(model: nn.Module) -> list[nn.Module]:
    """The model's blocks, if their weights can be copied."""
    if any(each.is_meta for each in model.parameters()):
        cause = "weights on the meta device, where a device_map leaves those that it offloads"
        raise offload_error(cause, "Load the model on the CPU, with no device_map")
    blocks = find_blocks(model)
    if not blocks:
        raise no_blocks_error(model)
    for name, block in blocks.items():
        if not all(map(dispatch.is_plain, block.parameters())):
            cause = f"the quantised or sharded weights of {name}"
            raise offload_error(cause, "Load the model in 16 bits, which the host holds")
    return list(blocks.values())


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


class _Copy(NamedTuple):
    """A block's weights for the GPU. `signature` tells whether the host's have changed since."""

    parameters: list[nn.Parameter]
    signature: list[tuple[int, int]]
    transfer: Transfer


class Offload:
    """The handle that `offload()` returns. It names a block by its index in `blocks`."""

    def __init__(self, model: nn.Module, blocks: list[nn.Module], device: torch.device) -> None:
        self.device, self.blocks, self.bus = device, blocks, Bus(device)
        self._model = model
        self._sizes = [needs.bytes_of(block.parameters()) for block in blocks]
        self._copies: dict[int, _Copy] = {}
        self._visiting: set[int] = set()
        self._ahead: Collection[int] = ()
        #: How many forward passes of the modules around the blocks are running.
        self._depth = 0
        #: The user has moved the whole model to the CPU, where it runs as any other does.
        self._paused = False
        self._tape: Tape | None = None
        self._undo = ExitStack()
        patch, eager = self._undo.enter_context, torch.compiler.disable
        for index, block in enumerate(blocks):
            for parameter in block.parameters():
                if not parameter.is_cpu:
                    parameter.grad, parameter.data = None, parameter.data.cpu()
            _handles[block] = weakref.ref(self)
            self._undo.callback(_handles.pop, block)
            patch(wrapped_forward(block, eager(partial(self._run_block, index))))
            patch(wrapped_method(block, dispatch.CONVERT_METHOD, partial(self._convert, block)))
        for module in modules_around(model, blocks):
            patch(wrapped_forward(module, eager(self._around_blocks)))

    def remove(self) -> None:
        """Leave an ordinary model, all of it on the host."""
        self._undo.close()
        self.drop_copies()
        nn.Module.cpu(self._model)

    @contextmanager
    def training(self, tape: Tape) -> Iterator[None]:
        """Inside this context `layerwise` is on, and takes the blocks' backward passes."""
        self._tape = tape
        try:
            yield
        finally:
            self._tape = None

    # What the model's own methods do.

    def _convert(
        self,
        block: nn.Module,
        apply: Any,
        convert: Callable[[Tensor], Tensor],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """`model.to(gpu)` moves a block's buffers, and only casts its weights."""
        places = {convert(torch.empty(0, device=each)).device for each in ("cpu", self.device)}
        if places == {self.device}:
            self._paused, buffers, move = False, set(block.buffers()), convert

            def convert(tensor: Tensor) -> Tensor:
                if tensor in buffers:
                    return move(tensor)
                return tensor.to(move(tensor.new_empty(0)).dtype)

        elif len(places) == 1:
            if (place := places.pop()).type not in ("cpu", "meta"):
                cause = f"a move to {place}, since the blocks visit {self.device}"
                raise offload_error(cause, "Use one device for both")
            self._paused = True
        return apply(convert, *args, **kwargs)

    def _around_blocks(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._depth or self._paused:
            return forward(*args, **kwargs)
        if not self._in_window():
            self.drop_copies()  # Between windows, the weights may be edited through `.data`.
        args = tuple(map(self._on_device, args))
        kwargs = {key: self._on_device(value) for key, value in kwargs.items()}
        self._depth += 1
        try:
            return forward(*args, **kwargs)
        finally:
            self._depth, self._ahead = self._depth - 1, ()
            self._drop_unwanted()

    def _on_device(self, value: Any) -> Any:
        return value.to(self.device) if isinstance(value, Tensor) else value

    def _run_block(self, index: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (self._tape or self._paused) and torch.is_grad_enabled():
            raise offload_error(
                "a forward pass with gradients while layerwise is off, which would keep every "
                "block on the GPU",
                "Run it under torch.no_grad()",
            )
        upcoming = ([later] for later in range(index + 1, len(self.blocks))) if self._depth else ()
        with self._visit([index], upcoming):
            return forward(*args, **kwargs)

    # The visits.

    @contextmanager
    def for_backward(
        self, blocks: Collection[int], upcoming: Iterable[Collection[int]]
    ) -> Iterator[None]:
        """Have these blocks on the GPU. Their gradients stay there when they leave."""
        with self._visit(blocks, upcoming):
            for parameter in (each for index in blocks for each in self.blocks[index].parameters()):
                # A penalty on the weights themselves has left its gradient on the host.
                if parameter.grad is not None and parameter.grad.device != parameter.device:
                    parameter.grad = parameter.grad.to(parameter.device)
            yield

    @contextmanager
    def _visit(
        self, blocks: Collection[int], upcoming: Iterable[Collection[int]]
    ) -> Iterator[None]:
        """`upcoming` has the blocks of the visits that are expected next, in order."""
        arriving = set(blocks) - self._visiting
        if self._paused or not arriving:
            yield
            return
        if not self._visiting:
            present = self._staying() & self._copies.keys()
            self._ahead = next((each for each in upcoming if not present.issuperset(each)), ())
        self._visiting |= arriving
        try:
            self._drop_unwanted()
            for index in (*arriving, *(each for each in self._ahead if each not in self._visiting)):
                self._fetch(index)
            with ExitStack() as stack:
                for index in arriving:
                    stack.enter_context(_in_use(self._copies[index]))
                yield
        finally:
            self._visiting -= arriving
            self._drop_unwanted()

    def _fetch(self, index: int) -> None:
        # A weight that is tied to one outside the blocks is on the GPU already.
        parameters = [each for each in self.blocks[index].parameters() if each.is_cpu]
        signature = [(each.data_ptr(), dispatch.version(each)) for each in parameters]
        if index not in self._copies or self._copies[index].signature != signature:
            self._copies.pop(index, None)
            self._copies[index] = _Copy(parameters, signature, self.bus.up.send(parameters))

    def _staying(self) -> set[int]:
        """The blocks that stay through a window. Spread out, they hide the others' copies."""
        if not (self._tape and (torch.is_grad_enabled() or self._in_window())):
            return set()
        spare = self._tape.room.spare(self.device)
        share = min(spare / max(sum(self._sizes), 1), 1)
        staying, seen, kept = set(), 0, 0
        for index, size in enumerate(self._sizes if share else ()):
            seen += size
            if kept + size <= share * seen:
                staying.add(index)
                kept += size
        return staying

    def _in_window(self) -> bool:
        return bool(self._tape and self._tape.reached)

    def _drop_unwanted(self) -> None:
        self._drop(self._copies.keys() - self._visiting - set(self._ahead) - self._staying())

    def drop_copies(self) -> None:
        self._ahead = ()
        self._drop(self._copies.keys() - self._visiting)

    def _drop(self, blocks: Iterable[int]) -> None:
        for index in blocks:
            self._copies.pop(index).transfer.wait()  # Until then the lane holds its memory.


@contextmanager
def _in_use(copy: _Copy) -> Iterator[None]:
    """Put the copy in the place of the host's weights."""
    on_host = [parameter.data for parameter in copy.parameters]
    try:
        _set_data(copy.parameters, copy.transfer.wait())
        yield
    finally:
        _set_data(copy.parameters, on_host)
        torch.clear_autocast_cache()  # It would keep its casts of every block's weights.


def _set_data(parameters: Sequence[nn.Parameter], tensors: Sequence[Tensor]) -> None:
    for parameter, tensor in zip(parameters, tensors, strict=True):
        parameter.data = tensor
