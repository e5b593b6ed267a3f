"""Copies each block's weights to the GPU just before it runs, and drops the copy afterwards.

A parameter stays the same object. For the length of a visit, its `.data` is the copy. The host
always has the true weights, so a copy is never sent back, and can be dropped at any time.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from minimoment.torch import dispatch
from minimoment.torch.layerwise.bus import Lane, Transfer
from minimoment.torch.layerwise.errors import offload_error
from minimoment.torch.layerwise.needs import bytes_of


class _Copy(NamedTuple):
    """A block's weights for the GPU. `signature` tells whether the host's have changed since."""

    parameters: list[nn.Parameter]
    signature: object
    transfer: Transfer


class Visits:
    """It names a block by its index.

    Args:
        spare: Gives the bytes of the GPU in which copies may now stay after their visits.
    """

    def __init__(
        self, blocks: Mapping[str, nn.Module], lane: Lane, spare: Callable[[], float]
    ) -> None:
        self._names, self._blocks = list(blocks), list(blocks.values())
        self._lane, self._spare = lane, spare
        self._sizes = [bytes_of(block.parameters()) for block in self._blocks]
        self._copies: dict[int, _Copy] = {}
        self._visiting: set[int] = set()
        self._visited: set[int] = set()
        #: The blocks that are being fetched for a later visit.
        self._ahead: Collection[int] = ()

    @contextmanager
    def visit(self, blocks: Collection[int], upcoming: Iterable[Collection[int]]) -> Iterator[None]:
        """Have these blocks on the GPU. `upcoming` has the visits that should follow, in order."""
        arriving = set(blocks) - self._visiting
        if not arriving:
            yield
            return
        if not self._visiting:
            present = self._staying() & self._copies.keys()
            self._ahead = next((each for each in upcoming if not present.issuperset(each)), ())
        self._visiting |= arriving
        try:
            self._drop_unwanted()
            for index in (*arriving, *(set(self._ahead) - self._visiting)):
                self._fetch(index)
            with ExitStack() as stack:
                for index in arriving:
                    stack.enter_context(self._in_use(index))
                yield
        finally:
            self._visiting -= arriving
            self._drop_unwanted()

    def end_pass(self) -> None:
        """No other visit is expected."""
        self._ahead = ()
        self._drop_unwanted()

    def drop_copies(self) -> None:
        self._drop(self._copies.keys() - self._visiting)

    def _fetch(self, index: int) -> None:
        # A weight that is tied to one outside the blocks is on the GPU already.
        parameters = [each for each in self._blocks[index].parameters() if each.is_cpu]
        signature = _signature(parameters)
        if index not in self._copies or self._copies[index].signature != signature:
            self._copies.pop(index, None)
            self._copies[index] = _Copy(parameters, signature, self._lane.send(parameters))

    @contextmanager
    def _in_use(self, index: int) -> Iterator[None]:
        """Put the copy in the place of the host's weights. An edit to it would be lost."""
        parameters, _, transfer = self._copies[index]
        on_host = [parameter.data for parameter in parameters]
        # Only the values show an edit through `.data`. To read them waits for the GPU.
        summed = [] if index in self._visited else parameters
        try:
            _set_data(parameters, transfer.wait())
            before = _signature(parameters), _sums(summed)
            yield
            if (_signature(parameters), _sums(summed)) != before:
                cause = f"{self._names[index]}, which changes its own weights as it runs"
                raise offload_error(cause, "Make that change after optimizer.step()")
            self._visited.add(index)
        finally:
            _set_data(parameters, on_host)
            torch.clear_autocast_cache()  # It would keep its casts of every block's weights.

    def _staying(self) -> set[int]:
        """The blocks whose copies stay. They are spread out, so as to hide the others' copies."""
        share = min(self._spare() / max(sum(self._sizes), 1), 1)
        staying, seen, kept = set(), 0, 0
        for index, size in enumerate(self._sizes if share else ()):
            seen += size
            if kept + size <= share * seen:
                staying.add(index)
                kept += size
        return staying

    def _drop_unwanted(self) -> None:
        self._drop(self._copies.keys() - self._visiting - set(self._ahead) - self._staying())

    def _drop(self, blocks: Iterable[int]) -> None:
        for index in blocks:
            self._copies.pop(index).transfer.wait()  # Until then the lane holds its memory.


def _signature(parameters: Sequence[nn.Parameter]) -> list[tuple[int, int]]:
    return [(each.data_ptr(), dispatch.version(each)) for each in parameters]


def _sums(parameters: Sequence[nn.Parameter]) -> list[float]:
    sums = [each.detach().sum(dtype=torch.float32) for each in parameters]
    return torch.stack(sums).nan_to_num().tolist() if sums else []


def _set_data(parameters: Sequence[nn.Parameter], tensors: Sequence[Tensor]) -> None:
    for parameter, tensor in zip(parameters, tensors, strict=True):
        parameter.data = tensor
