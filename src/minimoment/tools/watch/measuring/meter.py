"""Collects one step's measurements on this rank's device. `Session` creates a meter for each step.

Nothing here reads a tensor's value on the host, so nothing waits for the device.
"""

import math
import sys
from collections import Counter, defaultdict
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
from minimoment.tools.watch.measuring.batches import Batch, Suspects
from minimoment.tools.watch.measuring.buffers import MAX_PASSES, Buffers, StepInfo, entry_of_pass
from minimoment.tools.watch.measuring.reductions import like
from minimoment.tools.watch.measuring.watched_model import LocalTensor, WatchedModel
from minimoment.torch.base import SquaredNorms
from minimoment.torch.device_ops import TorchOps
from minimoment.torch.engines import dtensor

#: Updates are measured on a sample of the elements. These bound it, for one row and for all rows.
_MAX_SAMPLES_PER_ROW, _MAX_SAMPLES = 512, 1 << 18
#: Between checks, only so many of a row's first samples are taken. They give the fingerprints.
_FEW_SAMPLES = 64


class RowQueue:
    """Queues small tensors, each for one row of a table, to add them in a few kernel launches."""

    def __init__(self) -> None:
        self._queued: dict[torch.device, list[tuple[int, Tensor]]] = {}

    def add(self, row: int, value: Tensor) -> None:
        self._queued.setdefault(value.device, []).append((row, value))

    def flush_into(self, table: Tensor, *, squared: bool = False) -> Tensor:
        """Add the queued values, or their squares, to their rows. Returns the table."""
        while self._queued:
            _, entries = self._queued.popitem()
            rows = [row for row, _ in entries]
            values = torch.stack([value for _, value in entries])
            _add_to_rows(table, rows, values.square() if squared else values)
        return table


def _add_to_rows(table: Tensor, rows: Sequence[int], values: Tensor) -> None:
    index = TorchOps(table.device).upload(np.array(rows))
    table.index_add_(0, index, like(values, table))


class Meter:
    """Fills the `Buffers` of one step. The public methods stand in the order in which they run.

    Attributes:
        grad_multiplier: The factor that the optimizer itself applies to the gradients, such as the
            inverse of the loss scale. A float or a tensor.
        may_discard_passes: The script has side passes, whose gradients it may set to None.
        pass_has_gradients: The backward pass that is running is one of the watched model's.
    """

    def __init__(self, model: WatchedModel, buffers: Buffers, info: StepInfo) -> None:
        self.buffers = buffers
        self.info = info
        self.grad_multiplier: Any = 1.0
        self._model = model
        self._summed = buffers.summed
        self._device = buffers.flat_summed.device
        self._rows = len(model.infos)
        most = _MAX_SAMPLES_PER_ROW if info.is_check else _FEW_SAMPLES
        self._samples_per_row = max(8, min(most, _MAX_SAMPLES // self._rows))

        # From the backward passes.
        self.may_discard_passes = self.pass_has_gradients = False
        self._suspects = Suspects(self._summed["suspects"][info.rank])
        self._backward_norms = RowQueue()
        self._backward_projections = RowQueue()
        self._leftover_projections = RowQueue()
        self._clip_factors = torch.ones_like(self._summed["stepped_numel"])
        self._deferred_counts = Counter[int]()  # by row
        self._deferred_projections: dict[int, RowQueue] = defaultdict(RowQueue)  # by pass

        # From the optimizer. The keys are ids of its tensors.
        self._stepped: dict[int, LocalTensor] = {}
        self._stepped_numel = np.zeros(self._rows, np.float32)
        self._measured_since_backward: set[int] = set()
        self._optimizer_norms = RowQueue()
        self._update_hook_squares = torch.zeros_like(self._summed["optimizer_grad_squares"])
        self._optimizer_projections = RowQueue()
        self._extremes = RowQueue()
        self._old_weight_samples = RowQueue()
        self._grad_samples = RowQueue()

    def add_scalar(self, name: str, value: float | Tensor) -> None:
        """Add to "lr" or "loss_scale"."""
        total = self._summed[name]
        if isinstance(value, Tensor):
            value = like(dtensor.local(value).detach().reshape(()), total)
        total += value

    # The backward passes.

    def add_backward_grad(
        self, rows: Sequence[int], grad: Tensor, accumulated: Tensor | None
    ) -> None:
        """Measure a leaf's new gradient, which autograd is about to add to `accumulated`."""
        is_discarded = accumulated is None and rows[0] in self.info.backward_order
        if self.may_discard_passes and is_discarded and not self.pass_has_gradients:
            self._summed["loss"] *= 0  # The earlier passes were not this step's. A NaN stays.
            self._summed["labels"] *= 0
            self._suspects.forget()
            self.info.discarded_passes = self.info.passes
        self.pass_has_gradients = True
        if self.info.is_check:
            self._project_leaf_grad(self._backward_projections, rows, grad)
            is_first_of_step = self.info.passes == 0 and rows[0] not in self.info.backward_order
            if is_first_of_step and accumulated is not None and accumulated.shape == grad.shape:
                self._project_leaf_grad(self._leftover_projections, rows, accumulated)
        self._add_backward_norms(rows, grad)

    def add_deferred_grad(self, rows: Sequence[int], grad: Tensor) -> None:
        """Measure a gradient that `layerwise` computes in the step: a leaf's nth is from pass n."""
        if self.info.is_check:
            entry = entry_of_pass(self._deferred_counts[rows[0]], max(self.info.passes, 1))
            self._deferred_counts[rows[0]] += 1
            self._project_leaf_grad(self._deferred_projections[entry], rows, grad)
        self._add_backward_norms(rows, grad)

    def _add_backward_norms(self, rows: Sequence[int], grad: Tensor) -> None:
        self.info.in_fp16 |= grad.dtype == torch.float16
        # `to_reading` takes the mean over the ranks, but the parts of a DTensor must be summed.
        parts = dtensor.num_parts(grad)
        norms = reductions.norms([values for _, values in self._split_by_row(rows, grad)])
        for row, norm in zip(rows, norms, strict=True):
            self._backward_norms.add(row, norm if parts == 1 else norm * parts**0.5)
        self.info.backward_order.update(dict.fromkeys(reversed(rows)))

    def _split_by_row(self, rows: Sequence[int], grad: Tensor) -> Iterator[tuple[int, Tensor]]:
        local = dtensor.local(grad).detach()
        for row in rows:
            start, numel = self._model.uses[row].start, self._model.infos[row].role.numel
            yield row, local if start is None else local[start : start + numel]

    def _project_leaf_grad(self, queue: RowQueue, rows: Sequence[int], grad: Tensor) -> None:
        for row, values in self._split_by_row(rows, grad):
            if values.is_sparse:
                self._summed["incomparable"][row] += 1
                continue
            parameter = self._model.infos[row]
            if dtensor.is_dtensor(grad):
                shard = dtensor.layout(grad, parameter, of_gradient=True).fragments[0].shard
            else:
                shard = FlatShard(0, parameter.role.numel)
            projections = reductions.project(values, parameter.role.view, shard)
            queue.add(row, projections * dtensor.num_parts(grad))

    def end_pass(self, losses: Sequence[Tensor], batch: Batch) -> None:
        """End a pass of the watched model, which began at the sum of `losses` if they are known."""
        summed = self._summed
        squares = torch.zeros_like(summed["backward_grad_squares"])
        summed["backward_grad_squares"] += self._backward_norms.flush_into(squares, squared=True)
        loss = torch.zeros_like(summed["loss"])
        for term in losses:
            loss += like(dtensor.local(term).detach().reshape(()), loss)
        summed["loss"] += loss
        if not losses:
            summed["passes_without_loss"] += 1
        summed["labels"] += self._suspects.add(batch, self.info.passes + 1, loss, squares.sum())
        if self.info.passes == 0 and batch.main_input is not None:
            self._add_fingerprint("data", batch.main_input)
        if self.info.is_check:
            by_pass = self._summed["backward_grad"]
            if self.info.passes >= MAX_PASSES:
                # The pass before this one was not the last after all: see `entry_of_pass`.
                by_pass[-2] += by_pass[-1]
                by_pass[-1] = 0
            self._backward_projections.flush_into(by_pass[min(self.info.passes, MAX_PASSES - 1)])
            self._leftover_projections.flush_into(self._summed["leftover_grad"])
        self.info.passes += 1
        self.pass_has_gradients = False
        self._measured_since_backward.clear()

    def _add_fingerprint(self, name: str, values: Tensor) -> None:
        if self.info.rank == 0:
            self._summed[name] += like(reductions.fingerprint(values), self._summed[name])

    def add_clip(self, params: Iterable[Tensor], limit: float, norm: Tensor) -> None:
        """Note a `clip_grad_norm_` of some of the parameters, whose gradients had this norm."""
        rows = [
            fragment.info.ordinal
            for local in self._model.find_stepped(params)
            if local.tensor.grad is not None
            for fragment in local.fragments
        ]
        # One factor for the whole model needs no record: the audit finds it.
        if 0 < len(rows) < self._rows and self.info.is_check:
            norm = like(dtensor.local(norm).detach(), self._clip_factors)
            index = TorchOps(self._device).upload(np.array(rows))
            self._clip_factors[index] *= (limit / (norm + 1e-6)).clamp(max=1)

    # The optimizer's step. ZeRO calls it once for each partition, so these may run several times.

    def before_update(self, params: Iterable[Tensor]) -> None:
        """Note which elements this rank steps, and sample them before they change."""
        for local in self._model.find_stepped(params):
            if id(local.tensor) in self._stepped:
                continue
            self._stepped[id(local.tensor)] = local
            for fragment in local.fragments:
                self._stepped_numel[fragment.info.ordinal] = fragment.shard.numel
            self._sample(self._old_weight_samples, local, local.tensor)

    def add_optimizer_grads(self, params: Iterable[Tensor], *, count_lost_updates: bool) -> None:
        """Measure the `.grad` of each tensor, for an optimizer that is not one of ours."""
        rows, pieces = [], []
        for local in self._model.find_stepped(params):
            tensor = local.tensor
            if tensor.grad is None or id(tensor) in self._measured_since_backward:
                continue
            self._measured_since_backward.add(id(tensor))
            grad = dtensor.local_part(tensor, tensor.grad)
            for fragment, piece in local.split(grad):
                rows.append(fragment.info.ordinal)
                pieces.append(piece)
            if self.info.is_check:
                self._project_optimizer_grad(local, grad)
                if count_lost_updates:
                    self._sample(self._grad_samples, local, grad)
        for row, norm in zip(rows, reductions.norms(pieces), strict=True):
            self._optimizer_norms.add(row, norm)

    def add_update_norms(self, inputs: Iterable[StepInput], norms: Sequence[SquaredNorms]) -> None:
        """Take the squared norms that one of our optimizers has summed during its update."""
        # The optimizer has its own `ParameterInfo`s. Match them to our fragments by their offsets.
        watched: dict[ParameterInfo, Fragment] = {}
        for item in inputs:
            for local in self._model.find_stepped([item.tensor]):
                self._measured_since_backward.add(id(item.tensor))
                by_offset = {fragment.offset: fragment for fragment in local.fragments}
                for fragment in item.layout.fragments:
                    if fragment.shard.numel:
                        watched[fragment.info] = by_offset[fragment.offset]
                if self.info.is_check and item.gradient is not None:
                    self._project_optimizer_grad(local, item.gradient)
        for squared_norms in norms:
            self._add_squared_norms(squared_norms, watched)

    def _add_squared_norms(
        self, norms: SquaredNorms, watched: dict[ParameterInfo, Fragment]
    ) -> None:
        # A parameter that is not watched keeps row 0 and a share of 0.
        rows = [0] * len(norms.parameters)
        shares = np.zeros(len(norms.parameters), np.float32)
        for index, parameter in enumerate(norms.parameters):
            fragment = watched.get(parameter)
            if fragment:
                rows[index] = fragment.info.ordinal
                # Our all-reduce must not count a sum over all shards once for each shard.
                share_of_rank = fragment.shard.numel / fragment.info.role.numel
                shares[index] = share_of_rank if norms.all_reduced else 1
        weights = TorchOps(norms.values.device).upload(shares)
        values = torch.where(weights > 0, norms.values * weights, 0)
        _add_to_rows(self._update_hook_squares, rows, values)

    def _project_optimizer_grad(self, local: LocalTensor, grad: Tensor) -> None:
        for fragment, piece in local.split(grad):
            if not piece.is_sparse:
                row, view = fragment.info.ordinal, fragment.info.role.view
                self._optimizer_projections.add(
                    row, reductions.project(piece, view, fragment.shard)
                )
                self._extremes.add(row, reductions.extremes(piece))

    def _sample(self, queue: RowQueue, local: LocalTensor, values: Tensor) -> None:
        for fragment, piece in local.split(values):
            if not piece.is_sparse:
                queue.add(fragment.info.ordinal, reductions.sample(piece, self._samples_per_row))

    # The end of the step.

    def apply_trainers_clip(self, limit: float, norm: Tensor) -> None:
        """Record what a trainer's clip would have left for the optimizer, which clips in its place.

        So the records are the same whichever of the two clips.
        """
        norm = like(norm, self._update_hook_squares)
        factor = torch.where(norm < math.inf, (limit / (norm + 1e-6)).clamp(max=1), 1)
        self._update_hook_squares *= factor**2
        if isinstance(self.grad_multiplier, Tensor):
            self.grad_multiplier = like(self.grad_multiplier, factor)
        self.grad_multiplier = self.grad_multiplier * factor

    def finish(self) -> None:
        """Complete the buffers, once the weights have been updated."""
        summed, multiplier = self._summed, self.grad_multiplier
        self._backward_norms.flush_into(summed["backward_grad_squares"], squared=True)
        for entry, projections in self._deferred_projections.items():
            projections.flush_into(summed["backward_grad"][entry])
        squares = summed["optimizer_grad_squares"]
        if isinstance(multiplier, Tensor):
            multiplier = like(multiplier.reshape(()), squares)
        self._optimizer_norms.flush_into(squares, squared=True)
        squares.mul_(multiplier**2)
        squares.add_(self._update_hook_squares)  # Our optimizers have unscaled these already.
        summed["stepped_numel"] += TorchOps(self._device).upload(self._stepped_numel)
        self._measure_updates()
        if self.info.is_check:
            summed["clip_factors"] += self._clip_factors
            self._optimizer_projections.flush_into(summed["optimizer_grad"]).mul_(multiplier)
            summed["incomparable"][self._model.rank_specific_rows] += 1
            self._fill_per_rank_buffer()

    def _measure_updates(self) -> None:
        new_weight_samples = RowQueue()
        for local in self._stepped.values():
            self._sample(new_weight_samples, local, local.tensor)
        old = self._old_weight_samples.flush_into(self._new_table(self._samples_per_row))
        new = new_weight_samples.flush_into(self._new_table(self._samples_per_row))
        self._summed["update_squares"] += (new - old).square().sum(1)
        self._summed["weight_squares"] += old.square().sum(1)
        self._add_fingerprint("weights_before", old[:, :_FEW_SAMPLES])
        self._add_fingerprint("weights", new[:, :_FEW_SAMPLES])
        if self.info.is_check:
            has_grad = self._grad_samples.flush_into(self._new_table(self._samples_per_row)) != 0
            self._summed["attempted_updates"] += has_grad.sum(1)
            self._summed["lost_updates"] += (has_grad & (new == old)).sum(1)

    def _fill_per_rank_buffer(self) -> None:
        checksums = RowQueue()
        shard_ids = np.zeros(self._rows, np.int64)
        if self.info.ranks > 1:
            for local in self._model.weights.values():
                for fragment, piece in local.split(local.tensor):
                    checksums.add(fragment.info.ordinal, reductions.checksum(piece))
                    shard_ids[fragment.info.ordinal] = 1 + crc32(repr(fragment.shard).encode())
        shard_ids[self._model.rank_specific_rows] = 0

        per_rank = self.buffers.per_rank
        checksums.flush_into(per_rank["checksums"])
        per_rank["shard_ids"] += TorchOps(self._device).upload(shard_ids)
        per_rank["extremes"] += self._extremes.flush_into(self._new_table(2)).view(torch.int32)
        per_rank["peak_memory"] += _peak_memory(self._device)

    def _new_table(self, columns: int) -> Tensor:
        return self.buffers.flat_summed.new_zeros(self._rows, columns)


def _peak_memory(device: torch.device) -> int:
    """The peak bytes of an accelerator's tensors, or of the process on a CPU. 0 if unknown."""
    max_memory_allocated = getattr(torch.get_device_module(device), "max_memory_allocated", None)
    if max_memory_allocated:
        return max_memory_allocated(device)
    if sys.platform == "win32":
        return 0
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024  # Linux counts KiB.
