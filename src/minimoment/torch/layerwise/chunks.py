"""Runs a block's MLP and norms in chunks of tokens, so that their activations never exist whole."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from minimoment.core.integers import ceil_div
from minimoment.torch import dispatch
from minimoment.torch.dispatch import checkpoint
from minimoment.torch.layerwise import tokenwise
from minimoment.torch.layerwise.patching import wrapped_forward

#: The most tokens in a chunk. An input with no more than these runs as the model has it.
CHUNK_TOKENS = 4096


@contextmanager
def in_chunks(blocks: Iterable[nn.Module]) -> Iterator[None]:
    """Inside this context, the token-wise parts of the blocks take a long input in chunks.

    Each chunk is recomputed in the backward pass, after its block's `forward` has returned. So
    the block's weights must be in place for as long as its backward pass runs.
    """
    modules = dict.fromkeys(part for block in blocks for part in tokenwise.find_candidates(block))
    with ExitStack() as patches:
        for module in modules:
            patches.enter_context(wrapped_forward(module, _Chunker(module)))
        yield


class _Chunker:
    """Stands in for one module's `forward`."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        #: A verdict is kept, so that a recomputation chunks exactly if the forward pass did.
        self._verdicts: dict[Hashable, bool] = {}

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        values = [*args, *kwargs.values()]
        dim = None if torch.compiler.is_compiling() else _sequence_dim(values)
        if dim is None or tokenwise.has_dropout(self._module):
            return forward(*args, **kwargs)
        tensors = [value for value in values if isinstance(value, Tensor)]
        rows = [_to_rows(tensor, dim) for tensor in tensors]
        call = _Call(forward, values, list(kwargs), dim)
        key = (call.signature, self._module.training, *((x.shape[1:], x.dtype) for x in rows))
        if key not in self._verdicts:
            self._verdicts[key] = tokenwise.is_tokenwise(self._module, call, rows)
        if not self._verdicts[key]:
            return forward(*args, **kwargs)

        tokens = len(rows[0])
        size = ceil_div(tokens, ceil_div(tokens, CHUNK_TOKENS))
        chunks = list(zip(*(each.split(size) for each in rows), strict=True))
        results = _checkpoint_each(call, chunks) if torch.is_grad_enabled() else map(call, chunks)
        return _from_rows(torch.cat([*results]), dim, len(tensors[0])).contiguous()


class _Call:
    """A call of `forward` with other rows in place of its tensors. It keeps no tensor alive."""

    def __init__(self, forward: Any, values: list[Any], keywords: list[str], dim: int) -> None:
        self._forward, self._keywords, self._dim = forward, keywords, dim
        self._values = [Tensor if isinstance(value, Tensor) else value for value in values]
        self.signature = (dim, *keywords, *self._values)

    def __call__(self, rows: Sequence[Tensor], as_two_sequences: bool = False) -> Tensor:
        tensors = (_from_rows(each, self._dim, 2 if as_two_sequences else 1) for each in rows)
        values = [next(tensors) if value is Tensor else value for value in self._values]
        split = len(values) - len(self._keywords)
        kwargs = dict(zip(self._keywords, values[split:], strict=True))
        result = _to_rows(self._forward(*values[:split], **kwargs), self._dim)
        if not dispatch.is_plain(result) or len(result) != len(rows[0]):
            raise TypeError("The module does not return one tensor with a row for each token.")
        return result


def _sequence_dim(values: list[Any]) -> int | None:
    """The dimension to cut in all the arguments, or None if they are short or do not share one.

    It is 0 in (tokens, width). Otherwise the batch comes first, and it is the longest of those
    between the batch and the width, as in (batch, heads, tokens, width).
    """
    tensors = [value for value in values if not isinstance(value, int | float | str | None)]
    if not tensors or not all(map(dispatch.is_plain, tensors)) or tensors[0].dim() < 2:
        return None
    shape = tensors[0].shape
    dim = max(range(1, len(shape) - 1), key=shape.__getitem__, default=0)
    tokens = shape[0] * shape[dim] if dim else shape[0]
    shared = all(tensor.shape[: dim + 1] == shape[: dim + 1] for tensor in tensors)
    return dim if shared and tokens > CHUNK_TOKENS else None


def _to_rows(tensor: Tensor, dim: int) -> Tensor:
    return tensor.movedim(dim, 1).flatten(0, 1) if dim else tensor


def _from_rows(rows: Tensor, dim: int, batch_size: int) -> Tensor:
    return rows.unflatten(0, (batch_size, -1)).movedim(1, dim) if dim else rows


def _checkpoint_each(call: _Call, chunks: list[tuple[Tensor, ...]]) -> list[Tensor]:
    """Run each chunk under a checkpoint of its own.

    The block's checkpoint stops recomputing at the last tensor that was saved. All the chunks'
    inputs are saved before any chunk runs, so it skips a final MLP, which the chunks recompute.
    """
    anchor = torch.empty(0, requires_grad=True, device="cpu")
    holders = {id(rows): _Save.apply(anchor, rows) for chunk in chunks for rows in chunk}

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        holder = holders.pop(id(tensor), None)
        if holder is None:
            return tensor.detach
        return lambda: holder.grad_fn.saved_tensors[0]

    keep_rng = not dispatch.is_fake(chunks[0][0])
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack()):
        return [
            checkpoint(lambda *x: call(x), *chunk, use_reentrant=False, preserve_rng_state=keep_rng)
            for chunk in chunks
        ]


class _Save(torch.autograd.Function):
    """Saves a tensor through the hooks that are active. Its result is in no one's graph."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        return anchor.clone()
