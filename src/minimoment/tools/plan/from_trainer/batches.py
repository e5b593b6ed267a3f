"""Finds the longest batch of a data loader, since that is the one that a run must have room for."""

import os
import pickle
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from minimoment.core.errors import InputError
from minimoment.tools.plan.from_trainer.operators import OnCpu
from minimoment.tools.plan.from_trainer.sandbox import restored
from minimoment.torch.layerwise.blocks import inherits

#: Examples are read and collated for this long.
SECONDS = 10.0
#: A stream may be endless and fast.
MOST_OF_A_STREAM = 20_000
#: Where the lengths are stored, the batches of this many examples are ranked by them, and the top
#: few are collated.
MOST_RANKED = 2_000_000
_TOP_BATCHES = 16
_MOST_EPOCHS = 10


@dataclass(frozen=True)
class LongestBatch:
    """The largest batch that was found.

    Attributes:
        by_size: The batch and, for each divisor of its size, one of its longest examples.
        rows: Its examples' indices in the data set. A stream has none.
        seen, total: The examples that were looked at, and all of them. A stream has no total.
        is_typical: Whether every batch that was collated has the same keys.
    """

    by_size: dict[int, Any]
    rows: list[Any]
    seen: int
    total: int | None
    is_typical: bool

    @property
    def size(self) -> int:
        return max(self.by_size)

    @property
    def shapes(self) -> dict[str, torch.Size]:
        """The shapes of the tokens, and of any images or audio."""
        tensors = {k: v for k, v in _tensors(self.by_size[self.size]).items() if v.dim() > 1}
        inputs = [key for key in tensors if key.endswith("input_ids")]
        tokens = inputs or [key for key in tensors if not tensors[key].is_floating_point()][-1:]
        media = [k for k, v in tensors.items() if v.is_floating_point() and "mask" not in k]
        return {key: tensors[key].shape for key in (*tokens, *media)}

    def as_json(self) -> dict[str, Any]:
        shapes = {key: list(shape) for key, shape in self.shapes.items()}
        counts = {"rows": self.rows, "seen": self.seen, "total": self.total}
        return {"shapes": shapes, **counts, "description": self.description}

    @property
    def description(self) -> str:
        shapes = [f"{k} of {' x '.join(f'{n:,}' for n in v)}" for k, v in self.shapes.items()]
        text = f"The longest batch has {', '.join(shapes) or f'{self.size} examples'}"
        if self.rows:
            more = ", ..." if len(self.rows) > 4 else ""
            noun = "rows" if len(self.rows) > 1 else "row"
            text += f" ({noun} {', '.join(map(str, self.rows[:4]))}{more})"
        if self.total is None:
            return f"{text}. That is among the first {self.seen:,} examples of a stream."
        if self.seen < self.total:
            return (
                f"{text}. That is in a sample of {self.seen:,} of the {self.total:,} examples. "
                "If another is longer, the run needs more memory."
            )
        return f"{text}, among all {self.total:,} examples."


def find_longest(loader: Any, epochs: int, *, isolated: bool) -> LongestBatch:
    """If `isolated`, the data is read in a forked worker, so that the run still gets all of it."""
    scan = partial(_scan, getattr(loader, "base_dataloader", loader), epochs)
    with restored([]):  # A loader draws its seed from torch's global generator.
        return _in_worker(scan) if isolated and hasattr(os, "fork") else scan()


def _in_worker(scan: Callable[[], LongestBatch]) -> LongestBatch:
    class Once(IterableDataset[bytes]):
        def __iter__(self) -> Iterator[bytes]:
            yield pickle.dumps(scan())  # Tensors would take shared memory, which may be small.

    # A forked process moves its parent's position in each file that is open.
    files = [each for each in psutil.Process().open_files() if getattr(each, "mode", "") == "r"]
    try:
        (result,) = DataLoader(Once(), None, num_workers=1, multiprocessing_context="fork")
    finally:
        for each in files:
            with suppress(OSError):
                os.lseek(each.fd, each.position, os.SEEK_SET)
    longest: LongestBatch = pickle.loads(result)
    return longest


def _scan(loader: Any, epochs: int) -> LongestBatch:
    dataset, collate = loader.dataset, loader.collate_fn
    is_stream = isinstance(dataset, IterableDataset)
    ranked = None if is_stream else _ranked_by_stored_lengths(loader, epochs)
    groups: Iterable[tuple[list[Any], list[Any]]]
    if is_stream:
        examples = islice(dataset, MOST_OF_A_STREAM)
        groups = (([], x) for x in iter(lambda: list(islice(examples, loader.batch_size or 1)), []))
    else:
        batches = ranked[0] if ranked else _index_batches(loader)
        groups = ((list(rows), _fetch(dataset, rows)) for rows in batches)
    if loader.batch_sampler is None:  # Each item is a batch already.
        collate = partial(_collate_one, collate)

    best: Any = None
    seen, keys, deadline = 0, set(), time.monotonic() + SECONDS
    with OnCpu():
        for rows, group in groups:
            batch = collate(_copies(group))
            if best is None or _size(batch) > _size(best[0]):
                best = batch, rows, group
            seen += sum(np.size(row) for row in rows) or len(group)
            keys.add(frozenset(_tensors(batch)))
            if time.monotonic() > deadline:
                break
        if best is None:
            raise InputError("The training data is empty. Check its files and its filters.")
        batch, rows, group = best
        return LongestBatch(
            by_size={len(group): batch, **_smaller_batches(group, collate)},
            rows=np.hstack(rows).tolist() if rows else [],
            seen=ranked[1] if ranked else seen,
            total=None if is_stream else len(dataset),
            is_typical=len(keys) == 1,
        )


def _collate_one(collate: Callable[[Any], Any], group: list[Any]) -> Any:
    return collate(group[0])


def _copies(group: list[Any]) -> list[Any]:
    """A collator may take keys out of its examples."""
    return [each.copy() if isinstance(each, dict) else each for each in group]


def _fetch(dataset: Any, rows: Sequence[Any]) -> list[Any]:
    """Through torch's own code, which axolotl patches for its packs of rows."""
    (examples,) = DataLoader(dataset, batch_sampler=[list(rows)], collate_fn=list)
    return list(examples)


def _index_batches(loader: Any) -> Iterator[Sequence[Any]]:
    """One epoch's batches, of all the ranks."""
    sampler = loader.batch_sampler
    if sampler is None:
        sampler = ([row] for row in loader.sampler)
    elif hasattr(sampler, "split_batches") and not sampler.split_batches:  # Accelerate's shard
        sampler = sampler.batch_sampler
    unseen, size = np.ones(len(loader.dataset), dtype=bool), 0
    for rows in sampler:
        if isinstance(rows[0], int):
            unseen[list(rows)], size = False, max(size, len(rows))
        yield rows
    # Any other shard, such as ms-swift's, shows only this rank's examples.
    rest = np.flatnonzero(unseen)
    for start in range(0, len(rest), size) if size else ():
        yield rest[start : start + size].tolist()


def _ranked_by_stored_lengths(loader: Any, epochs: int) -> tuple[list[Sequence[Any]], int] | None:
    """The batches with the longest example or the most tokens, and how many examples were ranked.

    Each epoch deals the examples anew. None if the data set does not store its tokens.
    """
    lengths = _stored_lengths(loader.dataset)
    if lengths is None:
        return None
    batches, rows_of_each, count = [], [], 0
    for rows in chain.from_iterable(
        _index_batches(loader) for _ in range(min(epochs, _MOST_EPOCHS))
    ):
        batches.append(rows)
        rows_of_each.append(np.asarray(rows) if np.isscalar(rows[0]) else np.hstack(rows))
        count += len(rows_of_each[-1])
        if count >= MOST_RANKED:
            break
    if not batches:
        return None
    flat, sizes = np.concatenate(rows_of_each), np.array([len(each) for each in rows_of_each])
    starts = sizes.cumsum() - sizes
    padded = np.maximum.reduceat(lengths[flat], starts) * sizes
    packed = np.add.reduceat(lengths[flat], starts)
    top = [np.argsort(-size, kind="stable")[:_TOP_BATCHES] for size in (padded, packed)]
    order = dict.fromkeys(chain.from_iterable(zip(*top, strict=True)))
    return [batches[index] for index in order], len(np.unique(flat))


def _stored_lengths(dataset: Any) -> Any:
    """The tokens in each row of a tokenised `datasets.Dataset`, without reading them."""
    if not inherits(dataset, "DatasetInfoMixin") or dataset.format["type"] == "custom":
        return None
    import pyarrow.compute
    from pyarrow.types import is_large_list, is_list

    columns = [dataset.data.column(x) for x in dataset.column_names if x.endswith("_ids")]
    lists = [each for each in columns if is_list(each.type) or is_large_list(each.type)]
    if not lists:
        return None
    lengths: Any = sum(pyarrow.compute.list_value_length(x).fill_null(0).to_numpy() for x in lists)
    # `shuffle` and `select` leave the table as it is, and keep the rows' order here:
    # https://github.com/huggingface/datasets/blob/4.0.0/src/datasets/arrow_dataset.py#L659
    order = dataset._indices
    return lengths if order is None else lengths[order.column(0).to_numpy()]


def _smaller_batches(group: list[Any], collate: Callable[[Any], Any]) -> dict[int, Any]:
    """For the advice to take smaller micro-batches. A collator may refuse them."""
    with suppress(Exception):
        longest_first = sorted(group, key=lambda x: _size(collate(_copies([x]))), reverse=True)
        sizes = [size for size in range(1, len(group)) if len(group) % size == 0]
        return {size: collate(_copies(longest_first[:size])) for size in sizes}
    return {}


def _tensors(batch: Any, name: str = "") -> dict[str, Tensor]:
    if isinstance(batch, Tensor):
        return {name or "a tensor": batch}
    items: Iterable[tuple[Any, Any]] = ()
    if isinstance(batch, Mapping):
        items = batch.items()
    elif isinstance(batch, list | tuple):
        items = ((f"item {index}", each) for index, each in enumerate(batch))
    return {
        key: tensor
        for part, value in items
        for key, tensor in _tensors(value, f"{name} {part}".strip()).items()
    }


def _size(batch: Any) -> tuple[int, int]:
    """Tokens count first, and then the values of images or audio."""
    tensors = _tensors(batch).values()
    if not tensors:  # A collator may return text.
        return len(str(batch)), 0
    tokens = sum(each.numel() for each in tensors if not each.is_floating_point())
    return tokens, sum(each.numel() for each in tensors)
