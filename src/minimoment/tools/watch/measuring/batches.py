"""Describes each micro-batch, and keeps the one that is most likely to blame for its step.

A description has sizes, counts and row numbers, and never a token. Nothing here waits for the
device: the choice among a step's micro-batches is made there.
"""

import inspect
import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from minimoment.core.listeners import patch_call
from minimoment.tools.watch.measuring import reductions
from minimoment.tools.watch.readings import Array, MicroBatch
from minimoment.torch.device_ops import TorchOps
from minimoment.torch.engines import dtensor
from minimoment.torch.roles.tree import unwrapped

_MAIN_INPUTS = ("input_ids", "inputs_embeds")
_LABELS = ("labels", "shift_labels", "label", "targets", "target", "y")
#: A description lists at most this many rows of the data set.
_MAX_ROWS = 16
#: A description is one float32 vector. It has these fields, and then each row in two halves,
#: since float32 holds whole numbers only up to 2**24. What is not known is -1.
_FIELDS = (
    "score",
    "labels",
    "non_finite_input",
    "number",
    "size",
    "length",
    "row_count",
    "fp16",
    "summed",
)
DESCRIPTION_SIZE = len(_FIELDS) + 2 * _MAX_ROWS
_HALF = 1 << 20


@dataclass(frozen=True)
class Batch:
    """What the model was given for one backward pass.

    Attributes:
        tensors: The inputs, by name.
        loss_is_summed: The loss is a sum over the labels, so a longer micro-batch has a larger one.
        fp16: The forward pass ran under fp16 autocast.
        rows: The rows of the data set, where they are known.
    """

    tensors: dict[str, Tensor]
    loss_is_summed: bool = False
    fp16: bool = False
    rows: Sequence[int] = ()

    @property
    def main_input(self) -> Tensor | None:
        others = (name for name in self.tensors if name not in _LABELS and "mask" not in name)
        names = (name for name in (*_MAIN_INPUTS, *others) if name in self.tensors)
        return next((self.tensors[name] for name in names), None)

    def count_labels(self) -> Tensor | None:
        """A class below 0 is one to ignore: -100 in Hugging Face's code, and -1 in nanoGPT's."""
        for name in _LABELS:
            if (labels := self.tensors.get(name)) is not None:
                is_scored = (
                    torch.ones_like(labels, dtype=torch.bool)
                    if labels.is_floating_point()
                    else labels >= 0
                )
                return is_scored.sum()
        mask = self.tensors.get("completion_mask")  # TRL's name for the tokens that are scored
        return None if mask is None else mask.sum()

    def has_non_finite_input(self) -> Tensor | None:
        """A mask is left out, since it may hold -inf on purpose."""
        are_finite = [
            torch.stack(tensor.aminmax()).isfinite().all()
            for name, tensor in self.tensors.items()
            if tensor.is_floating_point() and tensor.element_size() > 1 and "mask" not in name
        ]
        if not are_finite:
            return None
        return ~torch.stack([reductions.like(each, are_finite[0]) for each in are_finite]).all()


def tensors_of(inputs: Mapping[Any, Any]) -> dict[str, Tensor]:
    """The dense tensors among a model's inputs."""
    return {
        str(name): dtensor.local(value).detach()
        for name, value in inputs.items()
        if isinstance(value, Tensor)
        and value.layout is torch.strided
        and not (value.is_nested or value.is_complex())
        and value.ndim
        and value.numel()
    }


class ForwardInputs:
    """A forward pre-hook that remembers the model's inputs until the backward pass."""

    def __init__(self, model: nn.Module) -> None:
        self._names: list[str] = []
        self._calls = 0
        self._latest: tuple[tuple[Any, ...], dict[str, Any]] = ((), {})
        self._fp16 = False
        if hasattr(unwrapped(model), "training_step"):  # Lightning calls that, and not `forward`.
            children = unwrapped(model).children()
            model = max(children, key=lambda x: len(list(x.parameters())), default=model)
        self._model, self._hook, self._patches = weakref.ref(model), ExitStack(), ExitStack()
        if isinstance(model, torch.jit.ScriptModule):  # It takes no hooks.
            return
        with suppress(TypeError, ValueError):  # A compiled `forward` may have no signature.
            self._names = list(inspect.signature(unwrapped(model).forward).parameters)
        self._register()
        for name in "script", "trace":
            self._patches.callback(patch_call(torch.jit, name, self._without_hook))

    def remove(self) -> None:
        self._hook.close()
        self._patches.close()

    def _register(self) -> None:
        if (model := self._model()) is not None:
            self._hook.enter_context(model.register_forward_pre_hook(self, with_kwargs=True))

    @contextmanager
    def _without_hook(self, *_: Any, **__: Any) -> Iterator[None]:
        """TorchScript compiles a module's hooks with it, and could not compile this one."""
        self._hook.close()
        try:
            yield
        finally:
            self._hook.close()
            self._register()

    def __call__(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        self._calls += 1
        self._latest = args, dict(kwargs)
        self._fp16 = any(
            torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16
            for device in ("cuda", "cpu")
        )

    def take(self) -> Batch:
        """The inputs since the last call. A loss of several forward passes has no one batch."""
        (args, kwargs), calls = self._latest, self._calls
        self._latest, self._calls = ((), {}), 0
        if calls != 1:
            return Batch({}, fp16=self._fp16)
        if args and isinstance(args[0], Mapping):
            inputs = {**args[0], **kwargs}
        else:
            inputs = dict(zip(self._names, args, strict=False)) | kwargs
        return Batch(tensors_of(inputs), kwargs.get("num_items_in_batch") is not None, self._fp16)

    def __reduce__(self) -> Any:
        """A saved or copied model gets a function of Python's own that does nothing."""
        return getattr, (nullcontext, "__exit__")


class Suspects:
    """Keeps two of a step's micro-batches: those with the highest loss and the largest gradient.

    Args:
        table: [2, DESCRIPTION_SIZE], for their descriptions. It is filled in place.
    """

    def __init__(self, table: Tensor) -> None:
        self._table = table

    def forget(self) -> None:
        """Let the next micro-batch replace those that are kept, unless they gave a NaN."""
        scores = self._table[:, 0]
        scores.masked_fill_(scores.isfinite(), -math.inf)

    def add(self, batch: Batch, number: int, loss: Tensor, squared_norm: Tensor) -> Tensor:
        """Consider the micro-batch with this number, counted from 1. A NaN beats any score.

        Returns its number of labels, or NaN if that is not known.
        """
        table = self._table
        both = TorchOps(table.device).upload(np.tile(_known_on_host(batch, number), (2, 1)))
        labels, non_finite = batch.count_labels(), batch.has_non_finite_input()
        for field, value in (("labels", labels), ("non_finite_input", non_finite)):
            if value is not None:
                both[:, _FIELDS.index(field)] = reductions.like(value, table)
        if batch.loss_is_summed and labels is not None:
            both[:, _FIELDS.index("summed")] = 1
            loss = loss / both[0, _FIELDS.index("labels")].clamp(min=1)
        both[:, 0] = torch.stack([loss, squared_norm]).nan_to_num(math.inf, math.inf, math.inf)
        table.copy_(both if number == 1 else torch.where(both[:, :1] > table[:, :1], both, table))
        return loss.new_full((), math.nan) if labels is None else reductions.like(labels, table)


def _known_on_host(batch: Batch, number: int) -> Array:
    fields = {"number": number, "fp16": batch.fp16, "row_count": len(batch.rows)}
    main = batch.main_input
    if main is not None and main.ndim > 1:
        fields["size"] = len(main)
        if main.ndim == 3 or (main.ndim == 2 and not main.is_floating_point()):
            fields["length"] = main.shape[1]
    halves = [half for row in batch.rows[:_MAX_ROWS] for half in divmod(row, _HALF)]
    known = [*(fields.get(name, -1) for name in _FIELDS), *halves]
    return np.array(known + [-1] * (DESCRIPTION_SIZE - len(known)), np.float32)


def highest_of_ranks(descriptions: Array) -> tuple[MicroBatch | None, float, bool]:
    """The micro-batch with the highest score among [rank, DESCRIPTION_SIZE].

    Also returns that score, and whether a loss in it was divided by the number of labels.
    """
    has_one = descriptions[:, _FIELDS.index("number")] > 0
    rank = int(np.argmax(np.where(has_one, descriptions[:, 0], -np.inf)))
    if not has_one[rank]:
        return None, math.nan, False
    score, *values = descriptions[rank].tolist()
    known = {name: int(x) for name, x in zip(_FIELDS[1:], values, strict=False) if x >= 0}
    halves = np.reshape(values[len(_FIELDS) - 1 :], (-1, 2)).astype(int).tolist()
    batch = MicroBatch(
        rank=rank,
        number=known["number"],
        size=known.get("size"),
        length=known.get("length"),
        labels=known.get("labels"),
        rows=[high * _HALF + low for high, low in halves if high >= 0],
        row_count=known["row_count"],
        non_finite_input=bool(known.get("non_finite_input")),
        fp16=bool(known["fp16"]),
    )
    return batch, score, "summed" in known
