"""Follows the micro-batches of Hugging Face's Trainer, and the rows of the data set in each.

The Trainer takes its batches in `get_batch_samples`, and passes each to `training_step` in the same
order. A batch does not carry its rows, so they are copied from the sampler of the loader's
iterator. That is torch's private API, and the rows stay unknown wherever it is not as expected:
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/utils/data/dataloader.py#L712
"""

import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import torch
from torch.utils.data import IterableDataset, dataloader

from minimoment.core.listeners import patch_call
from minimoment.tools.watch.measuring.batches import Batch, tensors_of

_LOADER_ITERATOR = getattr(dataloader, "_BaseDataLoaderIter", None)
_ITERATOR_ATTRIBUTES = {"_sampler_iter", "_dataset", "_num_workers"}
_followers: "weakref.WeakValueDictionary[type, TrainerBatches]" = weakref.WeakValueDictionary()


def follow_trainers(trainer_class: type) -> "TrainerBatches":
    """The one follower of this process. Its patches last as long as something refers to it."""
    follower = _followers.get(trainer_class) or TrainerBatches(trainer_class)
    _followers[trainer_class] = follower
    return follower


class TrainerBatches:
    """It must exist before an epoch begins to know the rows of that epoch."""

    def __init__(self, trainer_class: type) -> None:
        self._trainers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._epoch: Callable[[], Any] = lambda: None
        self._coming_rows: Iterator[Sequence[Any]] = iter(())
        self._counts_stream = False
        self._unpatch_sampling: Callable[[], None] = lambda: None
        self._current: tuple[Any, bool, Sequence[Any]] | None = None
        patch_call(trainer_class, "get_batch_samples", self._around_fetch)

    def current(self) -> Batch | None:
        """The micro-batch of the `training_step` that is running, if it is made of tensors."""
        if self._current is None or not isinstance(self._current[0], Mapping):
            return None
        inputs, loss_is_summed, rows = self._current
        tensors = tensors_of(inputs)
        are_numbers = all(isinstance(row, Integral) for row in rows)
        return Batch(tensors, loss_is_summed, rows=rows if are_numbers else ()) if tensors else None

    @contextmanager
    def _around_fetch(
        self, trainer: Any, epoch_iterator: Any = None, *_: Any, **__: Any
    ) -> Iterator[None]:
        is_first_epoch = trainer not in self._trainers
        if is_first_epoch:
            self._trainers.add(trainer)
            patch_call(trainer, "training_step", self._around_training_step)
        if epoch_iterator is not None and epoch_iterator is self._epoch():
            yield
            return
        self._coming_rows = iter(())
        # A subclass that fetches its own way may drop or merge batches.
        is_plain = sum("get_batch_samples" in vars(cls) for cls in type(trainer).__mro__) == 1
        if not (is_plain and _yields_each_sampled_batch(epoch_iterator, trainer.args.world_size)):
            yield
            return
        self._epoch = weakref.ref(epoch_iterator)
        # A resumed run skips into a stream, and several ranks divide it in various ways.
        is_resumed = trainer.state.global_step > 0 and (is_first_epoch or trainer.state.epoch % 1)
        self._counts_stream = trainer.args.world_size == 1 and not is_resumed
        self._unpatch_sampling = patch_call(_LOADER_ITERATOR, "_next_index", self._around_sampling)
        try:
            yield
        finally:
            self._unpatch_sampling()

    @contextmanager
    def _around_sampling(self, iterator: Any) -> Iterator[None]:
        """The epoch's first draw from the sampler is about to be made."""
        self._unpatch_sampling()
        is_torchs = type(iterator).__module__ == dataloader.__name__
        is_known = is_torchs and vars(iterator).keys() >= _ITERATOR_ATTRIBUTES
        if is_known and getattr(iterator, "_in_order", True):
            is_stream = isinstance(iterator._dataset, IterableDataset)
            if not is_stream or (self._counts_stream and iterator._num_workers <= 1):
                iterator._sampler_iter, draws = itertools.tee(iterator._sampler_iter)
                self._coming_rows = _rows_of(draws, is_stream)
        yield

    @contextmanager
    def _around_training_step(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        given = dict(zip(("model", "inputs", "num_items_in_batch"), args, strict=False)) | kwargs
        if self._current is not None:  # A subclass's method has called itself.
            yield
            return
        loss_is_summed = given.get("num_items_in_batch") is not None
        self._current = given.get("inputs"), loss_is_summed, next(self._coming_rows, ())
        try:
            yield
        finally:
            self._current = None


def _yields_each_sampled_batch(epoch_iterator: Any, ranks: int) -> bool:
    """Whether this is an epoch of one of Accelerate's loaders that has not begun.

    The dispatcher samples on rank 0 for all ranks:
    https://github.com/huggingface/accelerate/blob/v1.16.0/src/accelerate/data_loader.py#L714
    """
    loaders = ["DataLoaderShard", "DataLoaderDispatcher"] if ranks == 1 else ["DataLoaderShard"]
    return (
        hasattr(_LOADER_ITERATOR, "_next_index")
        and inspect.isgenerator(epoch_iterator)
        and epoch_iterator.gi_frame is not None
        and epoch_iterator.gi_frame.f_globals["__name__"] == "accelerate.data_loader"
        and epoch_iterator.__qualname__.removesuffix(".__iter__") in loaders
        and inspect.getgeneratorstate(epoch_iterator) == inspect.GEN_CREATED
    )


def _rows_of(draws: Iterator[Any], is_stream: bool) -> Iterator[Sequence[Any]]:
    """A stream's sampler draws None for each item, so its items are counted instead."""
    count = 0
    for draw in draws:
        rows = draw.tolist() if isinstance(draw, torch.Tensor) else draw
        if not isinstance(rows, list | tuple):  # The loader does no batching.
            rows = [rows]
        yield range(count, count + len(rows)) if is_stream else rows
        count += len(rows)
