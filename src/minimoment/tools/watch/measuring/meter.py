"""Summing up one step on this rank's device."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch import Tensor

from minimoment.core.shards import FlatShard
from minimoment.step.inputs import StepInput
from minimoment.step.parameters import Fragment, ParameterInfo
from minimoment.tools.watch.measuring import reductions
from minimoment.tools.watch.measuring.buffers import PASSES, Buffers, Facts
from minimoment.tools.watch.measuring.model import Stepped, WatchedModel
from minimoment.torch.base import SquaredNorms
from minimoment.torch.device_ops import TorchOps
from minimoment.torch.engines import dtensor

#: The elements that are sampled to see the updates: of one tensor, and of all.
_SAMPLE, _ALL_SAMPLES = 512, 1 << 18


class Tally:
    """Small tensors, each for one row of a table. They go there in a few launches, not one each."""

    def __init__(self) -> None:
        self._waiting: dict[torch.device, list[tuple[int, Tensor]]] = {}

    def add(self, row: int, value: Tensor) -> None:
        self._waiting.setdefault(value.device, []).append((row, value))

    def pour(self, table: Tensor, *, squared: bool = False) -> Tensor:
        while self._waiting:
            rows, values = zip(*self._waiting.popitem()[1], strict=True)
            stacked = torch.stack(values)
            _add_rows(table, rows, stacked.square() if squared else stacked)
        return table


def _add_rows(table: Tensor, rows: Sequence[int], values: Tensor) -> None:
    where = TorchOps(table.device).upload(np.array(rows))
    table.index_add_(0, where, _moved(values, table))


def _moved(values: Tensor, beside: Tensor) -> Tensor:
    """Only on CUDA may a copy of a temporary be left to finish later."""
    return values.to(beside.device, beside.dtype, non_blocking=beside.is_cuda)


class Meter:
    """One step's figures, which stay on the device.

    Attributes:
        unscale: What the optimizer itself multiplies the gradients by.
    """

    def __init__(self, model: WatchedModel, buffers: Buffers, facts: Facts) -> None:
        self._model, self.buffers, self.facts = model, buffers, facts
        self._sums, self._checking = buffers.sums, facts.checking
        self.unscale: Any = 1.0
        self._made, self._terms, self._leftover = Tally(), Tally(), Tally()
        self._received, self._probes, self._extremes = Tally(), Tally(), Tally()
        self._before, self._tried = Tally(), Tally()
        self._summed = torch.zeros_like(self._sums["received"])
        self._samples = max(8, min(_SAMPLE, _ALL_SAMPLES // len(model.infos)))
        self._held = np.zeros(len(model.infos), np.float32)
        self._sampled: dict[int, Stepped] = {}
        self._taken: set[int] = set()
        self._in_pass = False

    def made(self, rows: Sequence[int], gradient: Tensor, earlier: Tensor | None) -> None:
        """Autograd has made a leaf's gradient, and will add it to the `earlier` one."""
        parts = list(self._cut(rows, gradient))
        weight = dtensor.parts(gradient)
        self._in_pass = True
        self.facts.in_fp16 |= gradient.dtype == torch.float16
        for (row, _), norm in zip(parts, reductions.norms([x for _, x in parts]), strict=True):
            self._made.add(row, norm if weight == 1 else norm * weight**0.5)
        if self._checking:
            first = not self.facts.passes and rows[0] not in self.facts.order
            self._probe_leaf(self._terms, rows, gradient)
            if first and earlier is not None and earlier.shape == gradient.shape:
                self._probe_leaf(self._leftover, rows, earlier)
        self.facts.order.update(dict.fromkeys(reversed(rows)))

    def _cut(self, rows: Sequence[int], gradient: Tensor) -> Iterator[tuple[int, Tensor]]:
        local = dtensor.local(gradient).detach()
        for row in rows:
            start, numel = self._model.uses[row].start, self._model.infos[row].role.numel
            yield row, local if start is None else local[start : start + numel]

    def _probe_leaf(self, tally: Tally, rows: Sequence[int], gradient: Tensor) -> None:
        for row, values in self._cut(rows, gradient):
            info, shard = self._model.infos[row], None
            if values.is_sparse:
                self._sums["unknown"][row] += 1
                continue
            if dtensor.is_dtensor(gradient):
                shard = dtensor.layout(gradient, info, of_gradient=True).fragments[0].shard
            whole = FlatShard(0, info.role.numel)
            sums = reductions.signed_sums(values, info.role.view, shard or whole)
            tally.add(row, sums * dtensor.parts(gradient))

    def end_pass(self, loss: Tensor | None) -> None:
        """A pass that reached none of the parameters was another model's, and does not count."""
        if not self._in_pass:
            return
        self._made.pour(self._sums["made"], squared=True)
        self.note("loss", np.nan if loss is None else loss)
        if self._checking:
            terms = self._sums["terms"]
            if self.facts.passes >= PASSES:
                terms[-2] += terms[-1]
                terms[-1] = 0
            self._terms.pour(terms[min(self.facts.passes, PASSES - 1)])
            self._leftover.pour(self._sums["leftover"])
        self.facts.passes += 1
        self._in_pass = False
        self._taken.clear()

    def note(self, name: str, value: Any) -> None:
        """Add to a scalar."""
        total = self._sums[name]
        if isinstance(value, Tensor):
            value = _moved(dtensor.local(value).detach().reshape(()), total)
        total += value

    def _find(self, tensors: Iterable[Tensor]) -> list[Stepped]:
        return [self._model.stepped[id(x)] for x in tensors if id(x) in self._model.stepped]

    def will_step(self, tensors: Iterable[Tensor]) -> None:
        """The optimizer has these tensors, and has not changed them yet."""
        for each in self._find(tensors):
            if id(each.tensor) not in self._sampled:
                self._sampled[id(each.tensor)] = each
                for fragment in each.fragments:
                    self._held[fragment.info.ordinal] = fragment.shard.numel
                if self._checking:
                    self._sample(self._before, each, each.tensor)

    def _sample(self, tally: Tally, stepped: Stepped, values: Tensor) -> None:
        for fragment, part in stepped.parts(values):
            if not part.is_sparse:
                tally.add(fragment.info.ordinal, reductions.sample(part, self._samples))

    def received(self, tensors: Iterable[Tensor], *, must_move: bool) -> None:
        """Measure the gradients that the optimizer has for these tensors, unless that is done."""
        rows, parts = [], []
        for each in self._find(tensors):
            if (gradient := each.tensor.grad) is None or id(each.tensor) in self._taken:
                continue
            self._taken.add(id(each.tensor))
            gradient = dtensor.local_part(each.tensor, gradient)
            for fragment, part in each.parts(gradient):
                rows.append(fragment.info.ordinal)
                parts.append(part)
            if self._checking:
                self._probe_stepped(each, gradient)
                if must_move:
                    self._sample(self._tried, each, gradient)
        for row, norm in zip(rows, reductions.norms(parts), strict=True):
            self._received.add(row, norm)

    def _probe_stepped(self, stepped: Stepped, gradient: Tensor) -> None:
        for each, part in stepped.parts(gradient):
            if not part.is_sparse:
                sums = reductions.signed_sums(part, each.info.role.view, each.shard)
                self._probes.add(each.info.ordinal, sums)
                self._extremes.add(each.info.ordinal, reductions.extremes(part))

    def summed(self, inputs: Iterable[StepInput], norms: Sequence[SquaredNorms]) -> None:
        """One of our optimizers has stepped, and has each tensor's sum of g² already."""
        ours: dict[ParameterInfo, Fragment] = {}
        for item in inputs:
            for stepped in self._find([item.tensor]):
                self._taken.add(id(item.tensor))
                at = {each.offset: each for each in stepped.fragments}
                ours |= {f.info: at[f.offset] for f in item.layout.fragments if f.shard.numel}
                if self._checking and item.gradient is not None:
                    self._probe_stepped(stepped, item.gradient)
        for each in norms:
            rows, shares = [0] * len(each.parameters), np.zeros(len(each.parameters), np.float32)
            for entry, fragment in enumerate(map(ours.get, each.parameters)):
                if fragment:
                    # A sum that is already that of all shards must not count once for each.
                    share = fragment.shard.numel / fragment.info.role.numel
                    rows[entry] = fragment.info.ordinal
                    shares[entry] = share if each.all_reduced else 1
            totals, weights = each.values, TorchOps(each.values.device).upload(shares)
            _add_rows(self._summed, rows, torch.where(weights > 0, totals * weights, 0))

    def finish(self) -> None:
        """Fill the buffers. The weights have been updated."""
        sums, unscale = self._sums, self.unscale
        if isinstance(unscale, Tensor):
            unscale = _moved(unscale.reshape(()), self._summed)
        self._received.pour(sums["received"], squared=True).mul_(unscale**2).add_(self._summed)
        sums["held"] += TorchOps(self._summed.device).upload(self._held)
        if self._checking:
            self._probes.pour(sums["probes"]).mul_(unscale)
            sums["unknown"][self._model.apart] += 1
            self._measure_updates()
            self._fill_own_figures()

    def _measure_updates(self) -> None:
        sums, after = self._sums, Tally()
        for each in self._sampled.values():
            self._sample(after, each, each.tensor)
        shape = len(self._held), self._samples
        old, new, gradients = (
            tally.pour(self._summed.new_zeros(shape))
            for tally in (self._before, after, self._tried)
        )
        sums["updates"] += (new - old).square().sum(1)
        sums["weights"] += old.square().sum(1)
        sums["tried"] += (gradients != 0).sum(1)
        sums["lost"] += ((gradients != 0) & (new == old)).sum(1)

    def _fill_own_figures(self) -> None:
        own, checksums = self.buffers.own, Tally()
        shards = np.zeros(len(self._held), np.int64)
        for each in self._model.own.values() if self.facts.ranks > 1 else ():
            for fragment, part in each.parts(each.tensor):
                checksums.add(fragment.info.ordinal, reductions.checksum(part))
                shards[fragment.info.ordinal] = 1 + crc32(repr(fragment.shard).encode())
        shards[self._model.apart] = 0
        checksums.pour(own["checksums"])
        own["shards"] += TorchOps(self._summed.device).upload(shards)
        extremes = self._extremes.pour(self._summed.new_zeros(len(shards), 2))
        own["extremes"] += extremes.view(torch.int32)
        own["peak_memory"] += _peak_memory(self._summed.device)


def _peak_memory(device: torch.device) -> int:
    """Of an accelerator's tensors, or of the whole process on a CPU; 0 where nothing tells."""
    if measure := getattr(torch.get_device_module(device), "max_memory_allocated", None):
        return measure(device)
    if sys.platform == "win32":
        return 0
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
